"""All that a model is made of once it runs: its `state_dict`, and the numbers that it counts in plain attributes."""

import sys
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from seqbench.core.devices import same_random_numbers_after, seed_all
from seqbench.core.errors import CheckFailed
from seqbench.core.settings import section
from seqbench.core.sources import OURS, SHARED, holds_libraries

Weights = dict[str, Tensor]

_NUMBER = int | float | None
_PREFIX = "#numbers"  # Of a number's name among the weights.
_TORCH_OWN = {*vars(nn.Module()), "_flat_weights", "_flat_weights_names", "_flat_weight_refs", "_all_weights"}


class _Place(NamedTuple):
    name: str
    module: str
    """The name of the module that it is in."""
    holder: Any
    key: Any
    value: Any


def _is_users(value: object) -> bool:
    """A library's object, such as a logger, is none of the layer's state."""
    kind = type(value)
    file, top = getattr(sys.modules.get(kind.__module__), "__file__", None), kind.__module__.partition(".")[0]
    library = top in sys.stdlib_module_names or top in (*OURS, *SHARED) or (file and holds_libraries(Path(file).parent))
    return hasattr(value, "__dict__") and (not library or kind.__name__.endswith("Namespace"))


def _holders(value: Any, name: str, module: str, seen: set[int]) -> Iterator[tuple[Any, list[_Place]]]:
    """Each dict, list and tuple that `value` is made of, with what is in it."""
    if isinstance(value, int | float | str | Tensor | None) or id(value) in seen:
        return
    seen.add(id(value))
    form, holders = "{}.{}" if name else "{1}", list[Any]()
    if isinstance(value, nn.Module):
        module, holders = name, [vars(value), value._parameters, value._buffers, value._modules]
    elif isinstance(value, dict | list | tuple):
        form, holders = "{}[{!r}]", [value]
    elif _is_users(value):
        holders = [vars(value)]
    for holder in holders:
        items = enumerate(holder) if isinstance(holder, list | tuple) else holder.items()
        hidden = _TORCH_OWN if isinstance(value, nn.Module) else ()
        places = [_Place(form.format(name, key), module, holder, key, v) for key, v in items if key not in hidden]
        yield holder, places
        for place in places:
            yield from _holders(place.value, place.name, module, seen)


def _places(model: nn.Module, kind: Any = object) -> dict[str, _Place]:
    return {p.name: p for _, places in _holders(model, "", "", set()) for p in places if isinstance(p.value, kind)}


def held_values(model: nn.Module, kind: Any) -> dict[str, Any]:
    """By name, each value of that kind that the model holds, also in lists, dicts and other objects."""
    return {name: place.value for name, place in _places(model, kind).items()}


@contextmanager
def repeatable(layer: nn.Module, seed: int = 0) -> Iterator[None]:
    """A call in this block gets the same dropout as every other, and leaves no statistic, counter or cache changed."""
    seed_all(seed)
    found = list(_holders(layer, "", "", set()))
    holders = [(holder, holder.copy()) for holder, _ in found if type(holder) in (dict, list, OrderedDict, defaultdict)]
    values = (place.value for _, places in found for place in places if isinstance(place.value, Tensor))
    tensors = [(t, t.detach().clone()) for t in values if not isinstance(t, nn.Parameter) and t.layout is torch.strided]
    try:
        yield
    finally:
        for holder, was in holders:
            holder.clear()
            holder.update(was) if isinstance(holder, dict) else holder.extend(was)
        for tensor, earlier in tensors:
            with suppress(RuntimeError):  # An expanded tensor cannot be written to, by the layer either.
                tensor.data.copy_(earlier)


def _unsaved_arrays(model: nn.Module) -> dict[str, tuple[str, object]]:
    """Each array that is not in the `state_dict`: its module, and enough of it to tell that it has changed."""
    saved, found = model.state_dict(), dict[str, tuple[str, object]]()
    for name, place in _places(model, Tensor | np.ndarray).items():
        if name not in saved:
            array = place.value.detach().to_dense().cpu() if isinstance(place.value, Tensor) else place.value
            found[name] = place.module, (array.shape, repr(array.sum()))
    return found


def _is_in(inner: str, outer: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


class _AsBuilt:
    """Tells which of a model's numbers are part of what it has learnt. `call` runs it once, always alike."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module], object]) -> None:
        self.values, self.arrays, self.call = held_values(model, _NUMBER), _unsaved_arrays(model), call

    def learnt(self, model: nn.Module) -> dict[str, _Place]:
        """The numbers that have changed. One beside a cache may only say what that holds, unless each call moves it."""
        moved = {
            name: place
            for name, place in _places(model, int | float).items()
            if name in self.values and place.value != self.values[name] and isinstance(place.holder, dict | list)
        }
        arrays = _unsaved_arrays(model) if moved else {}
        caches = [module for name, (module, _) in arrays.items() if arrays[name] != self.arrays.get(name)]
        doubtful = {name for name, place in moved.items() if any(_is_in(cache, place.module) for cache in caches)}
        if doubtful:
            doubtful -= self.counters(model)
        return {name: place for name, place in moved.items() if name not in doubtful}

    def counters(self, model: nn.Module) -> set[str]:
        with suppress(Exception), same_random_numbers_after(), repeatable(model), torch.no_grad():
            self.call(model.train())
            first = held_values(model, _NUMBER)
            self.call(model)
            return {name for name, number in held_values(model, _NUMBER).items() if number != first.get(name)}
        return set()


_as_built: WeakKeyDictionary[nn.Module, _AsBuilt] = WeakKeyDictionary()


def note_as_built(model: nn.Module, call: Callable[[nn.Module], object]) -> None:
    _as_built[model] = _AsBuilt(model, call)


def _learnt(model: nn.Module) -> dict[str, _Place]:
    return _as_built[model].learnt(model) if model in _as_built else {}


def snapshot(model: nn.Module) -> Weights:
    weights = {}
    for name, value in model.state_dict().items():
        if not isinstance(value, Tensor):
            raise CheckFailed(f"{name} is a {type(value).__name__}, and only tensors are saved: keep it in buffers")
        weights[name] = value.detach().to("cpu", copy=True)
    for name, place in _learnt(model).items():
        if abs(place.value) < 2**63:
            weights[f"{_PREFIX}.{name}"] = torch.from_numpy(np.array(place.value))
    return weights


def restore(model: nn.Module, weights: Weights) -> None:
    """A buffer takes its stored shape, as it may be a cache that starts as None or grows with the length."""
    device = next((parameter.device for parameter in model.parameters()), None)
    tensors = {name: tensor for name, tensor in weights.items() if not name.startswith(_PREFIX)}
    for name, tensor in tensors.items():
        path, _, key = name.rpartition(".")
        with suppress(AttributeError):  # Loading will name what does not belong.
            held = getattr(owner := model.get_submodule(path), key)
            if held is None or (held.shape != tensor.shape and not isinstance(held, nn.Parameter)):
                setattr(owner, key, torch.empty_like(tensor, device=device))
    model.load_state_dict(tensors)
    numbers = {name: _as_built[model].values[name] for name in _learnt(model)}
    numbers |= {name: number.item() for name, number in section(weights, _PREFIX).items()}
    for name, place in _places(model).items() if numbers else ():
        if name in numbers:
            place.holder[place.key] = numbers[name]


def differing_values(first: nn.Module, second: nn.Module) -> list[str]:
    """What the first holds and the second does not. Those that the second lacks come last, as they may be a cache."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return torch.equal(a.to_dense().cpu(), b.to_dense().cpu())
        return type(a) is type(b) and np.array_equal(a, b)

    ours, theirs = (held_values(model, Tensor | np.ndarray | _NUMBER) for model in (first, second))
    return sorted((k for k in ours if not same(ours[k], theirs.get(k))), key=lambda name: theirs.get(name) is None)
