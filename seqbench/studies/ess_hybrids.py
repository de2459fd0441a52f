"""Every order of GLA and attention in four layers, on MQAR (Parnichkun et al., 2025)."""

import itertools
import statistics

from matplotlib.figure import Figure

from seqbench.studies.evidence import Claim, Row, advantage, column, correlation, grouped, listed
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import dots, panels
from seqbench.studies.sizes import mqar

CLAIMED = "attention max"
SUMMARIES = [f"{kind} {how}" for kind in ("attention", "gla") for how in ("max", "mean", "min")]


def collect(lab: Lab) -> list[Row]:
    orders = [",".join(order) for order in itertools.product(("gla", "attention"), repeat=4)]
    size = {"seeds": [0, 1, 2]} if lab.published else {"seeds": [0, 1], "train.steps": 300, "train.batch_size": 16}
    task = mqar(64 if lab.published else 16, lab.published)
    return [_row(run) for run in lab.run([({}, task | size | {"models": orders, "model.layers": 4})])]


def _row(run: LabelledRun) -> Row:
    row, kinds = run.row(), run.result.model.name.split(",")
    for kind in ("attention", "gla"):
        found = [
            layer.ess for layer in run.result.memory.layers if kinds[layer.layer] == kind and layer.ess is not None
        ]
        for how, summary in (("max", max), ("mean", statistics.fmean), ("min", min)):
            row[f"{kind} {how}"] = summary(found) if found else None
    return row | {"attention layers": kinds.count("attention")}


def judge(rows: list[Row]) -> list[Claim]:
    """An order is one unit, with its seeds averaged."""
    mixed = [row for row in rows if all(row[key] is not None for key in SUMMARIES)]
    hybrids = [
        {key: statistics.fmean(column(own, key)) for key in ("score", *SUMMARIES)}
        for own in grouped(mixed, "model").values()
    ]
    found = {key: correlation(hybrids, key, "score") for key in SUMMARIES}
    lead = advantage(hybrids, CLAIMED, [key for key in SUMMARIES if key != CLAIMED], "score")
    return [
        Claim(
            "The largest ESS among the attention layers tracks accuracy best.",
            lead.above(0),
            f"Rank correlations over the {len(hybrids)} orders with both kinds of layer: {listed(found)}. "
            f"The first minus the strongest of the others, of either sign: {lead}.",
        )
    ]


def draw(rows: list[Row]) -> Figure:
    figure, found = panels(len(SUMMARIES), rows=2, height=2.7)
    for axes, key in zip(found, SUMMARIES, strict=True):
        dots(axes, rows, key, "score", "attention layers", range(5))
        axes.set(xlabel=f"ESS, {key}", ylabel="test accuracy", ylim=(0, 1.05))
    marks = dict(sorted({f"{line.get_label()} attention": line for axes in found for line in axes.get_lines()}.items()))
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=5, frameon=False)
    return figure
