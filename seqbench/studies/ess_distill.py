"""Whether a teacher's ESS foretells the loss of distilling it into a smaller state (Parnichkun et al., 2025)."""

import itertools

import numpy as np
from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.stats import Claim, Comparison, Interval, bootstrap, spearman
from seqbench.report.tables import Table
from seqbench.runner.distill import distill
from seqbench.studies.lab import Lab
from seqbench.studies.panels import dots, panels, with_legend
from seqbench.studies.rows import Row, Rows

LOSSES = {"operator_loss": "operator loss", "output_loss": "output loss", "accuracy_lost": "loss of accuracy"}
_KEPT = {"layer", "teacher_ess", "student_ess", "student_tss", "student_score", "operator_loss", "output_loss"}


def collect(lab: Lab) -> list[Row]:
    teacher: Settings
    if lab.size == "quick":
        tasks, students = [(pairs, 4 * pairs) for pairs in (4, 8, 12, 16)], [4, 8]
        teacher, training = {"model.state": 32}, {"train.steps": 150}
    elif lab.size == "full":
        tasks, students = [(8, 64), (16, 64), (8, 128), (16, 128), (32, 128)], [4, 8, 16, 32]
        teacher, training = {"model.state": 64, "train.steps": 1500}, {"train.steps": 200}
    else:
        tasks, students = [(pairs, length) for pairs in (64, 128) for length in (512, 1024, 2048)], [16, 32, 64, 128]
        teacher, training = {"model.state": 256, "model.heads": 8}, {"train.steps": 800, "train.batch_size": 8}
    teacher |= {"models": "gla"} | lab.seeds(quick=2, full=4)
    sweeps = [({"pairs": pairs, "length": length}, lab.mqar(pairs, length) | teacher) for pairs, length in tasks]
    rows = []
    for run, layer, state in itertools.product(lab.run(sweeps), (0, 1), students):
        row = run.row()
        if run.result.status == "ok":
            out = lab.out / "students" / f"{run.folder.name}-{layer}-{state}"
            found = distill(run.folder, layer, training | {"model.state": state}, out, lab.machines.local_device())
            row |= found.model_dump(include=_KEPT) | {"accuracy_lost": row["score"] - (found.student_score or 0.0)}
        rows.append(row)
    return rows


def _trend(rows: Rows, y: str, x: str = "teacher_ess") -> Interval:
    """The rank correlation. A teacher is one unit, as its layers and students are not independent."""
    teachers = [[(row[x], row[y]) for row in own] for own in rows.by("pairs", "length", "seed").values()]
    return bootstrap(teachers, lambda data: spearman(*(np.hstack(field) for field in data)))


def judge(rows: Rows) -> list[Claim]:
    rows, claims = rows.where(status="ok"), []
    for loss, words in LOSSES.items():
        sizes = rows.by("student_tss").items()
        trends = [Comparison(f"rank correlation, for students of TSS {n}", _trend(own, loss)) for n, own in sizes]
        claims.append(Claim(f"The higher the teacher's ESS, the larger the {words}.", trends))
    layers = {layer: _trend(own, "output_loss", "student_ess") for layer, own in rows.by("layer").items()}
    trends = [Comparison(f"rank correlation, in layer {layer}", found, "behind") for layer, found in layers.items()]
    return [*claims, Claim("The higher the student's ESS, the smaller the output loss.", trends)]


def tables(rows: Rows) -> dict[str, Table]:
    table = rows.where(status="ok").summary(["layer", "student_tss"], {"output_loss": "rank correlation"}, _trend)
    return {"The teacher's ESS against the output loss, within one layer:": table}


def draw(rows: Rows) -> Figure:
    figure, found = panels(2, 2)
    pairs = [*(("teacher", loss) for loss in LOSSES), ("student", "output_loss")]
    for axes, (whose, loss) in zip(found, pairs, strict=True):
        for layer, marker in enumerate("o^"):
            sizes = rows.where(layer=layer).by("student_tss").items()
            dots(axes, {f"layer {layer}, student's TSS {n}": own for n, own in sizes}, f"{whose}_ess", loss, marker)
        axes.set(xlabel=f"{whose}'s least ESS at the midpoint", ylabel=LOSSES[loss])
    return with_legend(figure)
