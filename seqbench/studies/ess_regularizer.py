"""Whether λ‖A - I‖_F mends layers whose decay has wiped their state (Parnichkun et al., 2025)."""

from matplotlib.figure import Figure

from seqbench.core.settings import Settings
from seqbench.report.stats import TIE, Claim, Comparison
from seqbench.studies.lab import FULL, Lab, LabelledRun
from seqbench.studies.panels import bars, panels
from seqbench.studies.rows import Row, Rows

DECAYING = ["gla", "wla"]
MEASURES = {"score": "accuracy", "recalling_ess": "ESS of the layer that recalls"}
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
    task, beta, layer, weights = lab.pick(
        quick=(lab.mqar(16) | {"model.state": 32}, 4.0, 0, [0.1, 1.0]),
        full=(FULL | _AT_ONE_DIFFICULTY, 2.0, 1, [0.1, 1.0]),
        published=(lab.mqar(128, 2048) | {"model.width": 512, "model.heads": 4}, 16.0, 1, [0.01, 0.1, 1.0]),
    )
    task |= lab.seeds(quick=3, full=8)
    decaying = task | {"models": DECAYING, "model.beta": beta}
    sweeps: list[tuple[Row, Settings]] = [({"weight": 0.0}, task | {"models": "la"}), ({"weight": 0.0}, decaying)]
    for weight in weights:
        penalty = {"train.decay_penalty": weight, "train.decay_penalty_layers": [layer]}
        sweeps.append(({"weight": weight}, decaying | penalty))
    return [_row(run, layer) for run in lab.run(sweeps)]


def _row(run: LabelledRun, layer: int) -> Row:
    used = next((each.tolerance_ess for each in run.result.memory.layers if each.layer == layer), None)
    return run.row() | {"validation": run.result.validation or 0.0, "recalling_ess": used}


def _name(row: Row) -> str:
    return f"{row['model']} at λ={row['weight']:g}" if row["weight"] else str(row["model"])


def _lead(first: Rows, second: Rows, key: str) -> Comparison:
    text = f"{MEASURES[key]}: {_name(first[0])} minus {_name(second[0])}"
    return Comparison(text, first.minus(second, key), tie=TIE if key == "score" else 0)


def judge(rows: Rows) -> list[Claim]:
    la, collapses, mends, leads = rows.where(model="la"), [], [], []
    for model in DECAYING:
        weights = rows.where(model=model).by("weight")
        plain = weights.pop(0)
        best = max(weights.values(), key=lambda own: own.mean("validation").value)
        collapses += [_lead(la, plain, key) for key in MEASURES]
        gains = [_lead(best, plain, key) for key in MEASURES]
        mends.append(Claim(f"The penalty raises {model.upper()}'s ESS and its accuracy.", gains))
        leads.append(_lead(best, la, "score"))
    text = "On a task that is long for their decay, GLA and WLA use less state than LA, and score lower."
    return [Claim(text, collapses), *mends, Claim("With it, both are ahead of LA.", leads)]


def draw(rows: Rows) -> Figure:
    figure, (left, right) = panels(1, 2, width=4.6)
    settings = {_name(own[0]): own for _, own in sorted(rows.by("model", "weight").items())}
    bars(left, settings, "score")
    bars(right, settings, "recalling_ess")
    left.set(xlabel="test accuracy on MQAR", xlim=(0, 1.03))
    right.set(xlabel="tolerance-ESS of the layer that recalls", yticklabels=[])
    return figure
