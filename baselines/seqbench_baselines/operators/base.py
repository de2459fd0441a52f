"""What every operator is. Training applies it and ESS reads the same object, so the two cannot drift."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqbench_baselines.backends import chosen

Listener = Callable[["Operator", Tensor], None]
_listeners: list[Listener] = []
_stand_in: Callable[["Operator", Tensor], Tensor] | None = None
_first_position = 0
_AUTOCAST, _WITHOUT_FLOAT64 = ("cpu", "cuda", "mps"), ("mps",)


class StateSpace(NamedTuple):
    """One head as s_i = A_i s_(i-1) + k_i u_i and y_i = q_i · s_i. Each is [length, n], maybe complex.

    A_i is diag(decay_i), plus left_i right_iᵀ if `rank_one` holds such a pair.
    """

    q: Tensor
    k: Tensor
    decay: Tensor
    rank_one: tuple[Tensor, Tensor] | None = None


class Operator(ABC):
    """y = T u along the sequence, with one length×length matrix T for each sample and head."""

    batch: int
    """1 if every sample has the same T."""
    heads: int
    length: int

    causal = True
    path = "matmul"
    """The name of the path that `apply` took. Before that, of the one that it would take without a CPU kernel."""
    compiled_path: str | None = None
    """The path under torch.compile, if that is another."""
    reach: int | None = None
    """If set, T[i, j] is 0 wherever i - j is larger."""
    order: int | None = None
    """If set, the operator is a recurrence with this many real numbers of state, and has `state_space`."""
    grows = False
    """Whether that order rises with the length."""
    stride = 1
    """Rows of T to a step: more than 1 only where T also mixes channels."""

    def apply(self, values: Tensor) -> Tensor:
        """T u, for values of shape [batch, heads, length, channels]."""
        if _stand_in:
            return _stand_in(self, values)
        self._check(values, self.length)
        for listener in _listeners:
            listener(self, values)
        if chosen() == "reference":
            self.path = self.compiled_path = "reference"
            return self._reference(values).to(values.dtype)
        return self._apply(values).to(values.dtype)

    def row_sums(self, like: Tensor) -> Tensor:
        """T·1, as [batch, heads, length, 1], for a denominator. Nothing listens, as it mixes no values."""
        ones = like.new_ones(()).expand(self.batch, self.heads, self.length, 1)
        return self._reference(ones) if chosen() == "reference" else self._apply(ones)

    def step(self, value: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The output at its last step, for a value of length 1, and the state after it. The first state is None."""
        self._check(value, 1)
        return self._step(value, state)

    def matrix(self) -> Tensor:
        """T, as [batch, heads, length, length]."""
        return self.corner(self.length)

    def corner(self, steps: int) -> Tensor:
        """T[:steps, :steps]."""
        return self._entries(range(steps), range(steps))

    def block(self, i: int) -> Tensor:
        """H_i = T[i:, :i], less the rows and columns that `reach` makes zero."""
        rows, columns = self.block_ranges(i)
        return self._entries(rows, columns)

    def block_ranges(self, i: int) -> tuple[range, range]:
        reach = self.length if self.reach is None else self.reach
        return range(i, min(self.length, i + reach)), range(max(0, i - reach), i)

    def state_size(self, i: int) -> int:
        """TSS: the numbers that one channel carries from the steps before i into step i."""
        return self.order if self.order is not None else len(self.block_ranges(i)[1]) * self.stride

    def state_space(self) -> StateSpace:
        """The first sample's first head as a recurrence of size `order`."""
        raise NotImplementedError(f"{type(self).__name__} is not a recurrence")

    def eigenvalues(self) -> Tensor | None:
        """Those of the transition A, along the last axis. None if this is not a recurrence."""
        return None

    def distance_from_identity(self) -> Tensor | None:
        """‖A - I‖_F for each transition. The eigenvalues give it where A is normal."""
        values = self.eigenvalues()
        return None if values is None else torch.linalg.vector_norm(values - 1, dim=-1)

    def _check(self, values: Tensor, length: int) -> None:
        shape = values.shape
        if (
            len(shape) != 4
            or self.batch not in (1, shape[0])
            or self.heads not in (1, shape[1])
            or shape[2] != length
            or shape[3] % self.stride
        ):
            channels = "channels" if self.stride == 1 else f"channels in groups of {self.stride}"
            wanted = f"[batch={self.batch}, heads={self.heads}, length={length}, {channels}]"
            raise ValueError(f"values must be {wanted}, not {list(shape)}")
        if not (values.is_floating_point() or values.is_complex()):
            raise ValueError(f"values must be floating-point numbers, not {values.dtype}")

    def _step(self, value: Tensor, state: Any) -> tuple[Tensor, Any]:
        raise NotImplementedError(f"a {type(self).__name__} operator has no step-by-step form")

    def _reference(self, values: Tensor) -> Tensor:
        """T u by the definition."""
        return self.matrix().to(values.dtype) @ values

    @abstractmethod
    def head(self, sample: int, head: int) -> "Operator":
        """One sample's one head, detached, in float64 and on the CPU."""

    @abstractmethod
    def _apply(self, values: Tensor) -> Tensor: ...

    @abstractmethod
    def _entries(self, rows: range, columns: range) -> Tensor:
        """T[rows, columns], as [batch, heads, rows, columns]."""


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Show `listener` every operator that is applied inside the block, with its values."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


@contextmanager
def unheard() -> Iterator[None]:
    """Inside the block, no listener is shown the operators."""
    others, _listeners[:] = list(_listeners), []
    try:
        yield
    finally:
        _listeners[:] = others


def is_stepping() -> bool:
    return _stand_in is not None


def is_watched() -> bool:
    return bool(_listeners or _stand_in)


@contextmanager
def standing_in(apply: Callable[[Operator, Tensor], Tensor], first_position: int) -> Iterator[None]:
    """Inside the block, `apply` replaces every operator's own, and a layer's input starts at that position."""
    global _stand_in, _first_position
    before, _stand_in, _first_position = (_stand_in, _first_position), apply, first_position
    try:
        yield
    finally:
        _stand_in, _first_position = before


def first_position() -> int:
    return _first_position


def with_same_listeners(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`function`, bound to the current listeners, so that it does the same work when it is recomputed later."""
    if not (listeners := list(_listeners)):
        return function

    def heard(*args: Any, **kwargs: Any) -> Tensor:
        others, _listeners[:] = list(_listeners), listeners
        try:
            return function(*args, **kwargs)
        finally:
            _listeners[:] = others

    return heard


def common_shape(**features: Tensor) -> torch.Size:
    """The [batch, heads, length, n] that these must all have."""
    shape = next(iter(features.values())).shape
    for x in features.values():
        if x.ndim != 4 or x.shape != shape or 0 in shape or x.is_complex():
            found = ", ".join(f"{name} is {x.dtype} {list(x.shape)}" for name, x in features.items())
            raise ValueError(f"these must be real, with one shape [batch, heads, length, n]: {found}")
    return shape


def by_step(name: str, x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """x, which must broadcast to that [batch, heads, length, features], with four axes and the whole length."""
    sizes = (1,) * (4 - x.ndim) + tuple(x.shape)
    if len(sizes) != 4 or x.is_complex() or any(size not in (1, full) for size, full in zip(sizes, shape, strict=True)):
        raise ValueError(f"{name} must be real, and must broadcast to {list(shape)}: it is {x.dtype} {list(x.shape)}")
    return x if x.ndim == 4 and sizes[2] == shape[2] else x.reshape(sizes).expand(-1, -1, shape[2], -1)


def one_head(tensor: Tensor, sample: int, head: int) -> Tensor:
    """tensor[sample, head], kept four-dimensional and as `Operator.head` promises. Axes of size 1 are shared."""
    return exact(tensor[sample % tensor.shape[0], head % tensor.shape[1]][None, None])


def exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().to(torch.complex128 if tensor.is_complex() else torch.float64)


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64 for tensors on `device`. Apple's GPUs have no such type."""
    return torch.device("cpu") if device.type in _WITHOUT_FLOAT64 else device


def doubled(tensor: Tensor) -> Tensor:
    """In float64, on the device that has it."""
    return tensor.to(float64_device(tensor.device)).double()


def widened(tensor: Tensor) -> Tensor:
    """In float32 or better, as decays and FFTs need."""
    return tensor if tensor.dtype is torch.float32 else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """A block that autocast leaves alone."""
    return torch.autocast(device.type, enabled=False) if device.type in _AUTOCAST else nullcontext()


def without_float16(device: torch.device) -> AbstractContextManager[Any]:
    """Like `full_precision`, unless autocast is to bfloat16, which has float32's range."""
    narrow = device.type in _AUTOCAST and torch.get_autocast_dtype(device.type) == torch.float16
    return full_precision(device) if narrow else nullcontext()


def lags(rows: range, columns: range, device: torch.device) -> Tensor:
    """i - j, as [rows, columns]."""
    i, j = (torch.arange(r.start, r.stop, device=device) for r in (rows, columns))
    return i[:, None] - j


def cut(tensor: Tensor, steps: range) -> Tensor:
    """Those steps of a [..., length, features] tensor."""
    return tensor[..., steps.start : steps.stop, :]
