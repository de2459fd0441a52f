"""Short loss curves that guard the declared versions: a run's id has those, and not seqbench's source.

If a curve moves, what is computed has changed. Undo that, or raise the baseline's version in its registry, or
TRAINER_VERSION for anything shared. `python -m tests.seqbench.train.test_curves` then pins the new version.
"""

import json
from pathlib import Path

import pytest

import seqbench
from seqbench.records.spec import TRAINER_VERSION
from seqbench_baselines.registry import MIXERS

PINS = Path(__file__).with_name("curves.json")
BOARD = Path(__file__).parents[3] / "leaderboard/submissions/mini-v1"
TOLERANCE = 1e-3  # Without vector instructions, or with other ones, the curves move by at most 2e-4.

SHORT = {
    "model.width": 16,
    "model.conv_skip": False,
    "train.steps": 12,
    "train.evaluations": 6,
    "train.batch_size": 4,
    "train.lr": 0.01,
    "train.warmup": 0.25,
    "train.weight_decay": 0.5,
    "train.validation_rows": 1,
    "train.test_rows": 1,
    "train.ess_budget": 0,
    "train.state_budget": 0,
}
DLR = {"model.backbone": "dlr"}
CASES = {name: (name, "shift", {}) for name in MIXERS} | {
    "lara": ("lara", "pathfinder", {"train.batch_size": 1}),
    "rfa": ("rfa", "shift", {"task.seq_len": 8, "train.lr": 0.003}),  # Its small denominators amplify rounding.
    "negative eigenvalues": ("deltanet", "shift", {"model.negative": True}),
    "a skip": ("gla", "shift", {"model.conv_skip": True}),
    "equal parameters": ("gla-block", "shift", {"model.equal_parameters": True}),
    "tied embeddings": ("gla", "selective-copy", {}),
    "own head, no MLP": ("gla", "selective-copy", {"model.tie_embeddings": False, "model.mlp_ratio": 0}),
    "bottleneck": ("gla", "compression", {}),
    "next token, in epochs": ("gla", "recall", {"train.rows": 10}),
    "bidirectional, balanced classes": ("dlr", "pathfinder", {"train.batch_size": 1}),
    "pooled": ("dlr", "pathfinder-classify", {"train.batch_size": 2}),
    "penalty, in pieces": ("gla", "shift", {"train.decay_penalty": 0.1, "train.accumulation": 2}),
    "dlr backbone": ("dlr", "shift", DLR | {"model.short_conv": 0, "train.schedule": "constant", "train.clip": 0}),
    "dlr backbone, attention": ("attention", "shift", DLR),
    "dlr backbone, GLU and pre-norm": ("dss", "shift", DLR | {"model.glu": True, "model.prenorm": True}),
}


def key(case):
    name = CASES[case][0]
    return f"{case}: {name} v{MIXERS[name].version}, trainer v{TRAINER_VERSION}"


def losses(case):
    model, task, settings = CASES[case]
    return [point.loss for point in seqbench.evaluate(model, task, SHORT | settings, device="cpu").curves[1:]]


@pytest.mark.parametrize("case", CASES)
def test_the_loss_curve_is_that_of_the_declared_version(case, monkeypatch, thorough):
    monkeypatch.setattr("seqbench.train.measure.measure_throughput", lambda *_: None)
    assert losses(case) == pytest.approx(json.loads(PINS.read_text())[key(case)], rel=TOLERANCE)


def test_a_score_on_the_board_comes_out_again():
    """800 steps amplify rounding. The entry's three seeds lie within 0.003 of each other, and DLR is 0.05 lower."""
    record = json.loads((BOARD / "attention/tasks/sort.json").read_text())
    run = record["runs"][1]
    train = record["train"] | {"lr": run["lr"], "ess_budget": 0}
    settings = {"model": record["backbone"] | {"conv_skip": False}, "train": train}
    result = seqbench.evaluate("attention", record["task"], settings, seed=run["seed"], device="cpu")
    assert (result.model.parameter_count, result.task.fingerprint) == (record["parameters"], record["fingerprint"])
    assert result.score == pytest.approx(run["score"], abs=0.005)


if __name__ == "__main__":
    pins = json.loads(PINS.read_text())
    pins |= {key(case): [round(loss, 7) for loss in losses(case)] for case in CASES if key(case) not in pins}
    PINS.write_text("{\n" + ",\n".join(f"  {json.dumps(name)}: {curve}" for name, curve in pins.items()) + "\n}\n")
