"""What a comparison found, as text, JSON, LaTeX, CSV and a figure."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from seqbench.comparing.looks import LOOKS, Pair, interval
from seqbench.comparing.sides import SUITE, Side
from seqbench.comparing.state import unequal
from seqbench.records.verdict import Size
from seqbench.report.points import KINDS, Point
from seqbench.report.stats import TIE, Interval, Outcome
from seqbench.report.table import Model, Score, grouped
from seqbench.report.tables import Cell, Latex, Section, Table, at_least, latex_text, listed, number
from seqbench.report.words import AGAINST, paragraph
from seqbench.runner.suites import load_suite


class Difference(NamedTuple):
    """`a` less `b`, on one ability."""

    a: Side
    b: Side
    ability: str
    scores: Pair | None
    """None if the time ran out before its first look."""

    @property
    def interval(self) -> Interval:
        return interval(self.scores) if self.scores else Interval()

    @property
    def outcome(self) -> Outcome:
        return self.interval.outcome()

    @property
    def seeds(self) -> int:
        return len(self.scores[0].seeds) if self.scores else 0

    def record(self) -> dict[str, Any]:
        means = [score.mean for score in self.scores] if self.scores else [None, None]
        found = {
            "a": self.a.label,
            "b": self.b.label,
            "ability": self.ability,
            "a_score": means[0],
            "b_score": means[1],
        }
        found |= dict(zip(("difference", "low", "high"), self.interval.known(), strict=True))
        return found | {"outcome": self.outcome, "seeds": self.seeds}

    def cells(self, latex: bool = False) -> list[Cell]:
        value, low, high = self.interval
        text = f"{value:+z.3f} [{max(low, -1):+.3f}, {min(high, 1):+.3f}]" if self.scores else None
        text = text and Latex("$" + text.replace(" [", r"\ [") + "$") if latex else text
        return [self.ability, *(self.record()[key] for key in ("a_score", "b_score")), text, self.outcome, self.seeds]


@dataclass(repr=False)
class Differences:
    found: Sequence[Difference]
    scores: Sequence[Sequence[Score]]
    """Each side's, on each ladder, with all its seeds."""
    sizes: Mapping[str, Size]
    """By side, on the first ladder."""
    runs: Mapping[str, Mapping[str, str]]
    """By side and ladder, the folder of one run, unless all are the board's."""
    minutes: float
    left_out: Sequence[str]
    picture: Path | None = None

    @property
    def differences(self) -> list[dict[str, Any]]:
        return [each.record() for each in self.found]

    def changes(self) -> list[str]:
        """Where one pair's decided outcomes differ between the values of a shared setting."""
        found = []
        for (a, b, ability), own in grouped(self.found, lambda d: (d.a.rival, d.b.rival, d.ability)).items():
            decided = grouped((each for each in own if each.outcome != "undecided"), lambda each: each.outcome)
            places = {key: listed(Model("", d.a.at).label.strip() for d in at) for key, at in decided.items()}
            if len(places) > 1:
                parts = ", and ".join(f"{AGAINST[outcome]} {b} at {at}" for outcome, at in places.items())
                found.append(f"The order changes on {ability}: {a} is {parts}.")
        return found

    def notes(self) -> Iterator[str]:
        if self.found[0].a.at and sum(each.outcome != "undecided" for each in self.found) > 1:
            yield from self.changes() or [f"No decided order changes with {listed(self.found[0].a.at)}."]
        yield from self.left_out
        for score in (score for own in self.scores for score in own):
            if said := ", ".join(filter(None, [score.failure, *score.remarks])):
                reason = next((f" ({run.reason})" for run in score.runs if run.reason), "")
                counted = ", which counts as 0" if score.failure else ""
                yield f"{score.model.name} on {score.task.name}: {said}{reason}{counted}."
        whole = Counter(task.group for task in load_suite(SUITE).tasks)
        for ability, own in grouped(self.scores[0], lambda score: str(score.task.group)).items():
            if len(own) < whole[ability]:
                yield f"Here {ability} stands for {listed(score.task.name for score in own)} alone."
        if any(each.outcome == "undecided" and each.seeds < LOOKS[-1] for each in self.found):
            yield f"The budget of {self.minutes:g} minutes ran out. Repeat the command to go on from here."
        yield (
            f"Scores are on test rows, from 0 for guessing to 1. Tied means within {TIE}. Each interval by itself has "
            f"a confidence of 95%, which allows for looking at it after {listed(map(str, LOOKS))} seeds."
        )

    def _sections(self) -> Iterator[Section]:
        for (a, b), own in grouped(self.found, lambda each: (each.a.label, each.b.label)).items():
            by_outcome = grouped(own, lambda each: each.outcome)
            parts = [f"{key} at {listed(d.ability for d in by_outcome[key])}" for key in AGAINST if key in by_outcome]
            opening = paragraph(" ".join([f"Against {b}, {a} is {'; '.join(parts)}.", *unequal(self.sizes, a, b)]))
            header = ["", a, b, "difference [95% interval]", "outcome", "seeds"]
            yield Section("", Table(header, [each.cells() for each in own]), opening=opening)
        first = self.scores[0][0].task.name
        rows = [
            [name, s.parameters, at_least(s.state, s.lower_bound), self.runs[name].get(first)]
            for name, s in self.sizes.items()
        ]
        drawn = [number(f"drawn in {self.picture}")] if self.picture else []
        table = Table([f"on {first}", "parameters", "state", "a run to inspect"], rows)
        yield Section("", table, "\n".join([*map(paragraph, self.notes()), *drawn]))

    def __repr__(self) -> str:
        return "\n\n".join(section.text() for section in self._sections())

    def _repr_html_(self) -> str:
        return "".join(section.html() for section in self._sections())

    def _every_note(self) -> list[str]:
        pairs = dict.fromkeys((each.a.label, each.b.label) for each in self.found)
        return list(dict.fromkeys([*(note for pair in pairs for note in unequal(self.sizes, *pair)), *self.notes()]))

    def json(self) -> dict[str, Any]:
        differences = [each.record() | {"at": each.a.at} for each in self.found]
        sizes = {name: size.model_dump(exclude={"budget"}) for name, size in self.sizes.items()}
        return {"format": 1, "differences": differences, "sizes": sizes, "runs": self.runs, "notes": self._every_note()}

    def __getitem__(self, key: str) -> Any:
        return self.json()[key]

    def latex(self) -> str:
        rows = [[each.a.label, each.b.label, *each.cells(latex=True)] for each in self.found]
        table = Table(["A", "B", "ability", "score of A", "score of B", "difference", "A is", "seeds"], rows)
        notes = [f"% {latex_text(note)}" for note in self._every_note()]
        return "\n".join([r"% Needs \usepackage{booktabs}. For the caption:", *notes, table.latex()])

    def render(self, form: str) -> str:
        if form == "json":
            return json.dumps(self.json(), indent=2, allow_nan=False)
        return (
            Table.from_records(self.differences).csv()
            if form == "csv"
            else self.latex()
            if form == "latex"
            else repr(self)
        )

    def plot(self, path: str | Path) -> bool:
        """Each difference against the one number that was varied for all; or else the scores on every rung."""
        from seqbench.report.drawing import save_points

        at, points = self.found[0].a.at, []
        if len(at) == 1 and all(type(x) in (int, float) and x > 0 for each in self.found for x in each.a.at.values()):
            form, note = "differences", "A bar is the 95% interval."
            for each in (each for each in self.found if each.scores):
                ((key, x),), (y, low, high) = each.a.at.items(), each.interval
                series = f"{each.a.rival} − {each.b.rival}"
                points.append(Point(each.ability, series, key, x, "difference", y, max(low, -1), min(high, 1)))
        else:
            form, note = "lines", "A bar is the range of the seeds."
            points = list(KINDS["ladders"].points([score for own in self.scores for score in own if score.seeds]))
        if points:
            save_points(points, form, Path(path), notes=[note, *self.changes()])
        return bool(points)
