"""ESS of one operator: the singular values of H_i = T[i:, :i], counted and weighed."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench.core.errors import BadInput
from seqbench.ess.factors import recurrence_spectra, singular_values
from seqbench.ess.plan import WHOLE_MATRIX, Method, plan
from seqbench.ess.reading import FirstSamples
from seqbench_baselines.operators.base import Operator
from seqbench_baselines.operators.dense import Dense
from seqbench_baselines.operators.recurrence import Recurrence


@dataclass(frozen=True)
class ESS:
    """Every value is exact. If `complete` is false, only the listed samples, heads and positions were measured."""

    entropy: Tensor
    """[batch, heads, positions]: exp(-Σ p log p) with p = σ/Σσ, and 0 for a zero matrix."""
    tolerance: Tensor
    """The count of σ above the tolerance, in the same shape. Several tolerances add a first axis."""
    tss: Tensor
    """[positions]."""
    positions: list[int]
    heads: list[int]
    samples: list[int]
    method: Method | Literal["every input"]
    complete: bool


@torch.no_grad()
def measure_ess(
    op: Operator,
    tolerance: float | Sequence[float] = 1e-3,
    *,
    positions: Iterable[int] | None = None,
    causal: bool = False,
    budget: float | None = 300.0,
) -> ESS:
    """Effective state-size at each i in 1..length-1, or at `positions`, in float64.

    `budget` is an estimate of seconds on one core, past which evenly spaced positions, heads and samples
    are taken; None lifts it. `causal` gives the least state that can be found without seeing the future.
    """
    limits = torch.as_tensor(tolerance, dtype=torch.float64)
    if limits.ndim > 1 or not limits.numel() or not (limits.isfinite() & (limits >= 0)).all():
        raise BadInput(f"tolerance={tolerance} must be a number, or a list of numbers, that is at least 0")
    require_measurable(op)
    if positions is not None:
        positions = sorted({operator.index(i) for i in positions})
        if not positions or positions[0] < 1 or positions[-1] >= op.length:
            raise BadInput(f"positions must be between 1 and {op.length - 1}, and there must be at least one")
    chosen = plan(op, positions, budget, causal)
    entropy, counts = [], []
    for sample in chosen.samples:
        for head in chosen.heads:
            for values in spectra(op.head(sample, head), chosen.positions, chosen.method, causal):
                entropy.append(entropy_ess(values))
                counts.append((values > limits[..., None, None]).sum(-1))
    shape = (len(chosen.samples), len(chosen.heads), len(chosen.positions))
    return ESS(
        entropy=torch.cat(entropy).view(shape),
        tolerance=torch.cat(counts, -1).unflatten(-1, shape).double(),
        tss=torch.tensor([op.state_size(i) for i in chosen.positions], dtype=torch.float64),
        positions=chosen.positions,
        heads=chosen.heads,
        samples=chosen.samples,
        method="every input" if causal and chosen.method == "svd" else chosen.method,
        complete=shape == (op.batch, op.heads, op.length - 1) and not isinstance(op, FirstSamples),
    )


def require_measurable(op: Operator) -> None:
    if not isinstance(op, Operator):
        raise BadInput(f"ESS needs an operator, not a {type(op).__name__}: wrap a matrix in seqbench.Dense")
    if not op.causal:
        raise BadInput("the operator sees the whole sequence, so it has no state to measure")
    if op.length < 2:
        raise BadInput("the operator has length 1, so there is no past to remember: it needs at least 2 steps")
    for name, tensor in vars(op).items():
        if isinstance(tensor, Tensor):
            good = tensor.isfinite() | (name == "log_decay") & (tensor.real < 0)  # There, -inf is a wiped state.
            if not good.all():
                raise BadInput(f"the operator is not finite: see its {name} at {(~good).nonzero()[0].tolist()}")
    if isinstance(op, Dense):
        steps = torch.arange(op.entries.shape[-1], device=op.entries.device) // op.stride
        if (future := (op.entries != 0) & (steps > steps[:, None])).any():
            *_, i, j = where = future.nonzero()[0].tolist()
            raise BadInput(
                f"the operator is not causal: T[{i}, {j}] = {op.entries[tuple(where)]:.3g} is above the diagonal. "
                "Rows are outputs and columns are inputs, so it may need transposing"
            )


def spectra(head: Operator, positions: list[int], method: str, causal: bool = False) -> Iterator[Tensor]:
    """One head's singular values, as blocks of [positions, values] padded with zeros.

    Only the first min(TSS, i, L - i) are kept. The rest are rounding noise, which would inflate the entropy.
    """
    if method == "recurrence":
        blocks = recurrence_spectra(head.state_space(), [i * head.stride for i in positions], causal)
    elif causal:  # With no recurrence to hand, a causal observer has to keep each input that is in reach.
        blocks = (torch.ones(1, head.state_size(i), dtype=torch.float64) for i in positions)
    else:
        blocks = _block_spectra(head, positions)
    done = 0
    for values in blocks:
        ranks = torch.tensor([rank_bound(head, i, causal) for i in positions[done : done + len(values)]])
        kept = values * (torch.arange(values.shape[1]) < ranks[:, None])
        if isinstance(head, Dense) and not causal and (values - kept > 1e-4 * values[:, :1]).any():
            raise BadInput(f"the operator's rank is above its stated state_size={head.stated_size}")
        done += len(values)
        yield kept


def rank_bound(op: Operator, i: int, causal: bool = False) -> int:
    return min(op.state_size(i), i * op.stride, (i if causal else op.length - i) * op.stride)


def _block_spectra(head: Operator, positions: list[int]) -> Iterator[Tensor]:
    """One SVD per position."""
    whole = head.matrix()[0, 0] if head.length <= WHOLE_MATRIX or isinstance(head, Recurrence) else None

    def block(i: int) -> Tensor:
        if whole is None:
            return head.block(i)[0, 0]
        (rows, columns), d = head.block_ranges(i), head.stride
        return whole[d * rows.start : d * rows.stop, d * columns.start : d * columns.stop]

    for start in range(0, len(positions), 64):
        values = [singular_values(block(i)) for i in positions[start : start + 64]]
        yield F.pad(torch.nn.utils.rnn.pad_sequence(values, batch_first=True), (0, 1))


def entropy_ess(values: Tensor) -> Tensor:
    total = values.sum(-1, keepdim=True)
    entropy: Tensor = torch.special.entr(values / total.clamp_min(math.ulp(0.0))).sum(-1)
    return torch.minimum(entropy.exp(), (values > 0).sum(-1))
