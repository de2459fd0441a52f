"""The cheapest command that could decide an undecided comparison."""

import shlex
from collections.abc import Sequence
from functools import reduce
from itertools import product
from operator import sub

from seqbench.records.shipped import shipped_entries
from seqbench.report.stats import TIE
from seqbench.report.table import Score
from seqbench.runner.suites import full_suite, load_suite, suite_names

_COUNTS = (3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64)
_OTHER_RATES = 2  # The runs that a suite spends on choosing a rate.


def _is_entry(side: Score) -> bool:
    return bool(side.task.suite) and not side.model.folder


def _new_runs(side: Score, count: int) -> int:
    """On each task. An entry's runs are not at hand, so any more seeds mean running it from the start."""
    if count == len(side.seeds):
        return 0
    return count + _OTHER_RATES if _is_entry(side) else count - len(side.seeds)


def seeds_needed(sides: Sequence[Score], bar: float = 0.0, tie: float = TIE) -> tuple[int, ...]:
    """For each side, the seeds that decide it in the fewest new runs, if the means and spreads stay as they are.

    The figure is the first side's score, less the second's if there is one. Failing that, it is the most seeds.
    """
    if any(len(side.seeds) == 1 for side in sides):
        return tuple(max(len(side.seeds), _COUNTS[0]) for side in sides)
    choices = [[len(side.seeds), *(count for count in _COUNTS if count > len(side.seeds))] for side in sides]
    means = [(side.estimate, len(side.seeds)) for side in sides]
    for counts in sorted(product(*choices), key=lambda counts: sum(map(_new_runs, sides, counts))):
        foreseen = (mean.with_seeds(had, count) for (mean, had), count in zip(means, counts, strict=True))
        if reduce(sub, foreseen).interval.outcome(bar, tie) != "undecided":
            break
    return counts


def new_runs(sides: Sequence[Score]) -> int:
    """What `command` would train."""
    return sum(map(_new_runs, sides, seeds_needed(sides))) * len(sides[0].tasks)


def _eval(side: Score, count: int, out: str) -> str:
    name, keys = full_suite(str(side.task.suite)), [score.task.key for score in side.tasks]
    suite = load_suite(name) if name in suite_names() else None
    only = [] if suite and len(keys) == len(suite.tasks) else [word for key in keys for word in ("--only", key)]
    seeds = [] if suite and count == len(suite.seeds) else ["--seeds", str(count)]
    return shlex.join(["seqbench", "eval", *side.model.arguments, "--suite", name, *only, *seeds, "--out", out])


def _report(folders: Sequence[str], entries: Sequence[Score], by_ability: bool) -> str:
    """Of those folders, beside the entries that are not run again."""
    words = ["seqbench", "report", *dict.fromkeys(folders)]
    for entry in entries:
        suite, name = str(entry.task.suite), entry.model.name.partition(" ")[0]
        words += ["--against", name] if name in shipped_entries(suite) else [f"leaderboard/submissions/{suite}/{name}"]
    return shlex.join([*words, "--groups" if by_ability else "--compare"])


def command(sides: Sequence[Score], bar: float = 0.0, tie: float = TIE) -> str:
    """It is in words where the command that made the runs is not known."""
    counts = list(zip(sides, seeds_needed(sides, bar, tie), strict=True))
    more = [(side, count) for side, count in counts if count > len(side.seeds)]
    # An entry has one seed at a rate that it did not choose. The full suite meets its three at the chosen one.
    more = [(side, count) for side, count in more if not (_is_entry(side) and len(side.seeds) == 1)] or more
    if not all(side.model.arguments for side, _ in more):
        return "repeat " + " and ".join(f"{side.model.label} with {count} seeds in all" for side, count in more)
    folders = [side.model.folder.as_posix() for side in sides if side.model.folder] or ["runs/more"]
    steps = [_eval(s, count, s.model.folder.as_posix() if s.model.folder else folders[0]) for s, count in more]
    if any(side is not sides[0] or _is_entry(side) for side, _ in more):  # Otherwise the new verdict has the answer.
        kept = [side for side, count in counts if _is_entry(side) and count == len(side.seeds)]
        steps.append(_report(folders, kept, bool(sides[0].parts)))
    too_close = all(count == _COUNTS[-1] for _, count in counts)
    return " && ".join(dict.fromkeys(steps)) + ("  # Even this may be too few." if too_close else "")
