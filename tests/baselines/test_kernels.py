"""Each CPU kernel against its definition in float64, and the plain path wherever a kernel cannot serve."""

import multiprocessing
import os
import subprocess
import sys
import zlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from seqbench import Convolution, DeltaRule, LowRankRecurrence, Recurrence, get_mixer, use_backend
from seqbench.records.spec import TrainConfig
from seqbench.train.optimizer import make_optimizer, take_step
from seqbench_baselines import backbones, functional
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.kernels import launch
from seqbench_baselines.operators.factored import Factored
from seqbench_baselines.operators.selective import Selective
from tests.baselines import references
from tests.baselines.references import GATES, assert_near, assert_same_with_gradients, randn

# Each recurrence, and its definition, as functions of q, k, log_decay, u and two more features like q.
RECURRENCES = {
    "scan": (
        lambda q, k, g, u, a, b: Recurrence(q, k, g),
        lambda q, k, g, u, a, b: references.recurrence(q, k, g, u),
    ),
    "delta-rule": (
        lambda q, k, g, u, a, b: DeltaRule(q, k, 2 * a[..., :1].abs(), g[..., :1]),
        lambda q, k, g, u, a, b: references.delta_rule(q, k, u, 2 * a[..., :1].abs(), g[..., :1]),
    ),
    "low-rank": (
        lambda q, k, g, u, a, b: LowRankRecurrence(q, k, g, a, b),
        lambda q, k, g, u, a, b: references.low_rank(q, k, g, a, b, u),
    ),
}
every_recurrence = pytest.mark.parametrize("kind", RECURRENCES)


def features(length=37, n=5, channels=3, gate="medium", batch=2):
    q, k, g, a, noise = randn(5, batch, 2, length, n)
    k, a = F.normalize(k, dim=-1), F.normalize(a, dim=-1)
    return [q, k, GATES[gate](g), randn(batch, 2, length, channels), a, 0.02 * noise - 0.7 * a]


def applied(kind, path="fused"):
    def function(*inputs):
        y = (op := RECURRENCES[kind][0](*inputs)).apply(inputs[3])
        assert op.path == ("reference" if path == "reference" else f"{path}-{kind}")
        return y

    return function


def with_gradients(function, inputs):
    inputs = [x.detach().requires_grad_() for x in inputs]
    y = function(*inputs)
    return [y, *torch.autograd.grad(y, inputs, randn(*y.shape, seed=9).to(y), materialize_grads=True)]


@every_recurrence
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("backend", ["fused", "chunked", "reference"])
def test_every_back_end_is_exact_under_every_gate(kind, gate, backend):
    with use_backend(backend):
        assert_same_with_gradients(applied(kind, backend), RECURRENCES[kind][1], features(70, gate=gate))


@every_recurrence
@given(st.integers(1, 50), st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_a_recurrence_of_any_size(kind, length, n, channels, one_decay):
    inputs = features(length, n, channels, "mild")
    inputs[2] = inputs[2][..., :1] if one_decay else inputs[2]
    with use_backend("fused"):
        assert_same_with_gradients(applied(kind), RECURRENCES[kind][1], inputs)


LAYOUTS = {
    "heads side by side": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "features apart": lambda x: x.mT.contiguous().mT,
    "part of a wider tensor": lambda x: F.pad(x, (3, 2), value=torch.nan)[..., 3:-2],
    "shared by the heads": lambda x: x[:, :1].expand_as(x),
    "the same at every step": lambda x: x[:, :, :1].expand_as(x),
}


@every_recurrence
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_layout_in_memory_changes_no_bit(kind, layout):
    inputs = [LAYOUTS[layout](x) for x in features(n=8, channels=17)]
    found, wanted = (with_gradients(applied(kind), xs) for xs in (inputs, [x.contiguous() for x in inputs]))
    assert all(map(torch.equal, found, wanted))
    assert found[0].is_contiguous()


@every_recurrence
def test_one_operator_serves_a_whole_batch(kind):
    inputs = features(batch=1)
    inputs[3] = randn(3, 2, 37, 4)
    definition = RECURRENCES[kind][1]
    assert_same_with_gradients(applied(kind), lambda *x: definition(*(t.expand(3, -1, -1, -1) for t in x)), inputs)


@every_recurrence
def test_a_strong_gate_keeps_the_precision_of_its_small_gradient(kind):
    """A gradient found by subtracting running sums would be rounding, and a steep gate would magnify it."""
    inputs = features(gate="mild")
    inputs[2][:, :, 9], inputs[2][:, :, 20] = -40, -torch.inf
    found = with_gradients(applied(kind), inputs)[3]
    wanted = with_gradients(RECURRENCES[kind][1], [x.double() for x in inputs])[3]
    assert_near(found[:, :, 9], wanted[:, :, 9])
    assert not found[:, :, 20].any()


@pytest.mark.parametrize("rate", [0, 1e-8, 1e-7, 1e-6, 1e-5, 1e-4, -1e-6])
def test_rounding_does_not_add_up_over_65536_steps(rate):
    ones, steps = torch.ones(1, 1, 65_536, 1), torch.arange(65_536.0).double()
    y = Recurrence(ones, ones, -rate * ones).apply((steps == 0).float().view_as(ones))
    assert_near(y.flatten(), (-rate * steps).exp(), 1e-5 if rate >= 0 else 5e-5)


@every_recurrence
def test_what_is_not_a_number_stays_in_its_head_and_after_its_step(kind):
    inputs = features()
    inputs[2][0, 0, 20] = torch.nan
    broken = applied(kind)(*inputs).isnan().any(-1)
    assert broken[0, 0, 20:].all()
    assert broken.sum() == 17


def test_a_large_head_takes_the_chunked_scan_unless_kernels_are_chosen():
    q, k, g, u, a, b = features(n=100, channels=100)
    applied("scan", "chunked")(q, k, g, u, a, b)
    applied("scan", "fused")(q, k, g, u[..., :16], a, b)
    with use_backend("fused"):
        applied("scan", "fused")(q, k, g, u, a, b)


def test_an_unknown_back_end_is_named():
    with pytest.raises(ValueError, match="'numba': choose from auto, fused, chunked, reference"), use_backend("numba"):
        pass


def _rotated(x):
    half = x.shape[-1] // 2
    angles = torch.arange(3, 3 + x.shape[2])[:, None] * 1e4 ** (-torch.arange(half, dtype=torch.float64) / max(1, half))
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1)


def _norm(x, gain, shift):
    return F.layer_norm(x, gain.shape, gain, shift)


def _convolved(x, taps):
    return F.conv1d(F.pad(x.mT, (len(taps) - 1, 0)), taps.T[:, None], groups=x.shape[-1]).mT


def _gated(x, gate, gain, u=0, skip=0, *, silu, before):
    x, gate = (each.unflatten(-1, (-1, len(gain))) for each in (x + skip * u, F.silu(gate) if silu else gate.sigmoid()))
    y = F.rms_norm(x * gate, gain.shape, gain, 1e-5) if before else F.rms_norm(x, gain.shape, gain, 1e-5) * gate
    return y.flatten(-2)


def _unit(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def _delta_by_key(q, k, g, u, beta):
    q, k = 0.3 * _unit(q), _unit(k)
    return references.low_rank(q, beta * k, g, g.exp() * k, -beta * k, u)


def cases(length=11, size=6):
    """For each kernel: a function that uses it, its definition, and inputs."""
    x, heads, (gain, shift) = randn(3, length, size), randn(2, length, 3, size).transpose(1, 2), randn(2, size)
    mlp = [randn(7, size) / size, randn(7), randn(size, 7), randn(size, seed=1)]
    (q, k, g, u, a, _), wide = features(length, size, min(size, 19)), list(randn(2, 3, length, 4 * size))
    beta = a[..., :1].abs()
    found = {
        "gelu": (functional.gelu, F.gelu, [3 * heads]),
        "silu": (functional.silu, F.silu, [5 * heads]),
        "softplus": (functional.softplus, F.softplus, [10 * x]),
        "log_sigmoid": (lambda x: functional.log_sigmoid(x, scale=0.25), lambda x: F.logsigmoid(x) / 4, [10 * x]),
        "layer_norm": (lambda *x: functional.layer_norm(*x, eps=1e-5), _norm, [x, gain, shift]),
        "head_norm": (functional.head_norm, lambda x: F.rms_norm(x, [size], eps=1e-5), [heads]),
        "unit_length": (functional.unit_length, lambda x: F.normalize(x, dim=-1), [heads]),
        "rotary": (lambda x: functional.rotary(x, 3), _rotated, [heads]),
        "short convolution": (functional.causal_convolution, _convolved, [x, randn(3, size)]),
        "convolution with SiLU": (
            lambda *x: functional.causal_convolution(*x, silu=True),
            lambda x, taps, bias: F.silu(_convolved(x, taps) + bias),
            [x, randn(4, size), shift],
        ),
        "decay": (
            functional.softplus_decay,
            lambda x, bias, rates: -rates.exp() * F.softplus(x + bias),
            [5 * x, gain, shift],
        ),
        "mamba2's scan": (
            lambda q, k, g, u, beta: Factored(q, k, beta, g, erases=False).apply(u),
            lambda q, k, g, u, beta: references.recurrence(q, beta * k, g, u),
            [q, k, g[..., :1], u, beta],
        ),
        "delta rule of unit keys": (
            lambda q, k, g, u, beta: Factored(q, k, beta, g, erases=True, scale=0.3).apply(u),
            lambda q, k, g, u, beta: references.delta_rule(0.3 * _unit(q), _unit(k), u, beta, g),
            [q, 3 * k, g[..., :1], u, beta],
        ),
        "delta rule with a decay for each key": (
            lambda q, k, g, u, beta: Factored(q, k, beta, g, erases=True, scale=0.3).apply(u),
            _delta_by_key,
            [q, 3 * k, g, u, beta],
        ),
        "long convolution": (
            lambda kernel, u: Convolution(kernel, length).apply(u),
            lambda kernel, u: _convolved(u[..., 0].mT, kernel.flip(1).T).mT[..., None],
            [randn(size, 30), x.mT[..., None]],
        ),
        "normed convolution": (
            lambda *x: backbones._normed_convolution(*x, eps=1e-5),
            lambda x, gain, shift, taps: _convolved(_norm(x, gain, shift), taps),
            [x, gain, shift, randn(4, size)],
        ),
        "feed forward": (
            lambda *x: backbones._feed_forward(*x, eps=1e-5),
            lambda x, gain, shift, *w: x + F.linear(F.gelu(F.linear(_norm(x, gain, shift), *w[:2])), *w[2:]),
            [x, gain, shift, *mlp],
        ),
        "s6": (
            lambda *x: Selective(*x[:4]).apply(x[4]),
            references.selective,
            [x.abs(), randn(size, 4).abs(), *randn(2, 3, length, 4), randn(3, size, length, 1)],
        ),
    }
    for name, silu, before, inputs in (
        ("norm and SiLU", True, False, [*wide, gain]),
        ("norm and sigmoid", False, False, [*wide, gain]),
        ("skip, gate and norm", True, True, [x, wide[0][..., :size], gain, wide[1][..., -size:], shift]),
    ):
        gate = {"silu": silu, "before": before}
        found[name] = partial(functional.gated_norm, eps=1e-5, **gate), partial(_gated, **gate), inputs
    for kind, (operator, definition) in RECURRENCES.items():
        found[kind] = (lambda *x, operator=operator: operator(*x).apply(x[3]), definition, features(length, size))
    return found


every_kernel = pytest.mark.parametrize("name", cases())


def uses_a_kernel(node):
    return node is not None and ("_Fused" in node.name() or any(uses_a_kernel(f) for f, _ in node.next_functions))


@every_kernel
@pytest.mark.parametrize(("length", "size"), [(1, 3), (9, 16), (20, 35), (400, 4)])
def test_a_kernel_computes_its_definition(name, length, size):
    function, definition, inputs = cases(length, size)[name]
    assert_same_with_gradients(function, definition, inputs)
    assert uses_a_kernel(with_gradients(function, inputs)[0].grad_fn)


@every_kernel
def test_the_chunked_back_end_and_float64_use_no_kernel(name):
    function, definition, inputs = cases()[name]
    precise = [x.double() for x in inputs]
    assert_same_with_gradients(function, definition, precise, 1e-12)
    with use_backend("chunked"):
        assert_same_with_gradients(function, definition, inputs)
        assert not uses_a_kernel(with_gradients(function, inputs)[0].grad_fn)


@pytest.mark.parametrize("name", ["gelu", "silu", "softplus", "log_sigmoid"])
def test_an_activation_far_from_zero(name):
    function, definition, _ = cases()[name]
    sizes = torch.cat([torch.logspace(-30, 15, 200), torch.linspace(0, 100, 1001)])
    x = torch.cat([sizes, -sizes])
    for found, wanted in zip(with_gradients(function, [x]), with_gradients(definition, [x.double()]), strict=True):
        torch.testing.assert_close(found.double(), wanted, rtol=1e-6, atol=2e-6)
    assert function(torch.tensor([torch.nan])).isnan()


@pytest.mark.parametrize("name", ["softplus", "log_sigmoid"])
def test_a_gate_near_zero_keeps_its_relative_precision(name):
    function, definition, _ = cases()[name]
    x = torch.linspace(-80, 80, 1001)
    torch.testing.assert_close(function(x).double(), definition(x.double()), rtol=1e-6, atol=0)


@pytest.mark.parametrize("backend", ["fused", "chunked"])
def test_a_vector_of_zeros_has_a_finite_gradient(backend):
    with use_backend(backend):
        for name in ("head_norm", "unit_length"):
            assert_same_with_gradients(*cases()[name][:2], [torch.zeros(1, 1, 2, 6)])


@every_kernel
def test_the_bits_do_not_depend_on_the_threads_or_on_what_memory_held(name, monkeypatch):
    function, _, inputs = cases(700, 20)[name]
    wanted = with_gradients(function, inputs)
    monkeypatch.setattr(launch, "_LEAST_SHARE", 1)
    monkeypatch.setattr(launch, "_KEPT_NUMBERS", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    torch.use_deterministic_algorithms(True)  # torch.empty then fills with NaN.
    try:
        assert all(map(torch.equal, with_gradients(function, inputs), wanted))
    finally:
        torch.use_deterministic_algorithms(False)


@every_kernel
def test_second_derivatives_and_batched_and_forward_ones_take_the_plain_path(name):
    function, definition, inputs = cases(5)[name]

    def derivatives(f, inputs):
        first = inputs[0].clone().requires_grad_()
        rest = [x * (1 + first.mean() / 8) for x in inputs[1:]]  # Inputs that are made from each other.
        y = f(first, *rest)
        cotangents = randn(3, *y.shape).to(y)
        (batched,) = torch.autograd.grad(y, first, cotangents, retain_graph=True, is_grads_batched=True)
        (mapped,) = torch.vmap(lambda dy: torch.autograd.grad(y, first, dy, retain_graph=True))(cotangents)
        (slope,) = torch.autograd.grad((y.square() * cotangents[0]).sum(), first, create_graph=True)
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(inputs[0], inputs[0].cos()), *inputs[1:])).tangent
        return batched, mapped, tangent, torch.autograd.grad(slope.square().sum(), first)[0]

    pairs = zip(derivatives(function, inputs), derivatives(definition, [x.double() for x in inputs]), strict=True)
    for found, wanted in pairs:
        assert_near(found, wanted, 1e-4)


@every_kernel
def test_a_backward_pass_may_be_repeated_or_run_under_autocast(name):
    function, _, inputs = cases()[name]
    y = function(inputs[0].requires_grad_(), *inputs[1:]).mul_(2).sum()
    (wanted,) = torch.autograd.grad(y, inputs[0], retain_graph=True)
    with torch.autocast("cpu"):
        assert torch.equal(torch.autograd.grad(y, inputs[0])[0], wanted)


def test_a_recorded_graph_has_the_plain_operations():
    x = randn(40)
    assert_near(make_fx(lambda x: functional.gelu(x))(torch.zeros(40))(x), F.gelu(x))


def test_a_tensor_that_is_negated_lazily():
    q, k, g, u, _, _ = features()
    lazy = torch.complex(g[..., 0], -g[..., 0]).conj().imag[..., None]
    assert torch.equal(Recurrence(q, k, lazy).apply(u), Recurrence(q, k, g[..., :1]).apply(u))


def test_s6_s_kernel_is_never_given_a_short_tensor():
    with pytest.raises(ValueError, match="do not fit"):
        Selective(randn(3, 9, 6), randn(6, 4), randn(1, 9, 4), randn(3, 9, 4))


@pytest.mark.parametrize("size", [1, 40])
@pytest.mark.parametrize(
    ("name", "index"),
    [
        *((name, i) for name in ("convolution with SiLU", "decay", "layer_norm") for i in (1, 2)),
        ("skip, gate and norm", 4),
    ],
)
def test_a_weight_for_other_channels_is_refused(name, index, size):
    function, _, inputs = cases()[name]
    inputs[index] = randn(*inputs[index].shape[:-1], size)
    with pytest.raises(ValueError, match=f"is for {size} channels, and the input has 6"):
        function(*inputs)


def test_a_gated_norm_is_never_given_a_short_tensor():
    with pytest.raises(ValueError, match="do not fit"):
        functional.gated_norm(randn(3, 9, 6), randn(1, 9, 6), randn(6), eps=1e-5, silu=True, before=False)


@pytest.mark.parametrize("mixer", ["gla", "gated-deltanet-block", "mamba2-block", "kda"])
def test_a_module_with_a_hook_is_still_called(mixer):
    block, x = backbones.StandardBlock(get_mixer(mixer, 8), BackboneConfig(width=8, short_conv=3), 16), randn(2, 5, 8)
    wanted = block(x)
    for module in block.modules():
        calls = []
        with module.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            assert_near(block(x), wanted)
        assert calls == [1]


def test_a_gradient_that_has_no_memory():
    x = randn(40).requires_grad_()
    assert not torch.autograd.grad(functional.gelu(x).sgn().sum(), x)[0].any()


def test_a_table_of_angles_made_for_inference_serves_training():
    with torch.inference_mode():
        functional.rotary(randn(1, 1, 5, 4), 1234)
    x = randn(1, 1, 5, 4).requires_grad_()
    assert_near(torch.autograd.grad(functional.rotary(x, 1234).square().sum(), x, create_graph=True)[0], 2 * x)


def test_subnormal_numbers_work_again_after_a_kernel():
    with_gradients(applied("scan"), features())
    assert torch.tensor(1e-38) / 64 > 0


@pytest.mark.parametrize("clip", [0, 0.5, 1e4])
def test_the_fused_optimizer_is_torch_s(clip, monkeypatch):
    def trained(backend):
        torch.manual_seed(0)
        model = torch.nn.ModuleList([torch.nn.Linear(19, 3), torch.nn.Linear(19, 3)])
        optimizer, torch_steps = make_optimizer(model, TrainConfig(weight_decay=0.3)), []
        optimizer.register_step_post_hook(lambda *_: torch_steps.append(1))
        for step in range(20):
            used = model if step % 3 == 1 else model[:1]  # The second layer sometimes has no gradient.
            sum(layer(randn(4, 19, seed=step)).square().sum() for layer in used).backward()
            version = model[0].weight._version
            with use_backend(backend):
                take_step(model, optimizer, 0.01 * (step + 1), clip)
            assert all(p.grad is None for p in model.parameters())
            assert backend == "chunked" or step < 2 or model[0].weight._version > version
        return len(torch_steps), [t for p in model.parameters() for t in (p, *optimizer.state[p].values())]

    (by_torch, found), (_, wanted) = trained("fused"), trained("chunked")
    assert by_torch == 2  # Those that made each layer's state.
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair)


def _threaded(_=None):
    return zlib.crc32(applied("scan")(*features()).numpy())


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_threads_work_after_a_fork(monkeypatch):
    monkeypatch.setattr(launch, "_LEAST_SHARE", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    wanted, context = _threaded(), multiprocessing.get_context("fork")
    child = context.Process(target=lambda: os._exit(_threaded() != wanted), daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


ELSEWHERE = """
import torch
from seqbench_baselines.functional import head_norm
x = torch.randn(2, 2, 5, 19)
assert torch.allclose(head_norm(x), head_norm(x.double()).float(), rtol=1.3e-6, atol=1e-5)
"""


def test_compiling_for_the_plainest_cpu_is_right_announced_and_cached(tmp_path):
    """This also takes the branch for CPUs without AVX-512's masks. A cache that was cut short is made again."""
    env = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    for cut, size, notices in (("none", 0, 1), ("*.nbc", 100, 1), ("*.nbi", 0, 1), ("none", 0, 0)):
        for path in tmp_path.rglob(cut):
            os.truncate(path, size)
        command = [sys.executable, "-c", ELSEWHERE]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("compiling CPU kernels") == notices
