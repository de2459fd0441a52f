"""What a study works with: a folder, machines, a size, and the user's own model or text."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from seqbench.core.files import json_hash, write_text
from seqbench.core.settings import Settings
from seqbench.records.result import Result, require_all_finished
from seqbench.records.spec import RunSpec
from seqbench.records.verdict import best_rate
from seqbench.runner.machines import Machines, running
from seqbench.runner.sweep import grid_of, plan_sweep
from seqbench.studies.corpus import read_texts
from seqbench.studies.registry import Size
from seqbench.studies.rows import Row
from seqbench_generators.scoring import merit, normalized

T = TypeVar("T")


class LabelledRun(NamedTuple):
    labels: Row
    result: Result
    folder: Path

    def row(self) -> Row:
        """A ladder's run is scored on its longest rung, where its ESS is from. A failed run scores the floor."""
        result, memory = self.result, self.result.memory
        score, floor = result.score, result.metrics["floor"]
        if result.rungs:
            top = max(result.rungs, key=lambda rung: (rung.length, rung.level))
            score, floor = top.score, top.floor
        score = floor if score is None else score
        own = {"model": result.model.name, "task": result.task.name, "seed": result.seed, "lr": result.train["lr"]}
        scores = {"status": result.status, "score": score, "normalized": normalized(score, floor)}
        return own | self.labels | scores | {"ess": memory.ess, "tss": memory.tss}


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

    def ladder(self, task: str, rungs: Sequence[Settings], **params: int) -> Settings:
        """The axis of a sweep that trains on these rungs in turn. Each must be longer than the last."""
        tables = ", ".join(map(_inline_table, rungs))
        text = f'task = "{task}"\nlevel = "seq_len"\nparams = {_inline_table(params)}\nrungs = [{tables}]\n'
        path = self.out.absolute() / "ladders" / f"{task}-{json_hash(text)[:8]}.toml"
        write_text(path, text)
        return {"ladders": str(path)}

    def run(self, sweeps: list[tuple[Row, Settings]]) -> list[LabelledRun]:
        """Run sweeps, each with labels for its rows.

        Of several rates, each runs on the first seed, and the best on validation then runs on the others.
        """
        self.machines.require_ready(self.out)
        settings: dict[tuple[str, str], dict[float, list[tuple[Row, RunSpec]]]] = defaultdict(lambda: defaultdict(list))
        for labels, axes in sweeps:
            plan = plan_sweep(grid_of({}, {"train.state_budget": 0} | axes, "the study", Path()), self.machines)
            for _, spec in plan.runs:
                key = str(labels), spec.at_rate(1.0).model_copy(update={"seed": 0}).id
                settings[key][spec.train.lr].append((labels, spec))
            for line in plan.skipped_lines():
                print(line, file=sys.stderr)
        first = [seeds[0][1] for rates in settings.values() for seeds in rates.values()]
        with running(self.out, self.machines, first) as runner:
            runner.train(first, "first seeds")
            require_all_finished(runner.results.values())
            chosen = []
            for rates in settings.values():
                merits = {rate: validation_merit(runner.results[seeds[0][1].id]) for rate, seeds in rates.items()}
                chosen += rates[best_rate(merits)]
            runner.train([spec for _, spec in chosen], "other seeds")
            require_all_finished(runner.results.values())
        return [LabelledRun(labels, runner.results[spec.id], runner.folders.of(spec).folder) for labels, spec in chosen]


def validation_merit(result: Result) -> float | None:
    return None if result.validation is None else merit(result.metric, result.validation)


def _inline_table(values: Settings) -> str:
    return "{ " + ", ".join(f"{key} = {value}" for key, value in values.items()) + " }"
