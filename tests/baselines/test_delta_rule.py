"""The delta rule, and the scan with one decay a head."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from seqbench import DeltaRule, Recurrence, get_mixer, measure_ess
from tests.baselines import oracles, references
from tests.baselines.references import assert_near, assert_same_with_gradients, randn
from tests.seqbench.ess.plain import assert_matches


def inputs(length, n=5, strength=1.0):
    q, k, v = randn(3, 2, 2, length, n)
    beta, gate = randn(2, 2, 2, length, 1)
    return [q, F.normalize(k, dim=-1), v, 2 * beta.sigmoid(), F.logsigmoid(gate) * strength]


@pytest.mark.parametrize("length", [1, 7, 32, 33, 150])
@pytest.mark.parametrize("strength", [0.02, 3, 1e30])
def test_the_fast_paths_are_the_recurrences(length, strength, device):
    given = inputs(length, strength=strength)
    assert_same_with_gradients(
        lambda q, k, v, b, g: DeltaRule(q, k, b, g).apply(v), references.delta_rule, given, device=device
    )
    assert_same_with_gradients(
        lambda q, k, v, _, g: Recurrence(q, k, g).apply(v),
        lambda q, k, v, _, g: references.recurrence(q, k, g, v),
        given,
        device=device,
    )


@pytest.mark.parametrize("name", ["mamba2", "deltanet", "gated-deltanet"])
def test_they_agree_with_fla_s_naive_references(name):
    theirs, ours = oracles.step_loops()[name]
    assert_same_with_gradients(ours, theirs, inputs(150, strength=0.1), 1e-4)


@given(length=st.integers(2, 40), n=st.integers(1, 6), strength=st.sampled_from([0, 0.1, 3]), wipe=st.booleans())
def test_ess_in_linear_time_is_that_of_one_svd_a_position(length, n, strength, wipe):
    q, k, _, beta, g = (tensor.double() for tensor in inputs(length, n, strength))
    g[:, :, length // 2] = -torch.inf if wipe else 0
    matrices = references.delta_rule(q, k, torch.eye(length).double().expand(2, 2, -1, -1), beta, g)
    op = DeltaRule(q, k, beta, g)
    assert_near(op.matrix(), matrices, 1e-10)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("seqbench.ess.plan._cheapest", lambda *_: (0.0, "recurrence"))
        assert_matches(measure_ess(op), matrices)


@pytest.mark.parametrize("negative", [False, True])
def test_only_the_option_allows_negative_eigenvalues(negative):
    op = get_mixer("gated-deltanet", 8, negative=negative).operator(5 * randn(1, 50, 8))
    transitions = op.log_decay.exp()[..., None] * (torch.eye(4) - (op.beta * op.k)[..., None] * op.k[..., None, :])
    assert_near(op.eigenvalues().sort().values, torch.linalg.eigvalsh(transitions))
    assert (op.eigenvalues().min() < -0.1) == negative
