"""Which method measures an operator, and how much of it fits a budget.

Costs are estimates in seconds of one core, from sizes alone. No clock is read, so the same request
measures the same positions on every machine.
"""

from math import inf
from typing import Literal, NamedTuple

from seqbench.core.errors import BadInput
from seqbench_baselines.operators.base import Operator
from seqbench_baselines.operators.modal import Modal

Method = Literal["recurrence", "svd"]

WHOLE_MATRIX = 1024
"""Up to this length one head's T is made once and sliced. Past it, each H_i is made alone."""

_MAX_ENTRIES = 2**27  # float64 numbers in one block or factor: 1 GB.
# What to give up first, and how far: positions, then heads, then samples, in three rounds.
_RETREAT = (
    ("positions", 16), ("heads", 8), ("samples", 4),
    ("positions", 8), ("heads", 2), ("samples", 2),
    ("positions", 4), ("samples", 1), ("heads", 1), ("positions", 1),
)  # fmt: skip


class Plan(NamedTuple):
    method: Method
    samples: list[int]
    heads: list[int]
    positions: list[int]


def spaced(size: int, count: int, first: int = 0) -> list[int]:
    """`count` of first..first+size-1: the middles of equal parts."""
    return [first + (2 * k + 1) * size // (2 * count) for k in range(count)]


def _svd_seconds(rows: int, columns: int) -> float:
    small, large = sorted((rows, columns))
    return 5e-6 + 4e-8 * small**2 + large * small**2 * 4e-10 + large * small * 1e-8


def _cheapest(op: Operator, positions: list[int], causal: bool) -> tuple[float, Method]:
    """The cost of one head by the better method."""
    sampled = [positions[k] for k in spaced(len(positions), min(32, len(positions)))]
    blocks = [[len(r) * op.stride for r in op.block_ranges(i)] for i in sampled]
    modes = op.weights.shape[1] if isinstance(op, Modal) else 0
    each_position = sum(_svd_seconds(*block) + 2e-5 for block in blocks) / len(blocks)
    costs: dict[Method, float] = {"svd": len(positions) * each_position + (5e-4 + op.length * modes * 2e-10)}
    if max(rows * op.stride * (op.reach or op.length) for rows, _ in blocks) > _MAX_ENTRIES or (causal and op.order):
        costs["svd"] = inf
    if op.order and op.order * max(16 * op.order, op.length) <= _MAX_ENTRIES:
        n, arithmetic = op.order, 4 if modes else 1  # complex
        sweeps, products = op.length * n * (n + 32) * 2e-9, len(positions) * _svd_seconds(n, n)
        costs["recurrence"] = 5e-4 + arithmetic * (sweeps + products)
    return min((cost, method) for method, cost in costs.items())


def plan(op: Operator, positions: list[int] | None, budget: float | None, causal: bool = False) -> Plan:
    """Everything, if that fits; otherwise evenly spaced positions, heads and samples. Given positions are all kept."""
    counts = {"samples": op.batch, "heads": op.heads, "positions": op.length - 1}
    retreat = [step for step in _RETREAT if positions is None or step[0] != "positions"]
    while True:
        chosen = positions or spaced(op.length - 1, counts["positions"], first=1)
        seconds, method = _cheapest(op, chosen, causal)
        seconds *= counts["samples"] * counts["heads"]
        if seconds < inf and (budget is None or seconds <= budget):
            return Plan(method, list(range(counts["samples"])), spaced(op.heads, counts["heads"]), chosen)
        while retreat and counts[retreat[0][0]] <= retreat[0][1]:
            retreat.pop(0)
        if not retreat or budget is None:
            need = f"about {seconds:.2g} s, and the budget is {budget:.2g} s" if seconds < inf else "more than 1 GB"
            raise BadInput(f"the least measurement of {type(op).__name__} at length {op.length:,} needs {need}")
        axis, least = retreat[0]
        counts[axis] = max(least, min(256, counts[axis] // 2))
