"""What a layer's own code carries past a step, counted from the tensors that it makes.

A row is cut into a past and a future. The state is the smallest set of tensors, made from the past alone, through which
the past reaches the future. A count stands only if it passes a test: given those tensors and the last few inputs, a row
with another past must have the same future, bit for bit.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import csgraph, csr_array
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from seqbench_baselines.outputs import output_of
from seqbench_baselines.stepping import WIDEST

_SCANS: dict[str, Any] = {"cumsum": torch.add, "cumprod": torch.mul, "logcumsumexp": torch.logaddexp}
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PRODUCTS = ("matmul", "__matmul__", "bmm", "einsum")
_UNCUT = 2**30
_LARGE = 2**20  # No longer row is tried after one that made a tensor of more numbers.


class Carried(NamedTuple):
    tensors: int
    """The numbers that go from one step or chunk to the next."""
    inputs: int
    """How many of its last inputs it needs as well."""
    cache: int
    """The numbers in the keys and values of one step, if it attends."""


class Made(NamedTuple):
    numbers: int
    """0 if it was made out of sight, as by torch.func, and so cannot be held."""
    digest: int
    parents: list[int]
    collects: bool
    """Whether it only lays its parents side by side, as a loop does with its outputs."""


def _cuts(length: int) -> tuple[int, int]:
    """The two places at which a row is cut into a past and a future. Most chunks end there."""
    first = 1 << max(0, length.bit_length() - 3)
    return first, 3 * first


def _tensors(items: Iterable[Any]) -> list[Tensor]:
    return [t for item in items for t in (item if isinstance(item, tuple | list) else [item]) if isinstance(t, Tensor)]


def _digest(tensor: Tensor) -> int:
    try:
        return hash(tensor.to(torch.promote_types(tensor.dtype, torch.float32)).numpy(force=True).tobytes())
    except RuntimeError:  # Inside torch.func, a tensor has no numbers to read.
        return 0


def _scan(name: str, x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """As a loop, which shows what it carries."""
    return torch.stack(list(accumulate(x.to(dtype or x.dtype).unbind(dim), _SCANS[name])), dim)


def _rnn(func: Any, x: Tensor, state: Any, *options: Any) -> tuple[Tensor, ...]:
    """In pieces, for the same reason. The last option is batch_first."""
    axis, outputs = int(options[-1]), []
    for piece in x.tensor_split(_cuts(x.shape[axis]), axis):
        y, *after = func(piece, state, *options)
        state = after if len(after) > 1 else after[0]
        outputs.append(y)
    return torch.cat(outputs, axis), *after


class Trace(TorchFunctionMode):
    """One pass through a layer, in which the tensors that it makes are numbered, and can be kept or replaced.

    `unroll` turns scans into loops, `describe` fills `made`, and `keep` fills `kept`.
    `held` gives, for a tensor's number, a mask and the values that the tensor gets there.
    """

    def __init__(
        self,
        layer: nn.Module,
        x: Tensor,
        unroll: bool = False,
        describe: bool = False,
        keep: Iterable[int] = (),
        held: dict[int, tuple[Tensor, Tensor]] | None = None,
    ) -> None:
        self.length, self.unroll, self.describe = x.shape[1], unroll, describe
        self.keep, self.held, self.count = set(keep), held or {}, 0
        self.numbered = WeakIdKeyDictionary()
        self.made: list[Made] = []
        self.kept: dict[int, Tensor] = {}
        self.cached: dict[int, str] = {}
        """The keys and the values of its softmax attention."""
        self.scans, self.softmaxes = False, 0
        x = self._note(x.clone(), [])
        with self:
            self.output = output_of(layer(x))
        if len(self.cached) != 2 * self.softmaxes:
            self.cached = {}

    def _note(self, tensor: Tensor, parents: list[int], collects: bool = False, seen: bool = True) -> Tensor:
        if self.count in self.held:
            tensor = torch.where(*self.held[self.count], tensor)
        if self.count in self.keep:
            self.kept[self.count] = tensor.detach().clone()
        if self.describe:
            numbers = seen * tensor.numel() * (1 + tensor.is_complex())
            self.made.append(Made(numbers, _digest(tensor), parents, collects))
        self.numbered[tensor] = self.count
        self.count += 1
        return tensor

    def _cache(self, tensor: Tensor, kind: str) -> Tensor:
        self.cached[self.count] = kind
        return self._note(tensor.clone(), [])

    def _is_square(self, tensor: Tensor) -> bool:
        return tensor.shape.count(self.length) > 1

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        given = _tensors([*args, *kwargs.values()])
        self.scans |= name in _SCANS
        if (name in _SCANS and self.unroll) or (name in _RNNS and given[0].shape[int(args[-1])] == self.length):
            with self:
                return _scan(name, *args, **kwargs) if name in _SCANS else _rnn(func, *args)
        for tensor in given:
            if tensor not in self.numbered:
                self._note(tensor, [], seen=False)
        self.softmaxes += "attention" in name or ("softmax" in name and self._is_square(given[0]))
        if "attention" in name and len(args) > 2:
            args = (args[0], self._cache(args[1], "keys"), self._cache(args[2], "values"), *args[3:])
        out = func(*args, **kwargs)
        if name in _PRODUCTS and len(given) == 2 and self._is_square(given[0]) != self._is_square(out):
            last = self._cache(given[1], "keys" if self._is_square(out) else "values")
            out = func(*(last if i == len(args) - 1 else arg for i, arg in enumerate(args)), **kwargs)
        if not isinstance(out, Tensor) and not (isinstance(out, tuple | list) and _tensors([out])):
            return out
        # A gradient is made from more than the loss that it is given.
        parents = [self.numbered[tensor] for tensor in given] if self.describe and name != "grad" else []
        collects = name in ("cat", "concat", "concatenate", "stack", "copy_")
        if isinstance(out, Tensor):
            return self._note(out, parents, collects)
        return type(out)([self._note(part, parents) if isinstance(part, Tensor) else part for part in out])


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
    if enough(0):
        return 0
    return bisect_left(range(most), True, 1, key=enough) if enough(most) else None


class _Row:
    """Traces of one row, and of copies of it with some steps changed."""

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
        if tensors and not aligned:  # The chunk ended where the inputs last had an effect on the largest tensor.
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
        cache, before = 0, self._values(cached, cut - 1) if cached else {}
        for kind in {self.trace.cached[i] for i in cached}:  # The last step of the past added these keys and values.
            step = [values[i][held[i][0] & (values[i] != before[i])] for i in cached if self.trace.cached[i] == kind]
            cache += len(torch.cat(step).unique())  # Heads may share their keys, and two softmaxes their values.
        return Carried(sum(made[i].numbers for i in tensors), inputs, cache), cut

    def steady(self) -> Carried | None:
        """What it carries, if that is the same at two places."""
        first, second = _cuts(self.x.shape[1])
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
