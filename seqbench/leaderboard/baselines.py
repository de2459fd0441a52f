"""The baselines' scores, which ship with the package so that a user can compare without the repository."""

from collections.abc import Iterator
from pathlib import Path

from seqbench.core.files import read_json
from seqbench.leaderboard.scoring import TaskScores, ranks, standing
from seqbench.report.tables import Cell, Table
from seqbench.runs.verdict import Verdict

PATH = Path(__file__).with_suffix(".json")
"""By suite, baseline and task: each seed's test score. `python -m seqbench.leaderboard.refresh` writes it."""

_HEADLINE, _YOURS = ("attention", "dlr", "gla"), "this run"


def among_baselines(verdict: Verdict) -> Iterator[tuple[str, Table]]:
    suite = "mini-v1" if verdict.suite == "quick" else verdict.suite
    stored = read_json(PATH).get(suite)
    if not stored:
        return
    own = {task.task.partition("/")[0]: TaskScores(task.group, task.floor, task.scores) for task in verdict.tasks}
    theirs = {name: {key: own[key]._replace(seeds=scores[key]) for key in own} for name, scores in stored.items()}

    shown = [name for name in _HEADLINE if name in theirs]
    rows: list[list[Cell]] = []
    for key, task in own.items():
        best = max(theirs, key=lambda name: theirs[name][key].mean)
        rows.append([key, task.mean, *(theirs[name][key].mean for name in shown), theirs[best][key].mean, best])
    yield f"Beside the baselines of {suite}, by task", Table(["task", _YOURS, *shown, "best", "by"], rows)

    standings = {name: standing(tasks.values()) for name, tasks in (theirs | {_YOURS: own}).items()}
    order = ranks(standings)
    rows = [
        [rank if verdict.ranked else None, name, *standings[name][:2], *standings[name].groups.values()]
        for name, rank in order.items()
    ]
    caveat = "" if verdict.ranked else ", on these tasks (unranked)"
    header = ["rank", "model", "score", "spread", *standings[_YOURS].groups]
    yield f"Overall, from the floor at 0 to 1{caveat}", Table(header, rows)
