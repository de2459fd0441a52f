import copy

import numpy as np
import pytest
from scipy import stats

from seqbench.leaderboard.board import boards
from seqbench.leaderboard.predictions import judge
from seqbench.records.shipped import shipped_entries


def comparisons(*entries):
    return {each.text: each for claim in judge(boards(entries)) for each in claim.comparisons}


def test_the_evidence_is_the_entry_s_own_and_a_failed_run_counts_as_nothing():
    dlr, attention = (copy.deepcopy(shipped_entries("ladder-v1")[name]) for name in ("dlr", "attention"))
    first, *others = dlr.chosen("shift")
    first.rungs, first.score = [], None
    found = comparisons(dlr, attention)
    assert found["dlr on shift at 256 steps"].found.value == pytest.approx(np.sum([r.rungs[-1] for r in others]) / 3)
    sides = ([run.score for run in entry.chosen("recall")] for entry in (attention, dlr))
    welch = stats.ttest_ind(*sides, equal_var=False).confidence_interval()
    assert found["attention − dlr"].found[1:] == pytest.approx(tuple(welch), abs=0.005)
    assert (found["attention − dlr"].status, found["attention − gla"].status) == ("held", "undecided")


def test_without_entries_nothing_is_decided():
    assert [claim.status for claim in judge(boards([]))] == ["undecided"] * 8


def test_each_undecided_comparison_of_scores_has_its_command():
    found = comparisons(
        *(
            entry
            for suite in ("ladder-v1", "frontier-v1", "ladder-extra-v1")
            for entry in shipped_entries(suite).values()
        )
    )
    assert all((each.outcome == "undecided") == each.to_decide.startswith("seqbench eval") for each in found.values())
    assert "--model gla-block --suite ladder-v1 --only recall --seeds" in found["attention − gla-block"].to_decide


def test_further_seeds_decide_a_prediction():
    found = boards([shipped_entries("ladder-v1")[name] for name in ("attention", "gla-block")])
    stalling = next(row for row in found[0].rows if row.name == "gla-block").scores["recall"]
    more = stalling.with_scores(stalling.scores * 4)._replace(model=stalling.model._replace(entry=None, folder="more"))
    outcomes = [{c.text: c.outcome for c in judge(found, runs)[0].comparisons} for runs in ([], [more])]
    assert [each["attention − gla-block"] for each in outcomes] == ["undecided", "ahead"]
