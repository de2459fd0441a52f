"""Every mixer in narrow types, under torch's transforms, and on each back end."""

import pytest
import torch

from seqbench import Recurrence, use_backend
from seqbench_baselines.registry import MIXERS
from tests.baselines.references import assert_near, randn
from tests.baselines.test_mixers import build, every_mixer, every_variant

pytestmark = pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap loops over SDPA.

BACKENDS = ["auto", "chunked"]


def assert_roughly(name, found, wanted):
    """RFA's denominators come near 0."""
    assert (found.float() - wanted).norm() < (0.3 if name == "rfa" else 0.05) * wanted.norm()


def gradients(mixer, x):
    y = mixer(x := x.clone().requires_grad_())
    return [y, *torch.autograd.grad(y, [x, *mixer.parameters()], randn(*y.shape, seed=1).to(y))]


@pytest.mark.parametrize("backend", [*BACKENDS, "reference"])
def test_a_decay_of_a_half_under_float16_autocast(backend, device):
    ones = torch.ones(1, 1, 32, 1, device=device)
    with use_backend(backend), torch.autocast(device, torch.float16):
        assert Recurrence(ones, ones, (ones / 2).log()).apply(ones)[0, 0, -1].item() == pytest.approx(2, rel=2e-3)


@every_mixer
@pytest.mark.parametrize("backend", BACKENDS)
def test_float16_autocast_stays_near_float32_with_finite_gradients(name, backend, device):
    mixer, x = build(name, 32).to(device), randn(2, 100, 32).to(device)
    with use_backend(backend):
        with torch.autocast(device, torch.float16):
            y = mixer(x.requires_grad_())
        grads = torch.autograd.grad(y.float().sum(), [x, *mixer.parameters()])
    assert_roughly(name, y, mixer(x))
    assert all(grad.isfinite().all() for grad in grads)


@every_variant
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_mixer_of_a_narrow_type_runs_and_steps(name, options, dtype):
    mixer, x = build(name, **options).to(dtype), randn(2, 12, 12).to(dtype)
    found, state, steps = gradients(mixer, x), None, []
    for i in range(12 * mixer.causal):
        y, state = mixer.step(x[:, i], state)
        steps.append(y)
    assert {tensor.dtype for tensor in found + steps} == {dtype}
    assert all(tensor.isfinite().all() for tensor in found)
    wanted = mixer.float()(x.float())
    assert_roughly(name, found[0], wanted)
    if steps:
        assert_roughly(name, torch.stack(steps, 1), wanted)


@every_variant
def test_the_back_ends_agree(name, options):
    mixer, x = build(name, **options), randn(2, 20, 12)
    with use_backend("reference"):
        wanted = gradients(build(name, **options).double(), x.double())
    for backend in ("fused", "chunked", "reference"):
        with use_backend(backend):
            found = gradients(mixer, x)
        assert_near(*(torch.cat([tensor.flatten() for tensor in side]) for side in (found, wanted)), 1e-4)


@every_variant
def test_vmap_gives_the_batched_call_s_result(name, options):
    mixer, x = build(name, **options), randn(3, 2, 70, 12)
    assert_near(torch.vmap(mixer)(x), mixer(x.flatten(0, 1)).view_as(x), 1e-4)


@pytest.mark.parametrize("name", [name for name in MIXERS if name != "none"])
def test_vmap_gives_each_sample_s_gradients(name):
    mixer, x = build(name), randn(2, 1, 9, 12)
    weights = dict(mixer.named_parameters())

    def loss(weights, row):
        return torch.func.functional_call(mixer, weights, row).square().sum()

    found = torch.vmap(torch.func.grad(loss), (None, 0))(weights, x)
    wanted = torch.autograd.grad(mixer(x[1]).square().sum(), [*weights.values()])
    assert_near(
        torch.cat([grad[1].flatten() for grad in found.values()]), torch.cat([g.flatten() for g in wanted]), 1e-4
    )


@every_variant
def test_a_second_derivative_is_that_of_differences(name, options):
    mixer, x = build(name, **options), randn(1, 9, 12)
    leaves = [x.requires_grad_(), *mixer.parameters()]
    directions = [randn(*leaf.shape, seed=2) * leaf.detach().abs().mean().clamp_min(0.01) for leaf in leaves]

    def slope(mixer, x, again=False):
        grads = torch.autograd.grad(mixer(x).sin().sum(), [x, *mixer.parameters()], create_graph=again)
        return torch.cat([grad.flatten() for grad in grads])

    def moved(distance):
        other = build(name, **options).double()
        for weight, direction in zip(other.parameters(), directions[1:], strict=True):
            weight.data += distance * direction.double()
        return slope(other, x.double() + distance * directions[0].double())

    def curvature():
        along = slope(mixer, x, again=True) @ torch.cat([direction.flatten() for direction in directions])
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(along, leaves)])

    if "attention" in name:  # torch's own kernel has none, and says so.
        with pytest.raises(RuntimeError, match="is not implemented"):
            curvature()
    with use_backend("reference" if "attention" in name else "auto"):
        found = curvature()
    assert_near(found, (moved(1e-7) - moved(-1e-7)) / 2e-7, 1e-3)
