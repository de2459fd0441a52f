import copy

import pytest
from scipy import stats

from seqbench.leaderboard.board import boards
from seqbench.leaderboard.predictions import judge, tally
from seqbench.records.shipped import shipped_entries


def comparisons(*entries):
    return {each.text: each for claim in judge(boards(entries)) for each in claim.comparisons}


def test_the_evidence_is_the_entry_s_own_and_a_failed_run_counts_as_nothing():
    negative, attention = (
        copy.deepcopy(shipped_entries("ladder-v2")[name]) for name in ("deltanet-negative", "attention")
    )
    first, *others = negative.chosen("parity")
    first.rungs, first.score = [], None
    found = comparisons(negative, attention, block := shipped_entries("ladder-v2")["gla-block"])
    assert found["deltanet-negative at 128 steps"].found.value == pytest.approx(sum(r.rungs[-1] for r in others) / 3)
    sides = ([run.score for run in entry.chosen("recall")] for entry in (attention, block))
    welch = stats.ttest_ind(*sides, equal_var=False).confidence_interval()
    assert found["attention − gla-block"].found[1:] == pytest.approx(tuple(welch), abs=0.005)
    assert (found["attention − gla-block"].status, found["attention − retnet"].status) == ("held", "undecided")


def test_without_entries_nothing_is_decided():
    assert [claim.status for claim in judge(boards([]))] == ["undecided"] * 5


def with_a_stalled_seed(name):
    entry = copy.deepcopy(shipped_entries("ladder-v2")[name])
    entry.chosen("recall")[-1].score = 0.1
    return entry


def test_an_undecided_comparison_has_its_command():
    found = comparisons(shipped_entries("ladder-v2")["attention"], with_a_stalled_seed("gla-block"))
    assert "--model gla-block --suite ladder-v2 --only recall --seeds" in found["attention − gla-block"].to_decide
    assert found["attention at 128 steps"].to_decide == ""


def test_further_seeds_decide_a_prediction():
    found = boards([shipped_entries("ladder-v2")["attention"], with_a_stalled_seed("gla-block")])
    stalling = next(row for row in found[0].rows if row.name == "gla-block").scores["recall"]
    more = stalling.with_scores(stalling.scores * 4)._replace(model=stalling.model._replace(entry=None, folder="more"))
    outcomes = [{c.text: c.outcome for c in judge(found, runs)[0].comparisons} for runs in ([], [more])]
    assert [each["attention − gla-block"] for each in outcomes] == ["undecided", "ahead"]


def test_the_headline_counts_the_published_orders():
    entries = [copy.deepcopy(shipped_entries("ladder-v2")[name]) for name in ("attention", "gla-block", "mamba2-block")]
    for run in entries[-1].chosen("recall"):
        run.score = 1.0
    said = tally(judge(boards(entries)))
    assert said.endswith(
        "15 orders of two layers at recall. The board reproduces 1 of them, contradicts 1 and leaves 13 undecided."
    )
