"""Models by tasks in one table, with marks for the differences that the seeds support."""

import statistics
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import product
from typing import Any, Literal, NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, counted
from seqbench.records.flat import columns
from seqbench.records.spec import told_lengths
from seqbench.records.verdict import Size, mean
from seqbench.report.collect import differing, grouped
from seqbench.report.comparison import RISK, Baselines, Climbs, difference, risk_of_each
from seqbench.report.results import Section, mean_figures, setting_text
from seqbench.report.scores import Column, Score, task_names
from seqbench.report.sizes import row_sizes
from seqbench.report.summary import metric_name
from seqbench.report.tables import Cell, Latex, Table, latex_text, number
from seqbench.runner.suites import full_suite
from seqbench_baselines.registry import MIXERS
from seqbench_generators.scoring import merit, normalized


class Mark(NamedTuple):
    against_reference: Literal["better", "worse"] | None = None
    best: bool = False
    """Ahead of every other row."""


_PLAIN = {"better": " (+)", "worse": " (-)", None: ""}
_LATEX = {"better": r"^{\uparrow}", "worse": r"^{\downarrow}", None: ""}


def by_group(scores: Sequence[Score]) -> list[Score]:
    """As the board scores them: from the floor at 0 to 1, for the models that have all of a group's tasks."""
    groups = {s.column: (full_suite(s.suite), s.group) for s in scores if s.suite and s.group}
    if not groups:
        raise BadInput("--groups needs a suite's verdict or a board's entry: other runs belong to no group")
    suites = grouped(groups, lambda column: groups[column][0])

    def averaged(name: str, parts: Sequence[Score]) -> Score:
        seeds = zip(*([normalized(seed, part.floor) for seed in part.counted] for part in parts), strict=False)
        fields: dict[str, Any] = {"column": Column(name), "task": name, "task_params": {}, "metric": "score"}
        return parts[0]._replace(seeds=[*map(statistics.fmean, seeds)], floor=0.0, parts=parts, runs=(), **fields)

    found = []
    for suite, own in product(suites, grouped(scores, lambda score: score.model).values()):
        held, start = {score.column: score for score in own}, f"{suite}: " if len(suites) > 1 else ""
        tasks = grouped(suites[suite], lambda column: groups[column][1])
        whole = [
            averaged(start + name, [held[c] for c in each]) for name, each in tasks.items() if held.keys() >= {*each}
        ]
        found += [averaged(f"{start}overall", whole), *whole] if len(whole) == len(tasks) > 1 else whole
    return sorted(found, key=lambda score: not score.task.endswith("overall"))


def _layers(score: Score) -> int | None:
    return score.budget.get("model.layers")


def _are_unlike(first: Score, second: Score) -> bool:
    """A suite fixes the number of layers, so its rows are not compared with a model that has another."""
    return bool(first.suite or second.suite) and len({_layers(first), _layers(second)} - {None}) > 1


def _marks(cells: Sequence[Score], reference: str) -> dict[tuple[str, Column], Mark]:
    """Each cell's mark, by the more cautious of Welch's and Student's tests, at Benjamini and Hochberg's level."""
    tests, tops = {}, {}
    for column, same in grouped(cells, lambda score: score.column).items():
        merits = {s.model: [merit(s.metric, seed) for seed in s.counted] for s in same}
        layers = {m: {"": Climbs(areas=[*a], scores=[], size=Size())} for m, a in merits.items() if len(a) > 1}
        top = max(merits, key=lambda model: statistics.fmean(merits[model]))
        tops[column] = top, [model for model in merits if model != top]
        own = {score.model: score for score in same}
        for first in {reference, top} & set(layers):
            for other in (other for other in layers.keys() - {first} if not _are_unlike(own[first], own[other])):
                a, b = sorted([first, other])
                pair = {a: layers[a], b: layers[b]}  # So that one unsteady row costs no other its marks.
                tests[column, a, b] = difference(pair[a], b, Baselines(pair, pair), {"": 1})
    risk = risk_of_each(tests.values())

    def is_ahead(column: Column, first: str, second: str) -> bool:
        test = tests.get((column, min(first, second), max(first, second)))
        return bool(test and test.at(risk).word == ("ahead of" if first < second else "behind"))

    def mark(model: str, column: Column) -> Mark:
        top, others = tops[column]
        best = model == top and bool(others) and all(is_ahead(column, top, other) for other in others)
        if is_ahead(column, model, reference):
            return Mark("better", best)
        return Mark("worse" if is_ahead(column, reference, model) else None, best)

    return {(s.model, s.column): mark(s.model, s.column) for s in cells}


class Comparison:
    def __init__(
        self, scores: Sequence[Score], reference: str | None = None, groups: bool = False, left_out: Sequence[str] = ()
    ) -> None:
        """`left_out` says in sentences what has no score yet."""
        self.scores, self.cells, self.left_out = scores, by_group(scores) if groups and scores else scores, left_out
        self.rows = grouped(scores, lambda score: score.model)
        own = [model for model, row in self.rows.items() if row[0].runs and model.partition(" ")[0] not in MIXERS]
        self.reference = choose(reference, self.rows, "row") if reference else next(iter([*own, *self.rows]), "")
        self.rows = {model: self.rows[model] for model in [self.reference, *own, *self.rows] if scores}
        self.names, self.marks = task_names(self.cells), _marks(self.cells, self.reference)

    @cached_property
    def sizes(self) -> tuple[dict[str, list[Cell]], str]:
        return row_sizes(self.rows)

    def table(self, latex: bool = False) -> Table:
        cells = {(score.model, score.column): score for score in self.cells}

        def cell(key: tuple[str, Column]) -> Cell:
            if key not in cells:
                return None
            (sign, best), (centre, spread) = self.marks[key], _digits(cells[key])
            failed = cells[key].failure
            if not latex:
                return (
                    f"{centre}{spread and f' ± {spread}'}{_PLAIN[sign]}{' *' if best else ''}{' †' if failed else ''}"
                )
            parts = [rf"\mathbf{{{centre}}}" if best else centre, spread and rf"_{{\pm {spread}}}"]
            return Latex(f"${''.join(parts)}{_LATEX[sign]}$" + (r"\dag" if failed else ""))

        rows = [[model, *self.sizes[0][model], *(cell((model, c)) for c in self.names)] for model in self.rows]
        return Table(["model", "parameters", "state", *self.names.values()], rows)

    def notes(self, latex: bool = False) -> Iterator[str]:
        yield from self.left_out
        if not self.cells:
            return
        metrics = grouped(self.names, {s.column: s.metric for s in self.cells}.__getitem__)
        what = [
            metric_name(metric) + (f" on {', '.join(map(self.names.__getitem__, each))}" if len(metrics) > 1 else "")
            for metric, each in metrics.items()
        ]
        counts = sorted({len(score.seeds) for score in self.cells})
        seeds = (
            "one seed" if counts == [1] else f"{' to '.join(map(str, dict.fromkeys([counts[0], counts[-1]])))} seeds"
        )
        how = f"from {seeds}" if counts == [1] else f"the mean and standard deviation of {seeds}"
        yield f"Test {'; '.join(what)}: {how}, at the best rate on validation. State is the whole model's, in numbers."
        yield from filter(None, self.sizes[1:])
        if counts[-1] > 1 and len(self.rows) > 1:
            signs, best = ("An arrow up or down", "Bold") if latex else ("(+) or (-)", "*")
            yield (
                f"{signs}: better or worse than {self.reference}. {best}: ahead of every other row. "
                f"At most {RISK:.0%} of these are expected to be false."
            )
        if counts[0] == 1 and len(self.rows) > 1:
            yield "One seed supports no mark."
        if fixed := [model for model, row in self.rows.items() if any(score.one_rate for score in row)]:
            yield f"With no choice of rate: {', '.join(fixed)}."
        if failed := [f"{s.model} on {s.task} ({s.failure})" for s in self.scores if s.failure]:
            sign = "A dagger" if latex else "†"
            yield f"{sign} marks a failed run or rung, which counts as the floor: {'; '.join(failed)}."
        yield from self.unlike()
        yield from self._unequal()
        yield from self._changing()

    def unlike(self) -> Iterator[str]:
        columns = grouped(self.scores, lambda score: score.column).values()
        scores = [score for same in columns for score in same if any(_are_unlike(score, other) for other in same)]
        sides = [
            f"{counted(layers or 0, 'layer')} in {', '.join(dict.fromkeys(score.model for score in same))}"
            for layers, same in grouped(scores, _layers).items()
        ]
        if sides:
            yield f"Models of different depth are not compared: {'; '.join(sides)}."

    def _changing(self) -> Iterator[str]:
        """Where a row's runs, outside a suite, are not of one model."""
        for model, row in self.rows.items():
            params = [score.runs[0].model.params for score in row if score.runs and not score.suite]
            if keys := [key for key in differing(params) if key not in ("bidirectional", *told_lengths(0, 0))]:
                yield f"{model} differs from task to task in {', '.join(f'model.{key}' for key in keys)}."

    def _unequal(self) -> Iterator[str]:
        """Where rows differ in more than their names say."""
        found: dict[str, list[str]] = {}
        for same in grouped(self.scores, lambda score: score.column).values():
            known = [score for score in same if score.budget]
            for key in differing(score.budget for score in known):
                unnamed = {s.model: s.budget[key] for s in known if key in s.budget and key not in s.options}
                if len(values := grouped(unnamed, unnamed.__getitem__)) > 1:
                    sides = (f"{setting_text(value)} for {', '.join(models)}" for value, models in values.items())
                    found.setdefault(f"{key} is {' and '.join(sides)}", []).append(same[0].task)
        for text, tasks in found.items():
            yield f"Not trained alike on {', '.join(tasks)}: {text}."

    def section(self) -> Section:
        return Section("Comparison", self.table(), "\n".join(map(number, self.notes())))

    def latex(self) -> str:
        notes = [f"% {latex_text(note)}" for note in self.notes(latex=True)]
        return "\n".join([r"% Needs \usepackage{booktabs}. For the caption:", *notes, self.table(latex=True).latex()])

    def records(self) -> list[dict[str, Any]]:
        """One for each cell, with its numbers in full."""
        order = {model: place for place, model in enumerate(self.rows)}
        return [
            {"model": s.model, "task": self.names[s.column], "suite": s.suite, "metric": s.metric, "score": s.mean}
            | {"spread": s.spread, "floor": s.floor, "seeds": list(s.seeds)}
            | self.marks[s.model, s.column]._asdict()
            | (_details(s) if self.cells is self.scores else {})
            | {"failed": s.failure}
            for s in sorted(self.cells, key=lambda score: order[score.model])
        ]

    def csv(self) -> str:
        runs = {(s.model, self.names[s.column]): s.runs for s in self.cells}
        rows = []
        for record in self.records():
            seeds = {f"seeds.{place}": score for place, score in enumerate(record.pop("seeds"))}
            rungs = {f"rungs.{rung['level']}.score": rung["score"] for rung in record.pop("rungs", ())}
            rows.append(record | seeds | mean_figures(runs[record["model"], record["task"]]) | rungs)
        return Table.of(columns(rows)).csv()


def _digits(score: Score) -> tuple[str, str]:
    places = 3 if abs(score.mean) < 10 else 2 if abs(score.mean) < 100 else 1
    return f"{score.mean:z.{places}f}", "" if score.spread is None else f"{score.spread:.{places}f}"


def _details(score: Score) -> dict[str, Any]:
    found = {"lr": score.lr, **score.size.model_dump(), "ess": score.ess, "tss": score.tss}
    rungs = [
        {"level": level, "score": mean(seeds) if failed < len(seeds) else None, "failed": failed}
        for level, _, seeds, failed in score.rungs()
    ]
    return found | {"rungs": rungs}
