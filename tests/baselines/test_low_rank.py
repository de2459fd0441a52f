"""LowRankRecurrence: its matrix, step, ESS and penalty. test_kernels.py has its paths."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import seqbench
from seqbench import DeltaRule, LowRankRecurrence, measure_ess
from tests.baselines import oracles, references
from tests.baselines.references import GATES, assert_near, assert_same_with_gradients, randn
from tests.seqbench.ess.plain import assert_matches


def inputs(length, n=5, gate="mild"):
    q, k, g, a, b = randn(5, 2, 2, length, n)
    return [q, k, GATES[gate](g), F.normalize(a, dim=-1), 0.1 * b - 0.8 * F.normalize(a, dim=-1)]


@pytest.mark.parametrize("gate", ["mild", "strong", "wiping"])
@pytest.mark.parametrize("length", [1, 2, 32, 75])
def test_its_path_and_its_matrix_are_the_recurrence(gate, length, device):
    given = [*inputs(length, gate=gate), randn(2, 2, length, 3)]
    for fast in (
        lambda *x: LowRankRecurrence(*x[:5]).apply(x[5]),
        lambda *x: LowRankRecurrence(*x[:5]).matrix() @ x[5],
    ):
        assert_same_with_gradients(fast, references.low_rank, given, device=device)


@pytest.mark.parametrize("shape", [None, (5,), (2, 1, 1), (2, 2, 128, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_decay_may_be_shared_or_absent(shape, dtype):
    (q, k, _, a, b), u = (x.to(dtype) for x in inputs(128)), randn(2, 2, 128, 3).to(dtype)
    g = None if shape is None else -randn(*shape).abs().div(16).to(dtype)
    wanted = references.low_rank(q, k, torch.zeros_like(q) if g is None else g.expand_as(q), a, b, u)
    assert_near(LowRankRecurrence(q, k, g, a, b).apply(u), wanted)
    assert_near(LowRankRecurrence(q, k, g, a, b).matrix() @ u, wanted)


def test_it_agrees_with_fla():
    naive = oracles.fla_naive("generalized_delta_rule/dplr", "dplr_recurrence")
    assert_same_with_gradients(
        lambda q, k, g, a, b, u: LowRankRecurrence(q * 5**-0.5, k, g, a, b).apply(u),
        lambda *x: naive(*(x[i].float() for i in (0, 1, 5, 3, 4, 2)))[0],
        [*inputs(60), randn(2, 2, 60, 7)],
    )


def test_the_delta_rule_is_a_special_case():
    (q, _, g, k, _), beta = inputs(30), randn(2, 2, 30, 1).sigmoid()
    same = LowRankRecurrence(q, beta * k, g[..., :1], k, -g[..., :1].exp() * beta * k)
    assert_near(same.matrix(), DeltaRule(q, k, beta, g[..., :1]).matrix())


@given(length=st.integers(2, 40), n=st.integers(1, 6), gate=st.sampled_from(["none", "mild", "medium", "wiping"]))
def test_ess_in_linear_time_is_that_of_one_svd_a_position(length, n, gate):
    features = [x.double() for x in inputs(length, n, gate)]
    matrices = references.low_rank(*features, torch.eye(length).double().expand(2, 2, -1, -1))
    op = LowRankRecurrence(*features)
    assert_near(op.head(1, 1).block(length // 2)[0, 0], matrices[1, 1, length // 2 :, : length // 2], 1e-10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqbench.ess.plan._cheapest", lambda *_: (0.0, "recurrence"))
        assert_matches(measure_ess(op), matrices)


def test_the_penalty_and_the_eigenvalues_are_those_of_the_whole_transition():
    _, _, g, a, b = features = inputs(6)
    op, transitions = LowRankRecurrence(*features), g.exp().diag_embed() + b[..., None] * a[..., None, :]
    assert_near(op.distance_from_identity(), (transitions - torch.eye(5)).norm(dim=(-2, -1)))
    assert_near(op.eigenvalues().prod(-1).real, transitions.det())


def test_a_wrong_shape_is_named():
    q, k, g, a, b = inputs(6)
    with pytest.raises(ValueError, match=r"one shape .* b is torch.float32 \[2, 2, 6, 1\]"):
        LowRankRecurrence(q, k, g, a, b[..., :1])


class KDA(seqbench.Mixer):
    def __init__(self, width):
        super().__init__(width, heads=2)
        self.project = torch.nn.Linear(width, 3 * width)

    def operator(self, x):
        q, k, g = map(self.split, self.project(x).chunk(3, -1))
        k, g = F.normalize(k, dim=-1), F.logsigmoid(g + 3)
        return LowRankRecurrence(q, k / 2, g, k * g.exp(), -k / 2)


@pytest.mark.parametrize("backend", ["auto", "chunked", "reference"])
def test_a_user_s_layer_gets_the_kernel_and_ess_and_its_result_names_the_back_end(backend):
    sizes = {"steps": 3, "batch_size": 2, "validation_rows": 2, "test_rows": 2, "evaluations": 1, "ess_samples": 1}
    settings = {"model.width": 8, "task.seq_len": 8, "train": sizes | {"backend": backend, "decay_penalty": 0.1}}
    result = seqbench.evaluate(KDA, "cumsum", settings, device="cpu")
    path = {"auto": "fused-low-rank", "chunked": "chunked-low-rank", "reference": "reference"}[backend]
    assert (result.status, result.train["backend"], result.paths, result.memory.tss) == ("ok", backend, [path], 4)
    assert 1 <= result.memory.ess <= 4
