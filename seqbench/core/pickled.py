"""Code that has no file to be loaded from, as in a notebook: what it is made of, and a way to send it to a worker.

These pickles go only from a process to the workers that it starts. No result holds one.
"""

import dis
import hashlib
import io
import pickle
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

_CLASS_TAG = re.compile(r"[0-9a-f]{12}4[0-9a-f]{3}[89ab][0-9a-f]{15}")  # cloudpickle gives each class a random UUID.


def _without_positions(value: Any) -> object:
    """A function's code, without its notebook cell's name and its line numbers."""
    if isinstance(value, CodeType):
        names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
        arguments = value.co_argcount, value.co_posonlyargcount, value.co_kwonlyargcount, value.co_flags
        return value.co_code, value.co_exceptiontable, names, arguments, [*map(_without_positions, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _imported_by(code: CodeType) -> Iterator[str]:
    module = ""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME":
            yield (module := step.argval)
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"
    for inner in (each for each in code.co_consts if isinstance(each, CodeType)):
        yield from _imported_by(inner)


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Never pickle an object of `__main__` by name, as that module is neither sent to workers nor hashed."""
        if not isinstance(value, type | FunctionType) and getattr(value, "__module__", None) == "__main__":
            if hasattr(value, "cache_parameters"):
                return _cached, (value.__wrapped__, value.cache_parameters())
            if callable(value) and type(value) not in self.dispatch_table and isinstance(value.__reduce_ex__(4), str):
                raise pickle.PicklingError(f"{value!r} is pickled only by its name")
        return super().reducer_override(value)


def by_value(value: object) -> bytes:
    _ByValue(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _ForHashing(_ByValue):
    """Writes the same bytes for the same code in every process. They cannot be unpickled."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def persistent_id(self, value: Any) -> bytes | None:
        if isinstance(value, type | FunctionType | ModuleType):
            self.modules.add(value.__name__ if isinstance(value, ModuleType) else value.__module__)
        if isinstance(value, CodeType):
            for name in _imported_by(value):
                with suppress(Exception):  # It is no module, or the user's own call will raise this.
                    self.modules.add(import_module(name).__name__)
            return repr(_without_positions(value)).encode()
        if type(value) in (set, frozenset) and all(isinstance(item, str | int | float) for item in value):
            return repr(sorted(map(repr, value))).encode()  # Their order differs from one process to the next.
        if type(value) is str:  # Spelt out each time, as equal strings may or may not be one object.
            return b"" if _CLASS_TAG.fullmatch(value) else repr(value).encode()
        return None


def fingerprint(value: object) -> tuple[bytes, list[ModuleType]]:
    """A hash of the code and of every variable that it reads, and the modules that it refers to by name."""
    pickler = _ForHashing(file := io.BytesIO())
    pickler.dump(value)
    modules = [sys.modules[name] for name in sorted(pickler.modules & sys.modules.keys())]
    return hashlib.sha256(file.getvalue()).digest(), [m for m in modules if getattr(m, "__file__", None)]
