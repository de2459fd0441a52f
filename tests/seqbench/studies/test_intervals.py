import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from seqbench.report.stats import bootstrap, difference, over_seeds, share, spearman


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=3, max_size=30))
@pytest.mark.filterwarnings("ignore:An input array is constant")
def test_spearman_is_scipy_s(pairs):
    x, y = np.array(pairs).T
    assert spearman(x, y) == pytest.approx(scipy.stats.spearmanr(x, y).statistic, nan_ok=True, abs=1e-12)


def test_the_bootstrap_of_a_mean_is_near_the_normal_interval():
    data = np.random.default_rng(0).normal(size=400)
    wanted = data.mean() + np.array([0, -1.96, 1.96]) * data.std() / 20
    assert bootstrap(data) == pytest.approx(wanted, abs=0.01)


@pytest.mark.parametrize("seed", range(5))
def test_the_intervals_over_seeds_are_student_s_and_welch_s(seed):
    random = np.random.default_rng(seed)
    first, second = (random.normal(size=count, scale=count).tolist() for count in random.integers(2, 9, 2))
    assert over_seeds(first)[1:] == pytest.approx(scipy.stats.ttest_1samp(first, 0).confidence_interval())
    welch = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert difference(first, second) == pytest.approx((np.mean(first) - np.mean(second), *welch))


def test_a_share_of_seeds_needs_six_alike_to_pass_a_half():
    assert share([True] * 6) == pytest.approx((1, 0.025 ** (1 / 6), 1))
    assert [share([True] * count).outcome(0.5, tie=0) for count in (5, 6)] == ["undecided", "ahead"]


def test_one_seed_or_three_units_decide_nothing():
    assert str(over_seeds([0.99])) == "0.99 [no interval]"
    found = [over_seeds([0.99]), difference([1.0], [0.0, 0.0]), difference([], [0.0, 0.0]), bootstrap([1, 1, 1])]
    assert {interval.outcome() for interval in found} == {"undecided"}
