"""One pass through a layer, in which the tensors that it makes are numbered, and can be kept or replaced."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from seqbench_baselines.outputs import output_of

_SCANS: dict[str, Any] = {"cumsum": torch.add, "cumprod": torch.mul, "logcumsumexp": torch.logaddexp}
_RNNS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_PRODUCTS = ("matmul", "__matmul__", "bmm", "einsum")


class Made(NamedTuple):
    numbers: int
    """0 if it was made out of sight, as by torch.func, and so cannot be held."""
    digest: int
    parents: list[int]
    collects: bool
    """Whether it only lays its parents side by side, as a loop does with its outputs."""


def cuts(length: int) -> tuple[int, int]:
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
    for piece in x.tensor_split(cuts(x.shape[axis]), axis):
        y, *after = func(piece, state, *options)
        state = after if len(after) > 1 else after[0]
        outputs.append(y)
    return torch.cat(outputs, axis), *after


class Trace(TorchFunctionMode):
    """`unroll` turns scans into loops, `describe` fills `made`, and `keep` fills `kept`.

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
