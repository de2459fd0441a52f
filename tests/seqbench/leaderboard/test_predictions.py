import numpy as np
import pytest
from scipy import stats

from seqbench.leaderboard.clauses import Clause, Evidence, Interval, leads, ranks_like, solves
from seqbench.leaderboard.predictions import Prediction, judge
from seqbench.leaderboard.rows import boards
from seqbench.leaderboard.validate import Reader
from seqbench.records.shipped import shipped_entries


@pytest.mark.parametrize("seed", range(5))
def test_the_figures_are_scipy_s(seed):
    layers = np.random.default_rng(seed).random((6, 3)).tolist()
    welch = stats.ttest_ind(*layers[:2], equal_var=False).confidence_interval()
    assert leads("", *layers[:2]).found[1:] == pytest.approx(tuple(welch))
    assert solves("", layers[0]).found[1:] == pytest.approx(
        tuple(stats.ttest_1samp(layers[0], 0).confidence_interval())
    )
    published = [3, 1, 4, 15, 9, 2]
    found = ranks_like("", layers, published, 0.8).found
    assert found.value == pytest.approx(stats.spearmanr(np.mean(layers, 1), published).statistic)
    assert -1 <= found.low < found.high <= 1


@pytest.mark.parametrize(
    ("clause", "outcome"),
    [
        (solves("", [1, 1, 1]), "holds"),
        (solves("", [1, 1, 1], predicted=False), "fails"),
        (solves("", [0.5, 0.51, 0.5], predicted=False), "holds"),
        (solves("", [1, 1, 0.8]), "undecided"),
        (solves("", [0.901] * 3), "undecided"),
        (solves("", None), "not run"),
        (leads("", [1, 1, 1], [1, 1, 1]), "undecided"),
        (leads("", [1, 1, 1], [1, 1, 1], by=-0.02), "holds"),
        (leads("", [0.9, 0.9, 0.9], [0.8, 0.8, 0.8], by=0.2), "fails"),
        (leads("", [1, 1, 1], None), "not run"),
        (ranks_like("", [[0.1] * 3, [0.5] * 3, [0.9] * 3], [1, 2, 3], 0.8), "holds"),
        (ranks_like("", [[0.1] * 3, [0.5] * 3, [0.9] * 3], [2, 1, 3], 0.8), "fails"),
        (ranks_like("", [[0.5] * 3, [0.5] * 3, [0.9] * 3], [1, 2, 3], 0.8), "undecided"),
        (ranks_like("", [[0.5] * 3, None, [0.9] * 3], [1, 2, 3], 0.8), "not run"),
    ],
)
def test_a_clause_needs_its_whole_interval(clause, outcome):
    assert clause.outcome == outcome


def test_a_prediction_needs_every_clause():
    holds, unsure, fails = (Clause("", Interval(value, value - 1, value + 1)) for value in (2, 0, -2))
    mixtures = [[holds, holds], [holds, unsure], [holds, Clause("", None)], [Clause("", None), unsure, fails]]
    assert [Prediction("", clauses).outcome for clauses in mixtures] == ["holds", "undecided", "not run", "fails"]


def test_the_evidence_is_the_entry_s_own_and_a_failed_run_counts_as_nothing():
    entry = shipped_entries("ladder-v1")["dlr"]
    first, *others = entry.chosen("shift")
    first.rungs, first.score = [], None
    found = boards(Reader(), [entry])
    assert Evidence(found).rung("dlr", "shift", 256) == [0, *(run.rungs[-1] for run in others)]
    assert Evidence(found).area("dlr", "shift", "mips")[0] == entry.chosen("mips")[0].score / 2
    assert [prediction.outcome for prediction in judge(boards(Reader(), []))] == ["not run"] * 8
