"""What holds for every mixer in the registry, and then what each one's definition says."""

import math

import pytest
import torch
import torch.nn.functional as F

from seqbench import get_mixer, measure_ess
from seqbench.core.errors import BadInput
from seqbench_baselines.registry import MIXERS
from seqbench_baselines.stepping import Carried
from tests.baselines import references
from tests.baselines.references import assert_near, randn
from tests.baselines.same_weights import moved

WITH_OPERATORS = [name for name in MIXERS if name != "lstm"]
VARIANTS = [(name, {}) for name in WITH_OPERATORS] + [
    ("dlr", {"kernel_length": 9}),
    ("dss", {"kernel_length": 1}),
    ("conv", {"kernel_length": 5}),
    ("gated-conv", {"seq_len": 12}),
    ("gla", {"expansion": 2, "rope": False, "beta": 1, "norm": False}),
    ("la", {"state": 5, "heads": 1}),
    ("s6", {"exact_hold": True, "state": 3}),
    ("local-attention", {"window": 1}),
    ("cosformer", {"seq_len": 10}),
    ("deltanet", {"negative": True, "state": 3}),
    ("mamba2", {"state": 1}),
    ("mamba3", {"state": 9, "heads": 1, "expand": 1}),
    ("deltaproduct", {"reflections": 3}),
]
every_variant = pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
every_mixer = pytest.mark.parametrize("name", MIXERS)


def build(name, width=12, **options):
    torch.manual_seed(0)
    mixer = get_mixer(name, width, **options).eval()
    return moved(mixer) if name == "rwkv7" else mixer  # Its output starts at 0.


@every_variant
def test_the_matrix_is_what_the_fast_path_applies(name, options, device):
    mixer, x = build(name, **options), randn(2, 75, 12)
    found = mixer.to(device)(x.to(device))
    mixer, x = mixer.cpu().double(), x.double()
    matrix, values = mixer.operator(x).matrix(), mixer.values(x)
    mixed = (matrix @ values.reshape(*values.shape[:2], matrix.shape[-1], -1)).reshape(values.shape)
    assert_near(found, mixer.output(mixed, x), 1e-4 if device == "cpu" else 2e-2)


@every_variant
def test_a_head_and_its_blocks_are_parts_of_the_matrix(name, options):
    op = build(name, **options).double().operator(randn(2, 30, 12).double())
    head, whole, d = op.head(op.batch - 1, op.heads - 1), op.matrix()[-1, -1], op.stride
    assert_near(head.matrix()[0, 0], whole, 1e-12)
    assert_near(head.corner(11)[0, 0], whole[: 11 * d, : 11 * d], 1e-12)
    for i in (1, 17, 29):
        assert head.block(i).norm().item() == pytest.approx(whole[i * d :, : i * d].norm().item(), rel=1e-9)


@pytest.mark.parametrize(("name", "options"), [variant for variant in VARIANTS if variant[0] != "lara"], ids=str)
def test_steps_equal_the_parallel_form_and_carry_the_stated_state(name, options):
    mixer, x = build(name, **options).double(), randn(2, 25, 12).double()
    op, channels, state, outputs = mixer.operator(x), mixer.values(x)[0, :, 0].numel(), None, []
    for i in range(25):
        y, state = mixer.step(x[:, i], state)
        outputs.append(y)
        memory = state.memories[0] if isinstance(state, Carried) else state.memory
        memory = memory[0] if name == "mamba3" else memory  # It also keeps its last key and value.
        real_numbers = memory[0].numel() * (2 if memory.is_complex() else 1)
        assert real_numbers * op.stride == channels * op.state_size(i + 1)
    assert_near(torch.stack(outputs, 1), mixer(x), 1e-10)


@pytest.mark.parametrize(("name", "size"), [("dlr-prod", 12), ("dlr", 6), ("dss", 6)])
def test_tss_is_the_rank_of_a_generic_kernel(name, size):
    mixer = build(name, 1, state=3, dt_min=0.05, dt_max=0.1).double()
    with torch.no_grad():
        mixer.angles.copy_(torch.tensor([0.4, 1.0, 2.3]) * (10 if name == "dss" else 1))
    op = mixer.operator(torch.zeros(1, 80, 1))
    assert torch.linalg.matrix_rank(op.matrix()[0, 0, 40:, :40], rtol=1e-10) == op.state_size(40) == size


@every_mixer
@pytest.mark.parametrize("length", [20, 150])
def test_bf16_autocast_stays_near_float32(name, length, device):
    mixer, x = build(name, 32).to(device), randn(2, length, 32).to(device).requires_grad_()
    with torch.autocast(device, torch.bfloat16):
        y = mixer(x)
    y.float().square().sum().backward()
    assert (y - mixer(x)).norm() < (0.3 if name == "rfa" else 0.05) * y.norm()  # RFA's denominators come near 0.
    assert all(p.grad.isfinite().all() for p in (x, *mixer.parameters()))


@every_variant
def test_no_tensor_strays_onto_the_cpu(name, options):
    mixer, x = build(name, **options).train().to("meta"), torch.empty(2, 150, 12, device="meta", requires_grad=True)
    mixer(x).sum().backward()
    assert x.grad.shape == x.shape


ONE_FOR_EACH_OPERATOR = [
    *("attention", "local-attention", "dlr", "dlr-prod", "gated-conv", "lara", "lstm"),
    *("gla", "mamba2", "mamba-block", "gated-deltanet", "deltaproduct", "rwkv7", "mamba3"),
]


@pytest.mark.parametrize(
    ("name", "device"),
    [(name, "cpu") for name in ONE_FOR_EACH_OPERATOR]
    + [pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in MIXERS],
)
def test_it_can_be_compiled(name, device):
    """On the CPU this traces both passes. The code generator, which needs a C++ compiler, has a test of its own.

    Tracing is slow, and only operators and shared parts act otherwise under it. Every mixer also runs without values,
    on the meta device.
    """
    torch.compiler.reset()
    mixer, x = build(name).to(device), randn(2, 6, 12).to(device).requires_grad_()
    compiled = torch.compile(mixer, backend="aot_eager" if device == "cpu" else "inductor")
    found, wanted = (torch.cat([y := f(x), torch.autograd.grad(y.square().sum(), x)[0]]) for f in (compiled, mixer))
    assert_near(found, wanted, 1e-4 if device == "cpu" else 2e-2)


@every_mixer
def test_a_bidirectional_mixer_sees_both_ways(name):
    mixer, x = build(name, bidirectional=True), randn(1, 9, 12).requires_grad_()
    reached = torch.autograd.grad(mixer(x)[0, 4].square().sum(), x)[0][0].abs().sum(1) > 1e-6
    assert (reached[:4].any() and reached[5:].any()) == (name != "none")


def _rotated(x):
    """RoPE as a product of complex numbers."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[-2])[:, None] * 10_000 ** (-torch.arange(half, dtype=torch.float64) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.exp(1j * angles)
    return torch.cat([turned.real, turned.imag], -1)


def _queries_keys(mixer, x):
    return mixer.split(mixer.to_queries(x)), mixer.split(mixer.to_keys(x))


@pytest.mark.parametrize(
    ("name", "log_decay"),
    [
        ("la", lambda m, x: torch.zeros(1, 2, 9, 6)),
        ("wla", lambda m, x: torch.full((1, 2, 9, 6), math.log(0.5) / 16, dtype=torch.float64)),
        ("gla", lambda m, x: m.split(m.gate(x).sigmoid() ** (1 / 16)).log()),
        ("gla-s6", lambda m, x: -torch.arange(1, 7) * m.split(m.gate(x).exp().log1p())),
    ],
)
def test_the_linear_attention_family_follows_its_equations(name, log_decay):
    mixer, x = build(name).double(), randn(1, 9, 12).double()
    q, k = map(_rotated, _queries_keys(mixer, x))
    wanted = references.recurrence(q / 6**0.5, k, log_decay(mixer, x), torch.eye(9).expand(1, 2, 9, 9))
    assert_near(mixer.operator(x).matrix(), wanted, 1e-10)


@pytest.mark.parametrize(
    ("name", "options", "kernel", "tolerance"),
    [
        ("attention", {}, lambda q, k: (_rotated(q) @ _rotated(k).mT / 6**0.5).exp(), 1e-10),
        ("linear-elu", {}, lambda q, k: (F.elu(q) + 1) @ (F.elu(k) + 1).mT, 1e-10),
        (
            "cosformer",
            {"seq_len": 9},
            lambda q, k: q.relu() @ k.relu().mT * (math.pi / 18 * (torch.arange(9.0)[:, None] - torch.arange(9))).cos(),
            1e-6,
        ),
        ("performer", {"state": 60_000}, lambda q, k: (q @ k.mT / 6**0.5).exp(), 0.02),
        ("rfa", {"state": 40_000}, lambda q, k: (F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT).exp(), 0.02),
    ],
)
def test_rows_are_the_normalized_kernel_or_approach_it(name, options, kernel, tolerance):
    mixer, x = build(name, **options).double(), randn(1, 9, 12).double()
    weights = kernel(*_queries_keys(mixer, x)).tril()
    assert_near(mixer.operator(x).matrix(), F.normalize(weights, p=1, dim=-1), tolerance)


def test_lara_approaches_softmax_attention_with_more_proposals():
    x = randn(4, 256, 12)

    def error(proposals):
        mixer = build("lara", proposals=proposals).train()
        q, k = mixer.queries_keys(x)
        matrix = mixer.operator(x).matrix()
        assert_near(matrix.sum(-1), torch.ones(4, 2, 256))
        return (matrix - (q @ k.mT / 6**0.5).softmax(-1)).norm()

    assert error(256) < 0.6 * error(4)


def test_dlr_and_dss_start_and_compute_as_published():
    dlr, dss = build("dlr", 40, state=50).double(), build("dss", state=5).double()
    assert_near(dlr.angles, 2 * math.pi * torch.arange(50) / 50)
    assert 0.0005 <= 2 * dlr.damping.min() ** 2 < 2 * dlr.damping.max() ** 2 <= 0.5
    assert dlr.weights.std().item() == pytest.approx(1 / 50, rel=0.05)
    poles = torch.exp(-(dlr.damping**2) + 1j * dlr.angles)
    assert_near(
        dlr.convolution(20).kernel, (torch.view_as_complex(dlr.weights) @ poles[:, None] ** torch.arange(20)).real
    )
    poles = -0.5 + 1j * math.pi * torch.arange(5)
    steps = dss.log_dt.exp()[:, None] * poles
    weights = torch.view_as_complex(dss.weights) * (steps.exp() - 1) / poles
    assert_near(dss.convolution(20).kernel, references.modal_sum(weights, steps, 20).real)


def test_s6_with_one_state_and_an_exact_hold_is_a_sigmoid_gated_rnn():
    mixer, x, u = (
        build("s6", state=1, exact_hold=True).double(),
        randn(2, 15, 12).double(),
        randn(2, 15, 12, seed=1).double(),
    )
    for linear in (mixer.to_b, mixer.to_c):
        linear.register_forward_hook(lambda module, args, output: torch.ones_like(output))
    gates, h, states = mixer.to_delta(x).sigmoid(), 0, []
    for i in range(15):
        states.append(h := (1 - gates[:, i]) * h + gates[:, i] * u[:, i])
    assert_near(mixer.merge(mixer.operator(x).apply(mixer.split(u))), torch.stack(states, 1), 1e-10)


def test_lara_has_no_state_to_measure():
    with pytest.raises(BadInput, match="sees the whole sequence"):
        measure_ess(build("lara").operator(randn(1, 9, 12)))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gla", {"heads": 5}, "heads=5 must divide width=12: use heads=4"),
        ("gla", {"heads": 0}, "model.heads=0: must be greater than 0"),
        ("gla", {"head": 2}, "Did you mean 'heads'"),
        ("gla", {"state": 4, "expansion": 2}, "give one"),
        ("dlr", {"dt_min": 1.0}, "must be at most dt_max"),
        ("dlr", {"state": 2.5}, "model.state=2.5"),
        ("mamba2-block", {"heads": 5}, "heads=5 must divide expand × width = 24"),
        ("mamba3", {"state": 3}, "use state=4 or more"),
        ("atention", {}, "Did you mean 'attention'"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(BadInput, match=message):
        get_mixer(name, 12, **options)
