"""The text that each of the user's modules ran from, which its file may no longer hold.

From `import seqbench` on, a module that is not installed is compiled from its source, and that text is noted. Cached
bytecode is neither read nor written, as Python judges it by size and whole seconds and can miss a quick edit.
"""

import os
import sys
import time
from contextlib import suppress
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from seqbench.core.errors import BadInput, user_files

OURS = ("seqbench", "seqbench_baselines", "seqbench_generators")

_history: list[tuple[Path, bytes]] = []
_first_process = os.getpid()  # A forked process inherits the modules that this one imported.


def read_source(path: Path) -> bytes:
    """The file's bytes, with CRLF turned into LF so that line ends change no hash."""
    text = path.read_bytes().replace(b"\r\n", b"\n")
    with suppress(SyntaxError, UnicodeDecodeError):
        if "\0" not in decode_source(text):
            return text
    raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8")


@cache
def holds_libraries(folder: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(folder.parts):
        return True
    return any(any(home.glob("*.dist-info")) for home in map(Path, sys.path) if folder.is_relative_to(home.absolute()))


class Loader(SourceFileLoader):
    start = end = 0
    """The slice of `_history` that was added while this module ran."""

    def get_code(self, fullname: str) -> CodeType:
        user_files.add(self.path)
        text = read_source(Path(self.path))
        _history.append((Path(self.path), text))
        return compile(text, self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        self.start = len(_history)
        super().exec_module(module)
        self.end = len(_history)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (top := name.partition(".")[0]) in sys.stdlib_module_names or top in OURS:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec and type(spec.loader) is SourceFileLoader and not holds_libraries(Path(spec.loader.path).parent):
            spec.loader = Loader(name, spec.loader.path)
        return spec


def watch() -> None:
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _Finder)


def imported_file(name: str) -> str | None:
    """It is read from `__dict__`, as asking a lazy module for an attribute loads it."""
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__")


def imported_files() -> dict[str, str | None]:
    return {name: imported_file(name) for name in list(sys.modules)}


def run_by(module: ModuleType) -> list[Path]:
    """The files that importing `module` ran, however it named them."""
    loader = module.__loader__
    return [path for path, _ in _history[loader.start : loader.end]] if isinstance(loader, Loader) else []


def text_as_loaded(path: Path, module: ModuleType) -> bytes | None:
    """The text of `path` that `module` ran or will run. None if it may have changed since an import before `watch`."""
    loader = module.__loader__
    start, end = (loader.start, loader.end) if isinstance(loader, Loader) else (0, 0)
    ran = path in dict(_history[start:end]) or str(path) == imported_file(module.__name__)
    if not ran and str(path) not in imported_files().values():
        return read_source(path)
    for seen, text in (*reversed(_history[:end]), *reversed(_history[end:])):
        if seen == path:
            return text
    if path.stat().st_ctime > _process_start_time():
        return None
    _history.append((path, read_source(path)))
    return _history[-1][1]


def _process_start_time() -> float:
    """When Python began to run, give or take a clock tick. On Linux, psutil's answer can be a second early."""
    import psutil

    started: float = psutil.Process(_first_process).create_time()
    if sys.platform == "linux":
        started += time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) - psutil.boot_time()
    return started + 0.01
