import json
import random
import re
from html import unescape
from itertools import combinations
from pathlib import Path

import pytest

from seqbench.leaderboard.board import agrees, boards
from seqbench.leaderboard.site import write_site
from seqbench.leaderboard.svg import Plot
from seqbench.records.shipped import shipped_entries
from seqbench.report import words
from seqbench.report.baselines import rivals_of
from seqbench.report.compare import Comparison
from seqbench.report.points import Point, undominated
from seqbench.report.table import Model, Score, Seed, Task


def test_the_board_the_site_a_comparison_and_a_verdict_give_one_answer(cli):
    board = boards(list(shipped_entries("ladder-v1").values()))[0]
    write_site([board], Path("site"), overwrite=False)
    pairs = json.loads(unescape(re.search("data-pairs='(.*?)'", Path("site/superseded.html").read_text("utf-8"))[1]))
    names, every = [row.name for row in board.rows], [score for row in board.rows for score in row.scores.values()]
    lines = {
        "overall" if line[0] == "score" else line[0]: at
        for at, line in enumerate(pairs["lines"][0])
        if line[1] == "score"
    }
    seen = set()
    for place, row in list(enumerate(board.rows))[::4]:
        assert row.overall.mean == pytest.approx(row.entry.submission.score)
        cells = Comparison(every, row.name, groups=True)
        theirs = {(cell.model.name, cell.task.name): cells.outcome(cell) for cell in cells.cells}
        ranks = [theirs[name, "overall"] for name in names]
        assert board.ranks(row) == (1 + ranks.count("ahead"), len(names) - ranks.count("behind"))
        for (name, ability), outcome in theirs.items():
            assert outcome is None or outcome[0] == pairs["outcomes"][names.index(name)][place][lines[ability]]
        own = list(row.scores.values())
        for ability in words.judged(own, rivals_of(own), {}):
            for match in ability.matches:
                seen.add(outcome := match.gap.outcome())
                assert outcome[0] == pairs["outcomes"][place][names.index(match.rival.model.name)][lines[ability.name]]
    assert seen == {"ahead", "behind", "tied", "undecided"}


def test_a_task_that_is_too_long_for_ess_is_left_out_of_every_entry_s_mean():
    board = next(board for board in boards(shipped_entries("classic-v1").values()) if board.suite.name == "classic-v1")
    for row in board.rows:
        found = [score.measured("ess") for key, score in row.scores.items() if key != "pathfinder"]
        assert row.ess == pytest.approx(sum(found) / 15), row.name
    assert any("leave out pathfinder" in note for note in board.notes)


def test_a_note_names_the_tasks_that_separate_little():
    """All but local attention solve cumsum, and solve's seeds are far apart. Recall runs from 0.23 to 1."""
    board = next(board for board in boards(shipped_entries("classic-v1").values()) if board.suite.name == "classic-v1")
    close = board.notes[0].partition("not told apart on ")[2]
    assert ("cumsum" in close, "solve," in close, "recall" in close) == (True, True, False)


def test_a_wide_spread_in_the_entry_buys_no_tolerance():
    rerun = Score(Model(""), Task("", ""), [Seed(0.5)] * 3)
    assert agrees(rerun.with_scores([0.51] * 3), rerun)
    assert not agrees(rerun.with_scores([0.1, 0.6, 1.0]), rerun)


def dot(name, state, score):
    return Point("", name, "state", state, "score", score)


def test_entries_crowded_at_one_state_all_get_a_name_and_none_overlap():
    crowd = [dot(f"a-long-name-{place}", 1237, 0.82 - place / 150) for place in range(24)]
    labels = Plot([*crowd, dot("none", 128, 0.2), dot("attention", 17000, 0.83)], [100, 10**5], 720, 460).labels()
    assert None not in labels.values()
    assert all(abs(a.y - b.y) >= 11 for a, b in combinations(map(labels.get, crowd), 2) if a.anchor == b.anchor)


@pytest.mark.parametrize("seed", range(20))
def test_the_frontier_is_what_no_other_point_beats(seed):
    draw = random.Random(seed)
    points = [dot(str(n), draw.randrange(5), draw.randrange(6) / 5) for n in range(12)]
    unbeaten = {p for p in points if not any(q.x <= p.x and q.y >= p.y and q.at != p.at for q in points)}
    assert set(undominated(points)) == unbeaten
