"""Loading a class that the user names as path/to/file.py:Class or package.module:Class."""

import importlib
import importlib.util
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from seqbench.core.errors import BadInput, user_files
from seqbench.core.names import choose
from seqbench.core.sources import import_root, source_files, source_hash

_PREFIX = "seqbench_user_"
_folders: set[str] = set()
"""Those that were added to sys.path. They stay last, so that a user's file never hides a library."""


def names_code(text: str) -> bool:
    return ":" in text or text.strip().lower().endswith(".py")


def find_class(text: str, base: type) -> tuple[str, Any]:
    """The class's location in full, and the class."""
    place, _, name = text.strip().rpartition(":")
    if name.lower().endswith(".py"):
        raise BadInput(f"{text!r} names no class: write {text}:ClassName")
    if place.lower().endswith(".py"):
        place = str(Path(place).expanduser().resolve())
    classes = {k: v for k, v in vars(_module(place)).items() if isinstance(v, type) and issubclass(v, base)}
    name = name if name in classes else choose(name, classes, f"{base.__name__} class in {Path(place).name}:")
    return f"{place}:{name}", classes[name]


def _module(place: str) -> ModuleType:
    if place.lower().endswith(".py"):
        return _file_module(Path(place))
    if not all(word.isidentifier() for word in place.split(".")):
        raise BadInput(
            f"{place!r} is neither a .py file nor a module: write path/to/file.py:Class or package.module:Class"
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = importlib.util.find_spec(place)
    except ModuleNotFoundError as error:
        if not f"{place}.".startswith(f"{error.name}."):
            raise
        found = None
    if found is None:
        raise BadInput(f"there is no module {place!r}: install it, or name its file as path/to/file.py:Class")
    user_files.add(str(found.origin))
    if str(found.origin).endswith(".py"):
        _drop_stale_bytecode(Path(str(found.origin)))
    return importlib.import_module(place)


def _drop_stale_bytecode(path: Path) -> None:
    """Python compares only sizes and whole seconds, so after a quick edit old code could run under the new hash."""
    for source in source_files(path):
        cached = Path(importlib.util.cache_from_source(str(source)))
        with suppress(OSError):
            if cached.stat().st_mtime_ns <= source.stat().st_mtime_ns:
                cached.unlink()


def named_file(location: str) -> Path | None:
    """The file that `location` names, which may only pass the class on from another."""
    file = getattr(_module(location.rpartition(":")[0]), "__file__", None)
    return Path(file) if file else None


def _file_module(path: Path) -> ModuleType:
    """Run the file under a name made from its content, so that an edit is never hidden by an earlier import."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    name, root = f"{_PREFIX}{source_hash([path])[:16]}", import_root(path)
    if name not in sys.modules:
        # Another file's helpers may have the same names as this one's, and this one's may have been edited.
        for key, other in list(sys.modules.items()):
            if getattr(other, "__dict__", {}).get("__file__") in user_files and not key.startswith((_PREFIX, "__")):
                del sys.modules[key]
        own = list(dict.fromkeys([str(path.parent), str(root)]))
        earlier = [folder for folder in sys.path if folder in _folders and folder not in own]
        _folders.update(folder for folder in own if folder not in sys.path)
        sys.path[:] = (
            [folder for folder in sys.path if folder not in _folders] + [f for f in own if f in _folders] + earlier
        )
        importlib.invalidate_caches()
        _drop_stale_bytecode(path)
        user_files.update(map(str, source_files(path)))
        module = sys.modules[name] = ModuleType(name)
        module.__file__, module.__package__ = str(path), ".".join(path.parent.relative_to(root).parts)
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
