"""The risk and the power of looking repeatedly, in simulation. `pytest -s` prints the figures of the docs."""

import itertools

import numpy as np
import pytest

from seqbench.comparing.looks import LOOKS, interval, look
from seqbench.report.baselines import CONTROL, baselines
from seqbench.report.table import Model, Score, Task, abilities

BLANK = Score(Model(""), Task("", ""), [])


@pytest.fixture(scope="module")
def board():
    """[layer, ability, seed]"""
    layers = (scores for name, scores in baselines("ladder-v2").items() if name != CONTROL)
    return np.array([[ability.counted for ability in abilities(scores.values()).values()] for scores in layers])


def simulate(gap, spreads, count, stalls=0.0):
    """The outcomes, whether each interval holds the gap, and the seeds of each."""
    random = np.random.default_rng(0)
    seeds = random.normal(size=(count, 2, LOOKS[-1])) * random.choice(spreads, (count, 1, 1))
    seeds += [[gap], [0]] - 0.2 * (random.random(seeds.shape) < stalls)
    found = look(range(count), lambda k, n: tuple(BLANK.with_scores(side[:n].tolist()) for side in seeds[k])).values()
    ends = list(map(interval, found))
    outcomes = np.array([each.outcome() for each in ends])
    return outcomes, np.mean([each.low <= gap <= each.high for each in ends]), np.mean([len(a.seeds) for a, _ in found])


@pytest.mark.parametrize(("spread", "stalls"), [(0.01, 0), (0.04, 0), (0.1, 0), (0.02, 0.1)])
def test_equal_layers_are_seldom_told_apart(spread, stalls):
    outcomes, held, _ = simulate(0.0, [spread], 3000, stalls)
    print(f"spread {spread}, stalls {stalls}: {np.isin(outcomes, ['ahead', 'behind']).mean():.3f} false, {held:.3f}")
    assert np.isin(outcomes, ["ahead", "behind"]).mean() <= 0.05
    assert held >= 0.95


def test_a_gap_of_a_twentieth_is_found_at_the_board_s_noise(board):
    spreads = board.std(-1, ddof=1).ravel()
    for name, some in (("root mean square", [np.sqrt(np.mean(spreads**2))]), ("each cell's", spreads)):
        outcomes, held, seeds = simulate(0.05, some, 1500)
        print(f"{name} spread {np.mean(some):.3f}: {(outcomes == 'ahead').mean():.3f} found, with {seeds:.1f} seeds")
        assert (outcomes == "ahead").mean() >= 0.8
        assert held >= 0.94


def test_two_layers_have_unrelated_luck_on_one_seed(board):
    luck = (board - board.mean(-1, keepdims=True)).reshape(len(board), -1)
    correlation = np.mean([np.corrcoef(a, b)[0, 1] for a, b in itertools.combinations(luck, 2)])
    print(f"a correlation of {correlation:.2f}")
    assert abs(correlation) < 0.15


def test_only_what_is_undecided_is_asked_again():
    asked = []

    def scores(gap, seeds):
        asked.append((gap, seeds))
        noise = np.resize([0.02, 0.0, -0.02], seeds)
        return None if gap is None else (BLANK.with_scores(gap + noise), BLANK.with_scores(noise))

    found = look([0.5, 0.06, None, 0.0], scores)
    assert {gap: interval(pair).outcome() for gap, pair in found.items()} == {0.5: "ahead", 0.06: "ahead", 0.0: "tied"}
    assert asked == [(0.5, 3), (0.06, 3), (None, 3), (0.0, 3), (0.06, 6), (0.0, 6), (0.0, 12)]
