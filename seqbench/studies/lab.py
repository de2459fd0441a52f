"""What a study works with: a folder, machines, a size, and the user's own model or text."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from seqbench.core.settings import Settings
from seqbench.records.result import Result
from seqbench.report.reading import score_of
from seqbench.runner.machines import Machines, running, search_rates
from seqbench.runner.suites import Search
from seqbench.runner.sweep import plan_sweep, read_grid
from seqbench.studies.corpus import read_texts
from seqbench.studies.registry import Size
from seqbench.studies.rows import Row
from seqbench_generators.scoring import normalized

T = TypeVar("T")


class LabelledRun(NamedTuple):
    labels: Row
    result: Result
    folder: Path

    def row(self) -> Row:
        """A ladder's run is scored on its longest rung, where its ESS is from. A failed run scores the floor."""
        result, found = self.result, score_of([self.result])
        score, floor = found.mean, found.task.floor
        if result.rungs:
            top = max(result.rungs, key=lambda rung: (rung.length, rung.level))
            floor = top.floor
            score = floor if top.score is None else top.score
        own = {"model": result.model.name, "task": result.task.name, "seed": result.seed, "lr": found.lr}
        scores = {"status": result.status, "score": score, "normalized": normalized(score, floor)}
        return own | self.labels | scores | {"ess": found.seeds[0].ess, "tss": found.seeds[0].tss}


@dataclass
class Lab:
    out: Path
    machines: Machines
    size: Size
    language_model: str | None = None
    text_file: Path | None = None

    @cached_property
    def texts(self) -> list[str]:
        """The user's, one for each file."""
        return read_texts(self.text_file, self.out) if self.text_file else []

    def pick(self, quick: T, full: T, published: T) -> T:
        return {"quick": quick, "full": full, "published": published}[self.size]

    def seeds(self, quick: int, full: int, published: int = 3) -> Settings:
        return {"seeds": list(range(self.pick(quick, full, published)))}

    def run(self, sweeps: list[tuple[Row, Settings]]) -> list[LabelledRun]:
        """Run sweeps, each with labels for its rows.

        Of several rates, each runs on the first seed, and the best on validation then runs on the others.
        """
        self.machines.require_ready(self.out)
        searches, labels = [], []
        for own, axes in sweeps:
            grid = read_grid({}, {"train.state_budget": 0} | axes)
            first = {key: values[:1] if key in ("seeds", "train.lr") else values for key, values in grid.items()}
            for _, spec in plan_sweep(first, self.machines).runs:
                searches.append((spec, Search(tuple(grid.get("train.lr", [spec.train.lr])), grid["seeds"])))
                labels.append(own)
        with running(self.out, self.machines, [spec for spec, _ in searches]) as runner:
            found = search_rates(runner, searches)
        return [
            LabelledRun(own, runner.results[spec.id], runner.folders.of(spec).folder)
            for own, (_, chosen) in zip(labels, found, strict=True)
            for spec in chosen
        ]
