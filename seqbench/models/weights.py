"""All that a model is made of once it runs: its `state_dict`, and the numbers that it counts in plain attributes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all
from seqbench.core.errors import CheckFailed
from seqbench.core.settings import section

Weights = dict[str, Tensor]
Number = bool | int | float | None
Attributes = dict[str, tuple[dict[str, Number], dict[str, tuple[int, ...]]]]
"""For each module, its plain numbers and the shapes of its arrays."""

_NUMBERS, _DEPTH = "#numbers", 4
_TORCH_S = {*vars(nn.Module()), "_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"}
_as_built: WeakKeyDictionary[nn.Module, Attributes] = WeakKeyDictionary()


def _inside(name: str, value: Any, depth: int = _DEPTH) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | np.ndarray | bool | int | float | None):
        yield name, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(name)
        yield from value.named_buffers(name)
    elif depth and isinstance(value, list | tuple | Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _inside(f"{name}[{key!r}]", item, depth - 1)
    elif depth and not isinstance(value, type | ModuleType):
        for key, item in getattr(value, "__dict__", {}).items():
            yield from _inside(f"{name}.{key}", item, depth - 1)


def _held_by(module: nn.Module) -> Iterator[tuple[str, Any]]:
    yield from module.named_buffers(recurse=False)
    for key in [key for key in vars(module) if key not in _TORCH_S]:
        yield from _inside(key, vars(module)[key])


def held_values(model: nn.Module) -> dict[str, Any]:
    """By name, each array and number that the model holds, also in lists, dicts and other objects."""
    loose = {f"{path}.{key}".lstrip("."): value for path, m in model.named_modules() for key, value in _held_by(m)}
    return loose | dict(model.named_parameters())


def _attributes(model: nn.Module) -> Attributes:
    found: Attributes = {}
    for path, module in model.named_modules():
        numbers = {k: v for k, v in vars(module).items() if isinstance(v, Number) and k not in _TORCH_S}
        found[path] = numbers, {k: tuple(v.shape) for k, v in _held_by(module) if isinstance(v, Tensor | np.ndarray)}
    return found


def _moved(model: nn.Module, before: Attributes) -> Iterator[tuple[str, str, Number, Number]]:
    """Each number that has changed: its module, its name, what it was and what it is.

    A module whose arrays have changed their shapes keeps a cache, and its numbers may only say what is in that.
    """
    for path, (numbers, shapes) in _attributes(model).items():
        if path in before and before[path][1] == shapes:
            earlier = before[path][0]
            yield from ((path, k, earlier.get(k), v) for k, v in numbers.items() if v != earlier.get(k))


def _set_back(model: nn.Module, before: Attributes) -> None:
    for path, key, earlier, _ in _moved(model, before):
        if key in before[path][0]:
            setattr(model.get_submodule(path), key, earlier)


def note_as_built(model: nn.Module) -> None:
    _as_built[model] = _attributes(model)


@contextmanager
def repeatable(layer: nn.Module, seed: int = 0) -> Iterator[None]:
    """A call in this block gets the same dropout as every other such call, and moves no statistic and no counter."""
    seed_all(seed)
    attributes, before = _attributes(layer), {name: buffer.clone() for name, buffer in layer.named_buffers()}
    try:
        yield
    finally:
        _set_back(layer, attributes)
        for name, buffer in layer.named_buffers():
            if name in before and before[name].shape == buffer.shape:  # Otherwise it is a cache that has grown.
                buffer.data.copy_(before[name])


def snapshot(model: nn.Module) -> Weights:
    weights = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise CheckFailed(f"{name} is a {type(value).__name__}, and only tensors are saved: keep it in buffers")
        weights[name] = value.detach().to("cpu", copy=True)
    for path, key, _, number in _moved(model, _as_built.get(model, {})):
        if number is not None and abs(number) < 2**63:
            weights[f"{_NUMBERS}.{path}.{key}"] = torch.from_numpy(np.array(number))
    return weights


def restore(model: nn.Module, weights: Weights) -> None:
    """A buffer takes its stored shape, as it may be a cache that starts as None or grows with the length."""
    device = next((parameter.device for parameter in model.parameters()), None)
    tensors = {name: tensor for name, tensor in weights.items() if not name.startswith(_NUMBERS)}
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        with suppress(AttributeError):  # Loading will name what does not belong.
            held = getattr(owner := model.get_submodule(path), key)
            if held is None or (held.shape != tensor.shape and not isinstance(held, nn.Parameter)):
                setattr(owner, key, torch.empty_like(tensor, device=device))
    model.load_state_dict(tensors)
    _set_back(model, _as_built.get(model, {}))
    for name, number in section(weights, _NUMBERS).items():
        path, _, key = name.rpartition(".")
        setattr(model.get_submodule(path), key, number.item())
