"""A breakdown as text, JSON and a figure, for `inspect` and `score`."""

import html
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from seqbench.data.breakdown import Breakdown
from seqbench.records.ladder import SOLVED
from seqbench.report.samples import row_text
from seqbench.report.summary import metric_name, metric_rows
from seqbench.report.tables import Cell, Table, listed, number, setting_text
from seqbench.tasks.imported import PRESET
from seqbench_generators.rng import Array
from seqbench_generators.scoring import Metrics

if TYPE_CHECKING:
    from seqbench.report.points import Point

_MOST_LINES, _MOST_POINTS = 16, 64


@dataclass(repr=False)
class Inspection:
    title: str
    metrics: Metrics
    breakdown: Breakdown
    ess: dict[str, dict[int, float]] = field(default_factory=dict)
    """By layer and position."""
    notes: list[str] = field(default_factory=list)

    def _ranges(self, name: str, most: int) -> list[tuple[list[Any], Array]]:
        """Runs of neighbouring values, with their sums. None of them spans the step."""
        sums = self.breakdown.sums[name]
        values = sorted(sums)
        size = -(-len(values) // most) if not isinstance(values[0], str) else 1
        step = values.index(found[0]) if (found := self.breakdown.step(name)) else 0
        starts = sorted({0, *range(step % size, len(values), size)})
        runs = [values[start:stop] for start, stop in zip(starts, [*starts[1:], len(values)], strict=True)]
        return [(run, np.sum([sums[value] for value in run], 0)) for run in runs]

    def json(self) -> dict[str, Any]:
        ess = {layer: [{"position": at, "ess": ess} for at, ess in own.items()] for layer, own in self.ess.items()}
        return {"format": 1} | self.metrics | self.breakdown.json() | {"ess": ess, "notes": self.notes}

    def json_text(self) -> str:
        return json.dumps(self.json(), indent=2, allow_nan=False)

    def __getitem__(self, key: str) -> Any:
        return self.json()[key]

    def _tables(self) -> Iterator[str]:
        metric = metric_name(self.breakdown.scoring.each_target)
        for name in (name for name, sums in self.breakdown.sums.items() if len(sums) > 1):
            rows: list[list[Cell]] = [
                [
                    " to ".join(str(setting_text(end)) for end in dict.fromkeys([run[0], run[-1]])),
                    self.breakdown.score(sums),
                    int(sums[1]),
                ]
                for run, sums in self._ranges(name, _MOST_LINES)
            ]
            lines = [Table([name, metric, "targets"], rows).text()]
            if step := self.breakdown.step(name):
                where = "It" if step.rung is None else f"Rung {step.rung:g}"
                scores = f"{step.below:.2f} below, and {step.from_there:.2f} from there"
                lines += [number(f"{where} divides best at {name} {step.value:g}: {scores}.")]
            yield "\n".join(lines)
        if errors := self.breakdown.json()["errors"]:
            rows = [[each["kind"], each["share"], each["by_chance"]] for each in errors]
            yield Table(["a wrong answer is", "share", "by chance"], rows).text()

    def _wrong_rows(self) -> Iterator[str]:
        """Of the lowest rung that is not solved, where rows are short and the fault is no accident."""
        found, rungs = self.breakdown.wrong_rows, self.breakdown.sums.get("rung", {})
        unsolved = [level for level in rungs if self.breakdown.score(rungs[level]) < SOLVED]
        for level in [level for level in (*unsolved, *found) if found[level]][:1]:
            for task, place, arrays in (row for row in found[level] if row.task.preset != PRESET):
                yield f"Row {place}{'' if level is None else f' of rung {level:g}'}:\n{row_text(task, *arrays)}"

    def __repr__(self) -> str:
        head = "\n".join(filter(None, [number(self.title), Table(["", ""], metric_rows(self.metrics)).text()]))
        return "\n\n".join([head, *self._tables(), *self._wrong_rows(), *map(number, self.notes)])

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"

    def _points(self) -> Iterator["Point"]:
        """ESS comes beside the score by position."""
        from seqbench.report.points import Point

        metric = metric_name(self.breakdown.scoring.each_target)
        for name in sorted(self.breakdown.sums.keys() - {"rung"}, key=lambda name: (name != "position", name)):
            for run, sums in self._ranges(name, _MOST_POINTS):
                if not isinstance(run[0], str):
                    y = self.breakdown.score(sums)
                    yield Point(f"by {name}", metric, name, (run[0] + run[-1]) / 2, metric, y, y, y)
            for layer, own in self.ess.items() if name == "position" else ():
                yield from (Point("ESS", layer, name, at, "ESS", ess, ess, ess) for at, ess in own.items())

    def plot(self, path: str | Path) -> None:
        from seqbench.report.drawing import save_points

        points, notes = list(self._points()), [self.title, *self.notes]
        if words := sorted(self.breakdown.sums.keys() - {"rung", *(each.x_name for each in points)}):
            notes.append(f"The score by {listed(words)} is in the text alone.")
        notes += ["A score below -1 is off the axis."] if min(each.y for each in points) < -1 else []
        save_points(points, "curves", Path(path), notes=notes)
