"""ESS and TSS as predictors of accuracy (Parnichkun et al., 2025)."""

import math

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.harness.memory import COLLAPSED, SATURATED, SOLVED
from seqbench.report.figures import log_axis
from seqbench.studies.evidence import (
    Claim,
    Row,
    advantage,
    bootstrap,
    both,
    column,
    correlation,
    grouped,
    having,
    levels,
    listed,
    spearman,
)
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import dots, panels
from seqbench.studies.sizes import PUBLISHED, SMALL, mqar

RECURRENT = ["la", "wla", "gla"]


def _tasks(published: bool) -> list[tuple[int, Settings]]:
    """Each task at three demands."""
    if published:
        copy, compression = (PUBLISHED | {"tasks": name} for name in ("selective-copy/mad", "compression/paper"))
        return [
            *((pairs, mqar(pairs, published)) for pairs in (16, 64, 256)),
            *((count, copy | {"task.copy_tokens": count}) for count in (16, 32, 64)),
            *((size, compression | {"task.vocab_size": size}) for size in (16, 32, 128)),
        ]
    copy, compression = (SMALL | {"tasks": name, "train.steps": 400} for name in ("selective-copy", "compression"))
    return [
        *((pairs, mqar(pairs, published)) for pairs in (4, 8, 16)),
        *((count, copy | {"task.copy_tokens": count}) for count in (4, 8, 12)),
        *((size, compression | {"task.vocab_size": size}) for size in (4, 6, 10)),
    ]


def collect(lab: Lab) -> list[Row]:
    states, widths = ([4, 16, 64, 256], [32, 64, 128, 256]) if lab.published else ([2, 6, 24], [8, 16, 32])
    models: list[Settings] = [
        {"models": RECURRENT, "model.state": states},
        {"models": "attention", "model.width": widths},
    ]
    sweeps = [({"demand": demand}, task | model) for demand, task in _tasks(lab.published) for model in models]
    return [_row(run) for run in lab.run(sweeps) if run.result.memory.ess is not None]


def _row(run: LabelledRun) -> Row:
    memory, totals = run.result.memory, run.result.model.name == "attention"
    ess, tss = (memory.total_ess, memory.total_tss) if totals else (memory.ess, memory.tss)
    curve = np.array([(point.ess, point.validation) for point in run.result.curves if point.ess is not None])
    within = spearman(*curve.T) if len(curve) > 2 else math.nan
    return run.row() | {
        "adjusted_ess": (ess or 0) / run.labels["demand"],
        "adjusted_tss": (tss or 0) / run.labels["demand"],
        "utilization": memory.utilization,
        "alive": memory.alive,
        "within_training": None if math.isnan(within) else within,
    }


def judge(rows: list[Row]) -> list[Claim]:
    recurrent = [row for row in rows if row["model"] in RECURRENT]
    samples = {f"{task}, recurrent mixers": own for (task,), own in grouped(recurrent, "task").items()}
    samples["all tasks, attention below 95%"] = [r for r in having(rows, model="attention") if r["score"] <= SOLVED]
    claims = []
    for name, own in samples.items():
        lead = advantage(own, "adjusted_ess", ["adjusted_tss"], "normalized")
        found = {key.upper(): correlation(own, f"adjusted_{key}", "normalized") for key in ("ess", "tss")}
        claims.append(
            Claim(
                f"Task-adjusted ESS tracks accuracy better than task-adjusted TSS: {name}.",
                lead.above(0),
                f"Rank correlations over {len(own)} runs: {listed(found | {'difference': lead})}.",
            )
        )
    within = bootstrap([value for value in column(rows, "within_training") if value is not None])
    claims.append(
        Claim(
            "Within a run, ESS rises with accuracy.",
            within.above(0),
            f"The rank correlation over a run's validations, averaged over runs: {within}.",
        )
    )
    return [*claims, _saturation(recurrent), _collapse(recurrent)]


def _saturation(rows: list[Row]) -> Claim:
    """A state of 2 or 3 says nothing here, as even an untrained layer all but fills it."""
    unsolved = [row for row in rows if row["normalized"] < SOLVED]
    small = bootstrap([row["utilization"] for row in unsolved if 4 <= row["tss"] <= row["demand"]])
    used = {f"TSS {tss:g}:": bootstrap(column(unsolved, "utilization", tss=tss)) for tss in sorted(levels(rows, "tss"))}
    return Claim(
        "Small states saturate.",
        small.above(SATURATED),
        f"Utilization in unsolved runs whose TSS is from 4 up to the demand, which must pass {SATURATED}: {small}. "
        f"In all unsolved runs: {listed(used)}.",
    )


def _collapse(rows: list[Row]) -> Claim:
    """Finding no collapse does not refute that one can happen."""
    collapsed = {
        model: sum(row["alive"] <= COLLAPSED and row["normalized"] < SOLVED for row in having(rows, model=model))
        for model in RECURRENT
    }
    least = {model: min(column(rows, "alive", model=model)) for model in RECURRENT}
    return Claim(
        "GLA and WLA can collapse on hard settings where LA does not.",
        both(
            "did not hold" if collapsed["la"] else "held",
            "held" if collapsed["gla"] and collapsed["wla"] else "cannot be told",
        ),
        f"Collapsed runs: {listed(collapsed)}. The least share of the usable state that carries a signal, "
        f"where {COLLAPSED} is a collapse: {listed(least)}.",
    )


def draw(rows: list[Row]) -> Figure:
    tasks, models = levels(rows, "task"), levels(rows, "model")
    figure, found = panels(2 * len(tasks), rows=2)
    for axes, (key, task) in zip(found, [(key, task) for key in ("ess", "tss") for task in tasks], strict=True):
        dots(axes, having(rows, task=task), f"adjusted_{key}", "score", "model", models)
        log_axis(axes, 10)
        axes.set(title=task, xlabel=f"{key.upper()} / demand", ylabel="test accuracy", ylim=(0, 1.05))
    labels = [f"{model} (totals)" if model == "attention" else model for model in models]
    figure.legend(found[0].get_lines(), labels, loc="outside upper center", ncols=len(models), frameon=False)
    return figure
