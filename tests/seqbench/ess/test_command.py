import json
from pathlib import Path

import numpy as np
import pytest
import torch

from seqbench.ess.pretrained import read_pretrained
from seqbench.records.result import Memory
from seqbench.train.memory import diagnose
from tests.seqbench.conftest import ONCE
from tests.seqbench.ess.plain import entropy_ess, singular_values


def test_a_run_measures_as_it_did_in_training(cli, tiny_eval, brief):
    recorded = tiny_eval("gla,dlr", "mqar", ONCE)["memory"]
    found = json.loads(cli("ess", "run", "--json", "--plot", "ess.png").out)
    assert (found["ess"], found["total_tss"], found["diagnosis"]) == (
        pytest.approx(recorded["ess"]),
        recorded["total_tss"],
        recorded["diagnosis"],
    )
    assert [np.shape(layer["by_position"]["entropy"]) for layer in found["layers"]] == [(2, 2, 63), (1, 8, 63)]
    assert Path("ess.png").stat().st_size > 10_000
    assert "ess at 0.5" in cli("ess", "run", "--tolerance", 0.5, "--causal").out


def test_a_users_code_runs_only_when_it_is_named(cli, tiny_eval, layer_file, brief):
    model = layer_file("def forward(self, x): return self.mix(x, x)\ndef mix(self, x, values): return values.cumsum(1)")
    tiny_eval(model, "mqar", ONCE)
    assert json.loads(cli("ess", "run", "--model", model, "--json").out)["layers"][0]["by_position"]["tss"][-1] == 63
    Path("mine.py").write_text(Path("mine.py").read_text() + "\nopen('ran', 'w').close()")
    assert json.loads(cli("ess", "run", "--json").out)["ess"] == pytest.approx(1)
    assert cli("ess", "run", "--plot", "ess.png").code == 2
    assert not Path("ran").exists()
    assert cli("ess", "run", "--model", model).code == 0
    Path("mine.py").write_text(Path("mine.py").read_text().replace("values.cumsum(1)", "values"))
    assert "has changed" in cli("ess", "run", "--model", model).err


def test_a_matrix_from_a_file(cli):
    matrix = np.tril(np.random.default_rng(0).standard_normal((12, 12))).astype(np.float32)
    np.save("T.npy", matrix)
    found = json.loads(cli("ess", "--operator", "T.npy", "--json", "--plot", "T.svg").out)
    assert found["ess"] == pytest.approx(np.mean([entropy_ess(values) for values in singular_values(matrix)]))
    assert (found["tss"], found["complete"], found["layers"][0]["method"]) == (6, True, "svd")
    mixing = json.loads(cli("ess", "--operator", "T.npy", "--channels", 3, "--json").out)
    assert mixing["total_ess"] == pytest.approx(np.mean([entropy_ess(values) for values in singular_values(matrix, 3)]))
    np.save("zero.npy", np.zeros((2, 2), int))
    assert cli("ess", "--operator", "zero.npy", "--plot", "zero.png").code == 0


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        (np.ones((3, 3)), "not causal"),
        (np.ones((3, 4)), "must be square"),
        (np.ones(3), "must be square"),
        (np.diag([1, np.nan]), "not finite"),
        (np.eye(3, dtype=complex), "real numbers"),
        (np.eye(3, dtype=object), "Python objects"),
    ],
)
def test_a_bad_matrix_is_refused_by_its_cause(cli, matrix, message):
    np.save("T.npy", matrix)
    code, _, err = cli("ess", "--operator", "T.npy")
    assert (code, message in err) == (2, True), err


@pytest.mark.parametrize(
    ("score", "entropy", "above_tolerance", "tss", "verdict"),
    [
        (0.99, 9, 10, 10, "solved"),
        (0.3, 4.1, 7.9, 10, "saturated"),
        (0.3, 9, 0.5, 10, "collapsed"),
        (0.3, 9, 5, 10, "unsolved"),
        (0.3, 9, 10, 64, "unsolved"),  # The length bounds it, and not the state.
        (0.3, 1, 1, 1, "unsolved"),  # One number a channel is always in use.
    ],
)
def test_the_diagnosis_goes_by_tolerance_ess(score, entropy, above_tolerance, tss, verdict):
    memory = Memory(
        ess=entropy, utilization=entropy / tss, tolerance_ess=above_tolerance, tss=tss, max_ess=min(10, tss)
    )
    assert diagnose(memory, score, 0.1).partition(":")[0] == verdict


def test_distilgpt2_token_by_token(cli):
    """Downloads the model from the Hugging Face Hub the first time."""
    text = "The cat sat on $5 of $ mats.<|endoftext|>Rain fell."
    code, out, err = cli("ess", "--hf", "distilbert/distilgpt2", "--text", text, "--json", "--plot", "tokens.png")
    assert code == 0, err
    found = json.loads(out)
    assert "The" + "".join(found["tokens"]) == text
    assert found["by_token"]["total ESS"][0] == pytest.approx(6 * 768)  # One column has rank 1, in every channel.
    assert np.mean(found["by_token"]["total ESS"]) == pytest.approx(found["total_ess"])
    assert "must have from 2" in cli("ess", "--hf", "distilbert/distilgpt2", "--text", "").err


def test_a_pickled_model_is_not_loaded(cli, monkeypatch):
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=4, n_head=1, n_layer=1))
    model.config.save_pretrained("pickled")
    transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained("pickled")
    torch.save(model.state_dict(), "pickled/pytorch_model.bin")
    monkeypatch.setattr(torch, "load", pytest.fail)
    code, _, err = cli("ess", "--hf", "pickled", "--text", "Two words")
    assert (code, "safetensors" in err) == (2, True)


def _captured(model, ids, *modules):
    seen = []
    for module in modules:
        module.register_forward_hook(lambda _, args, output: seen.append((args[0], output)))
    return read_pretrained(model.eval(), ids), seen[: len(modules)]


@torch.no_grad()
def test_grouped_query_attention_reproduces_the_models_mixing():
    import transformers

    sizes = {
        "hidden_size": 16,
        "intermediate_size": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 6,
    }
    config = transformers.LlamaConfig(
        vocab_size=20, num_hidden_layers=1, initializer_range=0.5, attn_implementation="eager", **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    attention = model.model.layers[0].self_attn
    [(op, channels)], [(_, values), (mixed, _)] = _captured(
        model, torch.arange(9)[None], attention.v_proj, attention.o_proj
    )
    values = values.view(1, 9, 2, 6).transpose(1, 2).repeat_interleave(2, 1)
    assert (op.heads, channels) == (4, 6)
    torch.testing.assert_close(op.apply(values).transpose(1, 2).flatten(2), mixed)


@torch.no_grad()
def test_mamba_reproduces_the_models_own_output():
    import transformers

    config = transformers.MambaConfig(
        vocab_size=20, hidden_size=8, state_size=4, num_hidden_layers=2, initializer_range=0.5
    )
    model = transformers.MambaForCausalLM(config)
    mixer = model.backbone.layers[1].mixer
    mixer.D.zero_()  # Otherwise the skip would hide the recurrence.
    readings, [(_, projected), (u, _), (_, output)] = _captured(
        model, torch.arange(15)[None], mixer.in_proj, mixer.x_proj, mixer.out_proj
    )
    y = torch.einsum("bdij,bjd->bid", readings[1].operator.matrix(), u) * torch.nn.functional.silu(projected[..., 16:])
    torch.testing.assert_close(mixer.out_proj(y), output, rtol=1e-4, atol=1e-5 * output.abs().max())
    assert [(op.heads, op.state_size(9)) for op, _ in readings] == [(16, 4)] * 2


def test_dropping_samples_is_not_called_complete(cli):
    np.save("many.npy", np.tril(np.ones((600, 1, 16, 16))))
    found = json.loads(cli("ess", "--operator", "many.npy", "--budget", "0.05", "--json").out)
    assert (found["complete"], found["layers"][0]["samples"] < 600) == (False, True)
