"""The tables of a report. A suite's scores are apart from its speeds, which differ from one timing to the next."""

import html
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from seqbench.records.flat import columns, flat
from seqbench.records.result import NEVER_MEASURED, NO_OPERATOR, Result
from seqbench.records.verdict import Verdict, mean, mean_and_spread
from seqbench.report.abilities import ladder_table, other_depth, words
from seqbench.report.collect import (
    NO_VERDICT,
    Found,
    chosen_runs,
    grouped,
    is_unfinished,
    run_failure,
    settings_of,
    varying_keys,
)
from seqbench.report.comparison import Baselines, failure
from seqbench.report.summary import reach_text
from seqbench.report.tables import Cell, Table, at_least, markdown_text, number
from seqbench.runner.suites import load_suite, suite_names


def setting_text(value: Any) -> str | None:
    return None if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def run_label(result: Result, keys: Iterable[str]) -> str:
    settings = settings_of(result)
    return " ".join([result.model.name, *(f"{k}={setting_text(settings[k])}" for k in keys if k in settings)])


def at_lengths(seeds: Sequence[Mapping[Any, float | None] | None], floor: float) -> list[str]:
    """From each seed's score by length, the means in words. None is a failed seed, which counts as the floor."""
    lengths = dict.fromkeys(length for scores in seeds for length in scores or ())
    means = {length: mean(floor if scores is None else scores.get(length) for scores in seeds) for length in lengths}
    return [f"{'no score' if score is None else number(score)} at length {n}" for n, score in means.items()]


_SCORES = r"metrics\.|validation|lengths\.|rungs\..*\.(score|validation|metrics\.)"
_FIGURES = rf"{_SCORES}|rungs\.|model\.parameter_count|memory\.|throughput\.|seconds\."
_STATE_COLUMNS = ["measured state", "state bytes"]


def _with_notes(header: list[str], rows: list[list[Cell]], notes: list[str]) -> Table:
    if any(notes):
        return Table([*header, "note"], [[*row, note] for row, note in zip(rows, notes, strict=True)])
    return Table(header, rows)


def _state_cells(runs: Sequence[Result]) -> list[Cell]:
    """Means over the runs."""
    mixers, whole = [run.memory.state for run in runs], [run.memory.model_state for run in runs]
    return [
        at_least(mean(run.memory.measured_size for run in runs), any(each.lower_bound for each in mixers if each)),
        at_least(mean(run.memory.model_bytes for run in runs), any(each.lower_bound for each in whole if each)),
    ]


def _state_notes(runs: Sequence[Result]) -> list[str]:
    """Why a figure is missing."""
    notes = []
    for memory in (run.memory for run in runs if run.status == "ok"):
        state, whole = memory.state, memory.model_state
        if memory.ess is None:
            notes.append("no ESS: no operator" if NO_OPERATOR in str(memory.reason) else f"no ESS: {memory.reason}")
        if not state or not whole or state.size is None:
            notes.append(f"no state: {state.reason if state else NEVER_MEASURED}")
    return list(dict.fromkeys(notes))


def _several_places(results: Iterable[Result]) -> bool:
    return len({run.throughput.place for run in results if run.throughput and run.throughput.alone}) > 1


def _speed_note(result: Result, places: bool) -> list[str]:
    if not (speed := result.throughput):
        return ["not timed"] if result.status == "ok" else []
    if places and speed.alone:
        return [f"timed on {speed.place}"]
    return ["speed out of date"] if speed.out_of_date else [] if speed.alone else ["timed beside other work"]


def _outcome_note(result: Result) -> list[str]:
    if is_unfinished(result):
        return ["unfinished: repeat its command"]
    return [f"reach {reach_text(result)}"] if result.ladder and result.rungs else []


def run_table(results: Sequence[Result], places: bool = False) -> Table:
    """A line for each run. A speed that was timed beside other work is left out.

    It says where each speed was measured if the places differ, or with `places`.
    """
    keys, places = varying_keys(results), places or _several_places(results)
    header = ["model", "task", *keys, "seed", "status", "metric", "score", "floor", "ess", "tss", "train tokens/s"]
    rows: list[list[Cell]] = []
    for r in results:
        settings = [setting_text(settings_of(r).get(key)) for key in keys]
        speed = r.throughput.train_tokens_per_s if r.throughput and r.throughput.alone else None
        scores = [r.metric, r.score, r.metrics["floor"], r.memory.ess, r.memory.tss]
        rows.append([r.model.name, r.label, *settings, str(r.seed), r.status, *scores, speed, *_state_cells([r])])
    notes = [", ".join(_outcome_note(r) + _speed_note(r, places) + _state_notes([r])) for r in results]
    return _with_notes([*header, *_STATE_COLUMNS], rows, notes)


def model_label(verdict: Verdict, others: Sequence[Verdict] = ()) -> str:
    options = " ".join(f"{key}={value}" for key, value in verdict.options.items())
    edited = any(v.model == verdict.model and v.source_hash != verdict.source_hash for v in others)
    return " ".join(filter(None, [verdict.model, options, f"@{verdict.source_hash[:8]}" if edited else ""]))


def verdict_title(verdict: Verdict, label: str, ranked: bool) -> str:
    seeds = len(verdict.tasks[0].scores)
    alone = "one seed at one rate" if verdict.tasks[0].ladder else "one run a task"
    protocol = f"mean and standard deviation of {seeds} seeds" if seeds > 1 else alone
    return number(f"{label} on {verdict.suite}: {protocol}{'' if ranked else ' (unranked)'}")


def verdict_table(verdict: Verdict, results: Mapping[str, Result]) -> Table:
    rows: list[list[Cell]] = []
    for task in verdict.tasks:
        runs = chosen_runs(task, results)
        notes = ["edge of grid"] if task.at_edge else []
        notes += filter(None, [failure(task.scores, task.ladder)])
        notes += at_lengths([run.score_at_length if run.status == "ok" else None for run in runs], task.floor)
        scored = [run for run in runs if run.status == "ok"]
        measured = scored[:1] if task.ladder else scored
        notes += _state_notes(measured) if runs else ["its runs were not found"]
        operators = [mean(getattr(run.memory, key) for run in scored) for key in ("ess", "tss")]
        scores: list[Cell] = [task.task, task.metric, task.mean, task.spread, task.floor]
        rows.append([*scores, *operators, f"{task.lr:g}", *_state_cells(measured), ", ".join(notes)])
    header = ["task", "metric", "score", "spread", "floor", "ess", "tss", "lr", *_STATE_COLUMNS, "note"]
    rows += [[task, *[None] * (len(header) - 2), f"left out: {reason}"] for task, reason in verdict.left_out.items()]
    return Table(header, rows)


def published_table(verdict: Verdict, results: Mapping[str, Result], metric: str) -> Table:
    """The plain mean of `metric` over each group's tasks and their seeds, where a failed run counts as the floor."""
    groups = grouped(verdict.tasks, lambda task: task.group)
    means = [
        mean(mean_and_spread([results[key].metrics.get(metric) for key in task.chosen], task.floor)[0] for task in own)
        for own in groups.values()
    ]
    rows: list[list[Cell]] = [[name, len(own), score] for (name, own), score in zip(groups.items(), means, strict=True)]
    notes = [failure([score for task in own for score in task.scores], None) or "" for own in groups.values()]
    header = ["task", "settings", metric.replace("_", " ")]
    return _with_notes(header, [*rows, ["mean", len(verdict.tasks), mean(means)]], [*notes, ""])


def fault_warnings(results: Sequence[Result], verdict: Verdict | None = None) -> Iterator[str]:
    if short := sum(map(is_unfinished, results)):
        yield f"{short} runs ran out of memory, and repeating the command tries them again"
    if edges := [f"{task.task} ({task.lr:g})" for task in (verdict.tasks if verdict else ()) if task.at_edge]:
        yield f"the best learning rate is at the grid's edge, and one beyond it might score higher: {', '.join(edges)}"


def speed_table(results: Sequence[Result]) -> Table:
    """A suite times one seed of each task, which stands for the others."""
    rows: list[list[Cell]] = []
    notes, timed = [], {(r.model.name, r.label) for r in results if r.throughput}
    for result in results:
        run, speed = (result.model.name, result.label), result.throughput
        for at in (speed, *speed.by_length) if speed else ():
            speeds = [at.train_tokens_per_s, at.eval_tokens_per_s, at.decode_tokens_per_s, at.decode_state_bytes]
            rows.append([*run, at.length, *speeds, speed.place if speed else None])
            notes.append("" if at.decode_tokens_per_s else f"no decoding: {at.decode_reason or NEVER_MEASURED}")
        if run not in timed:
            timed.add(run)
            rows.append([*run, *[None] * 6])
            notes.append("not timed" if result.status == "ok" else f"not timed: it ended as {result.status}")
    figures = ["train tokens/s", "eval tokens/s", "decode tokens/s", "bytes carried"]
    return _with_notes(["model", "task", "length", *figures, "measured on"], rows, notes)


def breakdown_table(results: Sequence[Result]) -> Table:
    """The metrics other than the main one, and scores at other lengths: each the mean over the seeds that finished."""
    keys = varying_keys(results)
    rows: list[list[Cell]] = []
    notes = []
    for (task, model), runs in sorted(grouped(results, lambda run: (run.label, run_label(run, keys))).items()):
        groups: dict[str, dict[str, list[float | None]]] = {}
        for run in (run for run in runs if run.status == "ok"):
            for metric, parts in (run.metrics | {f"{run.task_metric}_at_length": run.score_at_length}).items():
                if metric not in (run.metric, "floor", "mse", "reach"):
                    for part, value in (parts if isinstance(parts, dict) else {"": parts}).items():
                        groups.setdefault(metric, {}).setdefault(part, []).append(value)
        for metric, parts in sorted(groups.items()):
            texts = (f"{part}: {number(mean(values))}".removeprefix(": ") for part, values in parts.items())
            rows.append([task, metric, model, "   ".join(texts)])
            notes.append(f"{failed} failed" if (failed := sum(bool(run_failure(run)) for run in runs)) else "")
    return _with_notes(["task", "metric", "model", "value"], rows, notes)


class Section(NamedTuple):
    title: str
    table: Table
    words: str = ""

    def text(self) -> str:
        return "\n\n".join(filter(None, [f"{self.title}\n{self.table.text()}".removeprefix("\n"), self.words]))

    def markdown(self) -> str:
        parts = [f"### {markdown_text(self.title)}", self.table.markdown(), textwrap.indent(self.words, "    ")]
        return "\n\n".join(filter(None, parts))

    def html(self) -> str:
        words = self.words and f"<pre>{html.escape(self.words)}</pre>"
        return f"<b>{html.escape(self.title)}</b>{self.table.html()}{words}"


def sections(found: Found, baselines: Callable[[str], Baselines]) -> Iterator[Section]:
    """`baselines` gives those of a suite of ladders."""
    places = _several_places(found.shown())
    for verdict, runs in found.suites:
        label, unlike = model_label(verdict, found.verdicts), other_depth(verdict, runs)
        title = verdict_title(verdict, label, verdict.ranked and not unlike)
        if verdict.tasks[0].ladder:
            text = words(verdict, label, baselines(verdict.suite), unlike)
            yield Section(title, ladder_table(verdict, runs, places), text)
        else:
            yield Section(title, verdict_table(verdict, runs), unlike)
        metric = load_suite(verdict.suite).published if verdict.suite in suite_names() else None
        if metric and all(key in runs for task in verdict.tasks for key in task.chosen):
            yield Section("As its paper scores it", published_table(verdict, runs, metric))
    if found.void:
        rows = [[model_label(verdict, found.void), verdict.suite, NO_VERDICT] for verdict in found.void]
        yield Section("No verdict", Table(["model", "suite", "why"], rows))
    if found.loose:
        yield Section("Runs", run_table(found.loose, places))


def unfinished_notes(found: Found) -> Iterator[str]:
    """What a comparison leaves out."""
    for verdict in found.void:
        yield f"{model_label(verdict, found.void)} has no verdict on {verdict.suite}: {NO_VERDICT}."
    runs = [
        f"{r.model.name} on {r.label} (seed {r.seed}, lr {r.train['lr']:g})" for r in found.loose if is_unfinished(r)
    ]
    if runs:
        yield f"Unfinished for lack of memory, and left out until you repeat the command: {'; '.join(runs)}."


def mean_figures(runs: Sequence[Result]) -> dict[str, Cell]:
    """Each figure's mean over the runs. A score needs every run, and anything else is of those that have it.

    A suite times one seed, and may measure the state of only one. Speeds are from the first place that has any.
    """
    place = next((run.throughput.place for run in runs if run.throughput), None)
    runs = [
        r if r.throughput and r.throughput.place == place else r.model_copy(update={"throughput": None}) for r in runs
    ]
    found: dict[str, Cell] = {"measured on": place}
    for name, values in columns([flat(run) for run in runs]).items():
        if name.endswith(".lower_bound"):
            found[name] = any(values)
        elif re.match(_FIGURES, name) and all(value is None or type(value) in (int, float) for value in values):
            found[name] = mean(values if re.match(_SCORES, name) else (v for v in values if v is not None))
    return found


def full_csv(found: Found, runs: bool) -> str:
    """The columns of the tables, and then every figure. It has room for one table: of verdicts, or else of runs."""
    rows: list[dict[str, Any]] = []
    if runs or found.loose or not found.suites:
        for row, figures in zip(run_table(list(found.results.values())).records(), found.rows(), strict=True):
            rows.append(row | {"chosen": None} | {name: value for name, value in figures.items() if name not in row})
        return Table.of(columns(rows)).csv()
    for verdict, own in found.suites:
        first = {"model": model_label(verdict, found.verdicts), "suite": verdict.suite}
        for row, task in zip_longest(verdict_table(verdict, own).records(), verdict.tasks):
            rows.append(first | row)
            if task:
                seeds = {f"seeds.{place}": score for place, score in enumerate(task.scores)}
                rows[-1] |= seeds | mean_figures(chosen_runs(task, own)) | {"failed": failure(task.scores, task.ladder)}
    return Table.of(columns(rows)).csv()
