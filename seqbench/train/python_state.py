"""What a model keeps in Python, outside its tensors' values. A CUDA graph replays a step without running any of it."""

import pickle
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, UntypedStorage, nn, strided

from seqbench.core.sources import KNOWN, is_library

_SMALL = 256  # A change through `.data` leaves the version as it was, so a counter's value is read.


class PythonState:
    """The attributes of a model's modules and classes, and the variables that the user's functions name."""

    def __init__(self, model: nn.Module) -> None:
        self.homes = {type(module).__module__ for module in model.modules()}
        self.values: dict[str, object] = {}
        self.held: dict[int, object] = {}
        """So that no new object can take the id of one of these."""
        waiting: deque[tuple[str, object]] = deque([("model", model)])
        while waiting:
            name, value = waiting.popleft()
            if value is None or isinstance(value, str | bytes | int | float | complex):
                self.values[name] = repr(value)
                continue
            self.values[name] = id(value) if isinstance(value, Tensor | UntypedStorage) else type(value)
            if id(value) not in self.held:
                self.held[id(value)] = value
                waiting += ((f"{name}.{key}", part) for key, part in self._parts(value))

    def change_from(self, earlier: "PythonState") -> str | None:
        """The name of something that differs."""
        names = (name for name in self.values | earlier.values if self.values.get(name) != earlier.values.get(name))
        return next((name.removeprefix("model.").replace("_modules.", "") for name in names), None)

    def _is_users(self, module: object) -> bool:
        top, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None)
        if top in KNOWN:
            return top == "__main__"
        return (module in self.homes and top != "fla") or not (file and is_library(Path(file).parent, top))

    def _parts(self, value: Any) -> Iterator[tuple[object, object]]:
        if hasattr(type(value), "cache_info"):
            yield "misses", value.cache_info().misses
        match value:
            case Tensor():  # A graph repeats what a step does to a tensor on the card, but not to one on the CPU.
                yield "data", value.untyped_storage() if value.layout is strided else None
                yield "value", str(value.tolist()) if value.is_cpu and value.numel() <= _SMALL else None
                yield "version", value._version if value.is_cpu and not value.is_inference() else None
            case UntypedStorage():
                pass
            case Mapping():
                yield from [*value.items(), *getattr(value, "__dict__", {}).items()]
            case list() | tuple() | set() | frozenset() | deque():
                yield from [*enumerate(value), *getattr(value, "__dict__", {}).items()]
            case FunctionType():
                yield from self._function_parts(value)
            case MethodType():
                yield from {"function": value.__func__, "self": value.__self__}.items()
            case partial():
                yield from {"function": value.func, "args": value.args, "keywords": value.keywords}.items()
            case property():
                yield from enumerate((value.fget, value.fset))
            case type():
                bases = (base for base in value.__mro__ if self._is_users(base.__module__))
                yield from (item for base in reversed(list(bases)) for item in vars(base).items())
            case ModuleType():
                pass  # A function lists those of its variables that it names.
            case Iterator():  # Its position cannot be read, so it counts as changed.
                yield "position", id(self)
            case _ if "__wrapped__" in getattr(value, "__dict__", {}) or isinstance(value, staticmethod | classmethod):
                yield "function", value.__wrapped__
            case _ if isinstance(value, nn.Module | SimpleNamespace) or self._is_users(type(value).__module__):
                slots = {key: getattr(value, key, None) for key in getattr(type(value), "__slots__", ())}
                yield from (getattr(value, "__dict__", {}) | slots | {"class": type(value)}).items()
            case _:
                with suppress(Exception):  # An array or a random generator, say. A lock has no value.
                    yield "value", hash(pickle.dumps(value))

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[object, object]]:
        yield from vars(function).items()
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                yield name, cell.cell_contents
        if self._is_users(function.__globals__.get("__name__")):
            yield "defaults", (function.__defaults__, function.__kwdefaults__)
            names = sorted(_names(function.__code__))
            imported = (sys.modules[name] for name in names if name in sys.modules and self._is_users(name))
            spaces = [function.__globals__, *map(vars, imported)]
            for space in spaces:
                for name in filter(space.__contains__, names):
                    yield name if space is spaces[0] else f"{space['__name__']}.{name}", (value := space[name])
                    is_new = isinstance(value, ModuleType) and all(vars(value) is not each for each in spaces)
                    spaces += [vars(value)] if is_new and self._is_users(value.__name__) else []


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
