"""A probe: a few numbers that stand for what a model gives on fixed inputs."""

import math

Signature = tuple[float, ...]
"""How far rounding may move it, and then a random projection of the outputs. Empty if memory ran out."""
Probe = dict[str, Signature]
"""By what was asked of the model, such as "evaluation 64"."""


def agree(first: Probe, second: Probe) -> bool | None:
    """Whether they are alike in all that both have. None if they have nothing in common."""
    pairs = [(first[key], second[key]) for key in first if first[key] and second.get(key)]
    return all(len(a) == len(b) and math.dist(a[1:], b[1:]) <= max(a[0], b[0]) for a, b in pairs) if pairs else None


def same_model(first: Probe, second: Probe) -> bool:
    """For probes that asked the same. One that lacks an answer is of a model that failed there."""
    return first.keys() == second.keys() and agree(first, second) is not False
