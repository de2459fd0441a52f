import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from seqbench.studies.evidence import (
    Interval,
    advantage,
    bootstrap,
    both,
    gap,
    over_seeds,
    partial_correlation,
    share,
    spearman,
)
from seqbench.studies.evidence import given as premised


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=30))
@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_spearman_is_scipy_s(pairs):
    x, y = np.array(pairs).T
    assert spearman(x, y) == pytest.approx(scipy.stats.spearmanr(x, y).statistic, nan_ok=True, abs=1e-12)


def test_the_bootstrap_of_a_mean_is_near_the_normal_interval():
    data = np.random.default_rng(0).normal(size=400)
    wanted = data.mean() + np.array([0, -1.96, 1.96]) * data.std() / 20
    assert bootstrap(data) == pytest.approx(wanted, abs=0.01)


def test_a_verdict_needs_the_whole_interval():
    assert [Interval(2, 1, 3).above(bar) for bar in (0, 2, 3)] == ["held", "cannot be told", "did not hold"]
    assert [Interval(2, 1, 3).below(bar) for bar in (1, 2, 4)] == ["did not hold", "cannot be told", "held"]
    assert gap([0.5, 0.9], [0.1, 0.6]).above(0) == bootstrap([1, 1, 1]).above(0) == "cannot be told"
    assert [both("held", other) for other in ("held", "cannot be told")] == ["held", "cannot be told"]
    assert both("cannot be told", "did not hold") == "did not hold"


@pytest.mark.parametrize("seed", range(5))
def test_the_intervals_over_seeds_are_student_s_and_welch_s(seed):
    random = np.random.default_rng(seed)
    first, second = (random.normal(size=count, scale=count).tolist() for count in random.integers(2, 9, 2))
    assert over_seeds(first)[1:] == pytest.approx(scipy.stats.ttest_1samp(first, 0).confidence_interval())
    welch = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert gap(first, second) == pytest.approx((np.mean(first) - np.mean(second), *welch))


def test_a_share_of_seeds_needs_six_alike_to_pass_a_half():
    assert share([True] * 6) == pytest.approx((1, 0.025 ** (1 / 6), 1))
    assert [share([True] * count).above(0.5) for count in (5, 6)] == ["cannot be told", "held"]


def test_one_seed_decides_nothing():
    assert (str(over_seeds([0.99])), over_seeds([0.99]).above(0)) == ("0.99 [no interval]", "cannot be told")
    assert gap([1.0], [0.0, 0.0]).above(0) == gap([], [0.0, 0.0]).above(0) == "cannot be told"
    assert over_seeds([1.0, 1.0]) == (1, 1, 1)
    assert [premised(premise, "did not hold") for premise in ("held", "did not hold")] == [
        "did not hold",
        "cannot be told",
    ]


def test_a_partial_correlation_is_that_of_the_ranks_residuals():
    held, first, second = np.random.default_rng(0).normal(size=(3, 60))
    x, y = held + 0.4 * first, held + 0.4 * second
    rows = [{"x": a, "y": b, "held": c} for a, b, c in zip(x, y, held, strict=True)]
    ranks = scipy.stats.rankdata([x, y, held], axis=1)
    left = [own - np.polyval(np.polyfit(ranks[2], own, 1), ranks[2]) for own in ranks[:2]]
    found = partial_correlation(rows, "x", "y", "held")
    assert found.value == pytest.approx(np.corrcoef(left)[0, 1])
    assert (spearman(x, y) > 0.7, found.above(0)) == (True, "cannot be told")


def test_an_advantage_is_over_a_rival():
    y, first, second = np.random.default_rng(0).normal(size=(3, 40))
    rows = [
        {"y": a, "close": a + 0.1 * b, "loose": a + 2 * b, "noise": c} for a, b, c in zip(y, first, second, strict=True)
    ]
    assert advantage(rows, "close", "loose", "y").above(0) == "held"
    assert advantage(rows, "noise", "close", "y").above(0) == "did not hold"
    mirrored = [row | {"opposite": -row["close"]} for row in rows]
    assert advantage(mirrored, "close", "opposite", "y").value > 1.9
