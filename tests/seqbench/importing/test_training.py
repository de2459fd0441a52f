import json
import math
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import seqbench
from seqbench.records.folder import read_spec
from seqbench.tasks.imported import repeats
from seqbench.train.batches import model_inputs, training_rows
from tests.seqbench.conftest import TINY, sets
from tests.seqbench.importing.conftest import ragged, write_lines

TOKENS = ragged(100)
REALS = [[[value / 4, 1.0] for value in row] for row in TOKENS]
GOALS = {
    "row-label": (TOKENS, lambda row: ["low", "high"][row[0] > 4]),
    "step-labels": (TOKENS, lambda row: [-100, *row[:-1]]),
    "row-numbers": (REALS, lambda row: row[0][0]),
    "step-numbers": (REALS, lambda row: [step[0] for step in row]),
}
TEXT = "".join(f"the {word} sat on the {word}, café\n" for word in ("cat", "dog", "hen", "owl", "fox") * 40)


def source(goal):
    rows, target = GOALS[goal]
    return write_lines("a.jsonl", [{"inputs": row, "targets": target(row)} for row in rows])


@pytest.mark.parametrize("goal", GOALS)
def test_a_run_and_outside_predictions_get_the_same_score(cli, imported, tiny_eval, goal):
    found = imported(source(goal))
    task, (inputs, targets) = found.folder.task, found.rows("test")
    assert (task.goal, task.length) == (goal, 11)
    result = tiny_eval("gla", None, "train.test_rows=10", "train.state_budget=0.1", flags=["--data", "data"])
    assert result["data"] == found.folder.content_hash
    assert result["throughput"]["train_tokens_per_s"] > 0 < result["memory"]["ess"]

    outputs = seqbench.load_model("run")(model_inputs(task, inputs)).detach().numpy()
    outputs = outputs[:, -1] if task.pooled else outputs
    np.save("p.npy", outputs)
    scored = json.loads(cli("score", "--data", "data", "--predictions", "p.npy", "--json").out)
    assert {key: scored[key] for key in result["metrics"]} == pytest.approx(result["metrics"], rel=1e-4)
    if "label" in goal:
        real = targets.reshape(outputs.shape[:-1]) != -100
        plain = (outputs.argmax(-1) == targets.reshape(real.shape))[real].mean()
    else:
        real = ~np.isnan(wanted := targets.reshape(outputs.shape))
        plain = 1 - np.square(outputs - wanted)[real].mean() / wanted[real].var()
    assert scored[task.metric] == pytest.approx(plain, rel=1e-4)
    steps = (inputs != 9 if task.tokens else inputs[..., -1]).sum()
    assert real.sum() == {"step-labels": steps - 10, "step-numbers": steps}.get(goal, 10)


@pytest.mark.parametrize("goal", ["row-label", "row-numbers"])
@pytest.mark.parametrize("model", ["attention", "dlr"])
def test_padding_changes_no_prediction_in_either_direction(imported, tiny_eval, goal, model):
    found = imported(source(goal))
    assert tiny_eval(model, None, flags=["--data", "data"])["model"]["params"]["bidirectional"]
    trained, inputs = seqbench.load_model("run"), model_inputs(found.folder.task, found.rows("test")[0])
    lengths = trained.interface.lengths(inputs)
    assert lengths.min() < 11
    alone = torch.cat([trained(row[None, :length])[:, -1] for row, length in zip(inputs, lengths, strict=True)])
    torch.testing.assert_close(trained(inputs)[:, -1], alone, atol=1e-5, rtol=1e-4)


def test_a_whole_model_answers_at_a_row_s_last_real_step(imported):
    class Whole(torch.nn.Embedding):
        def __init__(self, task):
            super().__init__(task.tokens, task.outputs)

    rows = [{"inputs": row, "targets": row[-1] % 2} for row in ragged(300)]
    imported(write_lines("a.jsonl", rows))
    assert seqbench.evaluate(Whole, data="data", settings={"train.steps": 40, "train.lr": 0.3}).score == 1


def test_labels_words_and_floors(imported):
    rows = [{"tokens": ["a", "b", str(i)], "labels": ["O", "B-X", "O" if i % 4 else "I-X"]} for i in range(40)]
    found = imported(write_lines("a.jsonl", rows))
    assert (found.vocabulary["labels"], found.vocabulary["words"][:3]) == (["B-X", "I-X", "O"], ["a", "b", "0"])
    assert found.folder.task.floor() == pytest.approx((found.rows("test")[1] == [2, 0, 2]).mean(), abs=1e-4)
    signs = imported(write_lines("b.jsonl", [{"x": row, "y": [10, -1, 2][row[0] % 3]} for row in TOKENS]), out="b")
    assert signs.vocabulary["labels"] == ["-1", "2", "10"]


def test_short_real_targets_align_with_the_last_real_steps(imported):
    found = imported(write_lines("a.jsonl", [{"x": row, "y": row[-2:]} for row in REALS]))
    for inputs, targets in zip(*found.rows("train"), strict=True):
        end = int(inputs[:, -1].sum())
        assert np.flatnonzero(~np.isnan(targets[:, 0])).tolist() == [end - 2, end - 1]


def test_the_content_is_part_of_a_run_and_sorted_rows_are_shuffled(cli, imported, tiny_eval):
    imported(source("row-label"))
    first = tiny_eval("gla", None, flags=["--data", "data"])
    assert sorted(rows := training_rows(read_spec(Path("run")).with_train(batch_size=80), 0)) == list(range(80))
    assert list(rows) != list(range(80))
    shutil.move("data", "moved")
    assert "has moved or changed" in cli("ess", "run").err
    assert tiny_eval("gla", None, flags=["--data", "moved"])["id"] == first["id"]
    imported("a.jsonl", "--seed", 1)
    assert "holds another run" in cli("eval", "--model", "gla", "--data", "data", "--out", "run", *sets(*TINY)).err
    assert "import them again" in cli("eval", "--model", "gla", "--data", "data", *sets("train.eval_lengths=32")).err


def test_a_sweep_over_folders(cli, imported, inline):
    imported(source("step-labels"), out="copy")
    Path("grid.toml").write_text('models = ["la"]\ndata = ["copy"]\ntasks = ["cumsum"]\ntask.seq_len = 8\n')
    assert cli("sweep", "grid.toml", "--dry-run", *sets(*TINY)).code == 0
    assert cli("sweep", "grid.toml", "--out", "runs", *sets(*TINY)).code == 0
    assert seqbench.load_results("runs")["task"].to_pylist() == ["copy/imported", "cumsum/mini"]


def test_every_byte_of_a_text_is_predicted_once(imported, monkeypatch):
    monkeypatch.setattr("seqbench.data.importing.tables._TEXT_BYTES", 100)
    Path("texts").mkdir()
    for name in ("train-1", "train-2", "val", "test"):
        Path(f"texts/{name}.txt").write_bytes((name + TEXT).replace("\n", "\r\n").encode("utf-8-sig"))
    found = imported("texts", "--length", 50)
    inputs, targets = found.rows("train")
    assert bytes(targets[targets != -100].tolist()).decode() == f"train-1{TEXT}train-2{TEXT}"
    assert inputs[targets != -100].tolist() == [
        token for name in ("train-1", "train-2") for token in (256, *(name + TEXT).encode()[:-1])
    ]
    counts = Counter(f"train-1{TEXT}train-2{TEXT}".encode())
    losses = [-math.log((counts[byte] + 1) / (counts.total() + 256)) for byte in f"test{TEXT}".encode()]
    assert found.folder.task.floor() == pytest.approx(math.exp(np.mean(losses)), abs=1e-3)


def test_perplexity_is_that_of_the_best_checkpoint(cli, imported, tiny_eval):
    Path("a.txt").write_text(TEXT, encoding="utf-8")
    found = imported("a.txt", "--length", 40, "--ngram", 4, "--test", 8)
    result = tiny_eval(
        "gla", None, "train.lr=0.3", "train.schedule=constant", "train.evaluations=6", flags=["--data", "data"]
    )
    assert result["validation"] == min(point["validation"] for point in result["curves"][1:])
    assert result["memory"]["diagnosis"] is json.loads(cli("ess", "run", "--json").out)["diagnosis"] is None
    inputs, targets = found.rows("test")
    logits = seqbench.load_model("run")(torch.from_numpy(inputs).long()).detach()
    losses = F.cross_entropy(logits.transpose(1, 2), torch.from_numpy(targets).long(), reduction="none").numpy()
    again = repeats(inputs, targets, 4) & (targets != -100)
    assert result["metrics"]["perplexity"] == pytest.approx(np.exp(losses[targets != -100].mean()), rel=1e-4)
    assert result["metrics"]["repeat_perplexity"] == pytest.approx(np.exp(losses[again].mean()), rel=1e-4)
    for predictions in (logits.numpy(), -losses):
        np.save("p.npy", predictions)
        scored = json.loads(cli("score", "--data", "data", "--predictions", "p.npy", "--json").out)
        assert {key: scored[key] for key in result["metrics"]} == pytest.approx(result["metrics"], rel=1e-4)
    np.save("p.npy", losses)
    assert "at most 0" in cli("score", "--data", "data", "--predictions", "p.npy").err
    assert "<img" in cli("report", "run", "--format", "html").out


@given(st.lists(st.integers(0, 2), min_size=2, max_size=20), st.integers(1, 5))
def test_repeats_against_a_plain_search(row, n):
    grams = [row[max(0, end - n) : end] for end in range(1, len(row) + 1)]
    wanted = [len(gram) == n and gram in grams[:place] for place, gram in enumerate(grams)][1:]
    assert repeats(np.array([row[:-1]]), np.array([row[1:]]), n)[0].tolist() == wanted


def test_a_tokenizer_neither_cuts_nor_pads(imported):
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT], vocab_size=280, show_progress=False)
    wanted = tokenizer.encode(TEXT).ids
    tokenizer.enable_truncation(16)
    tokenizer.save("tokenizer.json")
    for split in ("train", "dev", "test"):
        write_lines(f"texts/{split}.jsonl", [{"text": TEXT, "url": ""}, {"text": ""}])
    found = imported("texts", "--tokenizer", ".", "--targets", "next")
    targets = found.rows("test")[1]
    assert (targets[targets != -100].tolist(), found.folder.task.tokens) == (wanted, 281)
    assert "line 2: an empty row is passed over (3 in all)" in found.err


def test_the_floor_is_never_under_chance(imported):
    for split, labels in {"train": "aaab", "validation": "ab", "test": "bbbb"}.items():
        write_lines(f"source/{split}.jsonl", [{"x": f"{split} {n}", "y": label} for n, label in enumerate(labels)])
    assert imported("source").folder.task.floor() == 0.5
