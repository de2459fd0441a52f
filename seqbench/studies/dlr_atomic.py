"""DLR, DSS and attention on the atomic tasks (Gupta, Mehta and Berant, 2022)."""

import statistics

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.figures import new_figure
from seqbench.studies.evidence import Claim, Interval, Row, both, column, gap, grouped, having, listed, over_seeds
from seqbench.studies.lab import Lab
from seqbench.studies.sizes import seeds

FEW_KERNELS = ["shift", "cumsum", "select-fixed", "solve-fixed"]
CONTEXT = ["sort", "select", "mips", "context-shift", "solve"]
TASKS = [*FEW_KERNELS, "cummax", "reverse", *CONTEXT]
SOLVED, SLACK, _LEARNT, _LEAD = 0.9, 0.02, 0.5, 0.1

# The published recipe, scaled down.
_QUICK: Settings = {
    "task.seq_len": 64,
    "task.selected": 8,
    "model.width": 32,
    "train.steps": 3000,
    "train.batch_size": 16,
    "train.evaluations": 6,
    "train.stop_at": 0.999,
    "train.validation_rows": 256,
    "train.ess_budget": 0,
}
_FULL = _QUICK | {"task.seq_len": 128, "train.steps": 6000, "train.batch_size": 8, "train.stop_at": 0.995}
_MIXERS: dict[str, Settings] = {
    "dlr": {"model.state": 128, "train.lr": 1e-3},
    "dss": {"model.state": 128, "model.dt_min": 1e-3, "model.dt_max": 0.1, "train.lr": 3e-3},
    "attention": {"train.lr": 3e-3},
}


def collect(lab: Lab) -> list[Row]:
    """The paper has one layer of each at L=4,096, and two of attention against six of DLR at L=512."""
    shallow = [(model, 1, TASKS, "paper") for model in _MIXERS if lab.size != "full" or model != "attention"]
    compared = CONTEXT if lab.size == "full" else TASKS
    deep = [("dlr", 3 if lab.size == "quick" else 6, compared, "512"), ("attention", 2, compared, "512")]
    sweeps = []
    for model, layers, tasks, preset in shallow + deep:
        names = [f"{task}/{'paper-v2' if (task, preset) == ('mips', 'paper') else preset}" for task in tasks]
        axes = {"models": model, "tasks": names, "model.layers": layers, "seeds": seeds(lab, quick=1, full=4)}
        if lab.size != "published":
            axes |= (_QUICK if lab.size == "quick" else _FULL) | _MIXERS[model]
        sweeps.append(({"layers": layers}, axes))
    return [run.row() for run in lab.run(sweeps)]


def judge(rows: list[Row]) -> list[Claim]:
    shallow, deep = having(rows, layers=1), [row for row in rows if row["layers"] > 1]

    def by_task(own: list[Row], model: str, tasks: list[str]) -> dict[str, Interval]:
        return {task: over_seeds(column(own, "normalized", model=model, task=task)) for task in tasks}

    def by_seed(model: str) -> list[float]:
        return [
            statistics.fmean(column(own, "normalized"))
            for own in grouped(having(shallow, model=model), "seed").values()
        ]

    lead = gap(by_seed("dlr"), by_seed("dss"))
    claims = [
        Claim(
            "One layer of DLR is at least as good as one of DSS.",
            lead.above(-SLACK),
            f"DLR minus DSS in the mean over the tasks, which must be above {-SLACK}: {lead}.",
        )
    ]
    for model in ("dlr", "dss"):
        easy, hard = (by_task(shallow, model, tasks) for tasks in (FEW_KERNELS, CONTEXT))
        claims += [
            Claim(
                f"One layer of {model.upper()} solves the tasks that need few kernels.",
                both(*(score.above(SOLVED) for score in easy.values())),
                f"Each must pass {SOLVED}: {listed(easy)}.",
            ),
            Claim(
                f"One layer of {model.upper()} fails where the manipulation depends on the context.",
                both(*(score.below(SOLVED) for score in hard.values())),
                f"None may pass {SOLVED}: {listed(hard)}.",
            ),
        ]
    leads = {
        task: gap(*(column(deep, "normalized", model=model, task=task) for model in ("attention", "dlr")))
        for task, score in by_task(deep, "attention", CONTEXT).items()
        if score.value >= _LEARNT
    }
    return [
        *claims,
        Claim(
            "Depth does not make up for attention on those tasks.",
            both(*(each.above(_LEAD) for each in leads.values())),
            f"Two layers of attention minus deep DLR, which must pass {_LEAD} on each task where attention reaches "
            f"{_LEARNT}: {listed(leads) or 'none'}.",
        ),
    ]


def draw(rows: list[Row]) -> Figure:
    models = grouped(rows, "model", "layers")
    table = np.array([[over_seeds(column(own, "score", task=task)).value for task in TASKS] for own in models.values()])
    figure = new_figure(9.5, 1.5 + 0.4 * len(models))
    axes = figure.subplots()
    axes.imshow(table, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for (row, place), score in np.ndenumerate(table):
        text = "not run" if np.isnan(score) else f"{round(score, 2) + 0:.2f}"
        axes.text(place, row, text, ha="center", va="center", color="w" if score > 0.6 else "k", fontsize=9)
    axes.set_xticks(range(len(TASKS)), TASKS, rotation=25, ha="right")
    axes.set_yticks(range(len(models)), [f"{model} × {layers}" for model, layers in models])
    axes.set(title="Test R² by mixer and number of layers: the mean over seeds")
    return figure
