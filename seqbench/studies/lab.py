"""What a study works with, and how its data, figure and verdict are filed."""

import hashlib
import importlib
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple

from seqbench.core.devices import describe_hardware
from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash, locked, write_json, write_text
from seqbench.core.settings import Settings
from seqbench.records.provenance import versions
from seqbench.records.result import Record, Result, read_stored, require_all_finished
from seqbench.records.spec import RunSpec
from seqbench.records.verdict import best_rate
from seqbench.report.figures import save_figure
from seqbench.report.tables import Table
from seqbench.runner.machines import Machines, running
from seqbench.runner.sweep import grid_of, plan_sweep
from seqbench.studies.evidence import Claim, Row
from seqbench.studies.registry import FIRST_NAME, Size
from seqbench_generators.scoring import merit, normalized

VERDICT_NAME, DATA_NAME, FIGURE_NAME = "verdict.json", "data.csv", "figure.png"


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


class Lab(NamedTuple):
    out: Path
    machines: Machines
    size: Size
    language_model: str | None = None
    texts: Sequence[str] = ()
    """The user's, one for each file."""

    @property
    def subject(self) -> str | None:
        text = hashlib.sha256("\0".join(self.texts).encode()).hexdigest()[:16] if self.texts else None
        return " ".join(filter(None, [self.language_model, text])) or None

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


class Finding(Record):
    format: Literal[1] = 1
    study: str
    size: str
    subject: str | None = None
    """The user's language model and the hash of their text, if they gave either."""
    claims: list[dict[str, str]]
    notes: list[str] = []
    """Figures that no claim is judged by."""
    hardware: dict[str, Any]
    versions: dict[str, str]

    def text(self, out: Path) -> str:
        claims = "".join(f"\n{c['outcome'].upper()}: {c['claim']}\n  {c['evidence']}\n" for c in self.claims)
        claims += "".join(f"\n{note}\n" for note in self.notes)
        files = f"saved in {out}: {DATA_NAME}, {FIGURE_NAME}, {VERDICT_NAME}"
        hint = ". It has too few seeds and steps to decide much: see --size full" if self.size == FIRST_NAME else ""
        return f"{self.study}, at the {_spoken(self.size)} size{hint}\n{claims}\n{files}"


def _spoken(size: str) -> str:
    return "quick" if size == FIRST_NAME else size


def judged(study: ModuleType, rows: list[Row]) -> list[Claim]:
    """A run that diverged or ran out of memory says nothing of what its model can learn."""
    claims: list[Claim] = study.judge(rows)
    if failed := sum(row.get("status") not in (None, "ok") for row in rows):
        return [
            Claim(c.claim, "cannot be told", f"{failed} runs failed, and count as the floor. {c.evidence}")
            for c in claims
        ]
    return claims


def noted(study: ModuleType, rows: list[Row]) -> list[str]:
    return list(study.notes(rows)) if hasattr(study, "notes") else []


def run_study(name: str, lab: Lab, overwrite: bool) -> Finding:
    study = importlib.import_module(f"seqbench.studies.{name.replace('-', '_')}")
    out, size, device = lab.out, FIRST_NAME if lab.size == "quick" else lab.size, lab.machines.local_device()
    if not overwrite:
        _require_own(out, name, size, lab.subject)
    rows: list[Row] = study.collect(lab)
    claims = judged(study, rows)
    finding = Finding(
        study=name,
        size=size,
        subject=lab.subject,
        claims=[claim._asdict() for claim in claims],
        notes=noted(study, rows),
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
            raise BadInput(f"{out} holds {earlier.study} at the {_spoken(earlier.size)} size: {advice}")
        if earlier.subject != subject:
            raise BadInput(f"{out} holds {name} for another model or text: {advice}")
    elif there := [path for path in (out / DATA_NAME, out / FIGURE_NAME) if path.exists()]:
        raise BadInput(f"{there[0]} exists: {advice}")
