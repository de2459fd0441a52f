"""DLR, DSS and attention on the atomic tasks (Gupta, Mehta and Berant, 2022)."""

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.figures import new_figure
from seqbench.studies.evidence import Claim, Row, bootstrap, both, column, levels, listed, span
from seqbench.studies.lab import Lab

FEW_KERNELS = ["shift", "cumsum", "select-fixed", "solve-fixed"]
CONTEXT = ["sort", "select", "mips", "context-shift", "solve"]
TASKS = [*FEW_KERNELS, "cummax", "reverse", *CONTEXT]
SOLVED, SLACK, _LEARNT, _LEAD = 0.9, 0.02, 0.5, 0.1

# The published recipe, scaled down to L=64.
_SMALL: Settings = {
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
_SMALL_MIXERS: dict[str, Settings] = {
    "dlr": {"model.state": 128, "train.lr": 1e-3},
    "dss": {"model.state": 128, "model.dt_min": 1e-3, "model.dt_max": 0.1, "train.lr": 3e-3},
    "attention": {"train.lr": 3e-3},
}


def collect(lab: Lab) -> list[Row]:
    sweeps = []
    for model, options in _SMALL_MIXERS.items():
        for depth, preset in (("shallow", "paper"), ("deep", "512")):
            layers = 1 if depth == "shallow" else 2 if model == "attention" else 6 if lab.published else 3
            axes = {"models": model, "tasks": [f"{task}/{preset}" for task in TASKS], "model.layers": layers}
            sweeps.append(({"depth": depth, "layers": layers}, axes if lab.published else axes | _SMALL | options))
    return [run.row() for run in lab.run(sweeps)]


def judge(rows: list[Row]) -> list[Claim]:
    def scores(model: str, depth: str, tasks: list[str] = TASKS) -> list[float]:
        return [column(rows, "normalized", model=model, depth=depth, task=task)[0] for task in tasks]

    def by_task(model: str, tasks: list[str]) -> str:
        return f"{model}: " + listed(dict(zip(tasks, scores(model, "shallow", tasks), strict=True)))

    lead = bootstrap(np.mean([np.subtract(scores("dlr", d), scores("dss", d)) for d in ("shallow", "deep")], 0))
    easy, hard = (
        [score for model in ("dlr", "dss") for score in scores(model, "shallow", tasks)]
        for tasks in (FEW_KERNELS, CONTEXT)
    )
    best_deep = np.maximum(scores("dlr", "deep", CONTEXT), scores("dss", "deep", CONTEXT))
    attention = zip(CONTEXT, scores("attention", "deep", CONTEXT), best_deep, strict=True)
    behind = {task: score - other for task, score, other in attention if score >= _LEARNT}
    return [
        Claim(
            "DLR is at least as good as DSS.",
            lead.above(-SLACK),
            f"DLR minus DSS, over the tasks: {lead}. It must be above {-SLACK}.",
        ),
        Claim(
            "One layer of either solves the tasks that need few kernels.",
            both(*(span([score]).above(SOLVED) for score in easy)),
            f"Each must pass {SOLVED}. {by_task('dlr', FEW_KERNELS)}. {by_task('dss', FEW_KERNELS)}.",
        ),
        Claim(
            "One layer of either fails where the manipulation depends on the context.",
            both(*(span([score]).below(SOLVED) for score in hard)),
            f"None may pass {SOLVED}. {by_task('dlr', CONTEXT)}. {by_task('dss', CONTEXT)}.",
        ),
        Claim(
            "Depth does not make up for attention on those tasks.",
            both(*(span([lead]).above(_LEAD) for lead in behind.values())),
            f"Two layers of attention minus the better of deep DLR and deep DSS, which must pass {_LEAD} on each task "
            f"where attention reaches {_LEARNT}: {listed(behind) or 'none'}.",
        ),
    ]


def draw(rows: list[Row]) -> Figure:
    models = [(model, depth) for depth in levels(rows, "depth") for model in levels(rows, "model")]
    table = np.array([[column(rows, "score", model=m, depth=d, task=task)[0] for task in TASKS] for m, d in models])
    figure = new_figure(9.5, 3.6)
    axes = figure.subplots()
    axes.imshow(table, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for (row, place), score in np.ndenumerate(table):
        axes.text(place, row, f"{round(score, 2) + 0:.2f}", ha="center", va="center", color="w" if score > 0.6 else "k")
    axes.set_xticks(range(len(TASKS)), TASKS, rotation=25, ha="right")
    axes.set_yticks(range(len(models)), [f"{m} × {column(rows, 'layers', model=m, depth=d)[0]}" for m, d in models])
    axes.set(title="Test R² by mixer and number of layers")
    return figure
