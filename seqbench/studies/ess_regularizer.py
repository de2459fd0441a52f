"""Whether λ‖A - I‖_F mends layers whose decay has wiped their state (Parnichkun et al., 2025)."""

import statistics

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.studies.evidence import Claim, Interval, Row, both, column, gap, grouped, having, listed, over_seeds
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import bars, panels
from seqbench.studies.sizes import FULL, mqar, seeds

DECAYING = ["gla", "wla"]
_AT_ONE_DIFFICULTY: Settings = {
    "tasks": "mqar",
    "task.kv_pairs": 16,
    "task.seq_len": 64,
    "task.vocab_size": 64,
    "model.heads": 8,
    "train.steps": 8000,
    "train.batch_size": 16,
    "train.evaluations": 16,
    "train.stop_at": 0.995,
}


def collect(lab: Lab) -> list[Row]:
    """L/β decides how much a new layer forgets, so a short task needs a small β. With a short convolution, as at the
    quick size, the first layer recalls. Without one the second does."""
    task, beta, layer, weights = {
        "quick": (mqar(lab, 16) | {"model.state": 32}, 4.0, 0, [0.1, 1.0]),
        "full": (FULL | _AT_ONE_DIFFICULTY, 2.0, 1, [0.1, 1.0]),
        "published": (mqar(lab, 128, 2048) | {"model.width": 512, "model.heads": 4}, 16.0, 1, [0.01, 0.1, 1.0]),
    }[lab.size]
    task |= {"seeds": seeds(lab, quick=3, full=8)}
    decaying = task | {"models": DECAYING, "model.beta": beta}
    sweeps: list[tuple[Row, Settings]] = [({"weight": 0.0}, task | {"models": "la"}), ({"weight": 0.0}, decaying)]
    for weight in weights:
        sweeps.append(
            ({"weight": weight}, decaying | {"train.decay_penalty": weight, "train.decay_penalty_layers": [layer]})
        )
    return [_row(run, layer) for run in lab.run(sweeps)]


def _row(run: LabelledRun, layer: int) -> Row:
    used = next((each.tolerance_ess for each in run.result.memory.layers if each.layer == layer), None)
    return run.row() | {"validation": run.result.validation or 0.0, "recalling_ess": used}


def _best_weight(rows: list[Row], model: str) -> float:
    tried = {weight: own for (weight,), own in grouped(having(rows, model=model), "weight").items() if weight}
    return float(max(tried, key=lambda weight: statistics.fmean(column(tried[weight], "validation"))))


def judge(rows: list[Row]) -> list[Claim]:
    la, plain = having(rows, model="la"), {model: having(rows, model=model, weight=0) for model in DECAYING}

    def lead(first: list[Row], second: list[Row], key: str) -> Interval:
        return gap(column(first, key), column(second, key))

    def means(key: str, settings: dict[str, list[Row]]) -> str:
        return listed({name: over_seeds(column(own, key)) for name, own in settings.items()})

    def evidence(settings: dict[str, list[Row]]) -> str:
        return (
            f"Accuracy: {means('score', settings)}. ESS of the layer that recalls: {means('recalling_ess', settings)}."
        )

    keys = ("score", "recalling_ess")
    claims = [
        Claim(
            "On a task that is long for their decay, GLA and WLA use less state than LA, and score lower.",
            both(*(lead(la, own, key).above(0) for own in plain.values() for key in keys)),
            evidence({"la": la} | plain),
        )
    ]
    leads = {}
    for model, before in plain.items():
        weight = _best_weight(rows, model)
        after = having(rows, model=model, weight=weight)
        outcome = both(*(lead(after, before, key).above(0) for key in keys))
        text = evidence({"without it": before, f"at λ={weight:g}": after})
        claims.append(Claim(f"The penalty raises {model.upper()}'s ESS and its accuracy.", outcome, text))
        leads[model] = lead(after, la, "score")
    return [
        *claims,
        Claim(
            "With it, both are ahead of LA.",
            both(*(each.above(0) for each in leads.values())),
            f"Accuracy minus LA's: {listed(leads)}.",
        ),
    ]


def draw(rows: list[Row]) -> Figure:
    figure, (left, right) = panels(2, width=4.6, height=3.4)
    rows = sorted(rows, key=lambda row: ["la", *DECAYING].index(row["model"]))
    rows = [row | {"setting": row["model"] + (f", λ={row['weight']:g}" if row["weight"] else "")} for row in rows]
    bars(left, rows, "score", by="setting", colour_by="model")
    bars(right, rows, "recalling_ess", by="setting", colour_by="model")
    left.set(xlabel="test accuracy on MQAR", xlim=(0, 1.03))
    right.set(xlabel="tolerance-ESS of the layer that recalls", yticklabels=[])
    return figure
