"""Each form of recurrence that has a kernel of its own in FLA, beside its definition."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from seqbench import DeltaRule, LowRankRecurrence, Recurrence
from tests.baselines import references
from tests.baselines.references import GATES, assert_same_with_gradients, randn


class Form(NamedTuple):
    kernel: str
    operator: object
    """From q, k, a log-decay for each key, and beta."""
    definition: object
    """From those and the values."""


FORMS = {
    "plain": Form(
        "chunk_simple_gla",
        lambda q, k, g, beta: Recurrence(q, k),
        lambda q, k, g, beta, u: references.recurrence(q, k, torch.zeros_like(g), u),
    ),
    "head decay": Form(
        "chunk_simple_gla",
        lambda q, k, g, beta: Recurrence(q, k, g[..., :1]),
        lambda q, k, g, beta, u: references.recurrence(q, k, g[..., :1], u),
    ),
    "key decay": Form(
        "chunk_gla",
        lambda q, k, g, beta: Recurrence(q, k, g),
        lambda q, k, g, beta, u: references.recurrence(q, k, g, u),
    ),
    "delta": Form(
        "chunk_delta_rule",
        lambda q, k, g, beta: DeltaRule(q, k, beta),
        lambda q, k, g, beta, u: references.delta_rule(q, k, u, beta, torch.zeros_like(beta)),
    ),
    "gated delta": Form(
        "chunk_gated_delta_rule",
        lambda q, k, g, beta: DeltaRule(q, k, beta, g[..., :1]),
        lambda q, k, g, beta, u: references.delta_rule(q, k, u, beta, g[..., :1]),
    ),
    "low rank": Form(
        "chunk_dplr_delta_rule",
        lambda q, k, g, beta: LowRankRecurrence(q, k, g, -k, beta * k / 2),
        lambda q, k, g, beta, u: references.low_rank(q, k, g, -k, beta * k / 2, u),
    ),
}


def features(length, n=16, channels=32, batch=1, heads=2, gate="mild"):
    """q, k, the log-decay, beta and the values. beta passes 1, which makes eigenvalues negative."""
    (q, k, g), beta = randn(3, batch, heads, length, n), 2 * randn(batch, heads, length, 1).sigmoid()
    return [q, F.normalize(k, dim=-1), GATES[gate](g), beta, randn(batch, heads, length, channels)]


def assert_matches(form, dtype, device, tolerance, length=70, **sizes):
    """Outputs and gradients, with the values in `dtype`. Returns the path that was taken."""
    made = []

    def apply(*given):
        made.append(FORMS[form].operator(*given[:4]))
        return made[0].apply(given[4].to(dtype)).float()

    assert_same_with_gradients(apply, FORMS[form].definition, features(length, **sizes), tolerance, device)
    return made[0].path
