"""The tables of a report. A suite's scores are apart from its speeds, which differ from one timing to the next."""

import html
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seqbench.experiments.suites import load_suite, suite_names
from seqbench.report.abilities import ladder_table, words
from seqbench.report.collect import Found, settings_of, varying_keys
from seqbench.report.comparison import Baselines
from seqbench.report.summary import reach_text
from seqbench.report.tables import Cell, Table, markdown_text, number
from seqbench.runs.flat import columns, flat
from seqbench.runs.result import NEVER_MEASURED, NO_OPERATOR, Result
from seqbench.runs.verdict import Verdict, mean, mean_and_spread


def setting_text(value: Any) -> str | None:
    return None if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def at_lengths(seeds: Sequence[Mapping[Any, float | None]], floor: float) -> list[str]:
    """From each seed's score by length, the means in words."""
    lengths = dict.fromkeys(length for scores in seeds for length in scores)
    means = {length: mean_and_spread([scores.get(length) for scores in seeds], floor)[0] for length in lengths}
    return [f"{number(score)} at length {length}" for length, score in means.items()]


_FIGURES = (
    "metrics.",
    "rungs.",
    "lengths.",
    "validation",
    "model.parameter_count",
    "memory.",
    "throughput.",
    "seconds.",
)
_STATE_COLUMNS = ["measured state", "state bytes"]


def _with_notes(header: list[str], rows: list[list[Cell]], notes: list[str]) -> Table:
    if any(notes):
        return Table([*header, "note"], [[*row, note] for row, note in zip(rows, notes, strict=True)])
    return Table(header, rows)


def _state_cells(runs: Sequence[Result]) -> list[Cell]:
    """Means over the runs."""
    sizes = mean(run.memory.measured_size for run in runs)
    whole = mean(run.memory.model_bytes for run in runs)
    return [None if value is None else round(value) for value in (sizes, whole)]


def _state_notes(runs: Sequence[Result]) -> list[str]:
    """Which state figures are lower bounds, and why a figure is missing."""
    notes = []
    for memory in (run.memory for run in runs if run.status == "ok"):
        state, whole = memory.state, memory.model_state
        if memory.ess is None:
            notes.append("no ESS: no operator" if NO_OPERATOR in str(memory.reason) else f"no ESS: {memory.reason}")
        if not state or not whole or state.size is None:
            notes.append(f"no state: {state.reason if state else NEVER_MEASURED}")
        elif whole.lower_bound:
            notes.append("both states are lower bounds")
        elif state.lower_bound:
            notes.append("measured state is a lower bound")
    return list(dict.fromkeys(notes))


def _speed_note(result: Result) -> list[str]:
    if not (speed := result.throughput):
        return ["not timed"] if result.status == "ok" else []
    return ["speed out of date"] if speed.out_of_date else [] if speed.alone else ["timed beside other work"]


def _reach_note(result: Result) -> list[str]:
    return [f"reach {reach_text(result)}"] if result.ladder and result.rungs else []


def run_table(results: Sequence[Result]) -> Table:
    """A line for each run. A speed that was timed beside other work is left out."""
    keys = varying_keys(results)
    header = ["model", "task", *keys, "seed", "status", "metric", "score", "floor", "ess", "tss", "train tokens/s"]
    rows: list[list[Cell]] = []
    for r in results:
        settings = [setting_text(settings_of(r).get(key)) for key in keys]
        speed = r.throughput.train_tokens_per_s if r.throughput and r.throughput.alone else None
        scores = [r.metric, r.score, r.metrics["floor"], r.memory.ess, r.memory.tss]
        rows.append([r.model.name, r.label, *settings, str(r.seed), r.status, *scores, speed, *_state_cells([r])])
    notes = [", ".join(_reach_note(r) + _speed_note(r) + _state_notes([r])) for r in results]
    return _with_notes([*header, *_STATE_COLUMNS], rows, notes)


def model_label(verdict: Verdict, others: Sequence[Verdict] = ()) -> str:
    options = " ".join(f"{key}={value}" for key, value in verdict.options.items())
    edited = any(v.model == verdict.model and v.source_hash != verdict.source_hash for v in others)
    return " ".join(filter(None, [verdict.model, options, f"@{verdict.source_hash[:8]}" if edited else ""]))


def verdict_title(verdict: Verdict, others: Sequence[Verdict] = ()) -> str:
    seeds = len(verdict.tasks[0].scores)
    alone = "one seed at one rate" if verdict.tasks[0].ladder else "one run a task"
    protocol = f"mean and standard deviation of {seeds} seeds" if seeds > 1 else alone
    return number(
        f"{model_label(verdict, others)} on {verdict.suite}: {protocol}{'' if verdict.ranked else ' (unranked)'}"
    )


def verdict_table(verdict: Verdict, results: Mapping[str, Result]) -> Table:
    rows: list[list[Cell]] = []
    for task in verdict.tasks:
        runs = [results[key] for key in task.chosen if key in results]
        notes = ["edge of grid"] if task.at_edge else []
        notes += [f"{task.scores.count(None)} failed"] if None in task.scores else []
        notes += at_lengths([run.score_at_length for run in runs], task.floor)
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
    groups: dict[str, list[float]] = {}
    for task in verdict.tasks:
        scores = [results[key].metrics.get(metric) for key in task.chosen]
        groups.setdefault(task.group, []).append(mean_and_spread(scores, task.floor)[0])
    rows: list[list[Cell]] = [[group, len(scores), mean(scores)] for group, scores in groups.items()]
    rows.append(["mean", len(verdict.tasks), mean(mean(scores) for scores in groups.values())])
    return Table(["task", "settings", metric.replace("_", " ")], rows)


def fault_warnings(results: Sequence[Result], verdict: Verdict | None = None) -> Iterator[str]:
    if short := sum(result.status == "out-of-memory" for result in results):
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
    """The metrics other than the main one, and scores at other lengths: each the mean over seeds."""
    keys = varying_keys(results)
    groups: dict[tuple[str, str, str], dict[str, list[float]]] = {}
    for result in results:
        lengths = {length: score for length, score in result.score_at_length.items() if score is not None}
        model = " ".join([result.model.name, *(f"{k}={setting_text(settings_of(result).get(k))}" for k in keys)])
        for metric, parts in (result.metrics | {f"{result.task_metric}_at_length": lengths}).items():
            if metric not in (result.metric, "floor", "mse"):
                for part, value in (parts if isinstance(parts, dict) else {"": parts}).items():
                    groups.setdefault((result.label, metric, model), {}).setdefault(part, []).append(value)
    rows = [
        [*key, "   ".join(f"{part}: {number(mean(values))}".removeprefix(": ") for part, values in parts.items())]
        for key, parts in sorted(groups.items())
    ]
    return Table(["task", "metric", "model", "value"], rows)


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
    for verdict in found.verdicts:
        title, label = verdict_title(verdict, found.verdicts), model_label(verdict, found.verdicts)
        if verdict.tasks[0].ladder:
            yield Section(title, ladder_table(verdict, found.results), words(verdict, label, baselines(verdict.suite)))
        else:
            yield Section(title, verdict_table(verdict, found.results))
        metric = load_suite(verdict.suite).published if verdict.suite in suite_names() else None
        if metric and all(key in found.results for task in verdict.tasks for key in task.chosen):
            yield Section("As its paper scores it", published_table(verdict, found.results, metric))
    if found.loose:
        yield Section("Runs", run_table(found.loose))


def mean_figures(runs: Sequence[Result]) -> dict[str, float | None]:
    """Each figure's mean over the runs that have it. A suite times one seed, and may measure the state of only one."""
    return {
        name: mean(value for value in values if value is not None)
        for name, values in columns([flat(run) for run in runs]).items()
        if name.startswith(_FIGURES) and all(value is None or type(value) in (int, float) for value in values)
    }


def full_csv(found: Found, runs: bool) -> str:
    """The columns of the tables, and then every figure. It has room for one table: of verdicts, or else of runs."""
    rows: list[dict[str, Any]] = []
    if runs or found.loose:
        results, chosen_ids = list(found.results.values()), {result.id for result in found.shown()}
        for row, result in zip(run_table(results).records(), results, strict=True):
            figures = {name: value for name, value in flat(result).items() if name not in row}
            rows.append(row | {"chosen": result.id in chosen_ids} | figures)
        return Table.of(columns(rows)).csv()
    for verdict in found.verdicts:
        chosen = {t.task: [found.results[key] for key in t.chosen if key in found.results] for t in verdict.tasks}
        for row in verdict_table(verdict, found.results).records():
            first = {"model": model_label(verdict, found.verdicts), "suite": verdict.suite}
            seeds = {f"seeds.{place}": run.score for place, run in enumerate(chosen.get(str(row["task"]), []))}
            rows.append(first | row | seeds | mean_figures(chosen.get(str(row["task"]), [])))
    return Table.of(columns(rows)).csv()
