"""Orders of GLA and attention, in four layers and in eight, on MQAR (Parnichkun et al., 2025)."""

import itertools
import statistics

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.studies.evidence import Claim, Row, advantage, both, correlation, grouped, having, levels, listed
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import dots, panels
from seqbench.studies.sizes import mqar, seeds
from seqbench.train.memory import SOLVED

TOLERANCE = 0.1
LARGEST, MEAN = "largest ESS", "mean ESS"

FOUR = [",".join(order) for order in itertools.product(("gla", "attention"), repeat=4) if len(set(order)) == 2]
EIGHT = [
    ",".join("attention" if layer % period == offset else "gla" for layer in range(8))
    for period in (2, 4, 8)
    for offset in range(period)
]
"""Jamba's pattern: attention once in each period."""


def collect(lab: Lab) -> list[Row]:
    task: Settings = {"train.ess_tolerances": TOLERANCE, "seeds": seeds(lab, quick=2, full=4)}
    if lab.size == "quick":
        task |= mqar(lab, 16) | {"train.steps": 300, "train.batch_size": 16}
    elif lab.size == "full":
        task |= mqar(lab, 32) | {"model.width": 32, "model.gla.state": 8, "train.lr": 5e-3, "train.ess_budget": 3.0}
    else:
        task |= mqar(lab, 64, 512)
    depths = {4: FOUR} if lab.size == "quick" else {4: FOUR, 8: EIGHT}
    sweeps = [({"layers": n}, task | {"models": orders, "model.layers": n}) for n, orders in depths.items()]
    return [_row(run) for run in lab.run(sweeps)]


def _row(run: LabelledRun) -> Row:
    kinds, layers = run.result.model.name.split(","), run.result.memory.layers
    found = [layer.tolerance_ess or 0.0 for layer in layers if kinds[layer.layer] == "attention"] or [0.0]
    return run.row() | {
        "attention layers": kinds.count("attention"),
        LARGEST: max(found),
        MEAN: statistics.fmean(found),
    }


def judge(rows: list[Row]) -> list[Claim]:
    claims = []
    for (layers,), own in grouped(rows, "layers").items():
        found = {key: correlation(own, key, "score") for key in (LARGEST, MEAN)}
        lead, solved = advantage(own, LARGEST, MEAN, "score"), sum(row["normalized"] >= SOLVED for row in own)
        claims.append(
            Claim(
                f"In {layers} layers, the attention layers' largest ESS tracks accuracy, and better than their mean.",
                both(found[LARGEST].above(0), lead.above(0)),
                f"Rank correlations over {len(own)} runs, of which {solved} solve the task: "
                f"{listed(found | {'difference': lead})}.",
            )
        )
    return claims


def draw(rows: list[Row]) -> Figure:
    depths = levels(rows, "layers")
    figure, found = panels(2 * len(depths), rows=len(depths), width=4, height=2.9)
    for axes, (layers, key) in zip(found, itertools.product(depths, (LARGEST, MEAN)), strict=True):
        dots(axes, having(rows, layers=layers), key, "score", "attention layers", range(1, 5))
        axes.set(title=f"{layers} layers", xlabel=f"{key} of the attention layers, at {TOLERANCE:g}")
        axes.set(ylabel="test accuracy", ylim=(0, 1.05))
    marks = dict(sorted({f"{line.get_label()} attention": line for axes in found for line in axes.get_lines()}.items()))
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=4, frameon=False)
    return figure
