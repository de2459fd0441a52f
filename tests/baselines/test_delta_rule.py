"""The delta rule, and the scan with one decay a head."""

import pytest
import torch
import torch.nn.functional as F

from seqbench import DeltaRule, Recurrence, get_mixer
from tests.baselines import oracles, references
from tests.baselines.references import assert_near, assert_same_with_gradients, randn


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


@pytest.mark.parametrize("negative", [False, True])
def test_only_the_option_allows_negative_eigenvalues(negative):
    op = get_mixer("gated-deltanet", 8, negative=negative).operator(5 * randn(1, 50, 8))
    transitions = op.log_decay.exp()[..., None] * (torch.eye(4) - (op.beta * op.k)[..., None] * op.k[..., None, :])
    assert_near(op.eigenvalues().sort().values, torch.linalg.eigvalsh(transitions))
    assert (op.eigenvalues().min() < -0.1) == negative
