"""Orders of GLA and attention, in four layers and in eight, on MQAR (Parnichkun et al., 2025)."""

import itertools
from statistics import fmean

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.stats import Claim, Comparison
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import dots, panels, with_legend
from seqbench.studies.rows import Row, Rows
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
    task: Settings = {"train.ess_tolerances": TOLERANCE} | lab.seeds(quick=2, full=4)
    if lab.size == "quick":
        task |= lab.mqar(16) | {"train.steps": 300, "train.batch_size": 16}
    elif lab.size == "full":
        task |= lab.mqar(32) | {"model.width": 32, "model.gla.state": 8, "train.lr": 5e-3, "train.ess_budget": 3.0}
    else:
        task |= lab.mqar(64, 512)
    depths = {4: FOUR} if lab.size == "quick" else {4: FOUR, 8: EIGHT}
    sweeps = [({"layers": n}, task | {"models": orders, "model.layers": n}) for n, orders in depths.items()]
    return [_row(run) for run in lab.run(sweeps)]


def _row(run: LabelledRun) -> Row:
    kinds, layers = run.result.model.name.split(","), run.result.memory.layers
    found = [layer.tolerance_ess or 0.0 for layer in layers if kinds[layer.layer] == "attention"] or [0.0]
    return run.row() | {"attention layers": kinds.count("attention"), LARGEST: max(found), MEAN: fmean(found)}


def judge(rows: Rows) -> list[Claim]:
    claims = []
    for layers, own in rows.by("layers").items():
        text = f"In {layers} layers, the attention layers' largest ESS tracks accuracy, and better than their mean."
        tracks = Comparison("the largest ESS's rank correlation", own.correlation(LARGEST, "score"))
        leads = Comparison("that minus the mean ESS's", own.advantage(LARGEST, MEAN, "score"))
        solved = sum(score >= SOLVED for score in own.column("normalized"))
        claims.append(Claim(text, [tracks, leads], note=f"Of {len(own)} runs, {solved} solve the task."))
    return claims


def draw(rows: Rows) -> Figure:
    depths = rows.by("layers")
    figure, found = panels(len(depths), 2)
    for axes, (layers, key) in zip(found, itertools.product(depths, (LARGEST, MEAN)), strict=True):
        counts = depths[layers].by("attention layers")
        dots(axes, {f"{count} attention": counts[count] for count in range(1, 5)}, key, "score")
        axes.set(title=f"{layers} layers", xlabel=f"{key} of the attention layers, at {TOLERANCE:g}")
        axes.set(ylabel="test accuracy", ylim=(0, 1.05))
    return with_legend(figure)
