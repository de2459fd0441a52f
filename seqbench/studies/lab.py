"""What a study works with: a folder, machines, a size with its settings, and the user's own model or text."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

from seqbench.core.files import json_hash, write_text
from seqbench.core.settings import Settings
from seqbench.records.result import Result
from seqbench.runner.machines import Machines, running, search_rates
from seqbench.runner.suites import Search
from seqbench.runner.sweep import plan_sweep, read_grid
from seqbench.studies.corpus import read_texts
from seqbench.studies.registry import Size
from seqbench.studies.rows import Row
from seqbench_generators.scoring import normalized

T = TypeVar("T")

# The ESS studies share these settings. docs/evidence.md gives the reasons.
QUICK: Settings = {
    "model.width": 32,
    "train.steps": 600,
    "train.batch_size": 32,
    "train.lr": 1e-2,
    "train.weight_decay": 0.1,
    "train.evaluations": 6,
    "train.validation_rows": 128,
    "train.test_rows": 512,
    "train.ess_budget": 0.3,
}
FULL: Settings = {
    "model.width": 64,
    "model.short_conv": 0,
    "model.mlp_ratio": 2,
    "model.equal_parameters": False,
    "model.tie_embeddings": False,
    "train.steps": 1000,
    "train.lr": 3e-3,
    "train.schedule": "trapezoid",
    "train.beta2": 0.95,
    "train.weight_decay": 0.1,
}
PUBLISHED: Settings = {"model.width": 128, "train.lr": [1e-4, 4.64e-4, 2.15e-3, 1e-2]}


class LabelledRun(NamedTuple):
    labels: Row
    result: Result
    folder: Path

    def row(self) -> Row:
        """A ladder's run is scored on its longest rung, where its ESS is from. A failed run scores the floor."""
        result = self.result
        top = max(result.rungs, key=lambda rung: (rung.length, rung.level), default=result)
        score = top.floor if top.score is None else top.score
        own = {"model": result.model.name, "task": result.task.name, "seed": result.seed, "lr": result.train["lr"]}
        scores = {"status": result.status, "score": score, "normalized": normalized(score, top.floor)}
        return own | self.labels | scores | {"ess": result.memory.ess, "tss": result.memory.tss}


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

    def mqar(self, pairs: int, length: int | None = None) -> Settings:
        """By default as short as the pairs allow.

        At the full size it is a ladder, which doubles the pairs and then the length, as a model without a short
        convolution would otherwise spend most of its steps on a plateau.
        """
        length = length or 4 * pairs
        task = {"task.kv_pairs": pairs, "task.seq_len": length}
        if self.size == "quick":
            return QUICK | task | {"tasks": "mqar", "task.vocab_size": 64}
        if self.size == "published":
            return PUBLISHED | task | {"tasks": "mqar/paper"}
        return self.ladder_up_to("mqar", "kv_pairs", pairs, length, vocabulary=128)

    def ladder_up_to(self, task: str, key: str, demand: int, length: int, vocabulary: int) -> Settings:
        """The full size's training, on rungs that double in length from 8. `key` is a quarter of it, up to `demand`."""
        lengths = [8 * 2**k for k in range((length // 8).bit_length())]
        rungs = ", ".join(f"{{ {key} = {min(demand, steps // 4)}, seq_len = {steps} }}" for steps in lengths)
        text = f'task = "{task}"\nlevel = "seq_len"\nparams = {{ vocab_size = {vocabulary} }}\nrungs = [{rungs}]\n'
        path = self.out.absolute() / "ladders" / f"{task}-{json_hash(text)[:8]}.toml"
        write_text(path, text)
        return FULL | {"ladders": str(path)}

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
