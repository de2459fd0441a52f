"""ESS and TSS as predictors of accuracy (Parnichkun et al., 2025)."""

import itertools
import math

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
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
from seqbench.studies.sizes import FULL, PUBLISHED, QUICK, doubling, mqar
from seqbench.train.memory import SATURATED, SOLVED

RECURRENT = ["la", "wla", "gla"]
Tasks = list[tuple[int, Settings]]
"""Each with its demand."""


def _quick(lab: Lab) -> tuple[Tasks, list[Settings]]:
    copy, compression = (QUICK | {"tasks": name, "train.steps": 400} for name in ("selective-copy", "compression"))
    tasks = [
        *((pairs, mqar(lab, pairs)) for pairs in (4, 8, 16)),
        *((count, copy | {"task.copy_tokens": count}) for count in (4, 8, 12)),
        *((size, compression | {"task.vocab_size": size}) for size in (4, 6, 10)),
    ]
    return tasks, [
        {"models": RECURRENT, "model.state": [2, 6, 24]},
        {"models": "attention", "model.width": [8, 16, 32]},
    ]


def _full(lab: Lab) -> tuple[Tasks, list[Settings]]:
    tasks: Tasks = []
    for demand, length in [(4, 64), (8, 64), (16, 64), (4, 128), (8, 128), (16, 128), (32, 128)]:
        rungs = [{"copy_tokens": min(demand, steps // 4), "seq_len": steps} for steps in doubling(8, length)]
        tasks.append((demand, mqar(lab, demand, length) | {"train.steps": 1500}))
        tasks.append((demand, FULL | lab.ladder("selective-copy", rungs, vocab_size=64)))
    for size, length in itertools.product((4, 8, 16), (16, 32)):
        own = {"tasks": "compression", "task.vocab_size": size, "task.seq_len": length}
        tasks.append((size, FULL | own | {"train.batch_size": 1024 // length}))
    shared = {"models": [*RECURRENT, "attention"], "train.evaluations": 8, "train.ess_budget": 1.0}
    return tasks, [shared | {"model.width": d, "model.heads": [d // 8, d // 16, d // 32]} for d in (32, 64)]


def _published(lab: Lab) -> tuple[Tasks, list[Settings]]:
    copy = PUBLISHED | {"tasks": "selective-copy/mad", "task.vocab_size": 8192}
    tasks: Tasks = []
    for demand, length in itertools.product((16, 32, 64, 128), (512, 1024, 2048)):
        tasks += [
            (demand, mqar(lab, demand, length)),
            (demand, copy | {"task.copy_tokens": demand, "task.seq_len": length}),
        ]
    for size, length in itertools.product((16, 32, 64, 128), (32, 64, 128)):
        tasks.append(
            (size, PUBLISHED | {"tasks": "compression/paper", "task.vocab_size": size, "task.seq_len": length})
        )
    return tasks, [{"models": [*RECURRENT, "attention"], "model.width": [64, 128, 256, 512], "model.heads": [4, 8]}]


def collect(lab: Lab) -> list[Row]:
    tasks, models = {"quick": _quick, "full": _full, "published": _published}[lab.size](lab)
    return [_row(run) for run in lab.run([({"demand": n}, task | model) for n, task in tasks for model in models])]


def _row(run: LabelledRun) -> Row:
    """Attention's state for one channel is the same at every width, so its totals stand in."""
    result, memory, demand = run.result, run.result.memory, run.labels["demand"]
    ess, tss = (memory.total_ess, memory.total_tss) if result.model.name == "attention" else (memory.ess, memory.tss)
    curve = np.array([(point.ess, point.validation) for point in result.curves if point.step and point.ess is not None])
    within = float(spearman(*curve.T)) if len(curve) > 2 else math.nan
    return run.row() | {
        "length": result.task.params["seq_len"],
        "width": result.model.params["width"],
        "adjusted_ess": (ess or 0) / demand,
        "adjusted_tss": (tss or 0) / demand,
        "filled": memory.filled,
        "within_training": None if math.isnan(within) else within,
    }


def judge(rows: list[Row]) -> list[Claim]:
    """Nothing is pooled over tasks or over mixers."""
    across, within = [], []
    for (task,), own in grouped(rows, "task").items():
        leads = {m: advantage(having(own, model=m), "adjusted_ess", "adjusted_tss", "normalized") for m in RECURRENT}
        across.append(
            Claim(
                f"On {task}, ESS over the demand tracks a recurrence's accuracy better than TSS does.",
                both(*(lead.above(0) for lead in leads.values())),
                f"ESS's rank correlation minus TSS's: {listed(leads)}.",
            )
        )
        rises = {model: bootstrap(column(own, "within_training", model=model)) for model in RECURRENT}
        within.append(
            Claim(
                f"On {task}, a recurrence's ESS rises with its accuracy as it trains.",
                both(*(rise.above(0) for rise in rises.values())),
                f"The rank correlation over a run's validations, averaged over runs: {listed(rises)}.",
            )
        )
    return [*across, _attention(having(rows, model="attention")), *within, _saturation(having(rows, task="mqar"))]


def _attention(rows: list[Row]) -> Claim:
    """Among runs that solve a task there is nothing to rank, so a task counts only if enough are left."""
    unsolved = grouped([row for row in rows if row["normalized"] < SOLVED], "task")
    leads = {task: advantage(own, "adjusted_ess", "adjusted_tss", "normalized") for (task,), own in unsolved.items()}
    return Claim(
        "The same holds of attention's totals, where it does not solve the task.",
        both(*(lead.above(0) for lead in leads.values() if not math.isnan(lead.low))),
        f"ESS's rank correlation minus TSS's: {listed(leads) or 'too few data'}.",
    )


def _saturation(rows: list[Row]) -> Claim:
    """A state of 2 or 3 says nothing here, as any layer fills it."""
    small = [row for row in rows if row["normalized"] < SOLVED and 4 <= (row["tss"] or 0) <= row["demand"]]
    filled = {model: bootstrap(column(small, "filled", model=model)) for model in RECURRENT}
    return Claim(
        "On mqar, a state that is too small for the task saturates.",
        both(*(share.above(SATURATED) for share in filled.values())),
        f"Tolerance-ESS over TSS in unsolved runs with a TSS from 4 up to the pairs, which must pass {SATURATED}: "
        f"{listed(filled)}.",
    )


def notes(rows: list[Row]) -> list[str]:
    """The demand alone is a rival that the paper does not try."""
    keys, found = {"ESS": "adjusted_ess", "TSS": "adjusted_tss", "1/demand alone": "ease"}, []
    for task, model in itertools.product(levels(rows, "task"), RECURRENT):
        own = [row | {"ease": 1 / row["demand"]} for row in having(rows, task=task, model=model)]
        values = {name: correlation(own, key, "normalized") for name, key in keys.items()}
        found.append(f"Rank correlations with accuracy on {task}, for {model}: {listed(values)}.")
    return found


def draw(rows: list[Row]) -> Figure:
    tasks, models = levels(rows, "task"), levels(rows, "model")
    figure, found = panels(2 * len(tasks), rows=2)
    for axes, (key, task) in zip(found, itertools.product(("ess", "tss"), tasks), strict=True):
        dots(axes, having(rows, task=task), f"adjusted_{key}", "score", "model", models)
        log_axis(axes, 10)
        axes.set(title=task, xlabel=f"{key.upper()} / demand", ylabel="test accuracy", ylim=(0, 1.05))
    labels = [f"{model} (totals)" if model == "attention" else model for model in models]
    figure.legend(found[0].get_lines(), labels, loc="outside upper center", ncols=len(models), frameon=False)
    return figure
