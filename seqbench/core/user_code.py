"""Loading a class that the user names as path/to/file.py:Class or package.module:Class."""

import importlib
import importlib.util
import inspect
import sys
from functools import partial
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from seqbench.core import sources
from seqbench.core.errors import BadInput, user_files
from seqbench.core.names import choose

if sys.version_info >= (3, 14):  # An annotation may name what only a type checker imports.
    from annotationlib import Format

    signature = partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = inspect.signature

_PREFIX = "seqbench_user_"
_folders: list[str] = []
_helpers: set[Path] = set()
"""The folders that were added to sys.path, and the files in them that a file named as FILE.py:Class imported."""
_ran: dict[str, list[Path]] = {}
"""By the name of its module, what each such file imported from its own folders when it ran."""


def names_code(text: str) -> bool:
    return ":" in text or text.strip().lower().endswith(".py")


def is_named_file(module: str) -> bool:
    """Whether it was loaded as FILE.py:Class, under a name that cannot be imported."""
    return module.rpartition(".")[2].startswith(_PREFIX)


def forget_files() -> None:
    """Have each file run again when it is next named, as what it reads at its top level may have changed."""
    _ran.clear()


def find_class(text: str, base: type, or_function: bool = False) -> tuple[str, Any, sources.Code]:
    """The class's location in full, the class, and the code that it came from. A function may stand for it."""
    place, _, name = text.strip().rpartition(":")
    if name.lower().endswith(".py"):
        raise BadInput(f"{text!r} names no class: write {text}:ClassName")
    if place.lower().endswith(".py"):
        place = str(Path(place).expanduser().resolve())
        module, code = _run_file(Path(place))
    else:
        module = _import(place)
        code = sources.module_code(module)
    classes = {k: v for k, v in vars(module).items() if isinstance(v, type) and issubclass(v, base)}
    if or_function:
        if isinstance(vars(module).get(name), base):
            raise BadInput(f"{name} is one layer, and a model needs several: name its class, or a function of width")
        for key, value in vars(module).items():  # An imported function can be named, but is not suggested.
            if not callable(value) or isinstance(value, (type, base)):
                continue
            if key == name or isinstance(value, partial) or getattr(value, "__module__", "") == module.__name__:
                classes[key] = value
    what = f"{base.__name__} class{' or function' if or_function else ''} in {Path(place).name}:"
    name = choose(name, classes, what)
    return f"{place}:{name}", classes[name], code


def _import(name: str) -> ModuleType:
    if not all(word.isidentifier() for word in name.split(".")):
        raise BadInput(f"{name!r} is not a .py file or a module: write path/to/file.py:Class or package.module:Class")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        spec = None if name in sys.modules else importlib.util.find_spec(name)
        if spec and (origin := Path(spec.origin or "")).suffix == ".py" and not sources.holds_libraries(origin.parent):
            sources.drop_stale_bytecode(sources.own_texts(origin))
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise BadInput(f"there is no module {name!r}: install it, or name its file as path/to/file.py:Class") from None


def _run_file(path: Path) -> tuple[ModuleType, sources.Code]:
    """Import the file under a name made from its content, so that an earlier import never hides an edit."""
    if not path.is_file():
        raise BadInput(f"there is no file {path}")
    texts, root = sources.own_texts(path), sources.import_root(path)
    digest = sources.text_hash([bytes(path), *texts.values()])
    name = ".".join([*path.parent.relative_to(root).parts, f"{_PREFIX}{digest[:16]}"])
    user_files.update(map(str, texts))
    _search_first(path.parent, root)
    _unload_helpers({file: text for file, text in texts.items() if file != path})
    if name not in _ran:
        sources.drop_stale_bytecode(texts)
        spec = importlib.util.spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        before, writes = sources.imported_modules(), sys.dont_write_bytecode
        sys.dont_write_bytecode = True
        try:
            exec(compile(texts[path], path, "exec", dont_inherit=True), vars(module))
        finally:
            sys.dont_write_bytecode = writes
        new = [file for key, (file, _) in sources.imported_modules().items() if key not in before]
        own = [file for file in new if file.suffix == ".py" and file.is_relative_to(root)]
        _ran[name] = [file for file in own if not sources.holds_libraries(file.parent)]
        _helpers.update(_ran[name])
    return sys.modules[name], sources.module_code(sys.modules[name], _ran[name])


def _search_first(*folders: Path) -> None:
    """Put these on sys.path before the folders of earlier files, but after the libraries, so that they hide none."""
    others = [folder for folder in sys.path if folder not in _folders]
    _folders[:] = [folder for folder in dict.fromkeys([*map(str, folders), *_folders]) if folder not in others]
    sys.path[:] = others + _folders
    importlib.invalidate_caches()


def _unload_helpers(helpers: dict[Path, bytes]) -> None:
    """Drop helper files from sys.modules: another file's may have the same names, and these may have been edited.

    Modules that the user imported stay, unless one of them is out of date.
    """
    modules = sources.imported_modules()
    theirs = {file: module for file, module in modules.values() if file in helpers and file not in _helpers}
    edited = any(sources.loaded_text(module, file) != helpers[file] for file, module in theirs.items())
    _helpers.update(file for file in helpers if edited or file not in theirs)
    for name, (file, _) in modules.items():
        if file in _helpers and not name.rpartition(".")[2].startswith((_PREFIX, "__")):
            del sys.modules[name]
