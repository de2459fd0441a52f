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
from seqbench.report.stats import Claim, Comparison, over_seeds, share
from seqbench.studies.lab import Lab
from seqbench.studies.panels import bars, lines, panels, with_legend
from seqbench.studies.rows import Row, Rows

ALPHAS = {f"gla-s6, α={alpha:g}": alpha for alpha in (1.0, 10.0, 100.0, 1000.0)}
BROKEN, *_, MENDED = ALPHAS
LAYERS: dict[str, tuple[str, Settings]] = {name: (name, {}) for name in ("gla", "s6", "mamba-no-conv")}
LAYERS |= {name: ("gla-s6", {"alpha": alpha}) for name, alpha in ALPHAS.items()}
SOLVED, GROWS = 0.9, 1.5
_STATES, _UNTRAINED_SEEDS = (16, 32, 64, 128, 256), 6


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
        task = lab.mqar(4) | {"model.state": 16, "model.short_conv": 0, "train.steps": 2000, "train.stop_at": 0.99}
    elif lab.size == "full":
        names = list(LAYERS)
        task = lab.mqar(32) | {"model.state": 32, "train.steps": 2000, "train.lr": [1e-3, 3e-3, 1e-2]}
    else:
        names, task = list(LAYERS), lab.mqar(128, 2048) | {"model.state": 256}
    task |= lab.seeds(quick=3, full=12, published=12)  # Fewer than six cannot decide a share of seeds.
    sweeps = [
        ({"part": "trained", "layer": name}, task | {"models": LAYERS[name][0]} | flatten({"model": LAYERS[name][1]}))
        for name in names
    ]
    rows = [run.row() for run in lab.run(sweeps)]
    cases = list(itertools.product(names, _STATES, task["seeds"][:_UNTRAINED_SEEDS]))
    with progress(len(cases), "untrained", "layer") as bar:
        for name, state, seed in cases:
            rows.append(_untrained(name, state, seed, length=lab.pick(quick=256, full=1024, published=2048)))
            bar.update()
    return rows


def judge(rows: Rows) -> list[Claim]:
    return [*_before_training(rows.where(part="untrained")), *_after_training(rows.where(part="trained"))]


def _before_training(rows: Rows) -> list[Claim]:
    least, most = min(_STATES), max(_STATES)
    small, large = rows.where(tss=least).by("layer"), rows.where(tss=most).by("layer")
    growth = {}
    for name in large:
        ratios = [b["ess"] / a["ess"] for a, b in zip(small[name], large[name], strict=True)]
        growth[name] = Comparison(f"ESS at TSS {most} over ESS at {least}: {name}", over_seeds(ratios), bar=GROWS)
    flat = [growth[name]._replace(predicted="behind") for name in ("s6", "mamba-no-conv", BROKEN) if name in growth]
    rises = [
        Comparison(f"ESS at TSS {most}: {after} minus {before}", large[after].minus(large[before], "ess"))
        for before, after in itertools.pairwise(name for name in ALPHAS if name in large)
    ]
    return [
        Claim("Untrained, GLA's ESS grows with TSS.", [growth["gla"]]),
        Claim("With S6's gate it barely does.", flat),
        Claim("GLA-S6's ESS rises with α.", rises),
    ]


def _after_training(rows: Rows) -> list[Claim]:
    """A run either leaves its plateau or stays there, so seeds are counted. GLA must succeed for any to count."""
    solves, fails = {}, {}
    for name, own in rows.by("layer").items():
        found = share([score >= SOLVED for score in own.column("score")])
        solves[name] = Comparison(f"share of seeds that reach {SOLVED}: {name}", found, "ahead", 0.5)
        fails[name] = solves[name]._replace(predicted="behind")
    failing, premises = [fails[name] for name in ("mamba-no-conv", BROKEN) if name in fails], [solves["gla"]]
    return [
        Claim("Without a convolution, Mamba and GLA-S6 fail MQAR where GLA does not.", failing, premises),
        Claim("So does S6 without Mamba's block.", [fails["s6"]], premises),
        Claim("A large α mends GLA-S6.", [fails[BROKEN], solves[MENDED]], premises),
    ]


def draw(rows: Rows) -> Figure:
    figure, (left, right) = panels(1, 2, width=4.6, height=3.6)
    lines(left, rows.where(part="untrained").by("layer"), "tss", "ess")
    log_axis(left)
    left.set(title="Untrained, on Gaussian input", xlabel="TSS", ylabel="ESS", ylim=(0, None))
    bars(right, rows.where(part="trained").by("layer"), "score")
    right.set(title="MQAR with no convolution", xlabel="test accuracy", xlim=(0, 1.03))
    return with_legend(figure)
