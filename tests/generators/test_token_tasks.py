import itertools
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from seqbench import get_task
from seqbench.core.errors import BadInput
from seqbench.tasks.lookup import warn_of_overlap
from tests.generators.solvers import assert_solved

# The edges of each integer type. Each new type is a new compilation, so there are few.
VOCABULARIES = st.sampled_from([31, 256, 70_001])


@given(st.integers(1, 14), st.integers(0, 20), VOCABULARIES, st.sampled_from(["zero", "random"]), st.floats(0, 2))
@example(1, 0, 4, "random", 0.01)
@example(14, 0, 30, "zero", 2.0)
@example(14, 3, 32_769, "random", 0.5)
def test_mqar_at_other_parameters(pairs, spare, vocab, filler, power):
    task = get_task("mqar", seq_len=4 * pairs + 2 * spare, kv_pairs=pairs, vocab_size=vocab, filler=filler, power=power)
    inputs, targets = task.batch("train", 0, 8)
    assert_solved(task, inputs, targets)
    for x, y in zip(inputs.tolist(), targets, strict=True):
        keys, values, queries = set(x[: 2 * pairs : 2]), set(x[1 : 2 * pairs : 2]), np.flatnonzero(y >= 0)
        assert len(keys) == len(values) == len(queries) == pairs
        assert 1 <= min(keys) <= max(keys) < vocab // 2 <= min(values) <= max(values) < vocab
        assert (queries % 2 == 0).all()


def test_mqar_draws_slots_one_after_another_by_weight():
    inputs, _ = get_task("mqar", seq_len=12, kv_pairs=2, power=0.3).batch("train", 0, 40_000)
    first, second = ((inputs[:, 4::2] == inputs[:, [key]]).argmax(1) for key in (0, 2))
    seen, w = Counter(zip(first, second, strict=True)), np.arange(1, 5) ** -0.7
    pairs = list(itertools.permutations(range(4), 2))
    expected = [40_000 * w[a] / w.sum() * w[b] / (w.sum() - w[a]) for a, b in pairs]
    assert stats.chisquare([seen[pair] for pair in pairs], expected).pvalue > 0.001


def test_mqar_has_the_published_mean_slot():
    _, targets = get_task("mqar/paper").batch("train", 0, 2000)
    assert ((np.nonzero(targets >= 0)[1] - 128) / 2).mean() == pytest.approx(61.5, abs=0.5)


@given(st.integers(1, 9), st.integers(0, 30), VOCABULARIES, st.sampled_from(["uniform", "mad"]))
@example(1, 0, 3, "mad")
def test_selective_copy_at_other_parameters(count, spare, vocab, placement):
    task = get_task(
        "selective-copy", seq_len=2 * count + 2 + spare, copy_tokens=count, vocab_size=vocab, placement=placement
    )
    inputs, targets = task.batch("train", 0, 8)
    assert_solved(task, inputs, targets)
    assert (inputs[:, -count:] == vocab - 2).all()
    assert (targets[:, -count:] >= 0).all()


def test_selective_copy_placements_have_their_distributions():
    def layouts(placement):
        inputs, _ = get_task("selective-copy", seq_len=9, copy_tokens=2, placement=placement).batch("train", 0, 16_000)
        return Counter(tuple(np.flatnonzero(row < 14)) for row in inputs)

    uniform, mad = layouts("uniform"), layouts("mad")
    assert len(uniform) == 15
    assert stats.chisquare(list(uniform.values())).pvalue > 0.001
    binomial = 16_000 * stats.binom.pmf(range(5), 4, 0.5)  # How many of the four blanks precede the first token.
    assert stats.chisquare([mad[first, 5] for first in range(5)], binomial).pvalue > 0.001


@given(st.integers(2, 33), VOCABULARIES)
@example(2, 2)
def test_compression_at_other_parameters(length, vocab):
    inputs, targets = get_task("compression", seq_len=length, vocab_size=vocab).batch("train", 0, 8)
    np.testing.assert_array_equal(inputs, targets)
    assert (inputs[:, -1] == vocab - 1).all()
    assert inputs[:, :-1].max() < vocab - 1


@pytest.mark.parametrize(
    ("vocab", "inputs", "targets"),
    [
        (128, "uint8", "int8"),
        (256, "uint8", "int16"),
        (32_768, "int16", "int16"),
        (32_769, "uint16", "int32"),
        (70_001, "int32", "int32"),
    ],
)
def test_columns_take_the_narrowest_type(vocab, inputs, targets):
    task = get_task("mqar", vocab_size=vocab)
    assert (task.input_column.dtype, task.target_column.dtype) == (inputs, targets)


@given(st.integers(1, 30), st.integers(3, 30), st.integers(5, 8), st.integers(2, 7))
@example(4, 0, 2, 2)
def test_listops_at_other_parameters(least, spread, depth, args):
    task = get_task("listops", min_len=least, max_len=least + spread, max_depth=depth, max_args=args)
    inputs, targets = task.batch("train", 0, 8)
    assert_solved(task, inputs, targets)
    lengths = (inputs != 15).sum(1)
    assert (lengths >= least).all()
    assert all((row[length:] == 15).all() for row, length in zip(inputs, lengths, strict=True))


def test_listops_has_the_distribution_of_rejection_sampling():
    draws = random.Random(0)

    def tree(depth):
        if depth < 4 and draws.random() < 0.25:
            return "[" + "".join(tree(depth + 1) for _ in range(draws.randint(2, 3))) + "]"
        return "d"

    accepted = (shape for shape in map(tree, itertools.repeat(1)) if 7 <= len(shape) <= 13)
    plain = Counter(itertools.islice(accepted, 20_000))
    inputs, _ = get_task("listops", min_len=7, max_len=13, max_depth=4, max_args=3).batch("train", 0, 200_000)
    ours = Counter("".join("dddddddddd[[[[] "[token] for token in row).strip() for row in inputs[:40_000])
    assert len(plain) > 50
    assert set(ours) == set(plain)
    assert stats.chi2_contingency([[counts[shape] for shape in plain] for counts in (plain, ours)]).pvalue > 0.001
    tokens = np.bincount(inputs.ravel())
    assert min(stats.chisquare(tokens[:10]).pvalue, stats.chisquare(tokens[10:14]).pvalue) > 0.001


def test_listops_paper_has_the_published_statistics():
    _, targets = get_task("listops/paper").batch("train", 0, 100)
    shares = np.bincount(targets[targets >= 0]) / (targets >= 0).sum()
    assert (targets >= 0).sum(1).mean() == pytest.approx(1165, rel=0.02)
    assert shares[[0, 9]] == pytest.approx(0.14, abs=0.01)
    assert shares[1:9] == pytest.approx(0.09, abs=0.015)


def test_listops_breaks_accuracy_down_by_operator_and_height():
    row = np.array([[11, 2, 6, 12, 13, 3, 1, 6, 14, 8, 3, 14, 4, 5, 14]], np.uint8)
    found = {kind: values[row[0] == 14].tolist() for kind, values in get_task("listops").facts(row[0], None).items()}
    assert found == {"operator": ["SM", "MED", "MAX"], "height": [1, 2, 3]}


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("mqar", {"seq_len": 65}, "multiple of 2, such as 66"),
        ("mqar", {"seq_len": 64, "kv_pairs": 17}, "use kv_pairs=16 or seq_len=68"),
        ("mqar", {"vocab_size": 16, "kv_pairs": 8}, "vocab_size=18"),
        ("mqar", {"seq_len": 2**22 + 2}, "4194304"),
        ("mqar", {"kv_pair": 2}, "Did you mean 'kv_pairs'"),
        ("mqar", {"kv_pairs": True}, "must be a number"),
        ("selective-copy", {"seq_len": 9, "copy_tokens": 4}, "use copy_tokens=3 or seq_len=10"),
        ("listops", {"min_len": 5, "max_len": 6, "max_args": 2}, "nearest length below is 4"),
        ("listops", {"min_len": 500, "max_len": 600, "max_depth": 3, "max_args": 4}, "nearest length below is 26"),
        ("listops", {"min_len": 1534, "max_len": 1534, "max_depth": 10, "max_args": 2}, "probability below"),
        ("mqra", {}, "Did you mean 'mqar'"),
        ("mqar/papr", {}, "Did you mean 'paper'"),
    ],
)
def test_bad_parameters_name_the_way_out(name, params, message):
    with pytest.raises(BadInput, match=message):
        get_task(name, **params)


def test_names_are_read_in_any_case_and_the_preset_does_not_change_the_bytes():
    assert get_task("Selective_Copy/MAD", PLACEMENT="Mad") == get_task("selective-copy/mad")
    np.testing.assert_array_equal(get_task("mqar/512").batch("test")[0], get_task("mqar/paper").batch("test")[0])


def test_a_small_space_warns_of_overlap(recwarn):
    warn_of_overlap(get_task("mqar"), 10**6)
    assert not recwarn
    tiny = get_task("mqar", seq_len=6, kv_pairs=1, vocab_size=8)
    assert len(np.unique(tiny.batch("train", 0, 2000)[0], axis=0)) == 24
    with pytest.warns(UserWarning, match="only about 24 different rows"):
        warn_of_overlap(tiny, 10)
