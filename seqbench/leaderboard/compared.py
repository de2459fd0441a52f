"""The board's entries as scores for a comparison: those that the user names, and the baselines that ship."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, fold
from seqbench.leaderboard.rows import Rungs, climbs_of, finished_tasks
from seqbench.leaderboard.validate import Reader
from seqbench.records.entry import SUBMISSION_NAME, SUBMISSIONS, Entry
from seqbench.records.shipped import shipped_entries
from seqbench.records.spec import TaskSpec
from seqbench.records.verdict import LadderVerdict, mean
from seqbench.report.collect import grouped
from seqbench.report.scores import Column, Score, budget_of
from seqbench.runner.suites import SuiteTask, full_suite, is_frontier, load_suite, suite_names
from seqbench.tasks.ladders import Ladder
from seqbench_baselines.config import BackboneConfig


def _column(entry: Entry, task: SuiteTask) -> Column:
    return Column(entry.tasks[task.key].fingerprint, task.key if task.variant else "")


def _score(entry: Entry, task: SuiteTask, rate: float | None = None) -> Score:
    record, runs, what = entry.tasks[task.key], entry.chosen(task.key, rate), task.load()
    climbs, scored = climbs_of(entry, task.key, rate), [run for run in runs if run.status == "ok"]
    top, ladder = what.top if isinstance(what, Ladder) else what, None
    if isinstance(what, Ladder):
        ladder = LadderVerdict(**Rungs.of(what)._asdict(), scores=climbs.scores, size=climbs.size)
    lengths = {int(length) for run in runs for length in run.score_at_length}
    by_length = {length: [run.score_at_length.get(str(length)) for run in runs] for length in lengths}
    return Score(
        name=entry.submission.name,
        options={},
        column=_column(entry, task),
        task=task.label,
        task_params=top.params,
        metric="area" if ladder else top.metric,
        floor=0.0 if ladder else top.floor(),
        seeds=climbs.areas,
        lr=runs[0].lr,
        size=climbs.size,
        budget=budget_of(BackboneConfig().model_dump() | record.backbone, record.train),
        ess=mean(run.ess for run in scored),
        tss=mean(run.tss for run in scored),
        ladder=ladder,
        by_length=by_length | {top.length: climbs.areas} if lengths else {},
        suite=entry.submission.suite,
        group=task.group,
        one_rate=rate is not None,
        spec=TaskSpec.of(top),
    )


def _tasks(entry: Entry) -> list[SuiteTask]:
    return [task for task in load_suite(entry.submission.suite).tasks if task.key in finished_tasks(entry)]


def holds_entries(path: Path) -> bool:
    """Whether `path` is an entry, a suite's folder of entries, or a whole board."""
    names = (path.name, path.resolve().parent.name)
    return (
        SUBMISSION_NAME in names
        or SUBMISSIONS in names
        or any((path / n).exists() for n in (SUBMISSION_NAME, SUBMISSIONS))
    )


def entry_scores(paths: Sequence[Path]) -> Iterator[list[Score]]:
    """The scores of each entry. Entries are validated first, and none of their code runs."""
    if paths:
        reader = Reader()
        entries = {entry.folder.resolve(): entry for path in paths for entry in reader.under(path)}
        reader.require_sound()
        yield from ([_score(entry, task) for task in _tasks(entry)] for entry in entries.values() if _tasks(entry))


def baseline_scores(names: str, own: Sequence[Score], at_all_sizes: bool = False) -> list[Score]:
    """The shipped baselines with these names, on the tasks of `own`. For a quick suite, at its one rate."""
    wanted = {
        column: max(same, key=lambda s: len(s.seeds)) for column, same in grouped(own, lambda s: s.column).items()
    }
    fingerprints = {column.fingerprint for column in wanted} if at_all_sizes else set()
    used = {full_suite(score.suite) for score in own if score.suite}
    places: dict[str, dict[Column, tuple[Entry, SuiteTask]]] = {}
    for suite in sorted(suite_names(), key=lambda name: name not in used):
        for name, entry in shipped_entries(suite).items():
            found = places.setdefault(name, {})
            for task in _tasks(entry):
                column = _column(entry, task)
                if column in wanted or (is_frontier(suite) and column.fingerprint in fingerprints):
                    found.setdefault(column, (entry, task))
    for found in places.values() if at_all_sizes else ():
        for sized in [column for column in found if column.variant]:
            found.pop(Column(sized.fingerprint), None)  # It is one of the sizes.
    able = [name for name, found in places.items() if found]
    asked = able if fold(names) == "all" else [choose(n, places, "baseline") for n in names.split(",") if n.strip()]
    if lacking := [name for name in asked or ["any baseline"] if name not in able]:
        others = f"These have: {', '.join(able)}" if able else "Train it on them yourself, and name its folder too"
        raise BadInput(f"the board has no runs of {lacking[0]} on these tasks. {others}")

    def rate(column: Column, entry: Entry) -> float | None:
        score = wanted.get(column)
        is_quick = score and score.suite != entry.submission.suite == full_suite(score.suite or "")
        return score.lr if score and is_quick else None

    return [_score(e, task, rate(c, e)) for name in dict.fromkeys(asked) for c, (e, task) in places[name].items()]
