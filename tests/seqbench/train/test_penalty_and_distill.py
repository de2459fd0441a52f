import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import seqbench
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.records.spec import TrainConfig
from seqbench.train.batches import model_inputs
from seqbench.train.penalty import decay_terms
from tests.seqbench.conftest import TINY, sets

OWN_RECURRENCE = """
def forward(self, x):
    q = self.keys(x)[:, None]
    return seqbench.Recurrence(q, q, -self.rate.exp()).apply(x[:, None])[:, 0]
"""
OWN_SETUP = "self.keys, self.rate = torch.nn.Linear(width, size), torch.nn.Parameter(torch.zeros(1))"


def test_the_penalty_is_the_norm_of_a_minus_i_on_the_chosen_layers():
    task = seqbench.get_task("mqar")
    model = build_model(resolve("wla", task, {"model.state": 9}, 0, torch.device("cpu")).model, task)
    with torch.no_grad():
        model.blocks[1].mixer.gate.fill_(-3.0)
    wanted = [0.5 * 9**0.5 * (1 - torch.tensor(gate).sigmoid().item() ** (1 / 16)) for gate in (0.0, -3.0)]
    for layers in ([0], [1], []):
        with decay_terms(model, TrainConfig(decay_penalty=0.5, decay_penalty_layers=layers)) as terms:
            model(model_inputs(task, task.batch("train")[0]))
        assert [term.item() for term in terms] == pytest.approx([wanted[i] for i in layers or (0, 1)], rel=1e-5)


def test_the_penalty_slows_the_decay_of_a_user_s_layer_whatever_the_accumulation(tiny_eval, layer_file):
    model = layer_file(OWN_RECURRENCE, OWN_SETUP, signature="width, size=4")
    rates = {}
    for name, extra in {"plain": [], "whole": ["train.accumulation=1"], "split": ["train.accumulation=3"]}.items():
        penalty = ["train.decay_penalty=10", "train.decay_penalty_layers=1"] * bool(extra)
        loss = tiny_eval(model, "cumsum", "train.evaluations=1", *extra, *penalty, out=name)["curves"][-1]["loss"]
        rates[name] = loss, load_file(f"{name}/model.safetensors")["blocks.1.mixer.rate"].item()
    assert rates["whole"] == pytest.approx(rates["split"], rel=1e-4)
    assert rates["whole"][1] < min(-0.02, rates["plain"][1])


@pytest.mark.parametrize(
    ("model", "layers", "message"),
    [
        ("attention", "[]", "no layer applies one"),
        ("la", "[]", "no layer applies one"),
        ("gla,attention", "1", "layer 1 applies none"),
        ("gla", "2", "0 to 1"),
    ],
)
def test_a_penalty_that_would_do_nothing_is_refused(cli, model, layers, message):
    flags = sets(*TINY, "train.decay_penalty=1", f"train.decay_penalty_layers={layers}")
    code, _, err = cli("eval", "--model", model, "--task", "mqar", *flags)
    assert (code, message in err) == (2, True)


def distill(cli, out, *assignments, flags=()):
    code, _, err = cli("distill", "run", "--layer", "1", "--out", out, *sets(*assignments), *flags)
    return json.loads(Path(out, "distill.json").read_text()) if code == 0 else err


def test_a_student_learns_and_a_smaller_one_less_well(cli, tiny_eval):
    teacher = tiny_eval("gla", "cumsum", "model.state=8", "task.seq_len=16")
    untaught = distill(cli, "s", "model.state=6", "train.steps=1", "train.lr=1e-9")
    copied, taught = load_file("s/student.safetensors"), load_file("run/model.safetensors")
    torch.testing.assert_close(copied["to_values.weight"], taught["blocks.1.mixer.to_values.weight"])
    assert untaught["student_score"] != untaught["teacher_score"] == teacher["metrics"]["r2"]
    large, small = (distill(cli, f"t{n}", f"model.state={n}", "train.steps=60", "train.lr=0.05") for n in (6, 1))
    for loss in ("operator_loss", "output_loss"):
        assert large[loss] < small[loss]
        assert large[loss] < untaught[loss] / 2
    assert (small["teacher_tss"], small["student_tss"]) == (8, 1)
    assert 1 <= small["teacher_ess"] <= 8
    assert load_file("t1/student.safetensors")["to_keys.weight"].shape == (2, 8)
    assert distill(cli, "t1", "model.state=1", "train.steps=60", "train.lr=0.05") == small
    assert "exists" in distill(cli, "t1", "model.state=2")
    assert "a smaller state" in distill(cli, "same")


def test_a_user_s_layer_is_distilled_once_its_file_is_named(cli, tiny_eval, layer_file):
    model = layer_file(OWN_RECURRENCE, OWN_SETUP, signature="width, size=4")
    tiny_eval(model, "cumsum")
    assert "which you must name" in distill(cli, "s", "model.size=2")
    assert distill(cli, "s", "model.size=2", "train.steps=2", flags=["--model", model])["student_tss"] == 2
