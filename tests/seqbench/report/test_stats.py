import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from seqbench.report.stats import (
    Claim,
    Comparison,
    Interval,
    Mean,
    bootstrap,
    difference,
    over_seeds,
    rank_correlation,
    share,
    spearman,
)


@pytest.mark.parametrize("seed", range(5))
def test_the_intervals_are_scipy_s(seed):
    rng = np.random.default_rng(seed)
    layers = [rng.random(rng.integers(2, 6)).tolist() for _ in range(6)]
    welch = stats.ttest_ind(*layers[:2], equal_var=False).confidence_interval()
    assert difference(*layers[:2])[1:] == pytest.approx(tuple(welch))
    assert over_seeds(layers[0])[1:] == pytest.approx(tuple(stats.ttest_1samp(layers[0], 0).confidence_interval()))
    published = [3, 1, 4, 15, 9, 2]
    found = rank_correlation([Mean.of(seeds) for seeds in layers], published)
    assert found.value == pytest.approx(stats.spearmanr([np.mean(seeds) for seeds in layers], published).statistic)
    assert -1 <= found.low < found.high <= 1


@pytest.mark.parametrize(
    ("low", "high", "outcome"),
    [
        (0.001, 0.2, "ahead"),
        (-0.2, -0.001, "behind"),
        (-0.03, 0.03, "tied"),
        (0.01, 0.02, "tied"),
        (-0.001, 0.031, "undecided"),
        (np.nan, np.nan, "undecided"),
    ],
)
def test_the_four_outcomes(low, high, outcome):
    assert Interval((low + high) / 2, low, high).outcome() == outcome


def test_seeds_that_agree_exactly_still_have_some_noise():
    assert difference([1.0] * 3, [0.999] * 3).outcome(tie=0) == "undecided"
    assert difference([0.9], [0.1, 0.1, 0.1]).outcome() == "undecided"


@pytest.mark.parametrize(
    ("spreads", "stalls", "most"), [((1, 1), 0, 0.05), ((3, 1), 0, 0.06), ((8, 1), 0, 0.06), ((1, 1), 0.3, 0.05)]
)
def test_equal_layers_are_seldom_told_apart(spreads, stalls, most):
    """Also where seeds stall. With three seeds, Welch's interval is only approximate if the spreads differ."""
    rng = np.random.default_rng(0)
    first, second = (rng.normal(0.8, 0.02 * s, (4000, 3)) - 0.5 * (rng.random((4000, 3)) < stalls) for s in spreads)
    outcomes = [difference(a, b).outcome() for a, b in zip(first.tolist(), second.tolist(), strict=True)]
    assert np.isin(outcomes, ["ahead", "behind"]).mean() <= most


def test_a_claim_needs_every_comparison_and_its_premises():
    held, unsure, failed = (Comparison("", Interval(value, value - 1, value + 1)) for value in (2, 0, -2))
    tied = Comparison("", Interval(0.01, 0.005, 0.015), tie=0.03)
    mixtures = [[held, held], [held, unsure], [held, Comparison("", Interval())], [unsure, failed], [held, tied]]
    assert [Claim("", each).status for each in mixtures] == ["held", "undecided", "undecided", "failed", "failed"]
    assert [Claim("", [failed], [premise]).status for premise in (held, failed)] == ["failed", "undecided"]
    assert failed._replace(predicted="behind").status == "held"


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=30))
@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_spearman_is_scipy_s(pairs):
    x, y = np.array(pairs).T
    assert spearman(x, y) == pytest.approx(stats.spearmanr(x, y).statistic, nan_ok=True, abs=1e-12)


def test_the_bootstrap_of_a_mean_is_near_the_normal_interval():
    data = np.random.default_rng(0).normal(size=400)
    wanted = data.mean() + np.array([0, -1.96, 1.96]) * data.std() / 20
    assert bootstrap(data) == pytest.approx(wanted, abs=0.01)


def test_a_share_of_seeds_needs_six_alike_to_pass_a_half():
    assert share([True] * 6) == pytest.approx((1, 0.025 ** (1 / 6), 1))
    assert [share([True] * count).outcome(0.5, tie=0) for count in (5, 6)] == ["undecided", "ahead"]


def test_one_seed_or_three_units_decide_nothing():
    assert str(over_seeds([0.99])) == "0.99 [no interval]"
    found = [over_seeds([0.99]), difference([1.0], [0.0, 0.0]), difference([], [0.0, 0.0]), bootstrap([1, 1, 1])]
    assert {interval.outcome() for interval in found} == {"undecided"}
