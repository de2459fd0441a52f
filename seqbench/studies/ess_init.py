"""ESS before any training, and the failures that it foretells (Parnichkun et al., 2025)."""

from typing import Any

import torch
from matplotlib.figure import Figure

from seqbench.core import devices
from seqbench.ess.measure import measure_ess
from seqbench.models.build import get_mixer
from seqbench.report.figures import log_axis
from seqbench.studies.evidence import Claim, Outcome, Row, both, column, gap, having, levels, listed, span
from seqbench.studies.lab import Lab
from seqbench.studies.panels import bars, lines, panels
from seqbench.studies.sizes import mqar

MENDED = "gla-s6, α=1000"
LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gla": ("gla", {}),
    "s6": ("s6", {}),
    "gla-s6": ("gla-s6", {}),
    MENDED: ("gla-s6", {"alpha": 1000.0}),
}
SEEDS, SOLVED = [0, 1, 2], 0.9
_GROWS, _BARELY = 2.0, 1.5


@torch.no_grad()
def _untrained(name: str, state: int, seed: int, length: int) -> Row:
    model, options = LAYERS[name]
    with devices.using(torch.device("cpu"), None):
        torch.manual_seed(seed)
        mixer: Any = get_mixer(model, 64, state=state, **options)
        op = mixer.operator(torch.randn(2, length, 64))
        ess = measure_ess(op, positions=range(length // 16, length, length // 8), budget=2.0)
    return {"part": "untrained", "layer": name, "seed": seed, "ess": float(ess.entropy.mean()), "tss": state}


def collect(lab: Lab) -> list[Row]:
    states, length = ((16, 32, 64, 128, 256), 2048) if lab.published else ((4, 8, 16, 32, 64), 256)
    rows = [_untrained(name, state, seed, length) for name in LAYERS for state in states for seed in SEEDS]
    size = {"model.state": 256} if lab.published else {"model.state": 16, "train.steps": 2000, "train.stop_at": 0.99}
    task = mqar(128 if lab.published else 4, lab.published) | size | {"seeds": SEEDS, "model.short_conv": 0}
    sweeps = [
        ({"part": "trained", "layer": name}, task | {"models": model} | {f"model.{k}": v for k, v in options.items()})
        for name, (model, options) in LAYERS.items()
    ]
    return rows + [run.row() for run in lab.run(sweeps)]


def judge(rows: list[Row]) -> list[Claim]:
    untrained, trained = having(rows, part="untrained"), having(rows, part="trained")
    least, most = min(levels(untrained, "tss")), max(levels(untrained, "tss"))
    growth = {}
    for name in LAYERS:
        small, large = (column(untrained, "ess", layer=name, tss=tss) for tss in (least, most))
        growth[name] = span(after / before for after in large for before in small)
    scores = {name: column(trained, "score", layer=name) for name in LAYERS}
    spans = {name: span(values) for name, values in scores.items()}
    failure: Outcome = both(spans["s6"].below(SOLVED), spans["gla-s6"].below(SOLVED))
    gain = gap(scores[MENDED], scores["gla-s6"])
    mended = both(gain.above(0), spans[MENDED].above(SOLVED))
    if spans["gla"].above(SOLVED) != "held":  # Failing says nothing about a layer unless GLA succeeds.
        failure, mended = ("cannot be told" if failure == "held" else failure), both(gain.above(0), "cannot be told")
    ratio = f"ESS at TSS {most} over ESS at TSS {least} must be"
    return [
        Claim("GLA's ESS grows with TSS.", growth["gla"].above(_GROWS), f"{ratio} above {_GROWS}: {growth['gla']}."),
        *(
            Claim(
                f"{name.upper()}'s barely does.",
                growth[name].below(_BARELY),
                f"{ratio} below {_BARELY}: {growth[name]}.",
            )
            for name in ("s6", "gla-s6")
        ),
        Claim(
            "Without a short convolution, S6 and GLA-S6 fail MQAR where GLA does not.",
            failure,
            f"Accuracy, where {SOLVED} is solved: {listed(spans)}.",
        ),
        Claim("A larger α mends GLA-S6.", mended, f"It must solve the task. Its gain in accuracy: {gain}."),
    ]


def draw(rows: list[Row]) -> Figure:
    figure, (left, right) = panels(2, width=4.4)
    lines(left, having(rows, part="untrained"), "tss", "ess", by="layer")
    log_axis(left)
    left.set(title="Untrained, on Gaussian input", xlabel="TSS", ylabel="ESS", ylim=(0, None))
    left.legend(frameon=False, fontsize=8)
    bars(right, having(rows, part="trained"), "score", by="layer", colour_by="layer")
    right.set(title="MQAR with no short convolution", xlabel="test accuracy", xlim=(0, 1.03))
    return figure
