"""A user's verdict beside the baselines' entries."""

from collections.abc import Iterator

from seqbench.leaderboard.rows import climbs_of
from seqbench.leaderboard.scoring import TaskScores, ranks, standing
from seqbench.records.shipped import shipped_entries
from seqbench.records.verdict import Verdict
from seqbench.report.comparison import HEADLINE, Baselines, Layer
from seqbench.report.tables import Cell, Table
from seqbench.runner.suites import full_suite, load_suite

_YOURS = "this run"


def ladder_baselines(suite: str) -> Baselines:
    """A quick suite runs at one fixed rate, so it is compared with the baselines' runs at that rate."""
    entries = shipped_entries(full_suite(suite))

    def at(rates: dict[str, float]) -> dict[str, Layer]:
        return {name: {k: climbs_of(one, k, rates.get(k)) for k in one.tasks} for name, one in entries.items()}

    if suite == full_suite(suite):
        return Baselines(at({}), at({}))
    quick = load_suite(suite)
    return Baselines(at({}), at({task.key: quick.middle_rate(task) for task in quick.tasks}))


def among_baselines(verdict: Verdict) -> Iterator[tuple[str, Table]]:
    suite = full_suite(verdict.suite)
    if not (entries := shipped_entries(suite)):
        return
    own = {task.task.partition("/")[0]: TaskScores(task.group, task.floor, task.scores) for task in verdict.tasks}
    theirs = {
        name: {key: own[key]._replace(seeds=[run.score for run in entry.chosen(key)]) for key in own}
        for name, entry in entries.items()
    }

    shown = [name for name in HEADLINE if name in theirs]
    rows: list[list[Cell]] = []
    for key, task in own.items():
        best = max(theirs, key=lambda name: theirs[name][key].mean)
        rows.append([key, task.mean, *(theirs[name][key].mean for name in shown), theirs[best][key].mean, best])
    failed = ", ".join(key for key, task in own.items() if None in task.seeds)
    failed = failed and f" (a run failed on {failed}, and counts as the floor)"
    yield f"Beside the baselines of {suite}, by task{failed}", Table(["task", _YOURS, *shown, "best", "by"], rows)

    standings = {name: standing(tasks.values()) for name, tasks in (theirs | {_YOURS: own}).items()}
    order = ranks(standings)
    rows = [
        [rank if verdict.ranked else None, name, *standings[name][:2], *standings[name].groups.values()]
        for name, rank in order.items()
    ]
    caveat = "" if verdict.ranked else ", on these tasks (unranked)"
    header = ["rank", "model", "score", "spread", *standings[_YOURS].groups]
    yield f"Overall, from the floor at 0 to 1{caveat}{failed}", Table(header, rows)
