"""ESS and TSS as predictors of accuracy (Parnichkun et al., 2025)."""

import itertools
import math

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.figures import log_axis
from seqbench.report.stats import Claim, Comparison, bootstrap, spearman
from seqbench.report.tables import Table
from seqbench.studies.lab import FULL, PUBLISHED, QUICK, Lab, LabelledRun
from seqbench.studies.panels import dots, panels, with_legend
from seqbench.studies.rows import Row, Rows
from seqbench.train.memory import SATURATED, SOLVED

RECURRENT = ["la", "wla", "gla"]
Tasks = list[tuple[int, Settings]]
"""Each with its demand."""


def _quick(lab: Lab) -> tuple[Tasks, list[Settings]]:
    copy, compression = (QUICK | {"tasks": name, "train.steps": 400} for name in ("selective-copy", "compression"))
    tasks = [
        *((pairs, lab.mqar(pairs)) for pairs in (4, 8, 16)),
        *((count, copy | {"task.copy_tokens": count}) for count in (4, 8, 12)),
        *((size, compression | {"task.vocab_size": size}) for size in (4, 6, 10)),
    ]
    recurrent = {"models": RECURRENT, "model.state": [2, 6, 24]}
    return tasks, [recurrent, {"models": "attention", "model.width": [8, 16, 32]}]


def _full(lab: Lab) -> tuple[Tasks, list[Settings]]:
    tasks: Tasks = []
    for demand, length in [(4, 64), (8, 64), (16, 64), (4, 128), (8, 128), (16, 128), (32, 128)]:
        tasks.append((demand, lab.mqar(demand, length) | {"train.steps": 1500}))
        tasks.append((demand, lab.ladder_up_to("selective-copy", "copy_tokens", demand, length, vocabulary=64)))
    for size, length in itertools.product((4, 8, 16), (16, 32)):
        own = {"tasks": "compression", "task.vocab_size": size, "task.seq_len": length}
        tasks.append((size, FULL | own | {"train.batch_size": 1024 // length}))
    shared = {"models": [*RECURRENT, "attention"], "train.evaluations": 8, "train.ess_budget": 1.0}
    return tasks, [shared | {"model.width": d, "model.heads": [d // 8, d // 16, d // 32]} for d in (32, 64)]


def _published(lab: Lab) -> tuple[Tasks, list[Settings]]:
    copy = PUBLISHED | {"tasks": "selective-copy/mad", "task.vocab_size": 8192}
    tasks: Tasks = []
    for demand, length in itertools.product((16, 32, 64, 128), (512, 1024, 2048)):
        tasks.append((demand, lab.mqar(demand, length)))
        tasks.append((demand, copy | {"task.copy_tokens": demand, "task.seq_len": length}))
    for size, length in itertools.product((16, 32, 64, 128), (32, 64, 128)):
        own = {"tasks": "compression/paper", "task.vocab_size": size, "task.seq_len": length}
        tasks.append((size, PUBLISHED | own))
    return tasks, [{"models": [*RECURRENT, "attention"], "model.width": [64, 128, 256, 512], "model.heads": [4, 8]}]


def collect(lab: Lab) -> list[Row]:
    tasks, models = lab.pick(_quick, _full, _published)(lab)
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


def _advantage(rows: Rows, label: str) -> Comparison:
    found = rows.advantage("adjusted_ess", "adjusted_tss", "normalized")
    return Comparison(f"ESS's rank correlation minus TSS's: {label}", found)


def judge(rows: Rows) -> list[Claim]:
    """Nothing is pooled over tasks or over mixers."""
    across, within = [], []
    for task, own in rows.by("task").items():
        leads = [_advantage(own.where(model=model), model) for model in RECURRENT]
        text = f"On {task}, ESS over the demand tracks a recurrence's accuracy better than TSS does."
        across.append(Claim(text, leads))
        rises = _for_recurrences(own, "within_training", "mean rank correlation over a run's validations")
        within.append(Claim(f"On {task}, a recurrence's ESS rises with its accuracy as it trains.", rises))
    unsolved = rows.where(lambda row: row["normalized"] < SOLVED)
    return [*across, _attention(unsolved.where(model="attention")), *within, _saturation(unsolved.where(task="mqar"))]


def _for_recurrences(rows: Rows, key: str, words: str, bar: float = 0.0) -> list[Comparison]:
    models = rows.by("model")
    return [Comparison(f"{words}: {name}", bootstrap(models[name].column(key)), bar=bar) for name in RECURRENT]


def _attention(unsolved: Rows) -> Claim:
    leads = [_advantage(own, task) for task, own in unsolved.by("task").items()]
    return Claim(
        "The same holds of attention's totals, where it does not solve the task.",
        [lead for lead in leads if not math.isnan(lead.found.low)],
        note="A task counts only if enough runs fail it to be ranked.",
    )


def _saturation(unsolved: Rows) -> Claim:
    """A state of 2 or 3 says nothing here, as any layer fills it."""
    small = unsolved.where(lambda row: 4 <= (row["tss"] or 0) <= row["demand"])
    return Claim(
        "On mqar, a state that is too small for the task saturates.",
        _for_recurrences(small, "filled", "tolerance-ESS over TSS", SATURATED),
        note="It is judged on the unsolved runs with a TSS from 4 up to the pairs.",
    )


def tables(rows: Rows) -> dict[str, Table]:
    """The demand alone is a rival that the paper does not try."""
    recurrent = Rows(row | {"ease": 1 / row["demand"]} for row in rows if row["model"] in RECURRENT)
    columns = {"adjusted_ess": "ESS / demand", "adjusted_tss": "TSS / demand", "ease": "1 / demand"}
    table = recurrent.summary(["task", "model"], columns, lambda own, key: own.correlation(key, "normalized"))
    return {"Rank correlations with accuracy:": table}


def draw(rows: Rows) -> Figure:
    tasks = rows.by("task")
    figure, found = panels(2, len(tasks))
    for axes, (key, task) in zip(found, itertools.product(("ess", "tss"), tasks), strict=True):
        models = tasks[task].by("model")
        groups = {name: models[name] for name in RECURRENT} | {"attention (totals)": models["attention"]}
        dots(axes, groups, f"adjusted_{key}", "score")
        log_axis(axes, 10)
        axes.set(title=task, xlabel=f"{key.upper()} / demand", ylabel="test accuracy", ylim=(0, 1.05))
    return with_legend(figure)
