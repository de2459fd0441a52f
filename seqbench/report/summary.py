"""The small table that `eval` prints."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from seqbench.core.limits import size_text
from seqbench.records.folder import RESULT_NAME
from seqbench.records.ladder import reach
from seqbench.records.result import Memory, Result, Speed, Throughput
from seqbench.records.verdict import Size
from seqbench.report.tables import Cell, Table, at_least, number

if TYPE_CHECKING:
    from seqbench.runner.distill import Distilled

_NAMES = {"r2": "R²", "mse": "MSE", "macro_f1": "macro-F1", "f1_by_class": "F1 by class"}


def metric_name(key: str) -> str:
    return _NAMES.get(key, key.replace("_", " "))


def metric_rows(metrics: Mapping[str, Any]) -> list[tuple[str, str]]:
    def text(value: Any) -> str:
        if isinstance(value, dict):
            return "  ".join(f"{name}: {number(part)}" for name, part in value.items())
        return "-" if value is None else f"{value:.4f}"

    return [(metric_name(key), text(value)) for key, value in metrics.items()]


def memory_rows(memory: Memory) -> list[tuple[str, str]]:
    sampled = "" if memory.complete else ", from a sample"
    ess = f"{number(memory.ess)} a channel, {number(memory.total_ess)} in all{sampled}"
    tss = "-" if memory.tss is None else f"{number(memory.tss)} a channel, {number(memory.total_tss)} in all"
    rows = [("ESS", f"- ({memory.reason})" if memory.ess is None else ess), ("TSS", tss)]
    rows += [("state", memory.diagnosis)] if memory.diagnosis else []
    rows += [("measured state", str(memory.state))] if memory.state else []
    if (whole := memory.model_state) and whole.bytes is not None:
        size = number(at_least(whole.numbers, whole.lower_bound))
        rows.append(("model's state", f"{size} numbers, {size_text(whole.bytes)}, at length {whole.length:,}"))
    if whole and whole.reason and memory.state and memory.state.size is not None:
        rows.append(("" if whole.bytes is not None else "model's state", whole.reason))
    return rows


def decoding_text(speed: Speed) -> str:
    if speed.decode_tokens_per_s is None:
        return f"- ({speed.decode_reason or 'not timed'})"
    return f"{speed.decode_tokens_per_s:,.0f} tokens/s, carrying {size_text(speed.decode_state_bytes or 0)} a row"


def rung_table(result: Result) -> Table:
    rows: list[list[Cell]] = []
    for rung in result.rungs:
        use = "longer, scored apart" if rung.longer else "" if rung.trained else "untrained"
        note, state = f"failed: {rung.reason}" if rung.reason else use, rung.state
        sizes = [at_least(state.size, state.lower_bound), state.used] if state else [None, None]
        rows.append([rung.level, rung.length, rung.score, rung.floor, rung.ess, rung.tss, *sizes, note])
    header = [result.unit, "length", metric_name(result.task_metric), "floor", "ESS", "TSS", "state", "used", ""]
    return Table(header, rows)


def reach_text(result: Result, longer: bool = False) -> str:
    result = result.part(longer)
    levels, scores = [rung.level for rung in result.rungs], [rung.score for rung in result.rungs]
    text, failure = reach(levels, scores).text(result.unit), result.failure
    return f"{text}, failed with {failure}" if failure else text


def run_title(result: Result) -> str:
    size = Size.of([result])
    parameters = f"{number(size.parameters)} parameters"
    parameters += f", over the budget of {size.budget:,}" if size.is_over_budget else ""
    return number(f"{result.model.name} on {result.label}, seed {result.seed}, {parameters}")


def _ladder_rows(result: Result) -> list[tuple[str, str]]:
    rows = [*metric_rows({"area": result.score}), ("reach", reach_text(result))]
    if result.has_longer:
        rows += [*metric_rows({"longer area": result.part(True).score}), ("longer reach", reach_text(result, True))]
    for place, primer in enumerate(result.primers, 1):
        outcome = "solved by" if primer.solved else f"never solved: it scored {primer.score:.2f} at"
        rows.append((f"primer {place}", f"{outcome} step {primer.step:,}"))
    return rows


def _speed_rows(speed: Throughput) -> list[tuple[str, str]]:
    rows = [("measured on", speed.place)]
    for at in (speed, *speed.by_length):
        name = "tokens/s" if at is speed else f"tokens/s at length {at.length}"
        rows.append((name, f"{at.train_tokens_per_s:,.0f} training, {at.eval_tokens_per_s:,.0f} evaluating"))
    rows.append(("decoding", decoding_text(speed)))
    for at in speed.by_length:
        if at.decode_tokens_per_s or at.decode_reason != speed.decode_reason:
            rows.append((f"decoding at length {at.length}", decoding_text(at)))
    return [*rows, ("peak memory", size_text(speed.peak_memory_bytes))]


def run_tables(result: Result, folder: Path | None = None) -> list[Table]:
    if result.status != "ok":
        rows = [("status", str(result.status))]
    elif result.rungs:
        rows = _ladder_rows(result)
    else:
        rows = metric_rows(result.metrics)
    for length, score in result.score_at_length.items():
        rows += metric_rows({f"{metric_name(result.task_metric)} at length {length}": score})
    if result.checkpoint:
        rows.append(("checkpoint", f"step {result.best_step:,} of {result.train['steps']:,}, the best on validation"))
    rows += memory_rows(result.memory)
    rows += _speed_rows(result.throughput) if result.throughput else []
    rows += [("saved in", str(folder / RESULT_NAME))] if folder else []
    return [*([rung_table(result)] if result.rungs else []), Table(["", ""], rows)]


def distilled_summary(found: "Distilled", path: Path) -> str:
    rows = [
        ("TSS", f"{found.teacher_tss} for the teacher, {found.student_tss} for the student"),
        ("teacher's ESS", f"{number(found.teacher_ess)} at the midpoint, least over samples and heads"),
        *metric_rows({"operator loss": found.operator_loss, "output loss": found.output_loss}),
        (metric_name(found.metric), f"{number(found.teacher_score)} before, {number(found.student_score)} after"),
        ("saved in", str(path)),
    ]
    return Table(["", ""], rows).text()
