"""Whether a teacher's ESS foretells the loss of distilling it into a smaller state (Parnichkun et al., 2025)."""

import itertools
from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.runner.distill import distill
from seqbench.studies.evidence import Claim, Interval, Row, bootstrap, both, grouped, having, levels, listed, spearman
from seqbench.studies.lab import Lab
from seqbench.studies.panels import dots, panels
from seqbench.studies.sizes import mqar, seeds

LOSSES = {"operator_loss": "operator loss", "output_loss": "output loss", "accuracy_lost": "loss of accuracy"}
_KEPT = {"layer", "teacher_ess", "student_ess", "student_tss", "student_score", "operator_loss", "output_loss"}


def collect(lab: Lab) -> list[Row]:
    teacher: Settings = {"models": "gla", "seeds": seeds(lab, quick=2, full=4)}
    if lab.size == "quick":
        tasks, students = [(pairs, 4 * pairs) for pairs in (4, 8, 12, 16)], [4, 8]
        teacher, training = teacher | {"model.state": 32}, {"train.steps": 150}
    elif lab.size == "full":
        tasks, students = [(8, 64), (16, 64), (8, 128), (16, 128), (32, 128)], [4, 8, 16, 32]
        teacher, training = teacher | {"model.state": 64, "train.steps": 1500}, {"train.steps": 200}
    else:
        tasks, students = [(pairs, length) for pairs in (64, 128) for length in (512, 1024, 2048)], [16, 32, 64, 128]
        teacher, training = (
            teacher | {"model.state": 256, "model.heads": 8},
            {"train.steps": 800, "train.batch_size": 8},
        )
    sweeps = [({"pairs": pairs, "length": length}, mqar(lab, pairs, length) | teacher) for pairs, length in tasks]
    rows = []
    for run, layer, state in itertools.product(lab.run(sweeps), (0, 1), students):
        row = run.row()
        if run.result.status == "ok":
            out = lab.out / "students" / f"{run.folder.name}-{layer}-{state}"
            found = distill(run.folder, layer, training | {"model.state": state}, out, lab.machines.local_device())
            row |= found.model_dump(include=_KEPT) | {"accuracy_lost": row["score"] - (found.student_score or 0.0)}
        rows.append(row)
    return rows


def _trend(rows: Sequence[Row], x: str, y: str) -> Interval:
    """A teacher is one unit, as its layers and students are not independent."""
    teachers = [[(row[x], row[y]) for row in own] for own in grouped(rows, "pairs", "length", "seed").values()]
    return bootstrap(teachers, lambda data: spearman(*(np.hstack(field) for field in data)))


def judge(rows: list[Row]) -> list[Claim]:
    rows, claims = having(rows, status="ok"), []
    for loss, words in LOSSES.items():
        trends = {
            f"TSS {n}": _trend(having(rows, student_tss=n), "teacher_ess", loss) for n in levels(rows, "student_tss")
        }
        claims.append(
            Claim(
                f"The higher the teacher's ESS, the larger the {words}.",
                both(*(trend.above(0) for trend in trends.values())),
                f"Rank correlations for each size of student: {listed(trends)}.",
            )
        )
    trends = {f"layer {k}": _trend(having(rows, layer=k), "student_ess", "output_loss") for k in levels(rows, "layer")}
    return [
        *claims,
        Claim(
            "The higher the student's ESS, the smaller the output loss.",
            both(*(trend.below(0) for trend in trends.values())),
            f"Rank correlations over all sizes of student: {listed(trends)}.",
        ),
    ]


def notes(rows: list[Row]) -> list[str]:
    cells = grouped(having(rows, status="ok"), "layer", "student_tss")
    trends = {f"layer {k}, TSS {n}": _trend(own, "teacher_ess", "output_loss") for (k, n), own in cells.items()}
    return [f"The teacher's ESS against the output loss within one layer: {listed(trends)}."]


def draw(rows: list[Row]) -> Figure:
    figure, found = panels(4, rows=2, width=4)
    rows, pairs = having(rows, status="ok"), [*(("teacher", loss) for loss in LOSSES), ("student", "output_loss")]
    for axes, (whose, loss) in zip(found, pairs, strict=True):
        for layer, marker in enumerate("o^"):
            dots(axes, having(rows, layer=layer), f"{whose}_ess", loss, "student_tss", marker=marker)
        axes.set(xlabel=f"{whose}'s least ESS at the midpoint", ylabel=LOSSES[loss])
    labels = [f"layer {layer}, student's TSS {size}" for layer in (0, 1) for size in levels(rows, "student_tss")]
    figure.legend(found[0].get_lines(), labels, loc="outside upper center", ncols=4, frameon=False, fontsize=8)
    return figure
