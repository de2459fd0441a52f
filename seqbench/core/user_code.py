"""Loading a class that the user names as path/to/file.py:Class or package.module:Class."""

import importlib
import importlib.util
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.imports import Loader, imported_files, run_by, text_as_loaded
from seqbench.core.names import choose
from seqbench.core.sources import Code, import_root, module_code, own_texts, text_hash

_PREFIX = "seqbench_user_"
_folders: list[str] = []
_helpers: set[str] = set()
"""The folders that were added to sys.path, and the files in them that a file named as FILE.py:Class imported."""


def names_code(text: str) -> bool:
    return ":" in text or text.strip().lower().endswith(".py")


def is_named_file(module: str) -> bool:
    """Whether it was loaded as FILE.py:Class, under a name that cannot be imported."""
    return module.rpartition(".")[2].startswith(_PREFIX)


def find_class(text: str, base: type, or_function: bool = False) -> tuple[str, Any, Code]:
    """The class's location in full, the class, and the code that it came from. A function may stand for it."""
    place, _, name = text.strip().rpartition(":")
    if name.lower().endswith(".py"):
        raise BadInput(f"{text!r} names no class: write {text}:ClassName")
    if place.lower().endswith(".py"):
        place = str(Path(place).expanduser().resolve())
    module = _run_file(Path(place)) if place.lower().endswith(".py") else _import(place)
    classes = {k: v for k, v in vars(module).items() if isinstance(v, type) and issubclass(v, base)}
    if or_function:
        if isinstance(vars(module).get(name), base):
            raise BadInput(
                f"{name} is one layer, and a model needs several: name its class, or a function of the width"
            )
        functions = {k: v for k, v in vars(module).items() if callable(v) and not isinstance(v, (type, base))}
        for key, function in functions.items():  # Imported ones can be named, but are not suggested.
            if key == name or isinstance(function, partial) or getattr(function, "__module__", "") == module.__name__:
                classes[key] = function
    what = f"{base.__name__} class{' or function' if or_function else ''} in {Path(place).name}:"
    name = name if name in classes else choose(name, classes, what)
    return f"{place}:{name}", classes[name], module_code(module)


def _import(name: str) -> ModuleType:
    if not all(word.isidentifier() for word in name.split(".")):
        raise BadInput(f"{name!r} is not a .py file or a module: write path/to/file.py:Class or package.module:Class")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise BadInput(f"there is no module {name!r}: install it, or name its file as path/to/file.py:Class") from None


def _run_file(path: Path) -> ModuleType:
    """Import the file under a name made from its content, so that an earlier import never hides an edit."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    texts, root = own_texts(path), import_root(path)
    digest = text_hash([bytes(path), *texts.values()])
    name = ".".join([*path.parent.relative_to(root).parts, f"{_PREFIX}{digest[:16]}"])
    _search_first(path.parent, root)
    _unload_helpers(texts, path)
    if name not in sys.modules:
        loader = Loader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        _helpers.update(str(file) for file in run_by(module)[1:] if file.is_relative_to(root))
    return sys.modules[name]


def _search_first(*folders: Path) -> None:
    """Put these on sys.path before the folders of earlier files, but after the libraries, so that they hide none."""
    others = [folder for folder in sys.path if folder not in _folders]
    _folders[:] = [folder for folder in dict.fromkeys([*map(str, folders), *_folders]) if folder not in others]
    sys.path[:] = others + _folders
    importlib.invalidate_caches()


def _unload_helpers(texts: dict[Path, bytes], main: Path) -> None:
    """Drop helper files from sys.modules: another file's may have the same names, and `main`'s may have been edited.

    Modules that the user imported stay, unless one of them is out of date.
    """
    helpers, modules = {str(file): text for file, text in texts.items() if file != main}, imported_files()
    theirs = {file: sys.modules[name] for name, file in modules.items() if file in helpers and file not in _helpers}
    edited = any(text_as_loaded(Path(file), module) != helpers[file] for file, module in theirs.items())
    _helpers.update(file for file in helpers if edited or file not in theirs)
    for name, file in modules.items():
        if file in _helpers and not name.rpartition(".")[2].startswith((_PREFIX, "__")):
            del sys.modules[name]
