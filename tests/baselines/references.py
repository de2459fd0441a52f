"""Each operator as its definition reads, in float64."""

import torch

GATES = {
    "none": lambda g: g * 0,
    "mild": lambda g: -g.abs() / 16,
    "medium": lambda g: -g.abs(),
    "strong": lambda g: -g.abs() * 60,
    "mixed": lambda g: torch.where(g > 1.5, -1e30, -g.abs() * 1e-3),
    "wiping": lambda g: torch.where(g > 1, -torch.inf, -g.abs() / 16),
    "growing": lambda g: g / 50,
}


def recurrence(q, k, log_decay, values):
    state, outputs = 0, []
    for i in range(q.shape[2]):
        state = log_decay[:, :, i, :, None].exp() * state + k[:, :, i, :, None] * values[:, :, i, None, :]
        outputs.append((q[:, :, i, :, None] * state).sum(-2))
    return torch.stack(outputs, 2)


def delta_rule(q, k, v, beta, log_decay):
    state, outputs = q.new_zeros(*q.shape[:2], q.shape[-1], v.shape[-1]), []
    for i in range(q.shape[2]):
        key, write, decay = k[:, :, i, :, None], beta[:, :, i, None], log_decay[:, :, i, None].exp()
        state = decay * (torch.eye(q.shape[-1]) - write * key @ key.mT) @ state + write * key * v[:, :, i, None]
        outputs.append(q[:, :, i, None] @ state)
    return torch.cat(outputs, 2)


def low_rank(q, k, log_decay, a, b, values):
    state, outputs = q.new_zeros(*q.shape[:2], q.shape[-1], values.shape[-1]), []
    for i in range(q.shape[2]):
        transition = (
            log_decay[:, :, i].exp()[..., None] * torch.eye(q.shape[-1]) + b[:, :, i, :, None] * a[:, :, i, None]
        )
        state = transition @ state + k[:, :, i, :, None] * values[:, :, i, None]
        outputs.append(q[:, :, i, None] @ state)
    return torch.cat(outputs, 2)


def delta_steps(values, q, k, beta, log_decay):
    """Each position decays the state, takes its steps, and reads the state. Its other outputs are 0."""
    stride, state, outputs = k.shape[2] // q.shape[2], 0 * k[:, :, 0, :, None], []
    for i in range(q.shape[2]):
        state = log_decay[:, :, i, None].exp() * state
        for j, value in enumerate(values[:, :, i, None].chunk(stride, -1), i * stride):
            key = k[:, :, j, :, None]
            state = state + beta[:, :, j, None] * key * (value - key.mT @ state)
        outputs.append(q[:, :, i, None] @ state)
    y = torch.cat(outputs, 2)
    return torch.cat([0 * y] * (stride - 1) + [y], -1)


def trapezoid(q, k, log_decay, angles, now, before, values):
    pairs, last, outputs = angles.shape[-1], 0, []
    state = q.new_zeros(*q.shape[:2], q.shape[-1], values.shape[-1])
    for i in range(q.shape[2]):
        state = log_decay[:, :, i, None].exp() * (state + before[:, :, i, None] * last)
        turned = (
            torch.complex(state[:, :, :pairs], state[:, :, pairs : 2 * pairs]) / (1j * angles[:, :, i, :, None]).exp()
        )
        last = k[:, :, i, :, None] * values[:, :, i, None]
        state = torch.cat([turned.real, turned.imag, state[:, :, 2 * pairs :]], 2) + now[:, :, i, None] * last
        outputs.append(q[:, :, i, None] @ state)
    return torch.cat(outputs, 2)


def selective(delta, rates, b, c, values, gain=None):
    k = torch.einsum("bld,bln->bdln", delta if gain is None else gain, b)
    return recurrence(c[:, None].expand_as(k), k, -torch.einsum("bld,dn->bdln", delta, rates), values)


def convolution(kernel, values):
    outputs = []
    for i in range(values.shape[2]):
        seen = values[:, :, max(0, i + 1 - kernel.shape[1]) : i + 1].flip(2)
        outputs.append(kernel[:, None, : seen.shape[2]] @ seen)
    return torch.cat(outputs, 2)


def attention(q, k, values, window=None):
    outputs = []
    for i in range(q.shape[2]):
        seen = slice(0 if window is None else max(0, i - window), i + 1)
        weights = (q[:, :, i, None] @ k[:, :, seen].mT / q.shape[-1] ** 0.5).softmax(-1)
        outputs.append(weights @ values[:, :, seen])
    return torch.cat(outputs, 2)


def modal_sum(weights, log_poles, length):
    """The complex kernel, from the full table of powers."""
    return (weights[..., None] * (log_poles[..., None] * torch.arange(length)).exp()).sum(1)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def assert_near(found, wanted, tolerance=2e-5):
    """Relative to the largest value, since single entries can cancel to nothing."""
    assert found.shape == wanted.shape
    assert (found.cpu() - wanted.cpu()).abs().max() <= tolerance * wanted.abs().max() + 1e-30


def assert_same_with_gradients(fast, plain, inputs, tolerance=2e-5, device="cpu"):
    """`fast` on the inputs as they are, against `plain` on them in float64."""
    results = []
    for function, leaves in (
        (fast, [x.to(device, copy=True) for x in inputs]),
        (plain, [x.double().clone() for x in inputs]),
    ):
        y = function(*(leaf.requires_grad_() for leaf in leaves))
        grads = torch.autograd.grad(y, leaves, randn(*y.shape, seed=99).to(y), materialize_grads=True)
        results.append([y, *grads])
    scale = max(float(wanted.detach().abs().max()) for wanted in results[1])
    for found, wanted in zip(*results, strict=True):  # A gradient that is all but zero is held to the others' scale.
        assert found.shape == wanted.shape
        assert (found.cpu() - wanted).abs().max() <= tolerance * max(wanted.abs().max(), 0.05 * scale)
