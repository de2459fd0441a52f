import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import seqbench_generators
from seqbench_generators import exact, rng


def plain_mix(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@given(st.integers(0, 2**62), st.integers(1, 2**32 - 1))
def test_draws_follow_the_documented_formula(row, n):
    (state,) = rng.streams("any", np.array([row]))
    a, b = map(int, state)
    words = [plain_mix(plain_mix((a + c * 0x9E3779B97F4A7C15) % 2**64) ^ b) for c in (1, 2, 3)]
    assert (rng.bits(state), rng.below(state, n), rng.uniform(state)) == (
        words[0],
        words[1] * n >> 64,
        (words[2] >> 11) / 2**53,
    )


def test_neighbouring_rows_and_streams_are_unrelated():
    draws = np.array(
        [[rng.uniform(state) for state in rng.streams(["seed", seed], np.arange(20_000))] for seed in (0, 1)]
    )
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 0.001
    assert np.abs(np.corrcoef([draws[0, 1:], draws[0, :-1], draws[1, 1:]]) - np.eye(3)).max() < 0.025


@given(st.integers(0, 2**62), st.integers(0, 3000))
def test_normals_made_a_block_ahead_are_those_made_one_by_one(row, count):
    (state, plain_state), draws, plain = rng.streams("any", np.array([row, row])), np.empty(count), []
    while len(plain) < count:
        word = int(rng.bits(plain_state))
        layer, signed = word & 255, (word ^ 2**63) - 2**63
        x = ((signed >> 11) + 0.5) * 2.0**-52 * rng._EDGES[layer]
        if abs(x) < rng._EDGES[layer + 1] or not math.isnan(x := rng._normal_outside_core(plain_state, layer, x)):
            plain.append(x)
    rng.normals(state, draws)
    assert (draws.tolist(), state.tolist()) == (plain, plain_state.tolist())


def test_normals_are_normal_out_into_the_tails():
    draws = np.empty(4_000_000)
    rng.normals(rng.streams("normal", np.arange(1))[0], draws)
    edges = np.concatenate([[-np.inf], np.linspace(-4.2, 4.2, 169), [np.inf]])
    assert stats.chisquare(np.histogram(draws, edges)[0], len(draws) * np.diff(stats.norm.cdf(edges))).pvalue > 0.001


@given(st.floats(-690, 690), st.floats(1e-300, 1e300), st.floats(-2, 2))
def test_exact_functions_agree_with_libm(x, positive, turns):
    assert exact.exp(x) == pytest.approx(math.exp(x), rel=1e-15, abs=0)
    assert exact.log(positive) == pytest.approx(math.log(positive), rel=1e-15, abs=0)
    assert exact.cos_sin(turns) == pytest.approx((math.cos(math.tau * turns), math.sin(math.tau * turns)), abs=3e-15)


@given(st.integers(1, 3000))
def test_shuffled_is_a_permutation(size):
    order = rng.shuffled(size, np.arange(size), size)
    assert sorted(order) == list(range(size))
    assert size < 100 or abs(np.corrcoef(order, np.arange(size))[0, 1]) < 0.4


def test_the_cache_follows_a_callee_and_may_be_unwritable_or_cut(tmp_path):
    package = shutil.copytree(Path(seqbench_generators.__file__).parent, tmp_path / "seqbench_generators")
    script = (
        "from seqbench_generators.tasks.compression import Compression;"
        "print(Compression(seq_len=9, vocab_size=99).batch('test')[0])"
    )

    def row(cache):
        env = os.environ | {"PYTHONPATH": str(tmp_path), "NUMBA_CACHE_DIR": str(cache)}
        return subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, check=True).stdout

    (tmp_path / "a-file").touch()
    before = row(tmp_path / "cache")
    assert list((tmp_path / "cache").rglob("*.nbc"))
    assert row(tmp_path / "a-file" / "cache") == before
    for pattern, size in (("*.nbc", 100), ("*.nbi", 0)):
        for path in (tmp_path / "cache").rglob(pattern):
            os.truncate(path, size)
        assert row(tmp_path / "cache") == before
    (package / "rng.py").write_text((package / "rng.py").read_text().replace("np.uint64(n),", "np.uint64(1),"))
    assert row(tmp_path / "cache") == b"[[ 0  0  0  0  0  0  0  0 98]]\n"
