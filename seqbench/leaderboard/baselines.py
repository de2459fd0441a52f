"""The baselines' scores, which ship with the package so that a user can compare without the repository."""

from collections.abc import Iterator
from pathlib import Path

from seqbench.core.files import read_json
from seqbench.experiments.suites import full_suite
from seqbench.leaderboard.scoring import TaskScores, ranks, standing
from seqbench.report.abilities import HEADLINE
from seqbench.report.comparison import Baselines, Climbs, Layer
from seqbench.report.tables import Cell, Table
from seqbench.runs.verdict import Verdict

PATH = Path(__file__).with_suffix(".json")
"""By suite, baseline and task: each seed's test score. `python -m seqbench.leaderboard.refresh` writes it."""
LADDERS_PATH = PATH.with_name("ladder_baselines.json")
"""By suite, baseline and ladder: its runs at the `best` rate, and at the `middle` one."""

_YOURS = "this run"


def ladder_baselines(suite: str) -> Baselines:
    """A quick look has had no choice of rate, so neither have the baselines that it is held against."""
    stored = read_json(LADDERS_PATH).get(full_suite(suite), {})

    def at(rate: str) -> dict[str, Layer]:
        return {name: {key: Climbs(**runs[rate]) for key, runs in ladders.items()} for name, ladders in stored.items()}

    return Baselines(at("best"), at("best" if suite == full_suite(suite) else "middle"))


def among_baselines(verdict: Verdict) -> Iterator[tuple[str, Table]]:
    suite = full_suite(verdict.suite)
    stored = read_json(PATH).get(suite)
    if not stored:
        return
    own = {task.task.partition("/")[0]: TaskScores(task.group, task.floor, task.scores) for task in verdict.tasks}
    theirs = {name: {key: own[key]._replace(seeds=scores[key]) for key in own} for name, scores in stored.items()}

    shown = [name for name in HEADLINE if name in theirs]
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
