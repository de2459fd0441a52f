"""Running a study, judging its claims, and filing its data, figure and verdict."""

import hashlib
import importlib
import shlex
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from seqbench.core.devices import describe_hardware
from seqbench.core.errors import BadInput
from seqbench.core.files import locked, write_json, write_text
from seqbench.records.provenance import versions
from seqbench.records.result import Record
from seqbench.records.stored import Json, migration, read_stored
from seqbench.report.figures import save_figure
from seqbench.report.stats import Claim, Comparison, Interval
from seqbench.report.tables import Table
from seqbench.studies.lab import Lab
from seqbench.studies.rows import Rows

VERDICT_NAME, DATA_NAME, FIGURE_NAME = "verdict.json", "data.csv", "figure.png"


class Finding(Record):
    format: Literal[2] = 2
    study: str
    size: str
    subject: str | None = None
    """The user's language model and the hash of their text, if they gave either."""
    claims: list[dict[str, str]]
    """Each has `claim`, `outcome` and `evidence`. An undecided one has the `command` that could decide it, if any."""
    notes: list[str] = []
    """Figures that no claim is judged by."""
    hardware: dict[str, Any]
    versions: dict[str, str]

    def text(self, out: Path) -> str:
        parts = [f"{self.study}, at the {self.size} size"]
        for claim in self.claims:
            advice = f"\nThis could decide it: {claim['command']}" if "command" in claim else ""
            parts.append(f"{claim['outcome'].upper()}: {claim['claim']}\n{claim['evidence']}{advice}")
        return "\n\n".join([*parts, *self.notes, f"saved in {out}: {DATA_NAME}, {FIGURE_NAME}, {VERDICT_NAME}"])


@migration(Finding, format=1)
def _in_other_words(finding: Json, _: Path) -> None:
    outcomes = {"held": "held", "did not hold": "failed", "cannot be told": "undecided"}
    for claim in finding["claims"]:
        claim["outcome"] = outcomes[claim["outcome"]]
    finding.update(format=2, size="quick" if finding["size"] == "small" else finding["size"])


def load_study(name: str) -> ModuleType:
    return importlib.import_module(f"seqbench.studies.{name.replace('-', '_')}")


def judged(study: ModuleType, rows: Rows) -> tuple[list[Claim], dict[str, Table]]:
    """The claims, and by title the tables that none rests on. A failed run leaves every claim undecided."""
    claims = study.judge(rows)
    if failed := sum(status != "ok" for status in rows.column("status")):
        premise = Comparison("runs that failed, and count as the floor", Interval(failed, failed, failed), "behind", 1)
        claims = [claim._replace(premises=[premise, *claim.premises]) for claim in claims]
    return claims, study.tables(rows) if hasattr(study, "tables") else {}


def larger_command(name: str, lab: Lab) -> str | None:
    """The study at its next size. A size would only choose the language model, so a user's own has no next."""
    size = lab.pick(quick="full", full="published", published=None)
    if size is None or lab.language_model:
        return None
    text = ["--text-file", str(lab.text_file)] if lab.text_file else []
    return shlex.join(["seqbench", "study", name, "--size", size, *text, "--out", f"{lab.out}-{size}"])


def _filed(claim: Claim, command: str | None) -> dict[str, str]:
    filed = {"claim": claim.text, "outcome": claim.status, "evidence": f"{claim.table().text()}\n{claim.note}".strip()}
    return filed | {"command": command} if command and claim.status == "undecided" else filed


def run_study(name: str, lab: Lab, overwrite: bool) -> Finding:
    study, out, device = load_study(name), lab.out, lab.machines.local_device()
    text_hash = hashlib.sha256("\0".join(lab.texts).encode()).hexdigest()[:16] if lab.texts else None
    subject = " ".join(filter(None, [lab.language_model, text_hash])) or None
    if not overwrite:
        _require_own(out, name, lab.size, subject)
    rows = Rows(study.collect(lab))
    claims, tables = judged(study, rows)
    finding = Finding(
        study=name,
        size=lab.size,
        subject=subject,
        claims=[_filed(claim, larger_command(name, lab)) for claim in claims],
        notes=[f"{title}\n{table.text()}" for title, table in tables.items()],
        hardware=describe_hardware(device),
        versions=versions(),
    )
    with locked(out):
        write_json(out / VERDICT_NAME, finding.model_dump(mode="json"))  # First: it marks the others as this study's.
        write_text(out / DATA_NAME, Table.from_records(rows).csv() + "\n")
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
