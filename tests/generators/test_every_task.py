"""What holds for every task in the registry, so that a new one is tested by existing."""

import json
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numba.extending import is_jitted

from seqbench import get_task
from seqbench.data import pins
from seqbench_generators.registry import VERSIONS
from tests.generators.pinned import pin_of
from tests.generators.solvers import assert_solved

PRESETS = [f"{task.name}/{preset} {task.version}" for task in VERSIONS for preset in task.presets]
MINIS = [label for label in PRESETS if "mini " in label]


def load(label):
    return get_task(label.split()[0], int(label.split()[1]))


@pytest.mark.parametrize("label", PRESETS)
def test_the_solver_gets_the_targets_from_the_inputs(label):
    task = load(label)
    inputs, targets = task.batch("test", 5, 40 if task.preset == "mini" else 1, seed=3)
    assert (inputs.shape[1:], inputs.dtype) == task.input_column
    assert (targets.shape[1:], targets.dtype) == task.target_column
    assert_solved(task, inputs, targets)


@pytest.mark.parametrize("label", PRESETS)
def test_the_bytes_are_the_pinned_ones(label):
    task = load(label)
    pin = pin_of(task)
    assert pin is not None, "pin a new preset with: python -m seqbench.data.pins"
    assert (pin["fingerprint"], pin["sample_hash"]) == (task.fingerprint, pins.sample_hash(task))
    if task.preset == "mini" and "pathfinder" not in task.name:
        assert pin["content_hash"] == pins.content_hash(task, task.rows)


def assert_pinned_bytes_under(environment, labels):
    script = (
        "import json, sys, seqbench; from seqbench.data import pins;"
        "print(json.dumps([pins.sample_hash(seqbench.get_task(a[:-2], int(a[-1]))) for a in sys.argv[1:]]))"
    )
    done = subprocess.run([sys.executable, "-c", script, *labels], env=os.environ | environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == [pin_of(load(label))["sample_hash"] for label in labels]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the switches name x86 features")
def test_the_bytes_do_not_depend_on_the_cpu_features_that_libraries_use():
    plain_cpu = {
        "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", [])),
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2,-AVX512F",
        "OPENBLAS_CORETYPE": "Nehalem",
    }
    assert_pinned_bytes_under(plain_cpu, PRESETS)


def test_the_bytes_do_not_depend_on_the_cpu_that_kernels_are_compiled_for():
    """Only fastmath lets LLVM round differently. Compiling again is slow, so one task of long sums stands for all."""
    modules = [module for name, module in sys.modules.items() if name.startswith("seqbench_generators.")]
    kernels = [value for module in modules for value in vars(module).values() if is_jitted(value)]
    assert len(kernels) > len(VERSIONS)
    assert [kernel for kernel in kernels if kernel.targetoptions.get("fastmath")] == []
    assert_pinned_bytes_under({"NUMBA_CPU_NAME": "generic"}, ["solve/mini 1"])


@pytest.mark.parametrize("name", MINIS)
@settings(max_examples=8)
@given(start=st.integers(0, 2**62), order=st.permutations(range(6)), seed=st.integers(0, 2**63 - 1))
def test_a_row_does_not_depend_on_what_it_is_made_with(name, start, order, seed):
    task = load(name)
    together = task.batch("train", start, 6, seed)
    shuffled = task.take("train", start + np.array(order), seed)
    with ThreadPoolExecutor(2) as pool:
        alone = list(pool.map(lambda row: task.batch("train", start + row, 1, seed), order))
    for column in (0, 1):
        np.testing.assert_array_equal(shuffled[column], together[column][order])
        np.testing.assert_array_equal(np.concatenate([row[column] for row in alone]), together[column][order])


@pytest.mark.parametrize("name", MINIS)
def test_splits_and_seeds_share_no_row(name):
    task = load(name)
    streams = [task.batch(split, 0, 40, seed)[0] for split in ("train", "validation", "test") for seed in (0, 1)]
    assert len({row.tobytes() for row in np.concatenate(streams)}) == 240


@pytest.mark.parametrize("name", MINIS)
def test_the_floor_is_what_a_predictor_without_the_input_scores(name):
    task = load(name)
    if task.metric == "macro_f1":
        inputs, targets = task.batch("test", 0, 200)
        tally = task.scoring(task)
        tally.add(inputs, targets, np.zeros_like(targets))
        assert tally.metrics()["macro_f1"] < task.floor() < 0.45
        return
    fit, (inputs, targets) = task.batch("train", 0, 4000)[1], task.batch("test", 0, 4000)
    if task.metric == "r2":
        guess = fit.mean(0)
    else:
        guess = np.array([np.bincount(column[column >= 0], minlength=1).argmax() for column in fit.T])
    tally = task.scoring(task)
    tally.add(inputs, targets, np.broadcast_to(guess, targets.shape))
    assert tally.metrics()[task.metric] == pytest.approx(task.floor(), abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("dev", 0, 1), "unknown split"),
        (("train", -1, 1), "start=-1"),
        (("train", 0, -1), "count=-1"),
        (("train", 0, 1, -1), "seed=-1"),
    ],
)
def test_a_bad_range_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        get_task("mqar").batch(*arguments)
