"""What a layer's own code carries past a step, counted from the tensors that it makes.

A row is cut into a past and a future. The state is the smallest set of tensors, made from the past alone, through which
the past reaches the future. A count stands only if it passes a test: given those tensors and the last few inputs, a row
with another past must have the same future, bit for bit.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor, nn

from seqbench.ess.trace import Made, Trace, cuts
from seqbench_baselines.stepping import WIDEST

_UNCUT = 2**30
_LARGE = 2**20  # No longer row is tried after one that made a tensor of more numbers.


class Carried(NamedTuple):
    tensors: int
    """The numbers that go from one step or chunk to the next."""
    inputs: int
    """How many of its last inputs it needs as well."""
    cache: int
    """The numbers in the keys and values of one step, if it attends."""


def _narrowest(made: list[Made], past: set[int], future: set[int]) -> list[int]:
    """The minimum cut among the `past` tensors. Tensor i is the edge from 2i to 2i + 1."""
    source, sink = 2 * len(made), 2 * len(made) + 1
    edges = {(source, sink): 0} | {(2 * i, 2 * i + 1): made[i].numbers or _UNCUT for i in past}
    for i in past:
        if future.intersection(made[i].parents) or not past.intersection(made[i].parents):
            edges[source, 2 * i] = _UNCUT
    for i in past | {i for i in future if not made[i].collects}:
        edges |= {(2 * j + 1, 2 * i if i in past else sink): _UNCUT for j in made[i].parents if j in past}
    ends, sizes = np.array(list(edges), np.int32).T, np.array(list(edges.values()), np.int32)
    graph = csr_array((sizes, tuple(ends)), shape=(sink + 1, sink + 1))
    room = graph - csgraph.maximum_flow(graph, source, sink).flow > 0
    reached = set(csgraph.breadth_first_order(room, source, return_predecessors=False))
    return sorted(i for i in past if 2 * i in reached and 2 * i + 1 not in reached)


def _fewest(enough: Callable[[int], bool], most: int) -> int | None:
    return 0 if enough(0) else bisect_left(range(most), True, 1, key=enough) if enough(most) else None


class _Row:
    def __init__(self, layer: nn.Module, x: Tensor, unroll: bool) -> None:
        self.layer, self.x, self.unroll = layer, x, unroll
        self.trace = Trace(layer, x, unroll, describe=True)

    def _changed(self, steps: slice) -> Tensor:
        x = self.x.clone()
        x[:, steps] = x.std() * torch.randn_like(x[:, steps])
        return x

    def _depending_on(self, steps: slice) -> set[int]:
        other = Trace(self.layer, self._changed(steps), self.unroll, describe=True).made
        return {i for i, (a, b) in enumerate(zip(self.trace.made, other, strict=True)) if a.digest != b.digest}

    def _values(self, wanted: Iterable[int], start: int) -> dict[int, Tensor]:
        """Of those tensors, with other inputs from `start` on."""
        return Trace(self.layer, self._changed(slice(start, None)), self.unroll, keep=wanted).kept

    def _carried(self, cut: int, aligned: bool = False) -> tuple[Carried, int] | None:
        """What passes the last boundary of a chunk up to `cut`, and where that is."""
        made, earlier, future = self.trace.made, self._depending_on(slice(cut)), self._depending_on(slice(cut, None))
        tensors = _narrowest(made, earlier - future, future)
        if not all(made[i].numbers for i in tensors):
            return None
        cached = [] if tensors else [i for i in self.trace.cached if i in earlier]
        values = self._values(tensors or cached, self.x.shape[1])
        if tensors and not aligned:
            i = max(reversed(tensors), key=lambda i: made[i].numbers)
            if back := _fewest(lambda n: not self._values([i], cut - n - 1)[i].equal(values[i]), cut - 1):
                return self._carried(cut - back, aligned=True)
        others = self._values(cached, cut) if cached else values
        held = {i: (value == others[i], value) for i, value in values.items()}

        def suffices(inputs: int) -> bool:
            y = Trace(self.layer, self._changed(slice(cut - inputs)), self.unroll, held=held).output
            return y[:, cut:].equal(self.trace.output[:, cut:])

        if (inputs := _fewest(suffices, min(WIDEST, cut - 1))) is None:
            return None
        cache, last = 0, self._values(cached, cut - 1) if cached else {}
        for kind in {self.trace.cached[i] for i in cached}:
            step = [values[i][held[i][0] & (values[i] != last[i])] for i in cached if self.trace.cached[i] == kind]
            cache += len(torch.cat(step).unique())  # Heads may share their keys, and two softmaxes their values.
        return Carried(sum(made[i].numbers for i in tensors), inputs, cache), cut

    def steady(self) -> Carried | None:
        """What it carries, if that is the same at two places."""
        first, second = cuts(self.x.shape[1])
        late = self._carried(second)
        early = late and self._carried(first)
        return late[0] if late and early and early[0] == late[0] and early[1] < late[1] else None


@torch.no_grad()
def find_carried(layer: nn.Module, inputs: Tensor, lengths: list[int]) -> Carried | None:
    """From the first of these lengths of row that shows a state. None if there is no sure count."""
    scale, found, scans = inputs.square().mean().sqrt(), None, False
    for unroll in (False, True):
        with suppress(Exception):  # It may refuse a length, or take a course that depends on its inputs.
            for length in lengths:
                row = _Row(layer, scale * torch.randn(1, length, inputs.shape[2]).to(inputs), unroll)
                found, scans = None, scans or row.trace.scans
                found = row.steady()
                if found and (found.tensors or found.cache):
                    return found
                if max(tensor.numbers for tensor in row.trace.made) > _LARGE:
                    break
        if found or not scans:
            break
    return found
