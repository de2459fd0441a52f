"""ESS before any training, and the failures that it foretells (Parnichkun et al., 2025)."""

import itertools
from typing import Any

import torch
from matplotlib.figure import Figure

from seqbench.core import devices
from seqbench.core.progress import progress
from seqbench.core.settings import Settings, flatten
from seqbench.ess.measure import measure_ess
from seqbench.layers.build import get_mixer
from seqbench.report.figures import log_axis
from seqbench.studies.evidence import (
    Claim,
    Outcome,
    Row,
    both,
    column,
    gap,
    given,
    having,
    levels,
    listed,
    over_seeds,
    share,
)
from seqbench.studies.lab import Lab
from seqbench.studies.panels import bars, lines, panels
from seqbench.studies.sizes import mqar, seeds

ALPHAS = {f"gla-s6, α={alpha:g}": alpha for alpha in (1.0, 10.0, 100.0, 1000.0)}
BROKEN, *_, MENDED = ALPHAS
LAYERS: dict[str, tuple[str, Settings]] = {name: (name, {}) for name in ("gla", "s6", "mamba-no-conv")}
LAYERS |= {name: ("gla-s6", {"alpha": alpha}) for name, alpha in ALPHAS.items()}
SOLVED, GROWS = 0.9, 1.5
_STATES, _UNTRAINED_SEEDS = (16, 32, 64, 128, 256), 6
_LENGTHS = {"quick": 256, "full": 1024, "published": 2048}


@torch.no_grad()
def _untrained(name: str, state: int, seed: int, length: int) -> Row:
    model, options = LAYERS[name]
    with devices.using(torch.device("cpu"), 1):
        torch.manual_seed(seed)
        mixer: Any = get_mixer(model, 64, state=state, **options)
        op = mixer.operator(torch.randn(1, length, 64))
        ess = measure_ess(op, positions=[length // 2], budget=None)
    return {"part": "untrained", "layer": name, "seed": seed, "ess": float(ess.entropy.mean()), "tss": state}


def collect(lab: Lab) -> list[Row]:
    task: Settings
    if lab.size == "quick":
        names = ["gla", "s6", BROKEN, MENDED]
        task = mqar(lab, 4) | {"model.state": 16, "model.short_conv": 0, "train.steps": 2000, "train.stop_at": 0.99}
    elif lab.size == "full":
        names = list(LAYERS)
        task = mqar(lab, 32) | {"model.state": 32, "train.steps": 2000, "train.lr": [1e-3, 3e-3, 1e-2]}
    else:
        names, task = list(LAYERS), mqar(lab, 128, 2048) | {"model.state": 256}
    task |= {"seeds": seeds(lab, quick=3, full=12)}
    sweeps = [
        ({"part": "trained", "layer": name}, task | {"models": LAYERS[name][0]} | flatten({"model": LAYERS[name][1]}))
        for name in names
    ]
    rows, cases = (
        [run.row() for run in lab.run(sweeps)],
        list(itertools.product(names, _STATES, task["seeds"][:_UNTRAINED_SEEDS])),
    )
    with progress(len(cases), "untrained", "layer") as bar:
        for name, state, seed in cases:
            rows.append(_untrained(name, state, seed, _LENGTHS[lab.size]))
            bar.update()
    return rows


def judge(rows: list[Row]) -> list[Claim]:
    return [*_before_training(having(rows, part="untrained")), *_after_training(having(rows, part="trained"))]


def _before_training(rows: list[Row]) -> list[Claim]:
    least, most, names = min(_STATES), max(_STATES), levels(rows, "layer")
    small, large = ({name: column(rows, "ess", layer=name, tss=tss) for name in names} for tss in (least, most))
    growth = {name: over_seeds([b / a for a, b in zip(small[name], large[name], strict=True)]) for name in names}
    ratio, swept = f"ESS at TSS {most} over ESS at TSS {least}, which must be", [n for n in names if n in ALPHAS]
    flat = {name: growth[name] for name in names if name in ("s6", "mamba-no-conv", BROKEN)}
    return [
        Claim(
            "Untrained, GLA's ESS grows with TSS.",
            growth["gla"].above(GROWS),
            f"{ratio} above {GROWS}: {growth['gla']}.",
        ),
        Claim(
            "With S6's gate it barely does.",
            both(*(each.below(GROWS) for each in flat.values())),
            f"{ratio} below {GROWS}: {listed(flat)}.",
        ),
        Claim(
            "GLA-S6's ESS rises with α.",
            both(*(gap(large[after], large[before]).above(0) for before, after in itertools.pairwise(swept))),
            f"ESS at TSS {most}: {listed({name: over_seeds(large[name]) for name in swept})}.",
        ),
    ]


def _after_training(rows: list[Row]) -> list[Claim]:
    """A run either leaves its plateau or stays there, so seeds are counted. GLA must succeed for any to count."""
    names = levels(rows, "layer")
    solved = {name: share([score >= SOLVED for score in column(rows, "score", layer=name)]) for name in names}
    failing = [name for name in names if name in ("mamba-no-conv", BROKEN)]

    def claim(text: str, outcomes: list[Outcome], shown: list[str]) -> Claim:
        evidence = f"The share of seeds that reach {SOLVED}, against a half: {listed({n: solved[n] for n in shown})}."
        return Claim(text, given(solved["gla"].above(0.5), both(*outcomes)), evidence)

    return [
        claim(
            "Without a convolution, Mamba and GLA-S6 fail MQAR where GLA does not.",
            [solved[name].below(0.5) for name in failing],
            ["gla", *failing],
        ),
        claim("So does S6 without Mamba's block.", [solved["s6"].below(0.5)], ["s6"]),
        claim(
            "A large α mends GLA-S6.",
            [solved[BROKEN].below(0.5), solved[MENDED].above(0.5)],
            [name for name in names if name in ALPHAS],
        ),
    ]


def draw(rows: list[Row]) -> Figure:
    figure, (left, right) = panels(2, width=4.6, height=3.6)
    lines(left, having(rows, part="untrained"), "tss", "ess", by="layer")
    log_axis(left)
    left.set(title="Untrained, on Gaussian input", xlabel="TSS", ylabel="ESS", ylim=(0, None))
    bars(right, having(rows, part="trained"), "score", by="layer", colour_by="layer")
    right.set(title="MQAR with no convolution", xlabel="test accuracy", xlim=(0, 1.03))
    figure.legend(*left.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=8)
    return figure
