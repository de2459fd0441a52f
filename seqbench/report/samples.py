"""One row of a task, or of each rung of a ladder, for a person to read."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np

from seqbench.core.limits import require_memory
from seqbench.report.tables import Table, number, setting_text
from seqbench.tasks.ladders import Ladder, Rung
from seqbench_generators.atomic import AtomicTask
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Task
from seqbench_generators.tasks.pathfinder_grid import PathfinderGrid

if TYPE_CHECKING:
    from matplotlib.figure import Figure, SubFigure

_COLUMNS, _MOST_LINES, _MOST_STEPS, _MOST_SERIES = 100, 8, 32, 8
_COLOURS = np.array([(0, 0, 0), (110, 110, 110), (86, 180, 233), (230, 159, 0)])  # Black, grey, blue and orange.


def _row(task: Task, split: str, row: int, seed: int) -> tuple[Task, Array, Array]:
    inputs, targets = task.batch(split, row, 1, seed)
    return task, inputs[0], targets[0]


def _title(ladder: Ladder) -> str:
    return number(f"{ladder.label}: {ladder.summary}")


def _require_fit(ladder: Ladder) -> None:
    for rung in (*ladder.primers, *ladder.rungs):
        require_memory(4 * rung.task.row_bytes, f"a row of {rung.task.label}", "lower task.seq_len")


def describe(ladder: Ladder, row: int, seed: int) -> str:
    """A task's training row. Of a ladder, its rungs and a test row of the lowest two, as that shows what is scored."""
    _require_fit(ladder)
    uses = [(primer, "primer") for primer in ladder.primers] + [(rung, _use(rung)) for rung in ladder.rungs]
    tasks = [rung.task for rung, _ in uses]
    varied = [key for key, value in tasks[0].settable.items() if any(t.settable[key] != value for t in tasks)]
    shared = "  ".join(f"{key}={value}" for key, value in tasks[0].settable.items() if key not in varied)
    if ladder.single:
        heading = textwrap.fill(f"{shared}  (floor: {ladder.metric} {ladder.floor:.3g})", _COLUMNS)
        return f"{_title(ladder)}\n{heading}\n\n{row_text(*_row(ladder.top, 'train', row, seed))}"

    rows = [
        [rung.level, use, rung.task.length, rung.task.floor(), *(setting_text(rung.task.settable[k]) for k in varied)]
        for rung, use in uses
    ]
    heading = textwrap.fill(f"{ladder.top.name}  {shared}", _COLUMNS)
    parts = [f"{_title(ladder)}\n{heading}", Table([ladder.unit, "use", "length", "floor", *varied], rows).text()]
    for rung in ladder.tested[:2]:
        body = row_text(*_row(rung.task, "test", row, seed))
        parts.append(f"A test row at {rung.level:,g} {number(ladder.unit)}:\n{body}")
    return "\n\n".join(parts)


def _use(rung: Rung) -> str:
    if rung.longer:
        return "longer, scored apart"
    return "untrained" if not rung.trained else "trained" if rung.tested else "trained, not tested"


def row_text(task: Task, inputs: Array, targets: Array, given: Array | None = None) -> str:
    """`given` is what a model answered. Of labels, only the wrong ones are shown."""
    if task.tokens and not isinstance(task, PathfinderGrid) and targets.shape == inputs.shape:
        return _tokens(task, inputs, targets, given)
    if inputs.ndim == 2 and targets.ndim == 2:
        return _numbers(task, inputs, targets, given)
    picture = _grid if isinstance(task, PathfinderGrid) else _pixels
    answered = (
        [] if given is None else ["The model gives:", picture(task, inputs, np.where(targets < 0, targets, given))]
    )
    return "\n\n".join([picture(task, inputs, targets), *answered])


def _grid(task: Any, inputs: Array, targets: Array) -> str:
    cells = [task.word(x) if y == IGNORE else "ab"[y] if y < 2 else "?" for x, y in zip(inputs, targets, strict=True)]
    lines = [" ".join(cells[start : start + task.size]) for start in range(0, len(cells), task.size)]
    return "\n".join([*lines, "", "A and B are the marks. The input has # for a and b, which are the targets 0 and 1."])


def _tokens(task: Task, inputs: Array, targets: Array, given: Array | None) -> str:
    """Each target stands under its input. A long row keeps its start, and its first targets or mistakes."""
    width = max(len(task.word(token)) for token in (*np.unique(inputs[:4096]).tolist(), task.outputs - 1)) + 1
    per_line = (_COLUMNS - 8) // width
    under = {"target": targets}
    if given is not None:
        under["given"] = np.where((targets == IGNORE) | (given == targets), IGNORE, given.astype(np.int64))
    scored_lines = np.unique(np.flatnonzero(under.get("given", targets) != IGNORE) // per_line).tolist()
    lines = range(math.ceil(len(inputs) / per_line))
    shown = sorted(list(dict.fromkeys([*lines[:3], *scored_lines[:_MOST_LINES], *lines[:_MOST_LINES]]))[:_MOST_LINES])
    blocks = []
    for line, following in zip(shown, [*shown[1:], len(lines)], strict=True):
        part = slice(line * per_line, (line + 1) * per_line)
        blocks.append("input  " + "".join(task.word(int(token)).rjust(width) for token in inputs[part]))
        for name, labels in under.items():
            if text := "".join(("" if y == IGNORE else task.word(int(y))).rjust(width) for y in labels[part]).rstrip():
                blocks.append(f"{name:7}{text}")
        if following > line + 1:
            blocks.append(f"... {min(len(inputs), following * per_line) - part.stop:,} more positions")
    return "\n".join(blocks)


def _signal(task: Task, inputs: Array) -> Array:
    """Without an atomic task's two position channels."""
    return inputs[:, :-2] if isinstance(task, AtomicTask) else inputs


def _numbers(task: Task, inputs: Array, targets: Array, given: Array | None) -> str:
    """A step to a line. A long row keeps both of its ends."""
    offset, half = len(inputs) - len(targets), _MOST_STEPS // 2
    signal, beside = _signal(task, inputs), {"target": targets} | ({} if given is None else {"given": given})

    def cells(values: Array) -> str:
        return " ".join(f"{value:5.2f}" for value in values[:12]) + (" ..." if len(values) > 12 else "")

    rows: list[list[Any]] = []
    for i in sorted({*range(min(half, len(inputs))), *range(max(0, len(inputs) - half), len(inputs))}):
        if rows and rows[-1][0] != i - 1:
            rows.append([None, "  ...", *[""] * len(beside)])
        rows.append([i, cells(signal[i]), *(cells(y[i - offset]) if i >= offset else "" for y in beside.values())])
    return Table(["step", "input", *beside], rows).text()


def _pixels(task: Task, inputs: Array, targets: Array) -> str:
    """Two characters a cell, and at most 50 cells across. ASCII, which every terminal has."""
    size = math.isqrt(len(inputs))
    cell = math.ceil(size / (_COLUMNS // 2))
    kinds = np.pad(_pixel_kinds(task, inputs, targets), (0, -size % cell))
    kinds = kinds.reshape(len(kinds) // cell, cell, -1, cell).max((1, 3))
    picture = "\n".join("".join(("  ", "..", "11", "22")[kind] for kind in row).rstrip() for row in kinds)
    legend = "22: a main path with a disc at both ends.  11: any other main path.  Dots: discs and distractors."
    return f"{picture}\n\n{f'label {targets[-1]}' if task.pooled else legend}"


def _pixel_kinds(task: Task, inputs: Array, targets: Array) -> Array:
    """0 for black, 1 for unlabelled ink, and 1 more than any other label."""
    labelled = (targets > 0) & (not task.pooled)
    return np.where(labelled, targets + 1, inputs > 63).reshape(math.isqrt(len(inputs)), -1)


def draw(ladder: Ladder, row: int, seed: int) -> "Figure":
    """A task's training row, or a test row of each tested rung."""
    from seqbench.report.figures import literal, new_figure

    _require_fit(ladder)
    if ladder.single:
        figure = new_figure(10, 5.2)
        _draw(figure, *_row(ladder.top, "train", row, seed))
    else:
        lines = math.ceil(len(ladder.tested) / 2)
        figure = new_figure(11, 0.4 + 2.8 * lines)
        for panel, rung in zip(figure.subfigures(lines, 2, squeeze=False).flat, ladder.tested, strict=False):
            panel.suptitle(literal(f"{rung.level:,g} {ladder.unit}, {_use(rung)}"), fontsize=10)
            _draw(panel, *_row(rung.task, "test", row, seed))
    figure.suptitle(literal(_title(ladder)))
    return figure


def _draw(figure: "Figure | SubFigure", task: Task, inputs: Array, targets: Array) -> None:
    if isinstance(task, PathfinderGrid):
        kinds = np.where(targets < 0, inputs > 0, targets + 2)
        _draw_pictures(figure, {"input, with two marks": _COLOURS[inputs], "targets": _COLOURS[kinds]})
    elif not task.tokens and inputs.ndim == 1:
        legend = f"label {targets[-1]}" if task.pooled else "label 1 in blue, label 2 in orange"
        grey, kinds = inputs.repeat(3).reshape(-1, 3), _pixel_kinds(task, inputs, targets).ravel()
        _draw_pictures(figure, {"input": grey, legend: _COLOURS[kinds]})
    else:
        _draw_steps(figure, task, inputs, targets)


def _draw_pictures(figure: "Figure | SubFigure", pictures: dict[str, Array]) -> None:
    """Each is square, and given as [pixel, RGB]."""
    for axes, (title, pixels) in zip(figure.subplots(1, 2), pictures.items(), strict=True):
        axes.imshow(pixels.reshape(math.isqrt(len(pixels)), -1, 3), interpolation="none")
        axes.set(title=title, xticks=[], yticks=[])


def _draw_steps(figure: "Figure | SubFigure", task: Task, inputs: Array, targets: Array) -> None:
    top, bottom = figure.subplots(2, 1, sharex=True)
    steps = np.arange(len(inputs))
    if task.tokens:
        scored, dot = targets != IGNORE, 5 if len(inputs) <= 512 else 2
        top.plot(steps, inputs, ".", markersize=dot)
        bottom.plot(steps[scored], targets[scored], ".", markersize=dot, color="C1")
    else:
        style: dict[str, Any] = {"marker": "." if len(inputs) <= 128 else "", "linewidth": 0.8}
        top.plot(steps, _signal(task, inputs)[:, :_MOST_SERIES], **style)
        bottom.plot(steps[-len(targets) :], targets[:, :_MOST_SERIES], **style)
    top.set(ylabel="input")
    bottom.set(ylabel="target", xlabel="position")
