"""An entry's figures, for the site's table of two entries side by side."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from seqbench.leaderboard.rows import Board, Row
from seqbench.leaderboard.scoring import TaskScores, standing
from seqbench.report.tables import number


class Figure(NamedTuple):
    label: str
    kind: Literal["score", "size", "task"]
    """Two sizes are compared by their ratio, and the others by their difference."""
    value: float | None
    text: str


def _score(label: str, kind: Literal["score", "task"], tasks: Sequence[TaskScores | None], more: str = "") -> Figure:
    known = [task for task in tasks if task]
    if len(known) < len(tasks):
        return Figure(label, kind, None, "-")
    score, spread, *_ = standing(known)
    return Figure(label, kind, round(score, 4), f"{number(score)} ± {number(spread)}\n{more}".strip())


def figures(board: Board) -> list[tuple[str, list[Figure]]]:
    """Each entry's name and figures. All have the same labels."""
    return [(row.name, list(_figures(board, row))) for row in board.rows]


def _figures(board: Board, row: Row) -> Iterator[Figure]:
    yield _score("score", "score", [row.scores.get(task.key) for task in board.suite.tasks])
    yield Figure("parameters", "size", row.parameters, number(row.parameters))
    yield Figure(board.state_name, "size", None if row.lower_bound else row.state, number(row.state_cell))
    yield Figure("ESS", "size", row.ess, number(row.ess))
    for group, keys in board.groups.items():
        yield _score(group, "score", [row.scores.get(key) for key in keys])
        for key in keys:
            ladder = board.ladders.get(key) if key in row.scores else None
            reach = f"{row.climbs(key).reach(ladder.levels).short()} {ladder.unit}" if ladder else ""
            failed = "\nfailed" if key in row.scores and board.failure(row, key) else ""
            yield _score(key, "task", [row.scores.get(key)], f"{reach}{failed}".strip())
