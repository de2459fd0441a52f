"""Which FLA is known, and importing it where Triton is not installed."""

import builtins
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.sources import read_source, text_hash

VERSION = "0.6.2"
_KERNELS = "3c5a89cac7b44261"
"""A hash of that version's fla/ops and fla/modules. An answer would ignore an edit to a kernel."""

_INSTALL = f"pip install flash-linear-attention=={VERSION}"


@cache
def why_unknown() -> str | None:
    """Why the answers cannot stand for the installed FLA, or None if they can."""
    if not (spec := find_spec("fla")) or not spec.origin:
        return "FLA is not installed"
    root = Path(spec.origin).parent
    files = sorted([*root.glob("ops/**/*.py"), *root.glob("modules/**/*.py")], key=lambda file: file.parts)
    if text_hash(map(read_source, files))[:16] == _KERNELS:
        return None
    version = next((found.version for found in metadata.distributions(name="fla-core")), VERSION)
    which = f"those in {root} differ" if version == VERSION else f"this is FLA {version}"
    return f"seqbench can stand in only for the kernels of FLA {VERSION}, and {which}: {_INSTALL}"


def why_it_needs_a_gpu(error: BaseException) -> str | None:
    """If the error came from inside FLA's kernels."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module, file = (frame.f_globals.get(key, "") for key in ("__name__", "__file__"))
        if module.startswith(("fla.ops.", "fla.modules.")) and frame.f_code.co_filename == file:
            return why_unknown() or f"FLA's {frame.f_code.co_qualname} has no form for other devices"
    return None


class _Absent:
    """Any part of Triton, as far as defining a kernel goes. Launching one raises an error."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__name__, self.__version__ = "triton", "3.9.0"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "driver":
            raise AttributeError(name)
        return _SMALL_PARTS.get(name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def __getitem__(self, grid: Any) -> Any:
        raise RuntimeError("Triton is not installed")

    def __mro_entries__(self, bases: Any) -> tuple[type]:
        return (_Absent,)


_SMALL_PARTS = {"cdiv": lambda a, b: -(-a // b), "next_power_of_2": lambda n: 1 << (n - 1).bit_length()}


def _import(name: str, *args: Any) -> Any:
    return _Absent() if name.partition(".")[0] == "triton" else builtins.__import__(name, *args)


class _Loader(SourceFileLoader):
    """Finds and loads FLA's modules. They alone get the stand-in, as torch would take it for the real Triton."""

    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name, path) if name.startswith("fla.") else None
        if not spec or not isinstance(spec.loader, SourceFileLoader) or why_unknown():
            return None
        spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if not find_spec("triton"):
            vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import}
        if self.name not in ("fla.ops", "fla.modules", "fla.utils"):
            return super().exec_module(module)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Triton is not supported on current platform")
            return super().exec_module(module)


@contextmanager
def importable() -> Iterator[None]:
    """Inside the block, FLA can be imported without Triton, and does not warn that it has no GPU."""
    sys.meta_path.insert(0, _Loader)
    try:
        yield
    except (ModuleNotFoundError, BadInput) as error:
        if getattr(error.__context__ if isinstance(error, BadInput) else error, "name", "") in ("fla", "fla.layers"):
            raise BadInput(f"this needs flash-linear-attention, which is seqbench's `fla` extra: {_INSTALL}") from None
        raise
    finally:
        sys.meta_path.remove(_Loader)
