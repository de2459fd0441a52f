import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from seqbench import Attention, Convolution, Dense, Recurrence, get_mixer, measure_ess, minimal_recurrence
from seqbench.core.errors import BadInput
from seqbench.ess import factors, measure, plan, reading
from seqbench.ess.model import measure_model
from seqbench_baselines.registry import MIXERS
from tests.baselines.references import assert_near, randn
from tests.seqbench.ess.plain import assert_matches, entropy_ess

CAUSAL = [name for name in MIXERS if name not in ("lara", "lstm")]


def recurrence(length, n, strength=0.1, batch=1, heads=1, seed=0):
    q, k, g = randn(3, batch, heads, length, n, seed=seed).double()
    return Recurrence(q, k, -g.abs() * strength)


@given(st.integers(2, 50), st.integers(1, 12), st.sampled_from([0, 0.1, 3, 40]), st.booleans(), st.integers(0, 99))
@example(2, 1, 0.1, False, 0)
def test_the_linear_method_equals_one_svd_per_position(length, n, strength, holes, seed):
    op = recurrence(length, n, strength, batch=2, heads=2, seed=seed)
    if holes:  # Wiped states, a dead feature and repeated keys.
        g = op.log_decay.clone()
        g[:, :, length // 2] = -torch.inf
        op = Recurrence(op.q * (torch.arange(n) > 0), op.k[:, :, torch.arange(length) // 3], g)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "_cheapest", lambda *_: (0.0, "recurrence"))
        patch.setattr(factors, "_BLOCK_ENTRIES", 1)  # Restart every 16 positions.
        ess, some = measure_ess(op), measure_ess(op, positions=range(1, length, 2))
    assert (ess.entropy.shape, ess.positions, ess.complete) == ((2, 2, length - 1), list(range(1, length)), True)
    assert_matches(ess, op.matrix())
    assert_matches(some, op.matrix())


@pytest.mark.parametrize("name", CAUSAL)
@pytest.mark.parametrize("way", ["chosen", "recurrence", "blocks"])
def test_every_mixer_by_every_method(name, way, monkeypatch):
    torch.manual_seed(0)
    options = {"state": 3} if name in ("dlr", "dlr-prod", "dss") else {}
    options = {"heads": 2} if name in ("mamba2-block", "mamba3", "retnet") else options
    options = {"expand": 1} if name in ("mamba-block", "mamba-no-conv", "mingru") else options
    options = {"key_size": 2} if name == "based" else options
    op = get_mixer(name, 6, **options).double().operator(randn(2, 40, 6).double())
    if way != "chosen":
        monkeypatch.setattr(measure, "WHOLE_MATRIX", 0)
        monkeypatch.setattr(plan, "_cheapest", lambda *_: (0.0, way if way == "recurrence" and op.order else "svd"))
    ess = measure_ess(op)
    assert_matches(ess, op.matrix(), stride=op.stride)
    i = torch.tensor(ess.positions)
    steps = op.stride * torch.minimum(i, 40 - i)
    assert (torch.maximum(ess.entropy, ess.tolerance) <= torch.minimum(ess.tss, steps)).all()


def test_operators_of_known_rank():
    steps = torch.arange(20.0, dtype=torch.float64)
    for op, rank in [
        (Dense(torch.eye(20)), 0),
        (Dense(torch.ones(20, 20).tril()), 1),
        (Convolution(0.9 ** steps[None]), 1),
        (Convolution(steps.cos()[None]), 2),
        (Convolution((steps == 5).double()[None]), 5),
        (Attention(torch.zeros(1, 1, 20, 4), torch.zeros(1, 1, 20, 4)), 1),
    ]:
        assert measure_ess(op).tolerance.flatten().tolist() == [min(rank, i, 20 - i) for i in range(1, 20)]
        if rank != 2:  # Its singular values are all equal.
            assert measure_ess(op).entropy[0, 0, 9].item() == pytest.approx(rank)


def test_float32_features_add_no_noise_and_only_tolerance_sees_scale():
    q, k = randn(2, 1, 1, 200, 1)
    ess, faint = (measure_ess(Recurrence(q * scale, k.expand(1, 1, 200, 1)), [1e-3, 1e-20]) for scale in (1, 1e-9))
    assert (ess.entropy == 1).all()
    assert torch.equal(faint.entropy, ess.entropy)
    assert faint.tolerance.mean((1, 2, 3)).tolist() == [0, 1]


def test_the_method_follows_the_structure():
    x = torch.zeros(1, 600, 1)
    small, large = (get_mixer("dlr", 1, state=n).operator(x) for n in (8, 4096))
    ops = [recurrence(600, 8), small, large, Attention(*randn(2, 1, 1, 600, 4))]
    assert [measure_ess(op, positions=[1, 300]).method for op in ops] == ["recurrence", "recurrence", "svd", "svd"]


def test_a_long_recurrence_is_measured_everywhere_and_exactly():
    op = recurrence(20_000, 4, strength=1.0)
    ess = measure_ess(op)
    assert ess.complete
    near = Recurrence(*(t[:, :, 14_900:15_100] for t in (op.q, op.k, op.log_decay)))  # The rest has decayed away.
    assert ess.entropy[0, 0, 14_999].item() == pytest.approx(measure_ess(Dense(near.matrix())).entropy[0, 0, 99].item())


def test_a_window_needs_only_its_corner_at_any_length():
    q, k = randn(2, 1, 1, 2**18, 4).double()
    found = measure_ess(Attention(q, k, window=6), positions=[100_000])
    near = Attention(q[:, :, 99_980:100_020], k[:, :, 99_980:100_020], window=6)
    assert found.entropy.item() == pytest.approx(measure_ess(near).entropy[0, 0, 19].item())


def test_past_the_budget_it_samples_and_says_so():
    op = Attention(*randn(2, 3, 16, 100, 4).double())
    ess = measure_ess(op, budget=0.02)
    assert not ess.complete
    assert len(ess.positions) < 99
    assert len(ess.heads) < 16
    assert np.ptp(np.diff(ess.positions)) <= 1
    assert_matches(ess, op.matrix())
    with pytest.raises(BadInput, match="the budget is 1e-06 s"):
        measure_ess(op, budget=1e-6)


class GatedSum(torch.nn.Module):
    def forward(self, x):
        return self.mix(x, x)

    def mix(self, x, values):
        return (x.sigmoid() * values).cumsum(1)


@pytest.mark.parametrize("samples", [1, 2, 3])
def test_a_layer_that_is_probed_on_some_samples_says_so(samples, monkeypatch):
    monkeypatch.setattr(reading, "_MAX_PROBED", samples * 32 * 8 * 8 * 2)
    (layer,) = measure_model(torch.nn.ModuleDict({"model": GatedSum()}), randn(3, 8, 2), [1e-3], None)
    assert (layer.record.samples, layer.record.complete) == (samples, samples == 3)


def test_an_operator_that_mixes_channels_is_cut_between_steps():
    steps = torch.arange(24) // 3
    matrix = randn(24, 24).double() * (steps <= steps[:, None])
    ess = measure_ess(Dense(matrix, channels=3))
    assert ess.tss.tolist() == [3 * i for i in range(1, 8)]
    assert_matches(ess, matrix[None, None], stride=3)


def test_causal_ess_is_the_spectrum_of_the_keys_alone():
    op = recurrence(30, 5)
    ess, g = measure_ess(op, causal=True), op.log_decay[0, 0]
    for i in range(1, 30):
        past = torch.stack([op.k[0, 0, j] * g[j + 1 : i].sum(0).exp() for j in range(i)])
        assert ess.entropy[0, 0, i - 1].item() == pytest.approx(entropy_ess(np.linalg.svd(past, compute_uv=False)))
    assert (ess.tolerance >= measure_ess(op).tolerance).all()
    assert measure_ess(Attention(op.q, op.k, 4), causal=True).tolerance.flatten().tolist() == [1, 2, 3] + [4] * 26


@given(st.integers(2, 24), st.integers(1, 6), st.integers(1, 3))
def test_the_minimal_recurrence_reproduces_t_with_the_ranks_as_its_sizes(length, n, channels):
    op = Dense(recurrence(length * channels, n).matrix(), channels)
    found, matrix = minimal_recurrence(op), op.matrix()[0, 0]
    assert_near(found.matrix(), matrix, 1e-9)
    assert found.state_sizes == [min(n, channels * i, channels * (length - i)) for i in range(1, length)]


def test_a_cut_recurrence_is_smaller_and_near():
    op = Attention(*randn(2, 1, 1, 60, 2).double())
    cut = minimal_recurrence(op, 1e-3)
    assert cut.state_sizes == measure_ess(op, 1e-3).tolerance.flatten().tolist()
    assert max(cut.state_sizes) < 20
    assert 0 < (cut.matrix() - op.matrix()[0, 0]).abs().max() < 5e-3


@pytest.mark.parametrize(
    ("op", "options", "message"),
    [
        (Dense(torch.ones(4, 4).triu()), {}, r"not causal: T\[0, 1\]"),
        (Dense(torch.eye(4) / 0), {}, "not finite"),
        (Dense(torch.ones(1, 1)), {}, "length 1"),
        (Dense(randn(9, 9).tril(), state_size=2), {}, "above its stated state_size=2"),
        (Recurrence(*randn(2, 1, 1, 900, 2), torch.ones(2)), {}, "overflow"),
        (torch.eye(4), {}, "wrap a matrix"),
        (Dense(torch.eye(4)), {"tolerance": -1}, "at least 0"),
        (Dense(torch.eye(4)), {"positions": [4]}, "between 1 and 3"),
    ],
)
def test_what_cannot_be_measured_is_refused(op, options, message):
    with pytest.raises(BadInput, match=message):
        measure_ess(op, **options)
