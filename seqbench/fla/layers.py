"""A layer that uses FLA: its methods with the answers in place, and the record of how it ran."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from seqbench.fla import log_linear, parts, plain, scans  # noqa: F401  These fill the table of answers.
from seqbench.fla.answers import DECLARED, Call, Way, answering, noted, swaps
from seqbench.fla.importing import VERSION, importable, why_unknown
from seqbench_baselines.backends import chosen
from seqbench_baselines.operators.base import is_watched

_METHODS = ("forward", "operator", "values", "output", "mix", "step")


def _on_card(x: Tensor) -> bool:
    return x.is_cuda


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _answered(method: Callable[..., Any], layer: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    # Only seqbench's measurements of the state take gradients in evaluation mode.
    is_read = (is_watched() and not noted) or (torch.is_grad_enabled() and not layer.training)
    measuring = is_read or x.dtype is torch.float64 or chosen() in ("chunked", "reference")
    float32 = x.dtype.itemsize > 2 and not torch.is_autocast_enabled(x.device.type)
    with answering(Call(x.shape[1], _on_card(x), measuring, float32)):
        return method(layer, *args, **kwargs)


def _with_answers(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        x = next(iter((*args, *kwargs.values())), None)
        if not isinstance(x, Tensor) or x.ndim < 2 or (x.is_cuda and torch.compiler.is_compiling()):
            return method(self, *args, **kwargs)
        return _answered(method, self, x, *args, **kwargs)

    return call


@cache
def _adapted(kind: type) -> type:
    with importable():
        swaps()
    methods = {name: _with_answers(getattr(kind, name)) for name in _METHODS if callable(getattr(kind, name, None))}
    methods |= {"state_size": DECLARED[kind.__module__]} if kind.__module__ in DECLARED else {}
    methods["__reduce_ex__"] = lambda self, protocol: (_blank, (kind,), self.__getstate__())
    return type(kind)(kind.__name__, (kind,), methods | {"__module__": kind.__module__})


def _blank(kind: type) -> object:
    """For pickle, which cannot find the subclass by its name."""
    return object.__new__(_adapted(kind))


@contextmanager
def building(libraries: Collection[str]) -> Iterator[None]:
    """A layer may import FLA, and call its functions, while it is built on the CPU."""
    with importable(), answering(Call(1, False, False, True)) if _imports_fla(libraries) else nullcontext():
        yield


def _imports_fla(libraries: Collection[str]) -> bool:
    return "fla-core" in libraries and not why_unknown()


def adapt(layer: nn.Module, libraries: Collection[str]) -> None:
    """If it uses FLA, make it an instance of a subclass whose methods run with the answers."""
    has_parts = any(type(module).__module__.startswith("fla.") for module in layer.modules())
    if _imports_fla(libraries) or (has_parts and not why_unknown()):
        layer.__class__ = _adapted(cast(type, type(layer)))


@contextmanager
def noting_paths(paths: list[str]) -> Iterator[None]:
    """Add to `paths` how FLA's functions are computed inside the block, as they would be in training."""
    ways: set[Way] = set()
    noted.append(ways)
    try:
        yield
    finally:
        noted.pop()
    paths += [f"fla-{VERSION}-{way}" for way in sorted(ways)]
