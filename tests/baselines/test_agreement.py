"""Every operator, by every way to compute it, against its plain loop, for seeded shapes that broadcast.

SEQBENCH_TEST_ROUNDS=50 draws 50 examples for each operator and length, in place of one.
"""

import os
import sys
from collections.abc import Callable
from contextlib import contextmanager
from functools import partial
from random import Random
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from seqbench import Attention, Convolution, DeltaRule, Dense, LowRankRecurrence, Recurrence, measure_ess, use_backend
from seqbench.ess.plan import Plan
from seqbench_baselines.operators import fla
from seqbench_baselines.operators.convolution import Gated
from seqbench_baselines.operators.delta_steps import DeltaSteps
from seqbench_baselines.operators.dense import Identity, LowRank
from seqbench_baselines.operators.modal import Modal, ModalProduct
from seqbench_baselines.operators.selective import Selective
from seqbench_baselines.operators.trapezoid import Trapezoid
from tests.baselines import references
from tests.baselines.references import GATES, assert_near
from tests.gpu.stand_ins import META, pretend_card
from tests.seqbench.ess.plain import assert_matches

ROUNDS = int(os.environ.get("SEQBENCH_TEST_ROUNDS", "1"))
# The kernels take 8 or 16 steps at a time, and round decays another way from step 256. Chunks have 32, 64 or 128 steps.
LENGTHS = [1, 2, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257]


class Draw(Random):
    """One example's sizes, and features of those sizes."""

    def __init__(self, seed, length):
        super().__init__(f"{seed} {length}")
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))
        self.batch, self.heads, self.length = self.choice([1, 2]), self.choice([1, 2, 3]), length
        self.n, self.channels = self.choice([1, 2, 3, 8, 9, 18]), self.choice([1, 1, 2, 4, 17, 18])

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator)

    def whole(self, size=None):
        return self.normal(self.batch, self.heads, self.length, self.n if size is None else size)

    def shared(self, size):
        """Any shape that broadcasts to a whole feature's: with axes of size 1, or without its first axes."""
        shape = [self.choice([1, full]) for full in (self.batch, self.heads, self.length, size)]
        return self.normal(*shape[self.choice([0, 0, 0, 0, 1, 2, 3, 4]) :])

    def log_decay(self, size, optional=True):
        return None if optional and self.random() < 0.25 else self.choice(list(GATES.values()))(self.shared(size))


class Example(NamedTuple):
    features: list
    operator: Callable
    """From a number of steps and the features, the operator of that many first steps."""
    loop: Callable
    """From the values and the features, the output."""
    stride: int = 1
    """Where T mixes channels, how many the values have."""


def first(steps, *features):
    return [x if x is None or x.ndim < 2 else x[..., :steps, :] for x in features]


def filled(u, size, x):
    return (u.new_zeros(()) if x is None else x).expand(*u.shape[:3], size)


def recurrence(d):
    return Example(
        [d.whole(), d.whole(), d.log_decay(d.n)],
        lambda steps, *x: Recurrence(*first(steps, *x)),
        lambda u, *x: references.recurrence(*(filled(u, d.n, each) for each in x), u),
    )


def delta_rule(d):
    def loop(u, q, k, beta, g):
        return references.delta_rule(filled(u, d.n, q), filled(u, d.n, k), u, filled(u, 1, beta), filled(u, 1, g))

    features = [d.whole(), F.normalize(d.whole(), dim=-1), 1.9 * d.shared(1).sigmoid(), d.log_decay(1)]
    return Example(features, lambda steps, *x: DeltaRule(*first(steps, *x)), loop)


def low_rank(d):
    a = F.normalize(d.whole(), dim=-1)
    return Example(
        [d.whole(), d.whole(), d.log_decay(d.n), a, 0.02 * d.whole() - d.choice([0.05, 0.7]) * a],
        lambda steps, *x: LowRankRecurrence(*first(steps, *x)),
        lambda u, *x: references.low_rank(*(filled(u, d.n, each) for each in x), u),
    )


def delta_steps(d):
    stride = d.choice([1, 2, 3] if d.length < 100 else [2])
    k, beta = (d.normal(d.batch, d.heads, d.length * stride, size) for size in (d.n, 1))
    return Example(
        [d.whole(), F.normalize(k, dim=-1), 1.9 * beta.sigmoid(), d.choice(list(GATES.values()))(d.whole(1))],
        lambda steps, q, k, beta, g: DeltaSteps.of(*first(steps, q), *first(steps * stride, k, beta), *first(steps, g)),
        references.delta_steps,
        stride,
    )


def trapezoid(d):
    pairs = d.randint(0, d.n // 2)
    angles = d.normal(*d.shared(1).shape[:-1], pairs) / 8
    sizes = d.n, d.n, 1, pairs, 1, 1
    return Example(
        [d.whole(), d.whole(), d.log_decay(1, optional=False), angles, d.shared(1), d.shared(1)],
        lambda steps, *x: Trapezoid(*first(steps, *x)),
        lambda u, *x: references.trapezoid(*map(partial(filled, u), sizes, x), u),
    )


def selective(d):
    def operator(steps, rates, *features):
        delta, *others = first(steps, *features)
        return Selective(delta, rates, *others)

    d.heads = d.choice([1, 3, 17])
    (delta, gain), (b, c) = d.normal(2, d.batch, d.length, d.heads), d.normal(2, d.batch, d.length, d.n)
    features = [d.normal(d.heads, d.n).abs(), delta.abs() * d.choice([0.01, 1, 30]), b, c, d.choice([None, gain])]
    return Example(
        features, operator, lambda u, rates, delta, b, c, gain: references.selective(delta, rates, b, c, u, gain)
    )


def attention(d):
    window = d.choice([None, 1, 7, 31, 32, 33, 64, max(1, d.length - 2), d.length])
    return Example(
        [d.whole(), d.whole()],
        lambda steps, *x: Attention(*first(steps, *x), window),
        lambda u, q, k: references.attention(q, k, u, window),
    )


def kernel(d):
    d.heads = d.choice([1, 3, 17])
    return d.normal(d.heads, d.choice([1, 2, 8, 9, 33, d.length, d.length + 3]))


def convolution(d):
    return Example([kernel(d)], lambda steps, x: Convolution(x, steps), lambda u, x: references.convolution(x, u))


def gated(d):
    return Example(
        [kernel(d)[: d.choice([1, None])], d.whole(1), d.whole(1)],
        lambda steps, x, after, before: Gated(*first(steps, after), Convolution(x, steps), *first(steps, before)),
        lambda u, x, after, before: after * references.convolution(x, before * u),
    )


def modal(d):
    kind, finish = d.choice([(Modal, lambda k: k.real), (ModalProduct, lambda k: k.real * k.imag)])
    size = (d.choice([1, d.heads]), d.choice([1, 3, 70] if kind is Modal else [1, 3]))

    def modes(weights, damping, angles):
        return torch.view_as_complex(weights), torch.complex(-damping.double().square(), angles.double())

    return Example(
        [d.normal(d.heads, size[1], 2), d.normal(*size) / 4, d.normal(*size) * 3],
        lambda steps, *x: kind(*modes(*x), steps),
        lambda u, *x: references.convolution(finish(references.modal_sum(*modes(*x), d.length)), u),
    )


def dense(d):
    stride = d.choice([1, 1, 2])
    steps, d.channels = torch.arange(d.length * stride) // stride, 1 if stride > 1 else d.channels
    matrix = d.normal(*[d.batch, d.heads][d.randint(0, 2) :], len(steps), len(steps)) * (steps <= steps[:, None])
    return Example([matrix], lambda _, x: Dense(x, stride), lambda u, x: times(x, u, stride), stride)


def two_factors(d):
    return Example([d.whole(), d.whole()], lambda _, *x: LowRank(*x), lambda u, left, right: left @ right.mT @ u)


def identity(_):
    return Example([torch.ones(1)], lambda steps, x: Identity(steps, x.dtype, x.device), lambda u, _: u)


def times(matrix, u, stride):
    return (matrix @ u.reshape(*u.shape[:2], u.shape[2] * stride, -1)).reshape(u.shape)


def applied(example, u, *features):
    return example.operator(u.shape[2], *features).apply(u)


def by_matrix(example, u, *features):
    return times(example.operator(u.shape[2], *features).matrix(), u, example.stride)


def by_steps(example, u, *features):
    state, outputs = None, []
    for steps, value in enumerate(u.split(1, 2), 1):
        y, state = example.operator(steps, *features).step(value, state)
        outputs.append(y)
    return torch.cat(outputs, 2)


@contextmanager
def loops_as_fla():
    """Plain loops that take what FLA's kernels take: whole tensors, with the length before the heads."""

    def as_kernel(loop):
        def run(*given, scale):
            assert all(x.shape[:3] == given[2].shape[:3] and x.is_contiguous() for x in given)
            return (scale * loop(*(x.view(*x.shape[:3], -1).transpose(1, 2) for x in given)).transpose(1, 2),)

        return run

    gla = as_kernel(lambda q, k, u, g=None: references.recurrence(q, k, filled(u, q.shape[3], g), u))
    ops = SimpleNamespace(
        chunk_gla=gla,
        chunk_simple_gla=gla,
        chunk_gated_delta_rule=as_kernel(lambda q, k, u, g, beta: references.delta_rule(q, k, u, beta, g)),
        chunk_dplr_delta_rule=as_kernel(lambda q, k, u, a, b, g: references.low_rank(q, k, g, a, b, u)),
    )
    with pytest.MonkeyPatch.context() as patch, use_backend("fused"):
        patch.setitem(sys.modules, "fla.ops", ops)
        patch.setattr(fla, "LOW_RANK", fla.LOW_RANK._replace(float32=True))
        patch.setattr(fla, "_NARROWEST", 1)
        for name in ("wanted", "works"):
            patch.setattr(fla, name, lambda *_: True)
        yield


def with_gradients(function, inputs, to):
    leaves = [x if x is None else x.to(to, copy=True).requires_grad_() for x in inputs]
    y = function(*leaves)
    weights = references.randn(*y.shape, seed=99).to(y)
    grads = torch.autograd.grad(y, [x for x in leaves if x is not None], weights, materialize_grads=True)
    return [x.detach().cpu() for x in (y, *grads)]


def check_outputs_and_gradients(example, op, u):
    inputs = [u, *example.features]
    wanted = with_gradients(example.loop, inputs, torch.float64)
    sizes = [float(x.abs().max()) if x.numel() else 0.0 for x in wanted]
    # A gradient that is all but zero is held to the others' scale. One that the steps share sums the rounding of each.
    terms = [op.length if x.numel() < op.length else 1 for x in wanted]
    scales = [sizes[0], *(max(size, 0.05 * max(sizes) * n**0.5) for size, n in zip(sizes[1:], terms[1:], strict=True))]

    def check(name, way, to):
        results = with_gradients(partial(way, example), inputs, to)
        for i, (found, right, scale) in enumerate(zip(results, wanted, scales, strict=True)):
            assert found.shape == right.shape
            assert ((found - right).abs() <= (1e-10 if to is torch.float64 else 1e-4) * scale).all(), (name, i)

    for backend in ("auto", "fused", "chunked", "reference"):
        with use_backend(backend):
            check(backend, applied, torch.float32 if backend in ("auto", "fused") else torch.float64)
    check("matrix", by_matrix, torch.float64)
    with pretend_card():
        check("a card", applied, META)
    if isinstance(op, Recurrence) and op.order % 2 == u.shape[3] % 2 == 0:
        with loops_as_fla():
            check("FLA", applied, torch.float32)
    if not isinstance(op, Dense | LowRank):
        check("step", by_steps, torch.float64)


def check_blocks_and_ess(example, op, d, patch):
    """On one head, whose T is the loop's answers to impulses."""
    size, sample, head = op.length * op.stride, d.randrange(op.batch), d.randrange(op.heads)
    impulses = torch.eye(size).double().view(op.length, -1).expand(op.batch, op.heads, -1, -1)
    features = [x if x is None else x.double() for x in example.features]
    matrices = example.loop(impulses, *features).reshape(op.batch, op.heads, size, size)
    op, i = example.operator(op.length, *features), d.randrange(1, op.length)
    rows, columns = (slice(r.start * op.stride, r.stop * op.stride) for r in op.block_ranges(i))
    scale = matrices[sample, head].abs().max()
    torch.testing.assert_close(
        op.head(sample, head).block(i)[0, 0], matrices[sample, head, rows, columns], rtol=0, atol=1e-10 * scale
    )
    assert_near(op.head(sample, head).corner(i)[0, 0], matrices[sample, head, : i * op.stride, : i * op.stride], 1e-9)
    patch.setattr("seqbench.ess.factors._BLOCK_ENTRIES", 1)
    patch.setattr("seqbench.ess.measure.WHOLE_MATRIX", d.choice([0, 1024]))
    for method in ("recurrence", "svd") if op.order else ("svd",):
        chosen = Plan(method, [sample], [head], sorted({1, i, op.length - 1}))
        patch.setattr("seqbench.ess.measure.plan", lambda *_, chosen=chosen: chosen)
        assert_matches(measure_ess(op), matrices, stride=op.stride)


KINDS = [recurrence, delta_rule, low_rank, delta_steps, trapezoid, selective, attention, convolution, gated, modal]


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("kind", [*KINDS, dense, two_factors, identity])
def test_an_operator_is_its_plain_loop(kind, length, seed, monkeypatch):
    example = kind(d := Draw(f"{kind.__name__} {seed}", length))
    op = example.operator(length, *example.features)
    monkeypatch.setattr("seqbench_baselines.operators.selective._SLAB", d.choice([1, 2**27]))
    # An operator of one sample, or of one head, serves any number of them.
    batch, heads = (size if size > 1 else d.choice([1, 1, 2]) for size in (op.batch, op.heads))
    check_outputs_and_gradients(example, op, d.normal(batch, heads, length, d.channels * example.stride))
    if op.causal and length > 1:
        check_blocks_and_ess(example, op, d, monkeypatch)
