"""Layers as other projects write them, without a wrapper."""

import json
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import seqbench
from seqbench.core.errors import BadInput
from seqbench.core.settings import gather
from seqbench.layers import advice
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.records.spec import TrainConfig
from seqbench.train.optimizer import make_optimizer
from seqbench.train.run import preflight
from tests.seqbench.conftest import sets
from tests.seqbench.layers.conftest import SHORT

CPU, CUMSUM = torch.device("cpu"), "def forward(self, x): return x.cumsum(1)"
SMALL = sets("model.width=8", "task.seq_len=32", "train.state_budget=0")


def spec_of(model, **settings):
    flat = {"model.width": 8} | {key.replace("__", "."): value for key, value in settings.items()}
    return resolve(model, seqbench.get_task("mqar"), flat, 0, CPU)


def second_mixer(model, **settings):
    spec = spec_of(model, **settings)
    return build_model(spec.model, spec.task.load()).blocks[1].mixer


NOTE = "self.got = {k: v for k, v in locals().items() if k not in ('self', '__class__')}"


@pytest.mark.parametrize(
    ("signature", "settings", "got"),
    [
        ('mode="chunk", hidden_size=1024, layer_idx=None', {}, {"mode": "chunk", "hidden_size": 8, "layer_idx": 1}),
        (
            "d_model, l_max=None, layer_idx=None, **kwargs",
            {},
            {"d_model": 8, "l_max": 64, "layer_idx": 1, "kwargs": {}},
        ),
        ("dim, max_length, **kwargs", {"model__heads": 4}, {"dim": 8, "max_length": 64, "kwargs": {"heads": 4}}),
        ("dim, max_length=9, seq_len=9", {"train__eval_lengths": [128]}, {"dim": 8, "max_length": 128, "seq_len": 64}),
        (
            "dim, l_max=9, layer_idx=9",
            {"model__l_max": 99, "model__layer_idx": 0},
            {"dim": 8, "l_max": 99, "layer_idx": 0},
        ),
        ("num_heads=4, d_model=512", {}, {"num_heads": 4, "d_model": 8}),
        ("layer_idx, embed_dim", {}, {"layer_idx": 1, "embed_dim": 8}),
        ("*, d_model, d_state=16", {}, {"d_model": 8, "d_state": 16}),
        ("input_size, hidden_size", {}, {"input_size": 8, "hidden_size": 8}),
        # The first argument has always had the width, and these other names may mean something else.
        ("n, hidden_size=64, dim=-1", {}, {"n": 8, "hidden_size": 64, "dim": -1}),
        ("size=32, hidden_size=64", {}, {"size": 8, "hidden_size": 64}),
        ("channels, width=3", {}, {"channels": 8, "width": 3}),
        ("*args", {}, {"args": (8,)}),
    ],
)
def test_the_usual_names_are_filled(layer_file, signature, settings, got):
    assert second_mixer(layer_file(CUMSUM, NOTE, signature=signature), **settings).got == got


class Parent(nn.Module):
    def __init__(self, mode="chunk", hidden_size=1024, heads=2, gate=True):
        super().__init__()
        self.got = (mode, hidden_size, heads, gate)


class Fixes(Parent):
    def __init__(self, d_model, **kwargs):
        super().__init__("fused", d_model, heads=4, **kwargs)


class Defaults(Parent):
    def __init__(self, d_model, **kwargs):
        kwargs.setdefault("heads", 4)
        super().__init__(hidden_size=d_model, **kwargs)


class Reads(Parent):
    def __init__(self, d_model, **kwargs):
        super().__init__(hidden_size=d_model, heads=2 * kwargs["heads"])


class PassesAll(Parent):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


@pytest.mark.parametrize(
    ("model", "settings", "got"),
    [
        (Fixes, {"model__gate": False}, ("fused", 8, 4, False)),
        (Defaults, {}, ("chunk", 8, 4, True)),
        (Defaults, {"model__heads": 2}, ("chunk", 8, 2, True)),
        (Reads, {}, ("chunk", 8, 4, True)),
        (PassesAll, {}, ("chunk", 8, 2, True)),
        (partial(Parent, heads=8), {}, ("chunk", 8, 8, True)),
        (partial(Parent, "fused", heads=8), {"model__heads": 1}, ("fused", 8, 1, True)),
        (lambda d, layer_idx, heads=3: Parent(layer_idx, d, heads), {}, (1, 8, 3, True)),
    ],
)
def test_subclasses_partials_and_lambdas(model, settings, got):
    assert second_mixer(model, **settings).got == got


def test_what_a_builder_has_bound_is_part_of_the_id():
    def closure(heads):
        return lambda width: Parent(hidden_size=width, heads=heads)

    for make in (closure, lambda heads: partial(Parent, heads=heads)):
        assert spec_of(make(2)).id == spec_of(make(2)).id != spec_of(make(4)).id


def test_a_misspelt_option_is_not_lost_in_kwargs(layer_file):
    with pytest.warns(UserWarning, match="Did you mean model.heads"):
        second_mixer(layer_file(CUMSUM, signature="width, heads=2, **kwargs"), model__head=4)
    with pytest.raises(BadInput, match=r"passes model\.rank on"):
        second_mixer(Defaults, model__rank=4)
    with pytest.raises(BadInput, match="unknown model key"):
        spec_of("gla", model__rank=4)


SHARED = nn.Identity()


class TakesConfig(nn.Module):
    def __init__(self, config, layer_idx):
        super().__init__()
        self.width = config.hidden_size


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (TakesConfig, "def build"),
        (lambda width: None, "must return an nn.Module"),
        (lambda width: SHARED, "the same module each time"),
        (lambda: SHARED, "must take the width"),
        (SHARED, "not an instance"),
    ],
)
def test_what_cannot_build_a_layer_is_told_so(model, message):
    with pytest.raises(BadInput, match=message):
        second_mixer(model)


def test_parameters_can_be_marked_or_listed_against_weight_decay():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    model[0].weight._no_weight_decay = True
    model[2].no_weight_decay = lambda: {"0.weight"}
    decayed, _ = make_optimizer(model, TrainConfig(weight_decay=0.1)).param_groups
    assert [p is model[1].weight for p in decayed["params"]] == [True]


@pytest.mark.parametrize(
    ("methods", "setup", "head"),
    [
        ("def forward(self, x): assert x.is_cuda", "pass", ""),
        ("def forward(self, x): raise RuntimeError('0 active drivers ([]). There should only be one.')", "pass", ""),
        (CUMSUM, "raise AssertionError('Torch not compiled with CUDA enabled')", ""),
        (CUMSUM, "pass", "import selective_scan_cuda\n"),
    ],
)
@pytest.mark.parametrize("command", ["check", "eval --task mqar"])
def test_a_layer_that_needs_a_gpu_is_told_so(cli, layer_file, monkeypatch, command, methods, setup, head):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = layer_file(methods, setup)
    Path("mine.py").write_text(head + Path("mine.py").read_text())
    code, _, err = cli(*command.split(), "--model", model, *SMALL)
    assert (code, "needs a GPU" in err, "Traceback" in err, Path("runs").exists()) == (2, True, False, False)


def test_a_login_node_passes_such_a_layer_on_to_the_cluster(layer_file):
    spec = spec_of(layer_file("def forward(self, x): assert x.is_cuda")).model_copy(update={"device": "cuda"})
    with pytest.warns(UserWarning, match="first checked on the cluster"):
        preflight(spec, CPU, here=False)


@pytest.mark.parametrize(
    ("signature", "setup", "sign"),
    [
        ("hidden_size=2048, head_dim=256, num_heads=6", "pass", "head_dim=256"),
        ("width", "self.ssm_state_size = 128", "ssm_state_size=128"),
        ("width", "self.state_size = lambda **_: 786432", "it declares 786,432 numbers"),
        ("width", "self.up = torch.nn.Linear(width, 10_000)", "90,000 parameters"),
        ("width, d_state=16, max_length=4096", "pass", None),
    ],
)
def test_a_giant_default_state_gets_a_warning(cli, layer_file, signature, setup, sign):
    err = cli("check", "--model", layer_file(CUMSUM, setup, signature=signature), *SMALL).err
    assert ("very large state" in err and sign in err) if sign else not err


def test_a_layer_that_cannot_fit_is_stopped_before_it_is_filled(cli, layer_file, monkeypatch):
    monkeypatch.setattr(advice, "machine_memory", lambda: 10**6)
    code, _, err = cli("check", "--model", layer_file(CUMSUM, "self.a = torch.nn.Linear(999, 999); 1 / 0"))
    assert (code, "do not fit in 1 MB" in err) == (2, True)


LAYERS = """
import torch
from mambapy import mamba as py
from torch import nn
from transformers import Mamba2Config, MambaConfig, Qwen3NextConfig
from transformers.models.mamba.modeling_mamba import MambaMixer
from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet


class Zoology(nn.Module):
    def __init__(self, d_model, l_max=2048, layer_idx=None, **kwargs):
        super().__init__()
        self.d_model, self.kernel = d_model, nn.Parameter(torch.randn(d_model, 1, l_max) / l_max)
        self.kernel.data[..., 0] = 1  # With a small oldest tap, some state is too weak to show in float64.

    def forward(self, x):
        padded = nn.functional.pad(x.mT, (self.kernel.shape[2] - 1, 0))
        return nn.functional.conv1d(padded, self.kernel, groups=self.d_model).mT

    def state_size(self, sequence_length=2048):
        return self.d_model * sequence_length


class FLA(nn.Module):
    def __init__(self, mode="chunk", hidden_size=1024, layer_idx=None):
        super().__init__()
        self.to_q, self.to_k = nn.Linear(hidden_size, 2), nn.Linear(hidden_size, 2)

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        return (self.to_q(hidden_states) @ self.to_k(hidden_states).mT).tril() @ hidden_states, None, None


def gru(width, layer_idx):
    return nn.GRU(width, width, batch_first=True)


def mamba(width, layer_idx):
    return MambaMixer(MambaConfig(hidden_size=width, state_size=2), layer_idx)


def mamba2(width, layer_idx):
    sizes = dict(num_heads=1, head_dim=2 * width, state_size=2, n_groups=1, chunk_size=16)
    return Mamba2Mixer(Mamba2Config(hidden_size=width, **sizes), layer_idx)


def gated_deltanet(width, layer_idx):
    sizes = dict(linear_num_key_heads=1, linear_num_value_heads=1, linear_key_head_dim=4, linear_value_head_dim=width)
    layer = Qwen3NextGatedDeltaNet(Qwen3NextConfig(hidden_size=width, **sizes), layer_idx)
    nn.init.constant_(layer.A_log, -3)  # Its own start forgets almost everything at each step.
    return layer


mambapy = lambda width: py.MambaBlock(py.MambaConfig(d_model=width, n_layers=1, d_state=2))
"""


# Each has 3 inputs for its convolution, beside a state of 2 for 16 channels, or of 4 for 8.
@pytest.mark.parametrize(
    ("name", "size", "decodes"),
    [
        ("Zoology", 15 * 8, False),
        ("FLA", 2 * 8, False),
        ("gru", 8, True),
        *((name, 32 + 3 * 8, False) for name in ("mamba", "mamba2", "gated_deltanet", "mambapy")),
    ],
)
def test_from_check_to_a_result_with_a_measured_state(cli, tiny_eval, monkeypatch, name, size, decodes):
    monkeypatch.setattr("seqbench.layers.check._FULL_TOKENS", 2**5)
    Path("layers.py").write_text(LAYERS)
    model, settings = f"layers.py:{name}", ("task.seq_len=16", "train.state_budget=1")
    code, out, err = cli("check", "--model", model, "--task", "cumsum", *sets("model.width=8", *settings))
    assert (code, "warning" in out, "very large" in err) == (0, False, False), out + err
    grows, said = (None, "growth unknown") if name == "Zoology" else (False, "fixed")  # Its kernel is l_max long.
    least, found = re.search(rf"state +ok +(at least )?(\d+) numbers, {said}", out).groups()
    result = tiny_eval(model, "cumsum", *settings, "model.layers=1", "train.ess_budget=1")
    state, speed = result["memory"]["state"], result["throughput"]
    assert (state["grows"], result["memory"]["ess"]) == (grows, None)
    if name == "gated_deltanet":  # It computes in float32 whatever it is given, which hides its weakest directions.
        assert (least, state["lower_bound"]) == ("at least ", True)
        assert 0.8 * size < min(int(found), state["size"]) <= max(int(found), state["size"]) <= size
    else:
        assert (int(found), state["size"]) == (size, size)
        assert bool(least) == state["lower_bound"] == (grows is None)
    assert (speed["decode_tokens_per_s"] is not None, speed["decode_reason"] is None) == (decodes, decodes)


@pytest.mark.parametrize(("kind", "size"), [(nn.LSTM, 16), (partial(nn.RNN, num_layers=3), 24)])
def test_torch_s_rnns_run_as_they_are_from_python(kind, size):
    result = seqbench.evaluate(kind, "cumsum", gather(None, [*SHORT, "train.state_budget=1"]))
    assert (result.memory.state.size, result.throughput.decode_state_bytes) == (2 * size, 4 * 2 * (size + 2 * 8))


def test_a_tuple_is_taken_apart_in_both_directions_and_in_either_backbone():
    spec = spec_of("torch.nn:GRU", model__backbone="dlr").model
    spec = spec.model_copy(update={"backbone": spec.backbone.model_copy(update={"bidirectional": True})})
    assert build_model(spec, seqbench.get_task("mqar"))(torch.zeros(2, 5, dtype=torch.int64)).shape[:2] == (2, 5)


def test_a_function_with_kwargs_and_a_longest_length_runs_a_suite_and_is_submitted(cli, tiny_suite, inline):
    head = "from torch import nn\ndef build(d_model, l_max, **kwargs):\n"
    Path("mine.py").write_text(head + "    return nn.GRU(d_model, d_model, batch_first=True, **kwargs)")
    flags = ["--suite", "tiny-v1", "--only", "cumsum", "--out", "s", *sets("model.bias=false")]
    assert cli("eval", "--model", "mine.py:build", *flags).code == 0
    code, _, err = cli("leaderboard", "submit", "s", "--name", "gru", "--author", "a")
    assert code == 0, err
    stored = json.loads(Path("leaderboard/submissions/tiny-v1/gru/tasks/cumsum.json").read_text())
    assert stored["options"] == [{"l_max": 8, "bias": False}]
