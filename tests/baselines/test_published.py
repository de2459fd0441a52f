"""The published layers against transformers' whole layers, and against plain forms where it has none.

`make oracles` has those that need Triton.
"""

import math

import pytest
import torch
import torch.nn.functional as F

from seqbench import get_mixer
from seqbench.records.spec import TrainConfig
from seqbench.train.optimizer import make_optimizer
from seqbench_baselines.operators.trapezoid import Trapezoid
from seqbench_baselines.registry import MIXERS
from tests.baselines.oracles import fla_naive
from tests.baselines.references import assert_near, randn
from tests.baselines.same_weights import WIDTH, assert_same_function, assert_same_layer, linears, published, renamed

QKV = ("to_queries", "to_keys", "to_values")


def test_mamba():
    from transformers.models.mamba.modeling_mamba import MambaConfig, MambaMixer

    def convert(w):
        return (
            linears(w, x_proj="to_features", dt_proj="to_delta", out_proj="to_output")
            | renamed(w, A_log="log_rates", D="skip", dt_proj__bias="to_delta.bias", conv1d__bias="to_values.bias")
            | {"in_proj.weight": torch.cat([w["to_values.linear.weight"], w["to_gate.weight"]])}
            | {"conv1d.weight": w["to_values.taps"].T}
        )

    theirs = MambaMixer(MambaConfig(hidden_size=WIDTH, use_associative_scan=False), 0)
    assert_same_layer(published("mamba-block"), theirs, convert)
    ours = get_mixer("mamba-block", WIDTH)
    assert_near(ours.log_rates, theirs.A_log)
    assert ours.to_delta.weight.std().item() == pytest.approx(theirs.dt_proj.weight.std().item(), rel=0.25)


def test_mamba2():
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    def convert(w):
        maps = "to_gate", "to_values.linear", "to_b_c.linear", "decay.to_delta"
        return (
            renamed(w, A_log="decay.log_rates", dt_bias="decay.to_delta.bias", D="skip", norm__weight="gain")
            | linears(w, out_proj="to_output")
            | {"in_proj.weight": torch.cat([w[f"{name}.weight"] for name in maps])}
            | {"conv1d.weight": torch.cat([w["to_values.taps"], w["to_b_c.taps"]], 1).T}
            | {"conv1d.bias": torch.cat([w["to_values.bias"], w["to_b_c.bias"]])}
        )

    config = Mamba2Config(hidden_size=WIDTH, num_heads=8, head_dim=8, state_size=8, n_groups=1, chunk_size=16)
    assert_same_layer(published("mamba2-block"), Mamba2Mixer(config, 0), convert)


def test_gated_deltanet():
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextConfig, Qwen3NextGatedDeltaNet

    def convert(w):
        def by_head(*names):
            return torch.cat([w[f"{name}.weight"].view(2, -1, WIDTH) for name in names], 1)

        return (
            renamed(w, A_log="decay.log_rates", dt_bias="decay.to_delta.bias", norm__weight="to_output.gain")
            | linears(w, out_proj="to_output.linear")
            | {"in_proj_qkvz.weight": by_head(*(f"{name}.linear" for name in QKV), "to_gate")}
            | {"in_proj_ba.weight": by_head("to_beta", "decay.to_delta")}
            | {"conv1d.weight": torch.cat([w[f"{name}.taps"] for name in QKV], 1).T}
        )

    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    config = Qwen3NextConfig(
        hidden_size=WIDTH, linear_key_head_dim=8, linear_value_head_dim=16, rms_norm_eps=1e-5, **heads
    )
    assert_same_layer(published("gated-deltanet-block", state=8), Qwen3NextGatedDeltaNet(config, 0), convert)


def test_kda():
    from transformers.models.kimi_linear.modeling_kimi_linear import KimiLinearConfig, KimiLinearDeltaAttention

    def convert(w):
        return (
            linears(w, q_proj="to_queries.linear", k_proj="to_keys.linear", v_proj="to_values.linear")
            | linears(w, b_proj="to_beta", g_a_proj="to_gate.0", g_b_proj="to_gate.1", o_proj="to_output.linear")
            | linears(w, forget_gate__f_a_proj="to_delta.0", forget_gate__f_b_proj="to_delta.1")
            | renamed(w, forget_gate__dt_bias="to_delta.1.bias", forget_gate__A_log="log_rates")
            | renamed(w, o_norm__weight="to_output.gain", g_b_proj__bias="to_gate.1.bias")
            | {"conv1d.weight": torch.cat([w[f"{name}.taps"] for name in QKV], 1).T}
        )

    config = KimiLinearConfig(hidden_size=WIDTH, linear_num_heads=2, linear_head_dim=16, rms_norm_eps=1e-5)
    theirs = KimiLinearDeltaAttention(config, 0)
    theirs.g_b_proj = torch.nn.Linear(16, WIDTH)  # The authors' layer in FLA has this bias.
    assert_same_layer(published("kda"), theirs, convert)


@pytest.mark.parametrize("input_bias", [-10, 0, 12])
def test_mlstm(input_bias):
    from transformers.models.xlstm.modeling_xlstm import xLSTMConfig, xLSTMLayer

    def convert(w):
        gates = {
            f"{gate}_preact.{kind}": half
            for kind in ("weight", "bias")
            for gate, half in zip(("igate", "fgate"), w[f"to_input_forget.{kind}"].chunk(2), strict=True)
        }
        maps = linears(w, q="to_queries", k="to_keys", v="to_values", ogate_preact="to_gate", out_proj="to_output")
        return gates | maps | renamed(w, multihead_norm__weight="gain")

    ours = published("mlstm")
    with torch.no_grad():
        ours.to_input_forget.bias[:2] = input_bias
    config = xLSTMConfig(hidden_size=WIDTH, num_heads=2, qk_dim_factor=1.0, mode="train", chunk_size=10)
    # The layer norm all but cancels a head's scale, so the gradient of the input gate's bias is little but rounding.
    ours.to_input_forget.bias.requires_grad_(input_bias < 0)
    assert_same_layer(ours, xLSTMLayer(config), convert, tolerance=5e-4)


@pytest.mark.parametrize(
    ("options", "activation"),
    [({}, lambda x: (1 + x.abs()) ** x.sign()), (MIXERS["mamba3"].earlier[1], F.softplus)],
    ids=["current", "version 1"],
)
def test_mamba3_is_its_step_loop(options, activation):
    """As in the authors' `mamba3_siso_fwd_ref`, q and k are turned by the angles so far, and the state is not."""

    def loop(w, x):
        def mapped(name):
            return x @ w[f"{name}.weight"].T

        u, (delta, rate, share) = mapped("to_values").unflatten(-1, (8, 8)), mapped("to_steps")[..., None].chunk(3, 2)
        delta = F.softplus(delta + w["delta_bias"][:, None])
        alpha, share = (-activation(rate) * delta).exp(), share.sigmoid()
        turns = torch.exp(1j * (math.pi * mapped("to_angles").tanh()[:, :, None] * delta).cumsum(1))

        def turned(name):
            plain = (
                F.rms_norm(mapped(f"{name}.linear"), [8], w[f"{name}.gain"], 1e-5)[:, :, None] + w[f"{name}.bias"][:, 0]
            )
            pairs = torch.complex(plain[..., :2], plain[..., 2:4]) * turns
            return torch.cat([pairs.real, pairs.imag, plain[..., 4:]], -1)

        q, k, state, last, outputs = turned("to_queries"), turned("to_keys"), 0, 0, []
        for i in range(x.shape[1]):
            a, step, now = (each[:, i, :, None] for each in (alpha, delta, share))
            new = k[:, i, :, :, None] * u[:, i, :, None]
            state, last = a * state + (1 - now) * step * a * last + now * step * new, new
            outputs.append((q[:, i, :, :, None] * state).sum(2) + w["skip"][:, None] * u[:, i])
        return (torch.stack(outputs, 1).flatten(2) * F.silu(mapped("to_gate"))) @ w["to_output.weight"].T

    assert_same_function(published("mamba3", **options), loop)


def test_mamba3_decays_its_linear_maps_alone():
    layer = get_mixer("mamba3", WIDTH)
    decayed, _ = make_optimizer(layer, TrainConfig(weight_decay=0.1)).param_groups
    assert set(decayed["params"]) == {each.weight for each in layer.modules() if isinstance(each, torch.nn.Linear)}


def test_mingru_is_its_step_loop():
    def loop(w, x):
        z, c = (F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"]) for name in ("to_gate", "to_values"))
        z, c, h, states = z.sigmoid(), torch.where(c >= 0, c + 0.5, c.sigmoid()), 0, []
        for i in range(x.shape[1]):
            states.append(h := (1 - z[:, i]) * h + z[:, i] * c[:, i])
        return F.linear(torch.stack(states, 1), w["to_output.weight"], w["to_output.bias"])

    assert_same_function(published("mingru"), loop)


@pytest.mark.parametrize("key_size", [1, 4, 16])
def test_based_is_fla_s_quadratic_form(key_size):
    def quadratic(w, x):
        y = fla_naive("based", "naive_parallel_based")(*(ours.split(x @ w[f"{name}.weight"].T) for name in QKV))
        return ours.merge(y) @ w["to_output.weight"].T

    assert_same_function(ours := published("based", key_size=key_size), quadratic)


@pytest.mark.parametrize("reflections", [1, 2, 3])
def test_deltaproduct_s_operator_is_fla_s_step_loop(reflections):
    ours, x = published("deltaproduct", reflections=reflections), randn(2, 20, WIDTH)
    rule, values = ours.operator(x).rule, ours.values(x)
    q, log_decay = rule.q[:, :, reflections - 1 :: reflections], rule.log_decay[:, :, ::reflections, 0]
    given = (each.transpose(1, 2) for each in (q, rule.k, values.reshape(2, 2, -1, 16), log_decay, rule.beta[..., 0]))
    loop = fla_naive("gated_delta_product", "naive_recurrent_gated_delta_product")
    wanted = loop(*given, scale=1, num_householder=reflections)[0].transpose(1, 2)
    assert_near(ours.operator(x).apply(values)[..., -16:], wanted)
    assert rule.beta.max() > 1.2


def test_retnet_s_operator_is_fla_s_retention():
    op = published("retnet").operator(randn(2, 20, WIDTH))
    wanted = fla_naive("retention", "naive_retention")(op.q * 8**0.5, op.k, torch.eye(20).expand(2, 4, 20, 20))
    assert_near(op.matrix(), wanted)


@pytest.mark.parametrize(("length", "error", "right"), [(4096, 0, True), (32, 0.01, True), (128, 0.01, False)])
def test_mamba3_s_scan_keeps_parity_as_long_as_its_half_turn_is_exact(length, error, right):
    bits = (torch.arange(length) % 2.0).view(1, 1, length, 1)
    keys, first, zeros = torch.eye(4)[0].expand(1, 1, length, 4), torch.zeros_like(bits), torch.zeros_like(bits)
    first[:, :, 0] = 1
    y = Trapezoid(keys, keys, zeros, torch.pi * (1 + error) * bits, first, before=zeros).apply(torch.ones_like(bits))
    assert torch.equal(y < 0, bits.cumsum(2) % 2 == 1) == right
