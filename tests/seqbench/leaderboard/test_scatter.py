from itertools import combinations
from types import SimpleNamespace

from seqbench.leaderboard.scatter import scatter


def test_crowded_entries_all_get_a_name_and_keep_their_order():
    scores = {"gated-deltanet": 0.739, "gla": 0.727, "deltanet": 0.722, "la": 0.711, "wla": 0.688, "mamba2": 0.607}
    rows = [SimpleNamespace(name=k, total_tss=3000, standing=SimpleNamespace(score=v)) for k, v in scores.items()]
    labels = [dot.label for dot in scatter(rows).dots]
    assert None not in labels
    assert all(lower.y - upper.y >= 11 for upper, lower in combinations(labels, 2) if upper.anchor == lower.anchor)


def test_an_entry_without_a_dot_is_named_with_the_reason():
    scored = SimpleNamespace(score=0.5)
    rows = [("drawn", 0, scored), ("gru", None, scored), ("partial", 10, None)]
    plot = scatter([SimpleNamespace(name=name, total_tss=tss, standing=standing) for name, tss, standing in rows])
    assert [dot.row.name for dot in plot.dots] == ["drawn"]
    assert [(name, reason.split()[-1]) for name, reason in plot.missing] == [("gru", "TSS"), ("partial", "tasks")]
