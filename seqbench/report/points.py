"""The points of each kind of figure. `drawing` draws them, and so does the leaderboard's site."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from seqbench.records.result import NEVER_MEASURED, Result
from seqbench.report.summary import metric_name
from seqbench.report.table import Score, grouped, task_names
from seqbench.runner.suites import is_frontier

_FLOAT32_BYTES = 4
NOT_PLACED = "its state is only a lower bound: declare state_size and repeat the command"


class Point(NamedTuple):
    """A mean over seeds, with their range. One without `x` stands for what cannot be shown, and `note` says why."""

    panel: str
    series: str
    x_name: str | None = None
    x: float | None = None
    y_name: str | None = None
    y: float = 0.0
    low: float = 0.0
    high: float = 0.0
    note: str = ""
    """Otherwise, why its marker is open."""
    model: str = ""
    failed: bool = False
    """Whether a failure of the layer's own counts in it."""

    @property
    def at(self) -> tuple[float, float]:
        return self.x or 0, self.y


def point(score: Score, panel: str, x_name: str, x: float, seeds: Sequence[float] = (), **more: Any) -> Point:
    """By default, of the score itself."""
    seeds, label = seeds or score.counted, score.model.label
    mean, y_name = statistics.fmean(seeds), metric_name(score.task.metric)
    usual = Point(panel, label, x_name, x, y_name, mean, min(seeds), max(seeds), "", label, bool(score.failure))
    return usual._replace(**more)


def absent(score: Score, panel: str, reason: str | None) -> Point:
    if set(score.scores) == {None}:
        reason = f"it ended as {score.runs[0].status}" if score.runs else "it failed"
    return Point(panel, score.model.label, note=reason or NEVER_MEASURED, model=score.model.label)


def undominated(points: Sequence[Point]) -> list[Point]:
    """Those that no other beats with as little state, smallest first."""
    sign = -1 if points and points[0].y_name == "perplexity" else 1
    found: list[Point] = []
    for each in sorted(points, key=lambda each: (each.x, -sign * each.y)):
        if not found or sign * each.y > sign * found[-1].y or each.at == found[-1].at:
            found.append(each)
    return found


def _ladder(score: Score, panel: str) -> Iterator[Point]:
    for rung in score.rungs:
        more = {"note": "" if rung.trained else "untrained", "failed": None in rung.seeds, "y_name": "accuracy or R²"}
        yield point(score, panel, score.task.unit, rung.level, rung.counted, **more)


def _lengths(score: Score, panel: str) -> Iterator[Point]:
    if not score.lengths or score.rungs or not score.task.spec:
        return
    for length, seeds in score.lengths.items():
        if seeds:
            yield point(score, panel, "length", length, seeds, note="untrained")
        else:
            yield absent(score, panel, f"no score at length {length}")
    yield point(score, panel, "length", score.task.spec.load().length)


def _ess(score: Score, panel: str) -> Iterator[Point]:
    if (ess := score.measured("ess")) and (tss := score.measured("tss")):
        yield point(score, panel, "TSS", tss, [ess], y_name="ESS")


def _floor(score: Score, panel: str) -> Iterator[Point]:
    yield point(score, panel, "floor", score.task.floor, y_name="score")


def _finished(score: Score) -> list[Result]:
    return [run for run in score.runs if run.status == "ok"]


def _curve(score: Score, panel: str, figure: str) -> Iterator[Point]:
    """A figure of each validation."""
    steps = [step for run in _finished(score) for step in run.curves if getattr(step, figure) is not None]
    name = "ESS" if figure == "ess" else metric_name(score.task.metric)
    for step, same in grouped(steps, lambda each: each.step).items():
        yield point(score, panel, "step", step, [getattr(each, figure) for each in same], y_name=name, failed=False)
    if not steps:
        yield absent(score, panel, next((run.memory.reason for run in _finished(score)), None))


def _against(score: Score, panel: str, figure: str, x_name: str) -> Iterator[Point]:
    """The score against a figure of its runs' memory."""
    memories = [run.memory for run in _finished(score)]
    if values := list(filter(None, (getattr(memory, figure) for memory in memories))):
        yield point(score, panel, x_name, statistics.fmean(values))
    else:
        is_zero = any(getattr(memory, figure) == 0 for memory in memories)
        usual = "it is 0, which a logarithmic axis lacks" if is_zero else "the task states no demand"
        yield absent(score, panel, next((memory.reason for memory in memories if memory.reason), usual))


def _each(points: Callable[..., Iterable[Point]], *more: str) -> Callable[[Sequence[Score]], Iterator[Point]]:
    """A panel for each task. `points` takes a score, its panel and `more`."""

    def of(scores: Sequence[Score]) -> Iterator[Point]:
        names = task_names(scores)
        return (each for score in scores for each in points(score, names[score.task.column], *more))

    return of


def _size_keys(scores: Sequence[Score]) -> set[str]:
    """The options that change the state when all else is equal. The others name a family."""
    found = set()
    for key in {key for score in scores for key in score.model.options if key.startswith("model.")}:
        states = {
            (s.task.column, s.model.label_with(k for k in s.model.options if k != key), s.size.state) for s in scores
        }
        if len({each[:2] for each in states}) < len(states):
            found.add(key)
    return found


def _states(scores: Sequence[Score], swept_only: bool = True) -> Iterator[Point]:
    """Score against state. If some model has several sizes on some tasks, `swept_only` leaves out the other tasks."""
    sizes = _size_keys(scores)
    merged = [
        s._replace(task=s.task._replace(variant="", name=s.task.name.rpartition("-")[0])) if s.task.variant else s
        for s in scores
        if not s.task.longer
    ]
    names, counts = task_names(merged), Counter((score.model.name, score.task.column) for score in merged)
    swept = {column for (_, column), count in counts.items() if count > 1 and swept_only} or set(names)
    for score in (score for score in merged if score.task.column in swept):
        panel, state = names[score.task.column], score.size.state
        family = score.model.label_with(key for key in score.model.options if key not in sizes)
        if state and not score.size.lower_bound:
            yield point(score, panel, "state, bytes", _FLOAT32_BYTES * state, series=family)
        else:
            reasons = (run.memory.model_state.reason for run in _finished(score) if run.memory.model_state)
            reason = NOT_PLACED if score.size.lower_bound else "it has no state" if state == 0 else next(reasons, None)
            yield absent(score, panel, reason)


def _speeds(scores: Sequence[Score]) -> Iterator[Point]:
    """Only speeds that were timed with no other work running. Where machines differ, each has its own panels."""
    names = task_names(scores)
    timed = [(score, run.throughput) for score in scores for run in score.runs if run.throughput]
    timed = [(score, speed) for score, speed in timed if speed.by_length]
    yield from (absent(s, names[s.task.column], "it was timed beside other work") for s, t in timed if not t.alone)
    timed = [(score, speed) for score, speed in timed if speed.alone]
    several = len({speed.place for _, speed in timed}) > 1
    for figure, work in (("train_tokens_per_s", "training"), ("decode_tokens_per_s", "decoding")):
        for same in grouped(timed, lambda pair: (id(pair[0]), pair[1].place)).values():
            score, first = same[0]
            panel = f"{names[score.task.column]}, {work}" + (f"\n{first.place}" if several else "")
            lengths = [at for _, speed in same for at in (speed, *speed.by_length) if getattr(at, figure)]
            for length, each in grouped(lengths, lambda at: at.length).items():
                rates = [getattr(at, figure) for at in each]
                yield point(score, panel, "length", length, rates, y_name="tokens/s", failed=False)
            if not lengths:
                yield absent(score, panel, f"it does not decode ({first.decode_reason})")


class Kind(NamedTuple):
    title: str
    points: Callable[[Sequence[Score]], Iterator[Point]]
    needs: str = "a finished run"
    form: str = "lines"
    """Or "curves", on a plain axis; "frontier", which skips what a smaller state beats; "differences"; or "bars"."""


KINDS = {
    "ladders": Kind("Ladders", _each(_ladder), "a run on a ladder"),
    "frontier": Kind("Score against state size", _states, "a measured state", "frontier"),
    "length": Kind("Score by test length", _each(_lengths), "a run with train.eval_lengths"),
    "speed": Kind("Speed by length", _speeds, "a run with train.speed_lengths, timed with the machine to itself"),
    "ess": Kind("ESS within TSS", _each(_ess), "ESS, which a layer has if it applies an operator", "bars"),
}
"""What --figure takes."""
PAGE = (
    Kind("Scores against floors", _each(_floor), form="bars"),
    KINDS["ladders"],
    Kind("Learning curves", _each(_curve, "validation"), form="curves"),
    KINDS["frontier"]._replace(points=partial(_states, swept_only=False)),
    Kind("Score against TSS", _each(_against, "total_tss", "total TSS"), form="frontier"),
    Kind("Score against task-adjusted ESS", _each(_against, "task_adjusted_ess", "ESS / demand"), form="frontier"),
    Kind("ESS through training", _each(_curve, "ess"), form="curves"),
    KINDS["length"],
    KINDS["speed"],
)


def usual_kind(scores: Sequence[Score]) -> str:
    if _size_keys(scores) or any(is_frontier(score.task.suite) for score in scores if score.task.suite):
        return "frontier"
    fitting = (kind for kind in ("ladders", "length", "speed") if any(each.x for each in KINDS[kind].points(scores)))
    return next(fitting, "frontier")


def gaps(points: Iterable[Point]) -> list[str]:
    """In sentences, what is not shown and why."""
    missing = grouped((each for each in points if each.x is None), lambda each: (each.model, each.note))
    return [
        f"Not shown: {model} on {', '.join(dict.fromkeys(each.panel for each in same))}: {reason}."
        for (model, reason), same in missing.items()
    ]
