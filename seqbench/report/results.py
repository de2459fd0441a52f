"""Tables with a line for each run, and the figures of runs as the columns of a CSV file."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from types import NoneType

from seqbench.records.flat import columns, flat
from seqbench.records.result import NEVER_MEASURED, NO_OPERATOR, Result
from seqbench.records.verdict import Size, Verdict, mean
from seqbench.report.collect import is_unfinished, settings_of
from seqbench.report.summary import reach_text
from seqbench.report.table import Score
from seqbench.report.tables import Cell, Table, at_least, number, setting_text
from seqbench_baselines.config import BackboneConfig

_SCORES = r"metrics\.|validation|lengths\.|rungs\..*\.(score|validation|metrics\.)"
_NO_FIGURES = r"(format|seed|score|best_step|pieces)$|(task|ladder|model\.params|train|checkpoint|curves|hardware)\."


def with_notes(header: list[str], rows: list[list[Cell]], notes: list[str]) -> Table:
    if any(notes):
        return Table([*header, "note"], [[*row, note] for row, note in zip(rows, notes, strict=True)])
    return Table(header, rows)


def length_notes(score: Score) -> list[str]:
    return [f"{number(mean(seeds)) if seeds else 'no score'} at length {n}" for n, seeds in score.lengths.items()]


def state_cells(runs: Sequence[Result]) -> list[Cell]:
    """The mixers' measured state and the whole model's bytes, as means over the runs."""
    mixers, whole = [run.memory.state for run in runs], [run.memory.model_state for run in runs]
    sizes = mean(each.size if each else None for each in mixers), mean(each.bytes if each else None for each in whole)
    bounds = [any(each.lower_bound for each in states if each) for states in (mixers, whole)]
    return list(map(at_least, sizes, bounds))


def state_notes(runs: Sequence[Result]) -> list[str]:
    """Why a figure is missing."""
    notes = []
    for memory in (run.memory for run in runs if run.status == "ok"):
        if memory.ess is None:
            notes.append("no ESS: no operator" if NO_OPERATOR in str(memory.reason) else f"no ESS: {memory.reason}")
        if not memory.state or not memory.model_state or memory.state.size is None:
            notes.append(f"no state: {memory.state.reason if memory.state else NEVER_MEASURED}")
    return list(dict.fromkeys(notes))


def several_places(runs: Iterable[Result]) -> bool:
    return len({run.throughput.place for run in runs if run.throughput and run.throughput.alone}) > 1


def _varying_keys(results: Sequence[Result]) -> list[str]:
    """The settings that differ between runs on one task. A mixer's own are compared within that mixer."""
    shared = ("task.", "train.", "device", *(f"model.{key}" for key in BackboneConfig.model_fields))
    seen: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for result in results:
        for key, value in settings_of(result).items():
            seen[key, "" if key.startswith(shared) else result.model.name, result.label].add(repr(value))
    return list(dict.fromkeys(key for (key, _, _), values in seen.items() if len(values) > 1))


def _run_notes(run: Result, places: bool) -> Iterator[str]:
    if is_unfinished(run):
        yield "unfinished: repeat its command"
    elif run.rungs:
        yield f"reach {reach_text(run)}"
        yield "" if run.primed else "never solved its primer"
        yield "over the budget of parameters" if Size.of([run]).is_over_budget else ""
    if not (speed := run.throughput):
        yield "not timed" if run.status == "ok" else ""
    elif places and speed.alone:
        yield f"timed on {speed.place}"
    elif speed.out_of_date:
        yield "speed out of date"
    elif not speed.alone:
        yield "timed beside other work"
    yield from state_notes([run])


def run_table(runs: Sequence[Result], places: bool = False) -> Table:
    """A speed that was timed beside other work is left out.

    It says where each speed was measured if the places differ, or with `places`.
    """
    keys, places = _varying_keys(runs), places or several_places(runs)
    rows: list[list[Cell]] = []
    for run in runs:
        settings, speed = settings_of(run), run.throughput
        what: list[Cell] = [run.model.name, run.label, *(setting_text(settings.get(key)) for key in keys)]
        scores = [run.status, run.metric, run.score, run.floor, run.memory.ess, run.memory.tss]
        tokens = speed.train_tokens_per_s if speed and speed.alone else None
        rows.append([*what, str(run.seed), *scores, tokens, *state_cells([run])])
    figures = ["score", "floor", "ess", "tss", "train tokens/s", "measured state", "state bytes"]
    notes = [", ".join(filter(None, _run_notes(run, places))) for run in runs]
    return with_notes(["model", "task", *keys, "seed", "status", "metric", *figures], rows, notes)


def fault_warnings(runs: Sequence[Result], verdict: Verdict | None = None) -> Iterator[str]:
    if short := sum(map(is_unfinished, runs)):
        yield f"{short} runs ran out of memory, and repeating the command tries them again"
    if edges := [f"{task.task} ({task.lr:g})" for task in (verdict.tasks if verdict else ()) if task.at_edge]:
        yield f"the best learning rate is at the grid's edge, and one beyond it might score higher: {', '.join(edges)}"


def speed_table(runs: Sequence[Result]) -> Table:
    """A suite times one seed of each task, which stands for the others."""
    rows: list[list[Cell]] = []
    notes, timed = [], {(run.model.name, run.label) for run in runs if run.throughput}
    for run in runs:
        what, speed = (run.model.name, run.label), run.throughput
        for at in (speed, *speed.by_length) if speed else ():
            speeds = [at.train_tokens_per_s, at.eval_tokens_per_s, at.decode_tokens_per_s, at.decode_state_bytes]
            rows.append([*what, at.length, *speeds, speed.place if speed else None])
            notes.append("" if at.decode_tokens_per_s else f"no decoding: {at.decode_reason or NEVER_MEASURED}")
        if what not in timed:
            timed.add(what)
            rows.append([*what, *[None] * 6])
            notes.append("not timed" if run.status == "ok" else f"not timed: it ended as {run.status}")
    figures = ["train tokens/s", "eval tokens/s", "decode tokens/s", "bytes carried"]
    return with_notes(["model", "task", "length", *figures, "measured on"], rows, notes)


def seed_columns(score: Score) -> dict[str, Cell]:
    """Each seed's score, and each figure's mean. A score needs every run, and anything else is of those that have it.

    A suite times one seed, and may measure the state of only one. Speeds are from the first place that has any.
    """
    place = next((run.throughput.place for run in score.runs if run.throughput), None)
    runs = [
        run if run.throughput and run.throughput.place == place else run.model_copy(update={"throughput": None})
        for run in score.runs
    ]
    found: dict[str, Cell] = {f"seeds.{seed}": value for seed, value in enumerate(score.scores)}
    found["measured on"] = place
    for name, values in columns([flat(run) for run in runs]).items():
        if name.endswith(".lower_bound"):
            found[name] = any(values)
        elif not re.match(_NO_FIGURES, name) and {type(value) for value in values} <= {int, float, NoneType}:
            found[name] = mean(values if re.match(_SCORES, name) else (v for v in values if v is not None))
    return found
