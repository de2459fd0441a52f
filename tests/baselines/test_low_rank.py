"""LowRankRecurrence: its matrix, its penalty and a user's layer. test_agreement.py has its paths, step and ESS."""

import pytest
import torch
import torch.nn.functional as F

import seqbench
from seqbench import DeltaRule, LowRankRecurrence
from tests.baselines import oracles, references
from tests.baselines.references import GATES, assert_near, assert_same_with_gradients, randn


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
    settings["train.state_budget"] = 0
    result = seqbench.evaluate(KDA, "cumsum", settings, device="cpu")
    path = {"auto": "fused-low-rank", "chunked": "chunked-low-rank", "reference": "reference"}[backend]
    assert (result.status, result.train["backend"], result.paths, result.memory.tss) == ("ok", backend, [path], 4)
    assert 1 <= result.memory.ess <= 4
