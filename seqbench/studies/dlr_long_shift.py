"""How far a DLR of N states can shift (Gupta, Mehta and Berant, 2022)."""

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report import drawing
from seqbench.report.points import Point
from seqbench.report.stats import Claim, Comparison
from seqbench.studies.lab import Lab
from seqbench.studies.rows import Row, Rows

_FALL, _LEAD = 0.3, 0.1
_SMALL: Settings = {
    "train.steps": 1500,
    "train.lr": 2e-3,
    "train.schedule": "cosine",
    "train.evaluations": 3,
    "train.stop_at": 0.999,
    "train.validation_rows": 32,
    "train.test_rows": 128,
    "train.ess_budget": 0,
}


def collect(lab: Lab) -> list[Row]:
    sweeps, published = [], lab.size == "published"
    for state in (1024, 4096) if published else (16, 64):
        for ratio in (1, 4, 16, 64, 256) if published else (1, 2, 4, 8, 16):
            length = ratio * state
            axes = {"models": ["dlr", "dlr-prod"], "tasks": "shift/16k", "task.seq_len": length, "model.state": state}
            axes |= lab.seeds(quick=2, full=4)
            small = _SMALL | {"train.batch_size": max(1, 512 // length)}
            sweeps.append(({"state": state, "length": length, "ratio": ratio}, axes if published else axes | small))
    return [run.row() for run in lab.run(sweeps)]


def judge(rows: Rows) -> list[Claim]:
    far, falls, leads = max(rows.column("ratio")), [], []
    for state, own in rows.by("state").items():
        dlr = own.where(model="dlr", ratio=far)
        fall = own.where(model="dlr", ratio=1).minus(dlr, "score")
        lead = own.where(model="dlr-prod", ratio=far).minus(dlr, "score")
        falls.append(Comparison(f"R² at L=N minus R² at L={far}N, for N={state}", fall, bar=_FALL))
        leads.append(Comparison(f"DLR-prod minus DLR at L={far}N, for N={state}", lead, bar=_LEAD))
    return [Claim("DLR's R² falls once the length is well past N.", falls), Claim("DLR-prod holds far longer.", leads)]


def draw(rows: Rows) -> Figure | None:
    points = []
    for (state, model, length), own in rows.by("state", "model", "length").items():
        mean, scores = own.mean("score").value, own.column("score")
        points.append(Point(f"N = {state}", model, "length", length, "test R²", mean, min(scores), max(scores)))
    return drawing.draw(points, "lines")
