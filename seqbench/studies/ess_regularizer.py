"""Whether λ‖A - I‖_F mends layers whose decay has wiped their state (Parnichkun et al., 2025)."""

import itertools
import statistics

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.harness.memory import COLLAPSED
from seqbench.studies.evidence import Claim, Row, both, column, gap, having, levels, listed, span
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import bars, panels
from seqbench.studies.sizes import mqar

DECAYING = ["gla", "wla"]
_PLACES = {"second layer": [1], "both layers": [0, 1]}


def collect(lab: Lab) -> list[Row]:
    task = mqar(128, True) | {"model.state": 64} if lab.published else mqar(16, False) | {"model.state": 32}
    task |= {"seeds": [0, 1, 2]}
    sweeps: list[tuple[Row, Settings]] = [({"place": "no penalty"}, task | {"models": "la"})]
    # L/β decides how much a new layer forgets. β=1 keeps the published size's, and β=4 is milder.
    for beta in (16.0,) if lab.published else (1.0, 4.0):
        decaying = task | {"models": DECAYING, "model.beta": beta}
        sweeps.append(({"beta": beta, "place": "no penalty"}, decaying))
        for place, layers in _PLACES.items():
            for weight in (0.01, 0.1, 1.0) if lab.published else (0.1, 1.0) if len(layers) == 1 else (0.1,):
                penalty = {"train.decay_penalty": weight, "train.decay_penalty_layers": layers}
                sweeps.append(({"beta": beta, "place": place, "weight": weight}, decaying | penalty))
    return [_row(run) for run in lab.run(sweeps)]


def _row(run: LabelledRun) -> Row:
    row = run.row()
    weight = f", λ={row['weight']:g}" if "weight" in row else ""
    return row | {
        "setting": f"{row['model']}, {row['place']}{weight}",
        "validation": run.result.validation or 0.0,
        "alive": run.result.memory.alive,
    }


def judge(rows: list[Row]) -> list[Claim]:
    """The paper's claim is about collapsed models. A weaker one is judged for each model that merely fails."""
    la, claims = column(rows, "score", model="la"), []
    alive, of_collapsed = {}, []
    for beta, model in itertools.product(levels(rows, "beta"), DECAYING):
        name = f"{model.upper()} at β={beta:g}"
        plain, tried = (having(rows, model=model, beta=beta, place=place) for place in ("no penalty", "second layer"))
        weight = max(levels(tried, "weight"), key=lambda w: statistics.fmean(column(tried, "validation", weight=w)))
        before, after = column(plain, "score"), column(tried, "score", weight=weight)
        lifted = both(gap(after, before).above(0), gap(after, la).above(0))
        outcome = lifted if gap(la, before).above(0) == "held" else "cannot be told"
        accuracy = listed({"without it": span(before), "with it": span(after), "LA": span(la)})
        evidence = f"Accuracy, at λ={weight:g} chosen on validation: {accuracy}."
        claims.append(Claim(f"It lifts {name} from below LA to above it.", outcome, evidence))
        alive[f"{name}:"] = span(value for value in column(plain, "alive") if value is not None)
        if alive[f"{name}:"].below(COLLAPSED) == "held":
            of_collapsed.append(outcome)
    main = Claim(
        "On the second layer alone, the penalty lifts collapsed GLA and WLA above LA.",
        both(*of_collapsed),
        f"The share of the state that carries a signal without it, where {COLLAPSED} is a collapse. {listed(alive)}.",
    )
    return [main, *claims]


def draw(rows: list[Row]) -> Figure:
    betas, models = levels(rows, "beta"), levels(rows, "model")
    figure, found = panels(2 * len(betas), rows=len(betas), width=4.6)
    for beta, left, right in zip(betas, found[::2], found[1::2], strict=True):
        own = [row for model in models for row in having(rows, model=model) if row.get("beta") in (None, beta)]
        bars(left, own, "score", by="setting", colour_by="model")
        bars(right, own, "ess", by="setting", colour_by="model")
        left.set(title=f"β = {beta:g}", xlabel="test accuracy on MQAR", xlim=(0, 1.03))
        right.set(xlabel="ESS", yticklabels=[])
    return figure
