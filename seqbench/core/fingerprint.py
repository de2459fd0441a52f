"""The code of a class or a function that was passed from Python, which need not have a file of its own."""

import dis
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from seqbench.core.errors import user_files
from seqbench.core.sources import DECLARATION, KNOWN, Code, is_library, module_code, text_hash


def has_file(builder: Any) -> bool:
    """Whether its module's file, and its name there, say all that it is."""
    module, name = getattr(builder, "__module__", ""), getattr(builder, "__qualname__", "")
    found = sys.modules.get(module)
    return module != "__main__" and hasattr(found, "__file__") and getattr(found, name, None) is builder


def builder_code(builder: Any) -> Code:
    """One from a notebook, a script or another function counts by its instructions and the values that they read."""
    if has_file(builder):
        return module_code(sys.modules[builder.__module__])
    walk = _Walk()
    text = repr(walk.describe(builder))
    codes = [module_code(sys.modules[name]) for name in sorted(walk.modules)]
    libraries = {name: version for code in codes for name, version in code.libraries.items()}
    return Code(text_hash(each.encode() for each in (text, *(code.digest for code in codes))), libraries, {})


def _instructions(code: CodeType) -> Iterator[tuple[str, Any]]:
    """With those of inner functions, and without line numbers or a docstring."""
    yield "arguments", (code.co_varnames, code.co_argcount, code.co_kwonlyargcount)
    steps = [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]
    for step, then in pairwise([*steps, steps[0]]):
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
        elif then.argval != "__firstlineno__":  # From Python 3.13, a class's body stores its line.
            yield step.opname, step.argval


class _Walk:
    """Describes a value alike in every process, and notes the modules that it refers to by name."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.seen: dict[int, tuple[int, object]] = {}

    def describe(self, value: Any) -> object:
        if value is None or isinstance(value, str | bytes | int | float | complex):
            return repr(value)
        if isinstance(value, tuple | set | frozenset):
            items = [repr(self.describe(item)) for item in value]
            return items if isinstance(value, tuple) else sorted(items)
        if id(value) in self.seen:
            return self.seen[id(value)][0]
        self.seen[id(value)] = len(self.seen), value
        if isinstance(value, ModuleType):
            return self.refer_to(value.__name__)
        if isinstance(value, type | FunctionType) and (has_file(value) or not self.is_own(value.__module__)):
            return self.refer_to(value.__module__), value.__qualname__
        return self.describe(self.parts(value))

    def refer_to(self, module: str) -> str:
        has_source = getattr(sys.modules.get(module), "__file__", None) and module != "__main__"
        if has_source and str(module).partition(".")[0] not in KNOWN:
            self.modules.add(module)
        return module

    def is_own(self, module: str | None) -> bool:
        """A class that `type(...)` made may say that it is from `abc`."""
        top, file = str(module).partition(".")[0], getattr(sys.modules.get(str(module)), "__file__", None)
        return top in ("__main__", "abc") or not (top in KNOWN or (file and is_library(Path(file).parent, top)))

    def parts(self, value: Any) -> object:
        match value:
            case list() | dict():
                return tuple(value.items() if isinstance(value, dict) else value)
            case type():
                own = ((k, v) for k, v in vars(value).items() if k != DECLARATION)
                kept = ((k, v) for k, v in own if isinstance(v, FunctionType) or not k.startswith(("__", "_abc_")))
                return value.__name__, value.__bases__, *kept
            case FunctionType():
                return self.function_parts(value)
            case partial():
                return value.func, value.args, value.keywords
            case property():
                return value.fget, value.fset
            case MethodType():
                return value.__func__, value.__self__
        if hasattr(value, "__wrapped__"):
            return value.__wrapped__
        if hasattr(value, "tolist"):
            return text_hash([repr(value.tolist()).encode()])
        if self.is_own(type(value).__module__) and hasattr(value, "__dict__"):
            return type(value), vars(value)
        # A library's object, such as a lock, may differ from process to process in ways that do not matter.
        return text if " at 0x" not in (text := repr(value)) else (type(value), getattr(value, "__name__", None))

    def function_parts(self, function: FunctionType) -> object:
        user_files.add(function.__code__.co_filename)
        self.refer_to(function.__module__)
        steps, read, imported = tuple(_instructions(function.__code__)), [], ""
        # A counter or a log that the function itself keeps is no setting.
        written = {name for (op, name), (_, then) in pairwise(steps) if op == "STORE_GLOBAL" or then == "append"}
        for operation, name in steps:
            if operation in ("LOAD_GLOBAL", "LOAD_NAME") and name in function.__globals__.keys() - written:
                read.append(function.__globals__[name])
            elif operation in ("IMPORT_NAME", "IMPORT_FROM"):
                imported = name if operation == "IMPORT_NAME" else imported
                with suppress(Exception):  # It is no module, or the user's own call will raise this.
                    read.append(import_module(name if operation == "IMPORT_NAME" else f"{imported}.{name}"))
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                read.append(cell.cell_contents)
        return steps, function.__defaults__, function.__kwdefaults__, *read
