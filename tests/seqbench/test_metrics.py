import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle

from seqbench import get_task


def pooled(task, size, *arrays):
    tally = task.scoring(task)
    for start in range(0, len(arrays[0]), size):
        tally.add(*(array[start : start + size] for array in arrays))
    return tally.metrics()


@pytest.mark.parametrize("name", ["mqar", "listops", "pathfinder", "shift", "cummax"])
@given(size=st.integers(1, 12), seed=st.integers(0, 99))
def test_metrics_agree_with_scikit_learn_at_any_batch_size(name, size, seed):
    task, random = get_task(name), np.random.default_rng(seed)
    inputs, targets = task.batch("test", 0, 12, seed)
    if task.metric == "r2":
        guesses = targets + 0.1 * random.standard_normal(targets.shape)
    else:
        guesses = np.where(random.random(targets.shape) < 0.9, targets.clip(0), random.integers(3, size=targets.shape))
    found, scored = pooled(task, size, inputs, targets, guesses), targets != -100
    assert found == pooled(task, 12, inputs, targets, guesses)
    y, guess = targets[scored], guesses[scored]
    if task.metric == "r2":
        wanted = {"r2": oracle.r2_score(y.astype(float), guess), "mse": oracle.mean_squared_error(y, guess)}
    elif task.metric == "macro_f1":
        wanted = {
            "macro_f1": oracle.f1_score(y, guess, average="macro"),
            "balanced_accuracy": oracle.balanced_accuracy_score(y, guess),
        }
    else:
        wanted = {
            "accuracy": oracle.accuracy_score(y, guess),
            "class_accuracy": oracle.recall_score(y, guess, average="macro", labels=np.unique(y)),
            "exact_accuracy": np.mean([(t[s] == g[s]).all() for t, g, s in zip(targets, guesses, scored, strict=True)]),
        }
    assert {key: found[key] for key in wanted} == pytest.approx(wanted)


@pytest.fixture
def score(cli):
    def run(name, change, *flags):
        cli("generate", name, "--out", name, "--train", 0, "--validation", 0, "--test", 10)
        np.save("guess.npy", change(get_task(name).batch("test", 0, 10)[1]))
        return cli("score", "--data", name, "--predictions", "guess.npy", *flags)

    return run


@pytest.mark.parametrize(
    ("name", "change", "metric", "value"),
    [
        ("mqar", lambda y: y, "accuracy", 1),
        ("mqar", lambda y: np.concatenate([y[:5], y[5:] * 0]).astype(">f4"), "accuracy", 0.5),
        ("listops", lambda y: np.where(y[..., None] == np.arange(10), 0, -np.inf), "exact_accuracy", 1),
        ("pathfinder", np.asfortranarray, "macro_f1", 1),
        ("shift", lambda y: y.reshape(10, -1), "r2", 1),
        ("shift", lambda y: np.full_like(y, y.mean()), "r2", 0),
        ("reverse", lambda y: np.concatenate([y * np.nan, y], 1), "r2", 1),
    ],
)
def test_score_takes_predictions_in_each_natural_form(score, name, change, metric, value):
    assert json.loads(score(name, change, "--json").out)[metric] == pytest.approx(value, abs=1e-9)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mqar", lambda y: y[:9], "has shape [9, 64], and the test split of mqar/mini needs [10, 64] (labels)"),
        ("mqar", lambda y: y + 0.5, "must be a whole number from 0 to 255"),
        ("mqar", lambda y: y + 200, "must be a whole number from 0 to 255"),
        ("mqar", lambda y: y.astype(object), "holds Python objects"),
        ("mqar", lambda y: y.astype(str), "must hold real numbers"),
        ("shift", lambda y: y * np.nan, "row 0, target 0 is not a finite number"),
    ],
)
def test_score_names_what_is_wrong(score, name, change, message):
    code, out, err = score(name, change)
    assert (code, out) == (2, "")
    assert message in err
