"""A suite's entries as the rows of its table."""

import statistics
from collections import Counter
from typing import NamedTuple

from seqbench.leaderboard.scoring import Standing, TaskScores, agrees, ranks, standing
from seqbench.leaderboard.validate import Reader
from seqbench.records.entry import Entry, Reproduction
from seqbench.records.verdict import LadderVerdict, Size, mean
from seqbench.report.comparison import Climbs, failure
from seqbench.report.tables import Cell, Table, at_least
from seqbench.runner.suites import Suite, load_suite
from seqbench.tasks.ladders import Ladder, Level
from seqbench_baselines.registry import MIXERS

_FIRST = ("ladder-v1", "frontier-v1")
_EASILY_MISTAKEN = ("gla", "gla-s6", "s6", "mamba2", "deltanet", "gated-deltanet")


def climbs_of(entry: Entry, ladder: str, rate: float | None = None) -> Climbs:
    """At `rate`, or else at the rate that validation chose."""
    record, runs = entry.tasks[ladder], entry.chosen(ladder, rate)
    size = Size(parameters=record.parameters, **(record.state.model_dump() if record.state else {}))
    return Climbs(areas=[run.score for run in runs], scores=[run.rungs or None for run in runs], size=size)


def finished_tasks(entry: Entry) -> list[str]:
    """A task with a run that ran out of memory has no score."""
    return [key for key, task in entry.tasks.items() if all(run.status != "out-of-memory" for run in task.runs)]


class Row:
    def __init__(self, entry: Entry, scores: dict[str, TaskScores], has_ladders: bool) -> None:
        finished = finished_tasks(entry)
        whole = entry.submission.score is not None and len(finished) == len(scores)
        scores = {key: score for key, score in scores.items() if key in finished}
        self.entry, self.scores, self.name = entry, scores, entry.submission.name
        self.standing: Standing | None = standing(scores.values()) if whole else None
        self.rank: str | None = None
        self.ess, self.tss, total_tss = (
            mean(self.memory(task, key) for task in scores if self._finished(task))
            for key in ("ess", "tss", "total_tss")
        )
        # Sizes depend on the task, so a mean over only some tasks cannot stand beside the other rows'.
        measured = [entry.tasks[task].state for task in scores]
        state = mean(each.state if each else None for each in measured) if has_ladders else total_tss
        self.state = round(state) if state is not None and whole and all(map(self._finished, scores)) else None
        self.lower_bound = any(each.lower_bound for each in measured if each)
        self.state_cell = at_least(self.state, self.lower_bound)
        parameters = mean(task.parameters for task in entry.tasks.values())
        self.parameters = round(parameters) if parameters is not None and whole else None
        speeds = [task.speed for task in entry.tasks.values() if task.speed]
        alike = self.standing and len(speeds) == len(scores) and len({str(s.hardware) for s in speeds}) == 1
        self.hardware = str(speeds[0].hardware) if alike else None
        self.speed = round(statistics.geometric_mean(s.train_tokens_per_s for s in speeds)) if alike else None

    def _finished(self, task: str) -> bool:
        return any(score is not None for score in self.scores[task].seeds)

    def climbs(self, ladder: str) -> Climbs:
        return climbs_of(self.entry, ladder)

    def memory(self, task: str, key: str) -> float | None:
        return mean(getattr(run, key) for run in self.entry.chosen(task) if run.status == "ok")

    def at_longest(self) -> float | None:
        """The entry's score, from each task's longest test length, unless a finished run has no score there."""
        tasks = []
        for key, task in self.scores.items():
            lengths = [run.score_at_length for run in self.entry.chosen(key)]
            tasks.append(task._replace(seeds=[at[max(at, key=int)] if at else None for at in lengths]))
            if tasks[-1].seeds.count(None) > task.seeds.count(None):
                return None
        return standing(tasks).score if self.standing else None

    def disagreements(self, record: Reproduction) -> list[str]:
        claimed = {key: task for key, task in self.scores.items() if key in record.scores}
        return [key for key, task in claimed.items() if not agrees(task, task._replace(seeds=record.scores[key]))]

    @property
    def status(self) -> str:
        records = [record for record in self.entry.reproductions if self.entry.is_independent(record)]
        covered = len({task for record in records for task in record.scores})
        if any(map(self.disagreements, records)):
            return "disputed"
        part = f" on {covered} of {len(self.scores)} tasks" if covered < len(self.scores) else ""
        return f"reproduced{part}" if records else "self-reported"


class Rungs(NamedTuple):
    """The tested rungs of a ladder."""

    levels: list[Level]
    trained: list[bool]
    unit: str

    @classmethod
    def of(cls, ladder: Ladder) -> "Rungs":
        return cls([rung.level for rung in ladder.tested], [rung.trained for rung in ladder.tested], ladder.unit)


class Board(NamedTuple):
    """One suite. Suites, and so their versions, never share a table."""

    suite: Suite
    rows: list[Row]
    ladders: dict[str, Rungs]

    @property
    def groups(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for task in self.suite.tasks:
            found.setdefault(task.group, []).append(task.key)
        return found

    @property
    def state_name(self) -> str:
        """Only the entries of a suite of ladders hold the whole model's state."""
        return "state" if self.ladders else "total TSS"

    def failure(self, row: Row, key: str) -> str | None:
        climbs, rungs = row.climbs(key), self.ladders.get(key)
        ladder = LadderVerdict(**rungs._asdict(), scores=climbs.scores, size=climbs.size) if rungs else None
        return failure(climbs.areas, ladder)

    def failures(self, row: Row) -> str:
        return "; ".join(f"{key}: {text}" for key in row.scores if (text := self.failure(row, key)))

    @property
    def notes(self) -> list[str]:
        failed = [
            f"{row.name} had failures, which count as 0 ({text})." for row in self.rows if (text := self.failures(row))
        ]
        models = {mixer.name for row in self.rows for mixer in row.entry.submission.model.mixers if not mixer.file}
        return failed + [f"{name}: {MIXERS[name].summary}." for name in _EASILY_MISTAKEN if name in models]

    @property
    def hardware(self) -> list[str]:
        """The commonest first."""
        return [name for name, _ in Counter(row.hardware for row in self.rows if row.hardware).most_common()]

    def table(self, hardware: str | None) -> Table:
        """With the speeds that were measured on `hardware`."""
        longer = all("train.eval_lengths" in self.suite.settings(task) for task in self.suite.tasks)
        parts = [*self.groups, "at longest length"] if longer else self.groups
        header = ["rank", "entry", "score", "spread", "parameters", self.state_name, *parts]
        rows: list[list[Cell]] = []
        for row in self.rows:
            scores: list[Cell] = [None] * (2 + len(parts))
            if row.standing:
                scores = [*row.standing[:2], *row.standing.groups.values(), *([row.at_longest()] if longer else [])]
            cells = [row.rank or "unranked", row.name, *scores[:2], row.parameters, row.state_cell, *scores[2:]]
            rows.append([*cells, row.ess, row.tss, row.speed if row.hardware == hardware else None, row.status])
        return Table([*header, "ESS", "TSS", "tokens/s", "status"], rows)


def boards(reader: Reader, entries: list[Entry]) -> list[Board]:
    found = []
    for name in dict.fromkeys([*_FIRST, *reader.rules]):
        suite = load_suite(name)
        entered = (entry for entry in entries if entry.submission.suite == name)
        rows = {entry.submission.name: Row(entry, reader.scores(entry), suite.has_ladders) for entry in entered}
        order = ranks({key: row.standing for key, row in rows.items() if row.standing})
        for key, rank in order.items():
            rows[key].rank = rank
        loaded = {key: rules.what for key, rules in reader.rules[name].items() if suite.has_ladders}
        ladders = {key: Rungs.of(ladder) for key, ladder in loaded.items() if isinstance(ladder, Ladder)}
        found.append(Board(suite, [rows[key] for key in dict.fromkeys([*order, *rows])], ladders))
    return sorted(found, key=lambda board: (not board.rows, board.suite.name not in _FIRST, -len(board.suite.tasks)))
