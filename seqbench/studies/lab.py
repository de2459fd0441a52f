"""What a study works with, and how its data, figure and verdict are filed."""

import hashlib
import importlib
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from seqbench.core.devices import describe_hardware
from seqbench.core.errors import BadInput
from seqbench.core.files import locked, write_json, write_text
from seqbench.core.settings import Settings
from seqbench.experiments.runner import Machines, running
from seqbench.experiments.sweep import as_grid, plan_sweep
from seqbench.report.figures import save_figure
from seqbench.report.tables import Table
from seqbench.runs.provenance import versions
from seqbench.runs.result import Record, Result, read_stored
from seqbench.runs.verdict import best_rate
from seqbench.studies.evidence import Claim, Row
from seqbench_generators.scoring import normalized

VERDICT_NAME, DATA_NAME, FIGURE_NAME = "verdict.json", "data.csv", "figure.png"


class LabelledRun(NamedTuple):
    labels: Row
    result: Result
    folder: Path

    def row(self) -> Row:
        """A failed run scores the floor, and has no ESS."""
        result, memory, floor = self.result, self.result.memory, self.result.metrics["floor"]
        score = floor if result.score is None else result.score
        own = {"model": result.model.name, "task": result.task.name, "seed": result.seed, "lr": result.train["lr"]}
        scores = {"status": result.status, "score": score, "normalized": normalized(score, floor)}
        return own | self.labels | scores | {"ess": memory.ess, "tss": memory.tss}


class Lab(NamedTuple):
    out: Path
    machines: Machines
    published: bool
    language_model: str | None = None
    text: str | None = None

    @property
    def subject(self) -> str | None:
        text = None if self.text is None else hashlib.sha256(self.text.encode()).hexdigest()[:16]
        return " ".join(filter(None, [self.language_model, text])) or None

    def run(self, sweeps: list[tuple[Row, Settings]]) -> list[LabelledRun]:
        """Run sweeps, each with labels for its rows. Of several learning rates, the best on validation stays."""
        planned = []
        for labels, axes in sweeps:
            plan = plan_sweep(as_grid({"seeds": 0} | axes), self.machines)
            planned += [(labels, spec) for _, spec in plan.runs]
            for line in plan.skipped_lines():
                print(line, file=sys.stderr)
        specs = [spec for _, spec in planned]
        with running(self.out, self.machines, specs) as runner:
            runner.train(specs)
        rivals: dict[tuple[str, str], dict[float, LabelledRun]] = defaultdict(dict)
        for labels, spec in planned:
            run = LabelledRun(labels, runner.results[spec.id], runner.folders.of(spec))
            rivals[str(labels), spec.at_rate(1.0).id][spec.train.lr] = run
        return [runs[best_rate({lr: run.result.validation for lr, run in runs.items()})] for runs in rivals.values()]


class Finding(Record):
    format: Literal[1] = 1
    study: str
    size: str
    subject: str | None = None
    """The user's language model and the hash of their text, if they gave either."""
    claims: list[dict[str, str]]
    hardware: dict[str, Any]
    versions: dict[str, str]

    def text(self, out: Path) -> str:
        claims = "".join(f"\n{c['outcome'].upper()}: {c['claim']}\n  {c['evidence']}\n" for c in self.claims)
        files = f"saved in {out}: {DATA_NAME}, {FIGURE_NAME}, {VERDICT_NAME}"
        return f"{self.study}, at the {self.size} size\n{claims}\n{files}"


def judged(study: ModuleType, rows: list[Row]) -> list[Claim]:
    """A run that diverged or ran out of memory says nothing of what its model can learn."""
    claims: list[Claim] = study.judge(rows)
    if failed := sum(row.get("status") not in (None, "ok") for row in rows):
        return [
            Claim(c.claim, "cannot be told", f"{failed} runs failed, and count as the floor. {c.evidence}")
            for c in claims
        ]
    return claims


def run_study(name: str, lab: Lab, overwrite: bool) -> Finding:
    study = importlib.import_module(f"seqbench.studies.{name.replace('-', '_')}")
    out, size, device = lab.out, "published" if lab.published else "small", lab.machines.local_device()
    if not overwrite:
        _require_own(out, name, size, lab.subject)
    rows: list[Row] = study.collect(lab)
    claims = judged(study, rows)
    finding = Finding(
        study=name,
        size=size,
        subject=lab.subject,
        claims=[claim._asdict() for claim in claims],
        hardware=describe_hardware(device),
        versions=versions(),
    )
    header = list(dict.fromkeys(key for row in rows for key in row))
    with locked(out):
        write_json(out / VERDICT_NAME, finding.model_dump(mode="json"))  # First: it marks the others as this study's.
        write_text(out / DATA_NAME, Table(header, [[row.get(key) for key in header] for row in rows]).csv() + "\n")
        save_figure(study.draw(rows), out / FIGURE_NAME)
    return finding


def _require_own(out: Path, name: str, size: str, subject: str | None) -> None:
    advice = "choose another --out, or pass --overwrite"
    if (out / VERDICT_NAME).exists():
        earlier = read_stored(Finding, out / VERDICT_NAME)
        if (earlier.study, earlier.size) != (name, size):
            raise BadInput(f"{out} holds {earlier.study} at the {earlier.size} size: {advice}")
        if earlier.subject != subject:
            raise BadInput(f"{out} holds {name} for another model or text: {advice}")
    elif there := [path for path in (out / DATA_NAME, out / FIGURE_NAME) if path.exists()]:
        raise BadInput(f"{there[0]} exists: {advice}")
