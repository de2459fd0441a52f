"""A suite's entries as the rows of its table."""

import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from seqbench.leaderboard.validate import Reader
from seqbench.records.entry import Entry, Reproduction
from seqbench.records.verdict import mean
from seqbench.report.baselines import CONTROL, baselines
from seqbench.report.reading import of_entry, suite_task
from seqbench.report.table import Score, Task, abilities, average, grouped, overall
from seqbench.report.tables import Cell, Table, at_least, listed
from seqbench.runner.suites import Suite, load_suite, suite_names
from seqbench_baselines.registry import MIXERS

_FIRST = ("ladder-v2", "classic-v1", "frontier-v2")
_LONGEST = "at longest length"
_EASILY_MISTAKEN = ("gla", "gla-s6", "s6", "mamba2", "deltanet", "gated-deltanet")


def tolerance(rerun: Score) -> float:
    """How far a rerun's mean may be from the entry's. The entry's own spread cannot widen it."""
    return min(0.1, 0.02 + 2 * (rerun.spread or 0))


def agrees(claimed: Score, rerun: Score) -> bool:
    """Below the floor, all scores are alike."""
    floor = claimed.task.floor
    return abs(max(claimed.mean, floor) - max(rerun.mean, floor)) <= tolerance(rerun)


def _close_tasks(suite: str) -> list[str]:
    """Those on which at most half of the pairs of baselines have one ahead. The control is left out."""
    scores = (score for name, own in baselines(suite).items() if name != CONTROL for score in own.values())
    close = []
    for key, same in grouped(scores, lambda score: score.task.key).items():
        pairs = combinations([average(key, [score]).estimate for score in same], 2)
        apart = [(first - second).interval.outcome() in ("ahead", "behind") for first, second in pairs]
        if apart and statistics.mean(apart) <= 0.5:
            close.append(key)
    return close


def _without_ess(suite: str) -> list[str]:
    """The tasks whose rows are too long for the suite's budget for ESS, as the attention baseline found."""
    return [key for key, score in baselines(suite).get("attention", {}).items() if score.measured("ess") is None]


class Row:
    """An entry. Sizes depend on the task, so it has none, and no rank, unless it has all of the suite's tasks."""

    def __init__(self, entry: Entry) -> None:
        self.entry, self.name, self.scores = entry, entry.submission.name, of_entry(entry)
        scores = list(self.scores.values())
        whole = entry.submission.score is not None and len(scores) == len(entry.tasks)
        self.overall = overall(scores) if whole else None
        self.abilities = abilities(scores) if whole else {}
        self.behind = self.ahead_of = 0
        finished = [score for score in scores if set(score.scores) != {None}]
        left_out = _without_ess(entry.submission.suite)
        measured = [score for score in finished if score.task.key not in left_out]
        self.ess, self.tss = (mean(score.measured(figure) for score in measured) for figure in ("ess", "tss"))
        self.state = _rounded(mean(map(state_of, scores))) if whole and finished == scores else None
        self.lower_bound = any(score.size.lower_bound for score in scores)
        self.state_cell = at_least(self.state, self.lower_bound)
        self.parameters = _rounded(mean(score.size.parameters for score in scores)) if whole else None
        speeds = [task.speed for task in entry.tasks.values() if task.speed]
        alike = whole and len(speeds) == len(scores) and len({str(speed.hardware) for speed in speeds}) == 1
        self.hardware = str(speeds[0].hardware) if alike else None
        self.speed = round(statistics.geometric_mean(s.train_tokens_per_s for s in speeds)) if alike else None

    @property
    def failures(self) -> str:
        return "; ".join(f"{key}: {score.failure}" for key, score in self.scores.items() if score.failure)

    def at_longest(self) -> float | None:
        """The entry's score from each task's longest test length, unless a finished run has no score there."""
        longest = []
        for score in self.scores.values():
            if (seeds := score.lengths[max(score.lengths)] if score.lengths else score.counted) is None:
                return None
            longest.append(score.with_scores(seeds))
        return overall(longest).mean

    def disagreements(self, record: Reproduction) -> list[str]:
        rerun = {key: self.scores[key].with_scores(seeds) for key, seeds in record.scores.items() if key in self.scores}
        return [key for key, score in rerun.items() if not agrees(self.scores[key], score)]

    @property
    def status(self) -> str:
        records = [record for record in self.entry.reproductions if self.entry.is_independent(record)]
        covered = len({task for record in records for task in record.scores})
        if any(map(self.disagreements, records)):
            return "disputed"
        part = f" on {covered} of {len(self.scores)} tasks" if covered < len(self.scores) else ""
        return f"reproduced{part}" if records else "self-reported"


def _rounded(value: float | None) -> int | None:
    return None if value is None else round(value)


def state_of(score: Score) -> float | None:
    """An entry holds the whole model's state only on ladders. On a task, the total TSS stands for it."""
    return score.size.state if score.task.levels else score.measured("total_tss")


class Board(NamedTuple):
    """One suite. Suites, and so their versions, never share a table."""

    suite: Suite
    rows: list[Row]
    """By score, and then the unranked."""

    @property
    def tasks(self) -> list[Task]:
        return [suite_task(self.suite.name, task) for task in self.suite.tasks]

    @property
    def groups(self) -> dict[str, list[str]]:
        """The keys of each ability's tasks."""
        return {name: [task.key for task in own] for name, own in grouped(self.suite.tasks, lambda t: t.group).items()}

    @property
    def state_name(self) -> str:
        return "state" if self.suite.has_ladders else "total TSS"

    def ranks(self, row: Row) -> tuple[int, int] | None:
        """Its best and worst possible rank: below all that it is behind, and above all that it is ahead of."""
        ranked = sum(each.overall is not None for each in self.rows)
        return (1 + row.behind, ranked - row.ahead_of) if row.overall else None

    def rank(self, row: Row) -> str:
        return " to ".join(map(str, dict.fromkeys(self.ranks(row) or ["unranked"])))

    @property
    def notes(self) -> list[str]:
        notes = []
        if close := _close_tasks(self.suite.name):
            notes.append(f"At this size, half or more of the baselines' pairs are not told apart on {listed(close)}.")
        if left_out := _without_ess(self.suite.name):
            notes.append(f"ESS and TSS leave out {listed(left_out)}, whose rows take too long to measure.")
        notes += [f"{row.name} had failures, which count as 0 ({row.failures})." for row in self.rows if row.failures]
        over = [row.name for row in self.rows if any(score.size.is_over_budget for score in row.scores.values())]
        notes += [f"{name} has more parameters than the suite's budget." for name in over]
        models = {mixer.name for row in self.rows for mixer in row.entry.submission.model.mixers if not mixer.file}
        return notes + [f"{name}: {MIXERS[name].summary}." for name in _EASILY_MISTAKEN if name in models]

    @property
    def hardware(self) -> list[str]:
        """The commonest first."""
        return [name for name, _ in Counter(row.hardware for row in self.rows if row.hardware).most_common()]

    @property
    def figure_names(self) -> list[str]:
        is_tested_longer = all("eval_lengths" in self.suite.train | task.train for task in self.suite.tasks)
        return ["score", "spread", *self.groups, *([_LONGEST] if is_tested_longer else [])]

    def figures(self, row: Row) -> dict[str, Cell]:
        found: dict[str, Cell] = dict.fromkeys(self.figure_names)
        if row.overall:
            found |= {"score": row.overall.mean, "spread": row.overall.spread}
            found |= {name: ability.mean for name, ability in row.abilities.items()}
            found |= {_LONGEST: row.at_longest()} if _LONGEST in found else {}
        return found

    def table(self, hardware: str | None) -> Table:
        """With the speeds that were measured on `hardware`."""
        return Table.from_records(
            {"rank": self.rank(row), "entry": row.name, "score": None, "spread": None}
            | {"parameters": row.parameters, self.state_name: row.state_cell}
            | self.figures(row)
            | {"ESS": row.ess, "TSS": row.tss, "tokens/s": row.speed if row.hardware == hardware else None}
            | {"status": row.status}
            for row in self.rows
        )


def _board(suite: Suite, entries: Iterable[Entry]) -> Board:
    rows = sorted(map(Row, entries), key=lambda row: (-row.overall.mean if row.overall else 1, row.name))
    estimates = [(row, row.overall.estimate) for row in rows if row.overall]
    for (higher, first), (lower, second) in combinations(estimates, 2):
        if (first - second).interval.outcome() == "ahead":
            higher.ahead_of += 1
            lower.behind += 1
    return Board(suite, rows)


def boards(entries: Sequence[Entry]) -> list[Board]:
    """One for each ranked suite, with the main ones first and the empty ones last."""
    entered = grouped(entries, lambda entry: entry.submission.suite)
    suites = [suite for suite in map(load_suite, dict.fromkeys([*_FIRST, *suite_names()])) if suite.ranked]
    found = [_board(suite, entered.get(suite.name, [])) for suite in suites]
    return sorted(found, key=lambda board: not board.rows)


def by_page(boards: Sequence[Board]) -> tuple[list[Board], list[Board]]:
    """Today's boards, and the superseded ones that have entries."""
    earlier = [board for board in boards if board.suite.superseded_by and board.rows]
    return [board for board in boards if not board.suite.superseded_by], earlier


def read_boards(folder: Path, must_exist: bool = True) -> list[Board]:
    """The validated entries in `folder`, among the baselines'."""
    reader = Reader()
    entries = reader.board(folder) if must_exist or folder.exists() else []
    entries += reader.shipped(folder).values()
    reader.require_sound()
    return boards(entries)


def entries_under(paths: Sequence[Path]) -> list[Entry]:
    """They are validated first, and none of their code runs."""
    reader = Reader()
    entries = {entry.folder.resolve(): entry for path in paths for entry in reader.under(path)}
    reader.require_sound()
    return list(entries.values())
