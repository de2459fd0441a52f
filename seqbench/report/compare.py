"""Models by tasks in one table, with each cell's outcome against a reference."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, counted
from seqbench.core.settings import section
from seqbench.records.flat import columns
from seqbench.records.spec import told_lengths
from seqbench.records.verdict import Size, mean
from seqbench.report.baselines import with_usual_noise
from seqbench.report.deciding import for_comparison, new_runs
from seqbench.report.results import seed_columns
from seqbench.report.stats import TIE, Interval
from seqbench.report.summary import metric_name
from seqbench.report.table import OVERALL, Score, abilities, are_unlike, differing, gap, grouped, overall, task_names
from seqbench.report.tables import Cell, Latex, Section, Table, at_least, latex_text, number, setting_text
from seqbench.runner.suites import full_suite
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS

_SIGNS = {"ahead": " (+)", "behind": " (-)", "tied": " (=)", "undecided": " (?)", None: ""}
_LATEX_SIGNS = {"ahead": r"^{\uparrow}", "behind": r"^{\downarrow}", "tied": "^{=}", "undecided": "", None: ""}
_APART = (
    "No task is in every row, so parameters leave out the embedding and the head, "
    "and a state is given only if it is known not to grow with the length."
)


def _in_group(score: Score, group: str | None) -> Score:
    return score._replace(task=score.task._replace(group=group))


def by_ability(scores: Sequence[Score]) -> list[Score]:
    """As the board scores them, for the models that have all of an ability's tasks."""
    tasks = {score.task.column: score.task for score in scores if score.task.suite}
    if not tasks:
        raise BadInput("--groups needs a suite's verdict or a board's entry: other runs belong to no group")
    suites, found = grouped(tasks.values(), lambda task: full_suite(str(task.suite))), []
    for suite, members in suites.items():
        for row in grouped(scores, lambda score: score.model.label).values():
            held = {score.task.column: score for score in row}
            lacking = {task.group for task in members if task.column not in held}
            whole = [_in_group(held[task.column], task.group) for task in members if task.group not in lacking]
            cells = list(abilities(whole).values())
            for cell in [overall(whole), *cells] if len(cells) > 1 and not lacking else cells:
                name = f"{suite}: {cell.task.name}" if len(suites) > 1 else cell.task.name
                found.append(cell._replace(task=cell.task._replace(name=name, fingerprint=name)))
    return sorted(found, key=lambda score: not score.task.name.endswith(OVERALL))


class Comparison:
    def __init__(
        self, scores: Sequence[Score], reference: str | None = None, groups: bool = False, left_out: Sequence[str] = ()
    ) -> None:
        """`left_out` says in sentences what has no score yet."""
        self.scores, self.left_out = with_usual_noise(scores), left_out
        self.cells = by_ability(self.scores) if groups and scores else self.scores
        rows = grouped(self.scores, lambda score: score.model.label)
        own = [label for label, row in rows.items() if row[0].runs and label.partition(" ")[0] not in MIXERS]
        self.reference = choose(reference, rows, "row") if reference else next(iter([*own, *rows]), "")
        self.rows = {label: rows[label] for label in [self.reference, *own, *rows] if scores}
        self.names = task_names(self.cells)
        self._columns = grouped(self.cells, lambda score: score.task.column)
        self._references = {cell.task.column: cell for cell in self.cells if cell.model.label == self.reference}
        self._tops = {column: max(same, key=lambda s: s.estimate.value) for column, same in self._columns.items()}

    def gap(self, cell: Score) -> Interval | None:
        """Its lead over the reference, if they can be compared."""
        reference = self._references.get(cell.task.column, cell)
        return None if reference is cell or are_unlike(cell, reference) else gap(cell, reference)

    def outcome(self, cell: Score) -> str | None:
        return found.outcome() if (found := self.gap(cell)) else None

    def is_best(self, cell: Score) -> bool:
        """Whether it is ahead of every other row."""
        same = self._columns[cell.task.column]
        is_top = len(same) > 1 and self._tops[cell.task.column] is cell
        others = (other for other in same if other is not cell)
        return is_top and all(not are_unlike(cell, other) and gap(cell, other).outcome() == "ahead" for other in others)

    def _pair(self, cell: Score) -> list[Score]:
        return [self._references[cell.task.column], cell]

    @cached_property
    def _sizes(self) -> tuple[dict[str, list[Cell]], str]:
        return _row_sizes(self.rows)

    def _cell(self, cell: Score, latex: bool) -> str:
        places = 3 if abs(cell.mean) < 10 else 2 if abs(cell.mean) < 100 else 1
        centre, spread = f"{cell.mean:z.{places}f}", "" if cell.spread is None else f"{cell.spread:.{places}f}"
        outcome, best = self.outcome(cell), self.is_best(cell)
        if latex:
            parts = [rf"\mathbf{{{centre}}}" if best else centre, spread and rf"_{{\pm {spread}}}"]
            return Latex(f"${''.join(parts)}{_LATEX_SIGNS[outcome]}$" + (r"\dag" if cell.failure else ""))
        marks = _SIGNS[outcome] + (" *" if best else "") + (" †" if cell.failure else "")
        return f"{centre} ± {spread}{marks}" if spread else centre + marks

    def table(self, latex: bool = False) -> Table:
        texts = {(cell.model.label, cell.task.column): self._cell(cell, latex) for cell in self.cells}
        rows = [[row, *self._sizes[0][row], *(texts.get((row, column)) for column in self.names)] for row in self.rows]
        return Table(["model", "parameters", "state", *self.names.values()], rows)

    def notes(self, latex: bool = False) -> Iterator[str]:
        yield from self.left_out
        if not self.cells:
            return
        yield self._about()
        yield from filter(None, self._sizes[1:])
        if len(self.rows) > 1:
            signs = "An arrow up or down is" if latex else "(+) and (-) are"
            tied, undecided, best = ("=", "no mark", "Bold") if latex else ("(=)", "(?)", "*")
            yield (
                f"{signs} ahead of and behind {self.reference}, by a 95% interval over seeds; {tied} is tied, to "
                f"within {TIE}; and {undecided} is undecided. {best} is ahead of every other row."
            )
        if not latex and (pairs := [self._pair(cell) for cell in self.cells if self.outcome(cell) == "undecided"]):
            _, cell = pair = min(pairs, key=new_runs)
            what = f"{cell.model.label} on {self.names[cell.task.column]}"
            yield f"The cheapest to decide is {what}: {for_comparison(pair)}"
        if fixed := [label for label, row in self.rows.items() if any(score.one_rate for score in row)]:
            yield f"With no choice of rate: {', '.join(fixed)}."
        if failed := [f"{s.model.label} on {s.task.name} ({s.failure})" for s in self.scores if s.failure]:
            sign = "A dagger" if latex else "†"
            yield f"{sign} marks a failed run or rung, which counts as the floor: {'; '.join(failed)}."
        yield from self.unlike()
        yield from self._unequal()

    def _about(self) -> str:
        metrics = grouped(self._columns.values(), lambda same: metric_name(same[0].task.metric))
        what = [f"{name} on {', '.join(self.names[s[0].task.column] for s in each)}" for name, each in metrics.items()]
        fewest, *_, most = sorted(2 * [len(score.seeds) for score in self.cells])
        seeds = f"{fewest} to {most} seeds" if fewest < most else counted(most, "seed")
        return (
            f"Test {'; '.join(what if len(what) > 1 else metrics)}: the mean and standard deviation of {seeds}, "
            "at the best rate on validation. State is the whole model's, in numbers."
        )

    def unlike(self) -> Iterator[str]:
        sides: dict[int, dict[str, None]] = {}
        for same in grouped(self.scores, lambda score: score.task.column).values():
            in_suites = [score for score in same if score.task.suite]
            if any(are_unlike(score, other) for score in in_suites for other in same):
                for score in (score for score in same if "model.layers" in score.model.budget):
                    sides.setdefault(score.model.budget["model.layers"], {})[score.model.label] = None
        if texts := [f"{counted(layers, 'layer')} in {', '.join(labels)}" for layers, labels in sides.items()]:
            yield f"Models of different depth are not compared: {'; '.join(texts)}."

    def _unequal(self) -> Iterator[str]:
        """Where rows differ in more than their names say, and where a row's runs are not of one model."""
        found: dict[str, list[str]] = {}
        for same in grouped(self.scores, lambda score: score.task.column).values():
            models = [score.model for score in same if score.model.budget]
            for key in differing(model.budget for model in models):
                unnamed = {m.label: m.budget[key] for m in models if key in m.budget and key not in m.options}
                if len(values := grouped(unnamed, unnamed.__getitem__)) > 1:
                    sides = (f"{setting_text(value)} for {', '.join(labels)}" for value, labels in values.items())
                    found.setdefault(f"{key} is {' and '.join(sides)}", []).append(same[0].task.name)
        for text, tasks in found.items():
            yield f"Not trained alike on {', '.join(tasks)}: {text}."
        for label, row in self.rows.items():
            params = [score.runs[0].model.params for score in row if score.runs and not score.task.suite]
            if keys := [key for key in differing(params) if key not in ("bidirectional", *told_lengths(0, 0))]:
                yield f"{label} differs from task to task in {', '.join(f'model.{key}' for key in keys)}."

    def section(self) -> Section:
        return Section("Comparison", self.table(), "\n".join(map(number, self.notes())))

    def latex(self) -> str:
        notes = [f"% {latex_text(note)}" for note in self.notes(latex=True)]
        return "\n".join([r"% Needs \usepackage{booktabs}. For the caption:", *notes, self.table(latex=True).latex()])

    def _in_order(self) -> list[Score]:
        order = {label: place for place, label in enumerate(self.rows)}
        return sorted(self.cells, key=lambda score: order[score.model.label])

    def _record(self, cell: Score) -> dict[str, Any]:
        task, outcome = cell.task, self.outcome(cell)
        found: dict[str, Any] = {"model": cell.model.label, "task": self.names[task.column], "suite": task.suite}
        found |= {"metric": task.metric, "score": cell.mean, "spread": cell.spread, "floor": task.floor}
        found |= {"outcome": outcome, "best": self.is_best(cell)}
        found |= dict(zip(("difference", "low", "high"), (self.gap(cell) or Interval()).known(), strict=True))
        found |= {
            "to_decide": for_comparison(self._pair(cell)) if outcome == "undecided" else None,
            "failed": cell.failure,
        }
        if not cell.parts:
            found |= {"lr": cell.lr, **cell.size.model_dump(), "ess": cell.measured("ess"), "tss": cell.measured("tss")}
        return found

    def records(self) -> list[dict[str, Any]]:
        """One for each cell, with its numbers in full."""
        found = []
        for cell in self._in_order():
            rungs = [{"level": rung.level, "score": rung.mean, "failed": rung.seeds.count(None)} for rung in cell.rungs]
            found.append(self._record(cell) | {"seeds": cell.scores, "rungs": rungs})
        return found

    def csv(self) -> str:
        rows = [
            self._record(cell) | seed_columns(cell) | {f"rungs.{rung.level}.score": rung.mean for rung in cell.rungs}
            for cell in self._in_order()
        ]
        return Table.of(columns(rows)).csv()


def _row_sizes(rows: Mapping[str, Sequence[Score]]) -> tuple[dict[str, list[Cell]], str]:
    """Each row's parameters and state, and a note. Both depend on the task, so all rows are counted on one footing."""
    every = [score for row in rows.values() for score in row]
    held = [{score.task.column for score in row} for row in rows.values()]
    if shared := {score.task.column for score in every}.intersection(*held):
        kept = {model: [score for score in row if score.task.column in shared] for model, row in rows.items()}
        tasks = ", ".join(dict.fromkeys(score.task.name for score in every if score.task.column in shared))
        note = "" if all(own == shared for own in held) else f"Sizes are on the tasks that every row has: {tasks}."
    else:
        # A bidirectional model has a second mixer in each layer, so it counts only if all are bidirectional.
        least = min(map(_is_bidirectional, every), default=False)
        kept = {m: [_without_task(s) for s in row if _is_bidirectional(s) == least] for m, row in rows.items()}
        note = _APART
    return {model: [_size_cell(row, "parameters"), _size_cell(row, "state")] for model, row in kept.items()}, note


def _is_bidirectional(score: Score) -> bool:
    return bool(score.model.budget.get("model.bidirectional"))


def _size_cell(row: Sequence[Score], what: str) -> Cell:
    """The mean over the tasks; or the range, where a suite has one task at several sizes."""
    values, bound = [getattr(s.size, what) for s in row], what == "state" and any(s.size.lower_bound for s in row)
    if None not in values and len({score.task.fingerprint for score in row}) < len(row):
        return f"{'at least ' if bound else ''}{min(values):,} to {max(values):,}"
    return at_least(mean(values), bound)


def _without_task(score: Score) -> Score:
    """With the parameters of its blocks alone, and only a state that is the same at every length."""
    from seqbench_baselines.backbones import Backbone, Interface, parameter_count

    parameters, size = None, score.size
    if score.task.spec and size.parameters and "model.backbone" in score.model.budget:
        task = score.task.spec.load()
        config = BackboneConfig(**section(score.model.budget, "model"))
        ends = Backbone([], Interface(task.tokens, task.channels, task.outputs, task.bottleneck), config)
        parameters = size.parameters - parameter_count(ends)
    fixed = any(run.memory.state and run.memory.state.grows is False for run in score.runs)
    state = size.state if fixed else None
    return score._replace(size=Size(parameters=parameters, state=state, lower_bound=size.lower_bound))
