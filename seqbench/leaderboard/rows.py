"""A suite's entries as the rows of its table."""

import statistics
from collections import Counter
from typing import NamedTuple

from seqbench.experiments.suites import Suite, load_suite
from seqbench.leaderboard.schema import Entry, Reproduction
from seqbench.leaderboard.scoring import Standing, TaskScores, agrees, ranks, standing
from seqbench.leaderboard.validate import Reader
from seqbench.report.tables import Cell, Table
from seqbench.runs.verdict import mean

_FIRST = "ladder-v1"


class Row:
    def __init__(self, entry: Entry, scores: dict[str, TaskScores]) -> None:
        self.entry, self.scores, self.name = entry, scores, entry.submission.name
        self.standing: Standing | None = None if entry.submission.score is None else standing(scores.values())
        self.rank: str | None = None
        self.ess, self.tss, self.total_tss = (
            mean(self.state(task, key) for task in scores if self._finished(task))
            for key in ("ess", "tss", "total_tss")
        )
        parameters = mean(task.parameters for task in entry.tasks.values())
        self.parameters = None if parameters is None else round(parameters)
        speeds = [task.speed for task in entry.tasks.values() if task.speed]
        alike = self.standing and len(speeds) == len(scores) and len({str(s.hardware) for s in speeds}) == 1
        self.hardware = str(speeds[0].hardware) if alike else None
        self.speed = round(statistics.geometric_mean(s.train_tokens_per_s for s in speeds)) if alike else None

    def _finished(self, task: str) -> bool:
        return any(score is not None for score in self.scores[task].seeds)

    def state(self, task: str, key: str) -> float | None:
        return mean(getattr(run, key) for run in self.entry.chosen(task) if run.status == "ok")

    def at_longest(self) -> float | None:
        """The entry's score, from each task's longest test length in place of its training length."""

        def longest(task: str) -> TaskScores:
            seeds = [run.score_at_length for run in self.entry.chosen(task)]
            return self.scores[task]._replace(seeds=[at[max(at, key=int)] if at else None for at in seeds])

        return standing(map(longest, self.scores)).score if self.standing else None

    def disagreements(self, record: Reproduction) -> list[str]:
        claimed = self.scores
        return [k for k, seeds in record.scores.items() if not agrees(claimed[k], claimed[k]._replace(seeds=seeds))]

    @property
    def status(self) -> str:
        records = [record for record in self.entry.reproductions if self.entry.is_independent(record)]
        covered = len({task for record in records for task in record.scores})
        if any(map(self.disagreements, records)):
            return "disputed"
        part = f" on {covered} of {len(self.scores)} tasks" if covered < len(self.scores) else ""
        return f"reproduced{part}" if records else "self-reported"


class Board(NamedTuple):
    """One suite. Suites, and so their versions, never share a table."""

    suite: Suite
    rows: list[Row]

    @property
    def groups(self) -> list[str]:
        return list(dict.fromkeys(task.group for task in self.suite.tasks))

    @property
    def hardware(self) -> list[str]:
        """The commonest first."""
        return [name for name, _ in Counter(row.hardware for row in self.rows if row.hardware).most_common()]

    def table(self, hardware: str | None) -> Table:
        """With the speeds that were measured on `hardware`."""
        longer = all("train.eval_lengths" in self.suite.settings(task) for task in self.suite.tasks)
        parts = [*self.groups, "at longest length"] if longer else self.groups
        header = ["rank", "entry", "score", "spread", *parts, "parameters", "ESS", "TSS", "tokens/s", "status"]
        rows: list[list[Cell]] = []
        for row in self.rows:
            scores: list[Cell] = [None] * (2 + len(parts))
            if row.standing:
                scores = [*row.standing[:2], *row.standing.groups.values(), *([row.at_longest()] if longer else [])]
            sizes = [row.parameters, row.ess, row.tss, row.speed if row.hardware == hardware else None]
            rows.append([row.rank or "unranked", row.name, *scores, *sizes, row.status])
        return Table(header, rows)


def boards(reader: Reader, entries: list[Entry]) -> list[Board]:
    found = []
    for suite in reader.rules:
        rows = {e.submission.name: Row(e, reader.scores(e)) for e in entries if e.submission.suite == suite}
        order = ranks({name: row.standing for name, row in rows.items() if row.standing})
        for name, rank in order.items():
            rows[name].rank = rank
        found.append(Board(load_suite(suite), [rows[name] for name in dict.fromkeys([*order, *rows])]))
    return sorted(found, key=lambda board: (not board.rows, board.suite.name != _FIRST, -len(board.rows)))
