"""DLR, DSS and attention on the atomic tasks (Gupta, Mehta and Berant, 2022)."""

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.stats import Claim, Comparison, difference
from seqbench.studies.lab import Lab
from seqbench.studies.panels import panels
from seqbench.studies.rows import Row, Rows

FEW_KERNELS = ["shift", "cumsum", "select-fixed", "solve-fixed"]
CONTEXT = ["sort", "select", "mips", "context-shift", "solve"]
TASKS = [*FEW_KERNELS, "cummax", "reverse", *CONTEXT]
_SOLVED, _SLACK, _LEARNT, _LEAD = 0.9, 0.02, 0.5, 0.1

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
        axes = {"models": model, "tasks": names, "model.layers": layers} | lab.seeds(quick=1, full=4)
        if lab.size != "published":
            axes |= (_QUICK if lab.size == "quick" else _FULL) | _MIXERS[model]
        sweeps.append(({"layers": layers}, axes))
    return [run.row() for run in lab.run(sweeps)]


def judge(rows: Rows) -> list[Claim]:
    shallow, deep = rows.where(layers=1).by("model"), rows.where(lambda row: row["layers"] > 1).by("model")
    dlr, dss = ([own.mean("normalized").value for own in shallow[name].by("seed").values()] for name in ("dlr", "dss"))
    lead = Comparison("DLR minus DSS, in the mean over the tasks", difference(dlr, dss), bar=-_SLACK)
    claims = [Claim("One layer of DLR is at least as good as one of DSS.", [lead])]
    for model in ("dlr", "dss"):
        scores = {task: shallow[model].where(task=task).mean("normalized") for task in TASKS}
        easy = [Comparison(f"score on {task}", scores[task], "ahead", _SOLVED) for task in FEW_KERNELS]
        hard = [Comparison(f"score on {task}", scores[task], "behind", _SOLVED) for task in CONTEXT]
        claims += [
            Claim(f"One layer of {model.upper()} solves the tasks that need few kernels.", easy),
            Claim(f"One layer of {model.upper()} fails where the manipulation depends on the context.", hard),
        ]
    leads = []
    for task, attention in deep["attention"].by("task").items():
        if task in CONTEXT and attention.mean("normalized").value >= _LEARNT:
            found = attention.minus(deep["dlr"].where(task=task), "normalized")
            leads.append(Comparison(f"two layers of attention minus deep DLR, on {task}", found, bar=_LEAD))
    note = f"A task counts if attention reaches {_LEARNT} on it."
    return [*claims, Claim("Depth does not make up for attention on those tasks.", leads, note=note)]


def draw(rows: Rows) -> Figure:
    models = rows.by("model", "layers")
    table = np.array([[own.where(task=task).mean("score").value for task in TASKS] for own in models.values()])
    figure, (axes,) = panels(1, 1, width=9.5, height=1.5 + 0.4 * len(models))
    axes.imshow(table, cmap="Blues", vmin=0, vmax=1.1, aspect="auto")
    for (row, place), score in np.ndenumerate(table):
        text = "not run" if np.isnan(score) else f"{score:z.2f}"
        axes.text(place, row, text, ha="center", va="center", color="w" if score > 0.6 else "k", fontsize=9)
    axes.set_xticks(range(len(TASKS)), TASKS, rotation=25, ha="right")
    axes.set_yticks(range(len(models)), [f"{model} × {layers}" for model, layers in models])
    axes.set(title="Test R² by mixer and number of layers: the mean over seeds")
    return figure
