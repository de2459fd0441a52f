import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from seqbench import get_task
from seqbench_generators.registry import TASKS
from seqbench_generators.tasks.sort import _stable_order
from tests.generators.solvers import assert_solved

ATOMIC = [name for name, task in TASKS.items() if task.scoring.metric == "r2"]


@pytest.mark.parametrize("name", ATOMIC)
@given(length=st.integers(2, 99), other=st.integers(1, 40))
@example(length=2, other=1)
def test_at_other_parameters(name, length, other):
    length = max(length, 3) if name in ("context-shift", "solve", "solve-fixed") else length
    extra = {"shifts": min(other, length), "selected": other, "dim": 1 if other % 2 else 4}
    task = get_task(
        name, seq_len=length, **{key: value for key, value in extra.items() if key in TASKS[name].model_fields}
    )
    inputs, targets = task.batch("validation", 0, 4)
    assert_solved(task, inputs, targets)
    angles = 2 * np.pi * np.arange(task.length) / task.length
    np.testing.assert_allclose(inputs[3, :, -2:], np.stack([np.cos(angles), np.sin(angles)], 1), atol=6e-8)


def test_noise_is_gaussian_over_its_peak():
    x = get_task("cumsum/paper").batch("train", 0, 8)[0][..., 0]
    assert (np.abs(x).max(1) == 1).all()
    assert stats.kstest((x / x.std(1, keepdims=True)).ravel(), "norm").pvalue > 0.001


@pytest.mark.parametrize(("name", "part"), [("select", np.s_[..., 1]), ("solve", np.s_[:, :3, 0])])
def test_what_is_fixed_is_the_same_in_every_row_split_and_seed(name, part):
    def distinct(task):
        rows = np.concatenate([task.batch("train", 0, 5, seed=0)[0], task.batch("test", 9, 5, seed=4)[0]])
        return len(np.unique(rows[part], axis=0))

    assert distinct(get_task(f"{name}-fixed")) == 1
    assert distinct(get_task(name)) == 10


def test_solve_draws_uniformly_from_the_orthonormal_matrices():
    inputs, targets = get_task("solve", seq_len=15).batch("train", 0, 4000)
    a = inputs[:, :12, 0].reshape(-1, 3, 4)[..., :3].astype(np.float64)
    np.testing.assert_allclose(a @ a.mT, np.broadcast_to(np.eye(3), a.shape), atol=3e-7)
    assert abs(np.linalg.det(a).mean()) < 0.05
    for coordinate in (
        a[:, 0, 0],
        a[:, 2, 2],
        a[:, 1, 2],
        targets[:, 0, 0],
    ):  # Uniform on a sphere in three dimensions.
        assert stats.kstest(coordinate, stats.uniform(-1, 2).cdf).pvalue > 0.001


def test_context_shift_takes_every_delay_but_the_last():
    inputs, _ = get_task("context-shift", seq_len=8).batch("train", 0, 500)
    assert set(np.round(np.arctan2(inputs[:, 1, 0], inputs[:, 0, 0]) * 4 / np.pi) % 8) == set(range(7))


def test_sort_breaks_ties_by_position():
    distances = np.random.default_rng(0).integers(0, 9, 200) / 4
    np.testing.assert_array_equal(_stable_order(distances), np.argsort(distances, kind="stable"))


def test_position_alone_explains_much_of_cummax():
    assert get_task("cummax/paper").floor() == pytest.approx(0.43, abs=0.04)
