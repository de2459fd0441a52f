"""Each fast path against its plain definition, gradients included. `pytest -m gpu` runs the same on CUDA."""

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from seqbench import Attention, Convolution, DeltaRule, Dense, Recurrence
from seqbench_baselines.operators import modal, scan
from seqbench_baselines.operators.modal import Modal, ModalProduct
from seqbench_baselines.operators.selective import Selective
from seqbench_baselines.operators.trapezoid import Trapezoid
from tests.baselines import oracles, references
from tests.baselines.references import GATES, assert_near, assert_same_with_gradients, randn

X = randn(2, 2, 8, 4)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("length", [1, 2, 37, 64, 65, 128, 333])
def test_recurrence(gate, length, device):
    q, k, g = randn(3, 2, 2, length, 5)
    inputs = [q, k, GATES[gate](g), randn(2, 2, length, 3)]
    assert_same_with_gradients(lambda *x: Recurrence(*x[:3]).apply(x[3]), references.recurrence, inputs, device=device)
    assert_same_with_gradients(
        lambda *x: Recurrence(*x[:3]).matrix() @ x[3], references.recurrence, inputs, device=device
    )


@pytest.mark.parametrize("gate", ["mild", "mixed"])
def test_the_scan_that_never_looks_at_the_gate(gate, device, monkeypatch):
    """This is our own path on a GPU and under torch.compile."""
    monkeypatch.setattr(scan, "_longest_leaf", lambda _: 0)
    q, k, g, v = randn(4, 1, 2, 200, 8)
    assert_same_with_gradients(scan.chunked_scan, references.recurrence, [q, k, GATES[gate](g), v], device=device)


def test_a_slow_decay_keeps_its_precision_over_a_long_sequence():
    ones, rate = torch.ones(1, 1, 65_536, 1), 2.0**-15
    impulse = torch.zeros_like(ones).index_fill(2, torch.tensor(0), 1)
    assert_near(
        Recurrence(ones, ones, -rate * ones).apply(impulse).flatten(), (-rate * torch.arange(65_536.0)).exp(), 2e-6
    )


def test_recurrence_agrees_with_fla():
    q, k, v, g = randn(4, 2, 3, 100, 8)

    def theirs(*inputs):
        return oracles.fla_naive_gla()(*(x.transpose(1, 2) for x in inputs))[0].transpose(1, 2)

    assert_same_with_gradients(lambda q, k, v, g: Recurrence(q * 8**-0.5, k, g).apply(v), theirs, [q, k, v, -g.abs()])


def _selective_inputs(length, channels, strength):
    b, c = randn(2, 3, length, 4)
    return [randn(3, length, channels).abs() * strength, randn(channels, 4).abs(), b, c, randn(3, channels, length, 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("length", "channels", "strength"), [(1, 1, 1), (16, 40, 0.01), (33, 7, 1), (70, 33, 300)])
def test_selective(length, channels, strength, dtype, device):
    inputs = [x.to(dtype) for x in _selective_inputs(length, channels, strength)]
    assert_same_with_gradients(lambda *x: Selective(*x[:4]).apply(x[4]), references.selective, inputs, device=device)


@pytest.mark.parametrize("scan_index", [0, 1])
def test_selective_agrees_with_mambapy(scan_index):
    def theirs(delta, rates, b, c, u):
        y = oracles.mambapy_scans(12, 4)[scan_index](u[..., 0].mT, delta, -rates, b, c, torch.zeros(12))
        return y.mT[..., None]

    assert_same_with_gradients(lambda *x: Selective(*x[:4]).apply(x[4]), theirs, _selective_inputs(50, 12, 0.3))


@pytest.mark.parametrize(("length", "taps"), [(1, 1), (2, 2), (13, 13), (24, 5), (21, 40), (33, 32)])
def test_convolution(length, taps, device):
    inputs = [randn(3, taps), randn(2, 3, length, 2)]
    for fast in (lambda k, v: Convolution(k, length).apply(v), lambda k, v: Convolution(k, length).matrix() @ v):
        assert_same_with_gradients(fast, references.convolution, inputs, device=device)


@pytest.mark.parametrize(("length", "window"), [(1, None), (45, None), (20, 3), (70, 1), (97, 32), (150, 40), (9, 50)])
def test_attention(length, window, device):
    def plain(*inputs):
        return references.attention(*inputs, window)

    for fast in (
        lambda q, k, v: Attention(q, k, window).apply(v),
        lambda q, k, v: Attention(q, k, window).matrix() @ v,
    ):
        assert_same_with_gradients(fast, plain, list(randn(3, 2, 2, length, 8)), device=device)


def _modes(weights, damping, angles):
    return torch.view_as_complex(weights), torch.complex(-damping.double().square(), angles.double())


@pytest.mark.parametrize("tables", [1, 3])
@pytest.mark.parametrize("length", [1, 2, 50, 301])
@pytest.mark.parametrize("slabs", [False, True])
def test_modal_kernels(length, tables, slabs, device, monkeypatch):
    if slabs:
        monkeypatch.setattr(modal, "_SLAB", 1)
        monkeypatch.setattr(modal, "_KEPT", 1)
    inputs = [randn(3, 150, 2), randn(tables, 150) / 8, randn(tables, 150, seed=1) * 3]
    for kind, finish in ((Modal, lambda k: k.real), (ModalProduct, lambda k: k.real * k.imag)):
        assert_same_with_gradients(
            lambda *x, kind=kind: kind(*_modes(*x), length).kernel,
            lambda *x, finish=finish: finish(references.modal_sum(*_modes(*x), length)),
            inputs,
            device=device,
        )


def test_a_long_modal_kernel_keeps_its_phase():
    weights, log_poles = _modes(randn(2, 16, 2), torch.full((1, 16), 1e-3), randn(1, 16) * 3)
    assert_near(Modal(weights, log_poles, 2**17).kernel, references.modal_sum(weights, log_poles, 2**17).real, 2e-6)


@given(st.integers(1, 40))
@example(1)
def test_an_undamped_dlr_with_as_many_states_as_steps_expresses_any_kernel(length):
    kernel = randn(2, length).double()
    log_poles = 2j * torch.pi * torch.arange(length, dtype=torch.float64)[None] / length
    assert_near(Modal(torch.fft.fft(kernel) / length, log_poles, length).kernel, kernel, 1e-12)


def test_the_product_kernel_is_a_dlr_kernel():
    product = ModalProduct(*_modes(randn(2, 5, 2).double(), randn(1, 5) / 4, randn(1, 5, seed=1)), 40)
    weights, log_poles = product.modes()
    assert 2 * weights.shape[1] == product.state_size(9) == 30
    assert_near(Modal(weights, log_poles, 40).kernel, product.kernel, 1e-12)


def test_a_dense_operator_can_mix_channels():
    matrix, values = randn(12, 12), randn(2, 1, 4, 3)
    assert_near(
        Dense(matrix, channels=3).apply(values), torch.einsum("iajb,nhjb->nhia", matrix.view(4, 3, 4, 3), values)
    )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Recurrence(randn(2, 8, 4), randn(2, 8, 4)), r"\[batch, heads, length, n\]"),
        (lambda: Recurrence(randn(1, 2, 8, 4), randn(1, 2, 8, 4), randn(1, 2, 8)), "must broadcast"),
        (lambda: Recurrence(randn(1, 2, 8, 4), randn(1, 2, 8, 4)).apply(randn(1, 8, 2, 4)), "length=8"),
        (lambda: Recurrence(X, X[:1]), r"k is torch.float32 \[1, 2, 8, 4\]"),
        (lambda: Recurrence(X, X).apply(X[:1]), "batch=2"),
        (lambda: Recurrence(X, X).apply(X.long()), "floating-point"),
        (lambda: Recurrence(X, X).step(X[:, :, :4], None), "length=1"),
        (lambda: Attention(X, X).step(X, None), "length=1"),
        (lambda: Attention(X, X[:, :1]), "one shape"),
        (lambda: DeltaRule(X, X, X[..., :1], X), r"log_decay .* broadcast to \[2, 2, 8, 1\]"),
        (lambda: DeltaRule(X, X, X[..., 0]), "beta .* broadcast"),
        (lambda: Trapezoid(X, X, X[..., :1], X[..., :3], X[..., :1], X[..., :1]), "angles .* broadcast"),
        (lambda: Selective(X[0], randn(4, 4), X[0], X[0], gain=X[0, :, :1]), "do not fit"),
        (lambda: Convolution(randn(2, 8), 0), "at least 1"),
        (lambda: Dense(randn(16, 16), channels=2).apply(X), "mixes 2 channels"),
        (lambda: Dense(randn(24, 24), channels=3).apply(X), "groups of 3"),
        (lambda: Convolution(randn(8)), r"\[channels, length\]"),
        (lambda: Dense(randn(3, 4)), "square"),
        (lambda: Dense(randn(4, 4), channels=3), "must divide"),
    ],
)
def test_a_wrong_shape_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
