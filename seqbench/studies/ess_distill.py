"""Whether a teacher's ESS foretells the loss of distilling it into a smaller state (Parnichkun et al., 2025)."""

import numpy as np
from matplotlib.figure import Figure

from seqbench.experiments.distill import distill
from seqbench.studies.evidence import Claim, Interval, Row, bootstrap, both, grouped, levels, spearman
from seqbench.studies.lab import Lab
from seqbench.studies.panels import dots, panels
from seqbench.studies.sizes import mqar
from seqbench_generators.rng import Array

_LOSSES = ("operator_loss", "output_loss")


def collect(lab: Lab) -> list[Row]:
    demands, teacher, students = ((8, 16, 32, 64), 128, (8, 16, 32)) if lab.published else ((4, 8, 12, 16), 32, (2, 8))
    model = {"models": "gla", "model.state": teacher, "seeds": [0, 1]}
    training = {"train.steps": 800, "train.batch_size": 64} if lab.published else {"train.steps": 150}
    rows = []
    for run in lab.run([({"pairs": pairs}, mqar(pairs, lab.published) | model) for pairs in demands]):
        for layer, state in [(layer, state) for layer in (0, 1) for state in students if run.result.status == "ok"]:
            out = lab.out / "students" / f"{run.folder.name}-{layer}-{state}"
            found = distill(run.folder, layer, training | {"model.state": state}, out, lab.machines.local_device())
            wanted = {"layer", "teacher_ess", "student_tss", "student_score", *_LOSSES}
            rows.append(run.row() | found.model_dump(include=wanted))
    return rows


def _correlations(rows: list[Row], loss: str) -> tuple[Interval, Interval]:
    """Across the two layers, and within each. A teacher is one unit, as its layers and students are not independent."""
    sizes = len(levels(rows, "student_tss"))
    teachers = [[(row["teacher_ess"], row[loss]) for row in own] for own in grouped(rows, "pairs", "seed").values()]

    def mean_over(cells: int) -> Interval:
        def statistic(data: Array) -> float:
            return float(np.mean([spearman(*cell.T) for cell in data.reshape(-1, cells, 2).swapaxes(0, 1)]))

        return bootstrap(teachers, statistic)

    return mean_over(sizes), mean_over(2 * sizes)


def judge(rows: list[Row]) -> list[Claim]:
    """Depth alone changes both ESS and the loss, so the claim must also hold within a layer."""
    claims = []
    for loss in _LOSSES:
        across, within = _correlations(rows, loss)
        claims.append(
            Claim(
                f"The higher the teacher's ESS, the larger the {loss.replace('_', ' ')}.",
                both(across.above(0), within.above(0)),
                f"Rank correlations for one size of student: across both layers {across}; within a layer {within}.",
            )
        )
    return claims


def draw(rows: list[Row]) -> Figure:
    figure, found = panels(2, width=4)
    rows = [row | {"series": f"layer {row['layer']}, student's TSS {row['student_tss']}"} for row in rows]
    for axes, loss in zip(found, _LOSSES, strict=True):
        dots(axes, rows, "teacher_ess", loss, by="series")
        axes.set(xlabel="teacher's least ESS at the midpoint", ylabel=loss.replace("_", " "), ylim=(0, None))
    found[0].legend(frameon=False, fontsize=8)
    return figure
