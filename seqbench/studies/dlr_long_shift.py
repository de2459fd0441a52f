"""How far a DLR of N states can shift (Gupta, Mehta and Berant, 2022)."""

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.figures import log_axis
from seqbench.studies.evidence import Claim, Row, both, column, gap, having, levels, listed
from seqbench.studies.lab import Lab
from seqbench.studies.panels import lines, panels
from seqbench.studies.sizes import seeds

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
            axes["seeds"] = seeds(lab, quick=2, full=4)
            small = _SMALL | {"train.batch_size": max(1, 512 // length)}
            sweeps.append(({"state": state, "length": length, "ratio": ratio}, axes if published else axes | small))
    return [run.row() for run in lab.run(sweeps)]


def judge(rows: list[Row]) -> list[Claim]:
    far, falls, leads = max(levels(rows, "ratio")), {}, {}
    for state in levels(rows, "state"):
        dlr, product = (having(rows, model=model, state=state) for model in ("dlr", "dlr-prod"))
        falls[f"N={state}:"] = gap(column(dlr, "score", ratio=1), column(dlr, "score", ratio=far))
        leads[f"N={state}:"] = gap(column(product, "score", ratio=far), column(dlr, "score", ratio=far))
    return [
        Claim(
            "DLR's R² falls once the length is well past N.",
            both(*(fall.above(_FALL) for fall in falls.values())),
            f"R² at L=N minus R² at L={far}N, which must be above {_FALL}. {listed(falls)}.",
        ),
        Claim(
            "DLR-prod holds far longer.",
            both(*(lead.above(_LEAD) for lead in leads.values())),
            f"DLR-prod minus DLR at L={far}N, which must be above {_LEAD}. {listed(leads)}.",
        ),
    ]


def draw(rows: list[Row]) -> Figure:
    states = levels(rows, "state")
    figure, found = panels(len(states))
    for axes, state in zip(found, states, strict=True):
        lines(axes, having(rows, state=state), "length", "score", by="model")
        log_axis(axes)
        axes.set(title=f"N = {state}", xlabel="length", ylabel="test R²", ylim=(-0.05, 1.05))
    found[0].legend(frameon=False)
    return figure
