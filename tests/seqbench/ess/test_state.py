"""`measure_state` against states that are known by design."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from seqbench import get_mixer, measure_state
from seqbench.core.errors import BadInput
from seqbench.ess import state as state_module
from seqbench.ess.jacobian import Window
from seqbench.ess.state import Measurement, observing
from seqbench_baselines.backends import use_backend
from seqbench_baselines.registry import MIXERS
from tests.baselines.same_weights import moved

WIDTH = 8
# Two heads of 4 keys by 4 values make 32. A denominator adds one number for each feature.
FIXED = {
    **dict.fromkeys(("la", "wla", "gla", "mamba2", "deltanet", "gated-deltanet", "transnormer"), ({}, 32)),
    **dict.fromkeys(("rfa", "performer", "cosformer"), ({}, 64 + 16)),
    "linear-elu": ({}, 32 + 8),
    "gla-s6": ({"alpha": 10.0}, 32),
    "s6": ({"state": 4}, 4 * WIDTH),
    "dlr": ({"state": 3}, 5 * WIDTH),  # The first mode starts real.
    "dss": ({"state": 3, "dt_min": 0.1, "dt_max": 0.3}, 5 * WIDTH),
    "dlr-prod": ({"state": 1}, WIDTH),
    "local-attention": ({"window": 4}, 4 * WIDTH),
    "none": ({}, 0),
    # A convolution of 4 taps adds three inputs.
    "mamba-block": ({"state": 2}, 32 + 3 * WIDTH),
    "mamba-no-conv": ({"state": 2}, 32),
    "mamba2-block": ({}, 32 + 3 * WIDTH),
    # Beyond the state, the oldest of the three shows in one output alone, where each head's norm hides a number.
    **dict.fromkeys(("gated-deltanet-block", "kda", "deltaproduct"), ({}, 32 + 3 * WIDTH - 2)),
    **dict.fromkeys(("gla-block", "retnet"), ({}, 32)),
    "mamba3": ({"expand": 1}, 32),  # The second write joins the state before anything reads it.
    "mlstm": ({}, 2 * 4 * 3),  # The layer norm hides the values' mean, and the denominator.
    "rwkv7": ({}, 2 * 4 * 3 + WIDTH),  # It has such a norm too, and keeps the last input.
    # Of the denominator's 6 sums, one is the position, and the two of the keys follow from the sum of the values.
    "based": ({"key_size": 2}, 2 * 6 * 4 + 2 * 3),
    **dict.fromkeys(("mingru", "lstm"), ({}, 2 * WIDTH)),
}
HIDING = ("dlr", "dss", "dlr-prod", "mlstm")  # Their operators keep more than reaches the output.
GROWING = ("attention", "conv", "gated-conv")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Layer(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class FastWeights(nn.Module):
    """A linear map or an MLP that takes a step of gradient descent after each chunk."""

    def __init__(self, width, chunk=16, hidden=0, momentum=0.0):
        super().__init__()
        shapes = [(width, hidden), (hidden, width)] if hidden else [(width, width)]
        self.first = nn.ParameterList(torch.randn(shape) / width for shape in shapes)
        self.project, self.chunk, self.momentum = nn.Linear(width, 3 * width), chunk, momentum

    def forward(self, x):
        def read(weights, z):
            return z @ weights[0] if len(weights) == 1 else (z @ weights[0]).tanh() @ weights[1]

        weights, outputs = [w.expand(len(x), -1, -1) for w in self.first], []
        moves = [0] * len(weights)
        for part in self.project(x).split(self.chunk, 1):
            q, k, v = part.chunk(3, -1)
            outputs.append(read(weights, q) + (q @ k.mT).tril() @ v / self.chunk)
            slopes = torch.func.grad(lambda w, k, v: (read(w, k) - v).square().mean((1, 2)).sum())(weights, k, v)
            moves = [self.momentum * m - s if self.momentum else -s for m, s in zip(moves, slopes, strict=True)]
            weights = [0.95 * w + m for w, m in zip(weights, moves, strict=True)]
        return torch.cat(outputs, 1)


def linear(inputs=WIDTH, outputs=WIDTH):
    return nn.Linear(inputs, outputs, bias=False)


def lags(x):
    return torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])


def summary(layer, **options):
    state = measure_state(layer, WIDTH, **options)
    return state.size, state.grows, state.lower_bound


def test_every_baseline_is_covered():
    assert {*FIXED, *GROWING, "lara"} == set(MIXERS)


@pytest.mark.parametrize("name", FIXED)
def test_a_baseline_has_its_state(name):
    options, size = FIXED[name]
    mixer = get_mixer(name, WIDTH, **options)
    state = measure_state(moved(mixer) if name == "rwkv7" else mixer, WIDTH)  # Its output starts at 0.
    assert (state.size, state.grows, state.lower_bound) == (size, False, name in HIDING)
    assert min(1, size) <= state.used <= size


@pytest.mark.parametrize("name", GROWING)
def test_a_baseline_that_keeps_its_inputs_grows(name):
    state = measure_state(get_mixer(name, WIDTH), WIDTH)
    assert (state.grows, state.lower_bound) == (True, True)
    assert WIDTH * (state.window - 1) < state.size <= WIDTH * state.window


def _scan(decay, u):
    return torch.einsum("ijc,bjc->bic", decay ** lags(u)[..., None].relu() * (lags(u) >= 0)[..., None], u)


def _retention(layer, x):
    """In its quadratic form, with a mask that is made in float32 whatever the type of x."""
    mask = (0.9 ** lags(x).float()).tril().to(x.dtype)
    return (layer.q(x).tanh() @ layer.k(x).tanh().mT * mask) @ x


def _delayed(steps):
    return lambda _, x: F.pad(x, (0, 0, steps, 0))[:, : x.shape[1]]


KNOWN = {
    "lstm": (lambda: nn.LSTM(WIDTH, WIDTH, batch_first=True), 2 * WIDTH),
    "two grus": (lambda: nn.GRU(WIDTH, WIDTH, 2, batch_first=True), 2 * WIDTH),
    "a narrow rnn": (lambda: nn.RNN(WIDTH, 3, batch_first=True), 3),
    "a wide rnn": (lambda: nn.RNN(WIDTH, 20, batch_first=True), 20),
    "an expansion": (
        lambda: Layer(
            lambda m, x: m.down(_scan(m.decay, m.up(x).tanh())),
            up=linear(WIDTH, 24),
            down=linear(24),
            decay=nn.Parameter(torch.linspace(0.6, 0.99, 24)),
        ),
        24,
    ),
    "a convolution": (lambda: Layer(lambda m, x: m.c(F.pad(x.mT, (3, 0))).mT, c=nn.Conv1d(WIDTH, WIDTH, 4)), 3 * WIDTH),
    "a token shift and gla": (
        lambda: Layer(lambda m, x: m.gla(x + m.mix(_delayed(1)(m, x))), gla=get_mixer("gla", WIDTH), mix=linear()),
        32 + WIDTH,
    ),
    "a delay": (lambda: Layer(_delayed(7)), 7 * WIDTH),
    "a running maximum": (lambda: Layer(lambda _, x: x.logcumsumexp(1)), WIDTH),
    "retention": (lambda: Layer(_retention, q=linear(WIDTH, 3), k=linear(WIDTH, 3)), 3 * WIDTH),
    "attention in a window": (
        lambda: Layer(lambda _, x: F.scaled_dot_product_attention(x, x, x, (lags(x) >= 0) & (lags(x) <= 2))),
        2 * WIDTH,
    ),
    "whole chunks only": (lambda: Layer(lambda _, x: x.unflatten(1, (-1, 64)).flatten(1, 2).cumsum(1)), WIDTH),
}


@pytest.mark.parametrize("name", KNOWN)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_other_layers_have_theirs(name, dtype):
    make, size = KNOWN[name]
    assert summary(make().to(dtype)) == (size, False, False)


@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: F.scaled_dot_product_attention(x, m.k(x), x, is_causal=True),
        lambda m, x: F.scaled_dot_product_attention(x[..., :2], m.k(x)[..., :2], x[..., :2], is_causal=True),
    ],
)
def test_attention_by_other_code_grows(function):
    assert summary(Layer(function, k=linear()))[1:] == (True, True)


def _long_kernel(taps, by_fft=False):
    def direct(m, x):
        return F.conv1d(F.pad(x.mT, (taps - 1, 0)), m.kernel[:, None], groups=WIDTH).mT

    def fft(m, x):
        n = x.shape[1] + taps
        return torch.fft.irfft(torch.fft.rfft(x.mT, n) * torch.fft.rfft(m.kernel, n), n)[..., : x.shape[1]].mT

    return Layer(fft if by_fft else direct, kernel=nn.Parameter(torch.randn(WIDTH, taps)))


def _within(steps):
    return Layer(lambda _, x: F.scaled_dot_product_attention(x, x, x, (lags(x) >= 0) & (lags(x) <= steps)))


@pytest.mark.parametrize(
    ("make", "length", "grows"),
    [
        *((partial(_long_kernel, taps, fft), taps, None) for taps in (8, 16, 32) for fft in (False, True)),
        (lambda: get_mixer("conv", WIDTH, seq_len=16), 16, None),
        (lambda: _long_kernel(16), 64, False),
        (lambda: _within(100), 32, None),
        (lambda: _within(100), 256, False),
        (lambda: Layer(lambda m, x: (x @ m.k(x).mT / 3).sigmoid().tril() @ x, k=linear()), 256, None),
        # These three hold 80 numbers a channel or more, which no window fills.
        (lambda: Layer(_retention, q=linear(WIDTH, 80), k=linear(WIDTH, 80)), 256, None),
        (lambda: get_mixer("la", WIDTH, state=80), 256, False),
        (lambda: FastWeights(WIDTH, hidden=64), 256, False),
    ],
)
def test_growth_is_true_or_unknown(make, length, grows):
    state = measure_state(make(), inputs=torch.randn(1, length, WIDTH), budget=0.5)
    assert state.grows is grows
    assert state.lower_bound or grows is False


@given(st.integers(1, 12), st.integers(2, 6), st.floats(0.05, 1), st.sampled_from([1e-6, 1.0, 1e6]), st.integers(0, 99))
def test_the_size_never_passes_the_true_state(size, width, radius, scale, seed):
    torch.manual_seed(seed)
    transition = radius * torch.linalg.qr(torch.randn(size, size).double()).Q
    powers = torch.stack([torch.linalg.matrix_power(transition, k) for k in range(16)])
    kernel = (scale * torch.randn(width, size).double() @ powers @ torch.randn(size, width).double()).float()

    def system(_, x):
        return torch.einsum("ijoc,bjc->bio", kernel[lags(x).relu()].to(x) * (lags(x) >= 0)[..., None, None], x)

    assert 1 <= measure_state(Layer(system), inputs=torch.randn(1, 16, width)).size <= size


@pytest.mark.parametrize("seed", [4, 12, 21, 46, 58])
def test_the_rounding_of_a_slow_mode_s_phase_is_not_counted_as_state(seed):
    torch.manual_seed(seed)
    layer = get_mixer("dlr", 4, state=2)
    layer.angles.data.uniform_(0, 6)
    layer.damping.data.uniform_(0, 0.1)
    x = torch.randn(1, 48, 4).double()
    with use_backend("reference"):
        assert max(Window(layer.double(), x, 24, torch.eye(4)).rank for _ in range(8)) == 16


def test_used_is_the_entropy_of_the_whole_jacobian_s_block(monkeypatch):
    monkeypatch.setattr("seqbench.ess.jacobian._JITTER", 0)
    layer, x = get_mixer("gla", WIDTH).double(), torch.randn(1, 48, WIDTH).double()
    values = torch.linalg.svdvals(torch.func.jacrev(layer)(x)[0, 24:, :, 0, :24].reshape(24 * WIDTH, -1))
    wanted = torch.special.entr(values / values.sum()).sum().exp()
    assert measure_state(layer, inputs=x).used == pytest.approx(wanted.item(), rel=1e-4)


def test_a_sum_of_each_channel_uses_all_of_its_state():
    assert measure_state(Layer(lambda _, x: x.cumsum(1)), WIDTH).used == pytest.approx(WIDTH)


def test_equal_inputs_do_not_hide_the_state():
    assert measure_state(get_mixer("deltanet", WIDTH), inputs=torch.ones(1, 64, WIDTH)).size == 32


@pytest.mark.parametrize(
    ("make", "budget", "grows", "reason"),
    [
        (lambda: get_mixer("la", WIDTH, state=16), 0.002, False, "all that the budget allows"),
        (lambda: get_mixer("gla-s6", WIDTH, alpha=0.1), 20, False, "fades into rounding"),
        (lambda: Layer(lambda _, x: x + x.detach().cumsum(1)), 20, False, "its code carries 8,"),
        (lambda: nn.RNN(WIDTH, 20, nonlinearity="relu", batch_first=True), 20, False, "its code carries 20,"),
        (lambda: Layer(_delayed(100)), 20, None, "no gradient shows it"),
        (lambda: Layer(lambda m, x: _delayed(1)(m, x) + _delayed(100)(m, x)), 20, None, "reaches back further"),
        (lambda: Layer(lambda m, x: _delayed(1)(m, x) + _delayed(12)(m, x.detach())), 20, None, "has no gradient"),
        (lambda: Layer(lambda _, x: 0 * x.cumsum(1)), 20, None, "starts at zero"),
        (
            lambda: Layer(lambda m, x: m.la(x + torch.zeros(8, 1)), la=get_mixer("la", WIDTH)),
            20,
            False,
            "the layer takes",
        ),
    ],
)
def test_a_lower_bound_says_why(make, budget, grows, reason):
    state = measure_state(make(), WIDTH, budget=budget)
    assert (state.lower_bound, state.grows, reason in state.reason) == (True, grows, True)


def _loop(layer, x):
    """Gated linear attention, a step at a time, into a tensor that was made beforehand."""
    y, memory, keys = torch.zeros_like(x), x.new_zeros(len(x), 3, WIDTH), layer.k(x)
    for t in range(x.shape[1]):
        memory = 0.9 * memory
        memory += keys[:, t, :, None] * x[:, t, None]
        y[:, t] = (keys[:, t, None].tanh() @ memory)[:, 0]
    return y


def _all_chunks_at_once(layer, x):
    k, v = layer.k(x).unflatten(1, (-1, 16)), x.unflatten(1, (-1, 16))
    before = F.pad((k.mT @ v).cumsum(1), (0, 0, 0, 0, 1, -1))
    return (k @ before + (k @ k.mT).tril() @ v).flatten(1, 2)


def _after_each_chunk(_, x):
    memory, outputs = torch.eye(WIDTH), []
    for chunk in x.split(128, 1):
        outputs.append(chunk @ memory)
        memory = memory + chunk.mT @ chunk
    return torch.cat(outputs, 1)


def _by_autograd(_, x):
    weights, outputs = x.new_zeros(len(x), WIDTH, WIDTH), []
    for chunk in x.split(8, 1):
        with torch.enable_grad():
            weights = weights.detach().requires_grad_()
            (slope,) = torch.autograd.grad((chunk @ weights - chunk).square().mean(), weights)
        outputs.append(chunk @ weights)
        weights = weights - slope
    return torch.cat(outputs, 1)


def _doubling_memories(_, x):
    """One sum for each 1 in the position's binary digits."""
    sums, outputs = [], []
    for step in x.unbind(1):
        sums.append((1, step))
        while len(sums) > 1 and sums[-1][0] == sums[-2][0]:
            sums[-2:] = [(2 * sums[-1][0], sums[-1][1] + sums[-2][1])]
        outputs.append(sum((step * total).tanh() for _, total in sums))
    return torch.stack(outputs, 1)


def _softmax(layer, x):
    return (layer.q(x) @ layer.k(x).mT).masked_fill(lags(x) < 0, -torch.inf).softmax(-1) @ x


def _shared_heads(layer, x):
    k, v = layer.kv(x)[:, None].repeat(1, 2, 1, 1).chunk(2, -1)
    y = F.scaled_dot_product_attention(x.unflatten(2, (2, 4)).transpose(1, 2), k, v, is_causal=True)
    return y.transpose(1, 2).flatten(2)


SQUARE = WIDTH * WIDTH
CARRIED = {
    **{f"chunks of {n}": (partial(FastWeights, WIDTH, chunk=n), SQUARE) for n in (1, 7, 16, 48, 256)},
    "momentum": (lambda: FastWeights(WIDTH, momentum=0.3), 2 * SQUARE),
    "an mlp": (lambda: FastWeights(WIDTH, hidden=32), 2 * 32 * WIDTH),
    "an mlp with momentum": (lambda: FastWeights(WIDTH, hidden=32, momentum=0.3), 4 * 32 * WIDTH),
    "a short convolution first": (lambda: nn.Sequential(_long_kernel(4), FastWeights(WIDTH)), SQUARE + 3 * WIDTH),
    "updates that have no gradient": (lambda: Layer(_by_autograd), SQUARE),
    "a loop": (lambda: Layer(_loop, k=linear(WIDTH, 3)), 3 * WIDTH),
    "all chunks at once": (lambda: Layer(_all_chunks_at_once, k=linear(WIDTH, 5)), 5 * WIDTH),
    "a memory that the row is too short to show": (lambda: Layer(_after_each_chunk), SQUARE),
    "an lstm inside": (lambda: Layer(lambda m, x: m.rnn(x)[0], rnn=nn.LSTM(WIDTH, 5, 2, batch_first=True)), 20),
    "narrow keys": (lambda: Layer(_softmax, q=linear(WIDTH, 2), k=linear(WIDTH, 2)), 32 * (2 + WIDTH)),
    "heads that share": (lambda: Layer(_shared_heads, kv=linear()), 32 * (4 + 4)),
    "a window longer than the row": (lambda: _within(100), 32 * 2 * WIDTH),
    "torch's attention": (
        lambda: Layer(
            lambda m, x: m.a(x, x, x, attn_mask=lags(x) < 0), a=nn.MultiheadAttention(8, 2, batch_first=True)
        ),
        32 * 2 * WIDTH,
    ),
    # None of these has a sure count.
    "a quadratic form": (lambda: Layer(_retention, q=linear(WIDTH, 3), k=linear(WIDTH, 3)), None),
    "a state that grows slowly": (lambda: Layer(_doubling_memories), None),
    "a window beside a memory": (lambda: Layer(lambda m, x: m.a(x) + m.b(x), a=_within(12), b=FastWeights(8)), None),
    "every other step": (
        lambda: Layer(lambda _, x: F.scaled_dot_product_attention(x, x, x, (lags(x) >= 0) & (lags(x) % 2 == 0))),
        None,
    ),
}


@pytest.mark.parametrize("name", CARRIED)
def test_what_a_layer_s_code_carries_is_counted(monkeypatch, name):
    make, numbers = CARRIED[name]
    if numbers is None:
        monkeypatch.setattr(state_module, "_LONGEST_TRACE", 256)
    layer = make()
    with observing(layer, torch.device("cpu")):
        assert Measurement(layer, torch.randn(1, 32, WIDTH)).carried_numbers == numbers


def test_a_state_too_large_for_the_budget_is_not_called_growing():
    layer = Layer(_retention, q=linear(WIDTH, 40), k=linear(WIDTH, 40))
    assert summary(layer, budget=0.002)[1:] == (None, True)


def test_the_work_does_not_grow_with_the_length_and_stops_at_the_budget():
    def tokens(length, budget):
        seen = []
        layer = Layer(lambda m, x: seen.append(x.shape[:2]) or m.la(x), la=get_mixer("la", WIDTH, state=64))
        measure_state(layer, inputs=torch.randn(1, length, WIDTH), budget=budget)
        return sum(rows * steps for rows, steps in seen if rows > 1)

    assert tokens(64, 0.005) == tokens(4096, 0.005) < tokens(64, 0.05)
    with pytest.raises(BadInput, match="the least measurement needs"):
        measure_state(nn.GRU(512, 512, batch_first=True), inputs=torch.randn(1, 8, 512), budget=0.1)


@pytest.mark.parametrize(
    ("declaration", "declared", "too_few"),
    [
        (lambda sequence_length=2048: 2 * WIDTH, 2 * WIDTH, False),
        (lambda batch_size=1, sequence_length=2048: sequence_length, 256, False),
        (lambda **kwargs: WIDTH, WIDTH, True),
        (lambda: 1 / 0, None, False),
        (3, 3, True),
    ],
)
def test_a_declared_size_stands_beside_the_measured(declaration, declared, too_few):
    layer = nn.LSTM(WIDTH, WIDTH, batch_first=True)
    layer.state_size = declaration
    state = measure_state(layer, WIDTH)
    assert (state.size, state.declared, state.above_declared) == (2 * WIDTH, declared, too_few)


def test_a_declaration_that_cannot_be_read_is_reported(caplog):
    assert measure_state(Layer(lambda _, x: x.cumsum(1), state_size=(2, 4)), WIDTH).declared is None
    assert "Layer's state_size is not used" in caplog.text


def test_a_size_for_each_channel_counts_the_channels_that_are_mixed():
    class Wider(Layer):
        state_size = 1

        def mix(self, x, values):
            return values.cumsum(1)

    assert measure_state(Wider(lambda m, x: m.mix(x, m.up(x).tanh()), up=linear(WIDTH, 24)), WIDTH).declared == 24


def test_it_leaves_the_layer_and_the_random_state_alone_and_repeats():
    layer = nn.Sequential(nn.Dropout(0.5), get_mixer("gla-s6", WIDTH))
    weights, before = [p.clone() for p in layer.parameters()], torch.get_rng_state()
    with torch.inference_mode():
        first = measure_state(layer, WIDTH)
    assert torch.equal(before, torch.get_rng_state())
    assert all(p.grad is None and torch.equal(p, old) for p, old in zip(layer.parameters(), weights, strict=True))
    assert (layer[0].training, measure_state(layer, WIDTH)) == (True, first)


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (nn.GRU, {"width": 4}, "that is built"),
        (nn.Identity(), {}, "give width"),
        (nn.Identity(), {"width": 4, "inputs": torch.ones(1, 9, 5)}, r"\[rows, length, 4\]"),
        (nn.Identity(), {"width": 4, "budget": 0}, "above 0"),
        (nn.Identity(), {"inputs": torch.ones(1, 4, 5000)}, "5,000 wide"),
        (get_mixer("lara", 4), {"width": 4}, "whole sequence"),
        (nn.GRU(4, 2, batch_first=True, bidirectional=True), {"width": 4}, "whole sequence"),
        (nn.GRU(4, 4), {"width": 4}, "batch_first=True"),
    ],
)
def test_bad_input_is_named(layer, options, message):
    with pytest.raises(BadInput, match=message):
        measure_state(layer, **options)
