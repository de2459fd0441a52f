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


def _new_runs(side: Score, count: int) -> int:
    """On each task. An entry's runs are not at hand, so any more seeds mean running it from the start."""
    if count == len(side.seeds):
        return 0
    return count + _OTHER_RATES if side.model.entry else count - len(side.seeds)


def seeds_needed(sides: Sequence[Score], bar: float = 0.0, tie: float = TIE) -> tuple[int, ...]:
    """For each side, the seeds that decide it in the fewest new runs, if the means and spreads stay as they are.

    The figure is the first side's score, less the second's if there is one. If no count will do, it is the highest.
    One seed shows no spread to go by, so it is followed by a suite's usual three.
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


def _rerun(sides: Sequence[Score], bar: float, tie: float) -> list[tuple[Score, int]]:
    counts = zip(sides, seeds_needed(sides, bar, tie), strict=True)
    more = [(side, count) for side, count in counts if count > len(side.seeds)]
    # An entry has one seed at a rate that it did not choose. The full suite meets its three at the chosen one.
    return [(side, count) for side, count in more if not (side.model.entry and len(side.seeds) == 1)] or more


def command(sides: Sequence[Score], out: str, then: Sequence[str] = (), bar: float = 0.0, tie: float = TIE) -> str:
    """Train the further seeds, an entry's in `out`, and `then` read them. In words if the runs' command is unknown."""
    more = _rerun(sides, bar, tie)
    if not all(side.model.arguments for side, _ in more):
        return "repeat " + " and ".join(f"{side.model.label} with {count} seeds in all" for side, count in more)
    steps = [_eval(side, count, side.model.folder or out) for side, count in more]
    steps += [shlex.join(["seqbench", *then])] if then else []
    too_close = [count for _, count in more] == [_COUNTS[-1]] * len(sides)
    return " && ".join(steps) + ("  # Even this may be too few." if too_close else "")


def for_verdict(pair: Sequence[Score]) -> str:
    """The layer's new verdict has the answer. If the baseline runs too, the report of their folder has it."""
    out = str(pair[0].model.folder)
    return command(pair, out, ["report", out] if any(side is pair[1] for side, _ in _rerun(pair, 0, TIE)) else [])


def for_comparison(pair: Sequence[Score]) -> str:
    """It ends with a comparison that has both of them."""
    rerun, at_hand = [side for side, _ in _rerun(pair, 0, TIE)], [side.model for side in pair if side.model.folder]
    names = (side.model.name.partition(" ")[0] for side in pair)
    folders = list(dict.fromkeys(str(model.folder) for model in at_hand)) or [f"runs/{'-and-'.join(names)}"]
    report = ["report", *folders]
    for side in pair:
        if (entry := side.model.entry) and all(side is not each for each in rerun):
            is_shipped = any(entry == each.folder for each in shipped_entries(str(side.task.suite)).values())
            report += ["--against", entry.name] if is_shipped else [entry.as_posix()]
    report += ["--reference", at_hand[0].label] if at_hand else []
    return command(pair, folders[0], [*report, "--groups" if pair[0].parts else "--compare"])
