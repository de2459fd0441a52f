"""What a user's class is made of: their own files as they were loaded, and installed libraries by their versions."""

import ast
import hashlib
import importlib.util
import inspect
import sys
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from seqbench.core.errors import user_files
from seqbench.core.imports import (
    OURS,
    holds_libraries,
    imported_file,
    imported_files,
    read_source,
    run_by,
    text_as_loaded,
)
from seqbench.core.pickled import fingerprint

OTHER_FILES = "other files"
_SHARED = ("torch", "numpy")  # The baselines use these too. Their versions are a run's provenance.


class Code(NamedTuple):
    texts: dict[Path, bytes]
    """The file, and those of its folder or package that it imports. A submission holds these."""
    libraries: dict[str, str]
    """The version of each library that those files import, and a hash for any other code that they use."""


def text_hash(texts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(texts)).hexdigest()


def source_hash(parts: Iterable[dict[Path, bytes]]) -> str:
    """A file that several parts of a model share counts once."""
    return text_hash({file: text for texts in parts for file, text in texts.items()}.values())


def import_root(path: Path) -> Path:
    """The file's folder or, if that is a package, the folder that holds the outermost one."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def own_texts(
    path: Path,
    read: Callable[[Path], bytes] = read_source,
    other_folders: Callable[[str], list[Path]] = lambda _: [],
) -> dict[Path, bytes]:
    """`path`, and each file of its folder or package that an import statement leads to. Nothing is run."""
    root, files = import_root(path), [path]
    for file in files:
        wanted = []
        for level, dotted in _imports(read(file)):
            if level:
                wanted += [(base, dotted) for base in file.parents[level - 1 : level]]
            elif dotted[0] not in OURS:
                wanted += [(base, dotted) for base in (*sorted({root, path.parent}), *other_folders(dotted[0]))]
        for base, dotted in [*wanted, (root, list(path.relative_to(root).parts[:-1]))]:
            if not dotted or is_library(base, dotted[0]):
                continue
            for depth in range(1, len(dotted) + 1):
                stem = base.joinpath(*dotted[:depth])
                found = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                files += [each for each in found if each not in files and each.is_file()]
    return {file: read(file) for file in files}


@lru_cache(maxsize=256)
def _imports(source: bytes) -> list[tuple[int, list[str]]]:
    """Each imported name, with the number of dots before it."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return []  # Running the file will show the error better.
    return [
        (getattr(node, "level", 0), ".".join(filter(None, [getattr(node, "module", None), alias.name])).split("."))
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]


def module_code(module: ModuleType | None) -> Code:
    """The module's files and libraries. Text that cannot be known gets a random stand-in, which makes a new run."""
    if module is None or not (path := Path(getattr(module, "__file__", None) or "")).is_file():
        return Code({Path(): uuid.uuid4().bytes}, {})
    user_files.add(str(path))
    top = module.__name__.partition(".")[0]
    if top in OURS or is_library(path.parent, top):
        return Code({Path(module.__name__): module.__name__.encode()}, _versions(top))
    libraries: dict[str, str] = {}

    @cache
    def read(file: Path) -> bytes:
        if (text := text_as_loaded(file, module)) is None:
            advice = "restart Python, or name the class as 'FILE.py:Class'"
            warnings.warn(
                f"{file} may have changed since it was imported, so this is a new run: {advice}", stacklevel=2
            )
        return uuid.uuid4().bytes if text is None else text

    def other_folders(name: str) -> list[Path]:
        folders = [] if name in sys.stdlib_module_names or name in _SHARED else _folders_with(name)
        if any(is_library(folder, name) for folder in folders):
            libraries.update(_versions(name))
        return folders

    texts = own_texts(path, read)
    by_name = [file for file in run_by(module) if file.is_relative_to(import_root(path))]
    others = [file for file in dict.fromkeys([*own_texts(path, read, other_folders), *by_name]) if file not in texts]
    user_files.update(map(str, [*texts, *others]))
    return Code(texts, libraries | ({OTHER_FILES: text_hash(map(read, others))[:16]} if others else {}))


def builder_code(builder: Any) -> Code:
    """The code of a class or a function that was passed from Python.

    If a script or another function made it, the variables that it reads count too. So do a partial's arguments.
    """
    if isinstance(builder, partial):
        texts, libraries = builder_code(builder.func)
        return Code(texts, libraries | {"partial": _variables_hash(builder)})
    module, name = sys.modules.get(builder.__module__), getattr(builder, "__qualname__", None)
    if name is None:  # An object that can be called.
        texts, libraries = builder_code(type(builder))
        return Code(texts, libraries | {"object": text_hash([str(_describe(vars(builder), [])).encode()])[:16]})
    if is_importable(builder):
        return module_code(module)
    if not getattr(module, "__file__", None):
        with suppress(Exception):  # What cannot be pickled matches no earlier run.
            return _notebook_code(builder)
    reloaded = builder.__module__ != "__main__" and callable(getattr(module, name, None))
    texts, libraries = module_code(None if reloaded else module)
    return Code(texts, libraries | {name: _variables_hash(builder)})


def is_importable(builder: Any) -> bool:
    """Whether another process finds it by its module and its name."""
    module, name = getattr(builder, "__module__", ""), getattr(builder, "__qualname__", "")
    found = sys.modules.get(module)
    return module != "__main__" and hasattr(found, "__file__") and getattr(found, name, None) is builder


def _notebook_code(builder: Any) -> Code:
    digest, modules = fingerprint(builder)
    shared = (*_SHARED, *OURS, *sys.stdlib_module_names, "cloudpickle")
    codes = [module_code(module) for module in modules if module.__name__.partition(".")[0] not in shared]
    libraries = {name: version for code in codes for name, version in code.libraries.items()}
    return Code({Path(): digest + text_hash(repr(code).encode() for code in codes).encode()}, libraries)


def users_texts() -> dict[str, bytes | None]:
    """By file, each of the user's imported modules as it ran. What torch.compile writes to its cache is not theirs."""
    files = {name: file for name, file in imported_files().items() if file and file.endswith(".py")}
    own = (name for name in files if name.partition(".")[0] not in (*OURS, *_SHARED, "__main__", "__mp_main__"))
    kept = (name for name in own if not holds_libraries(Path(files[name]).parent) and _is_users(name))
    return {files[n]: text_as_loaded(Path(files[n]), sys.modules[n]) for n in kept if Path(files[n]).is_file()}


@cache
def _variables_hash(kind: Any) -> str:
    """A hash of the variables that `kind` reads. It is taken once, as the class's methods may later change them."""
    return text_hash([str(_describe(kind, [])).encode()])[:16]


def _describe(value: Any, within: list[int]) -> object:
    """A description of `value` that is equal in two processes exactly when the values are."""
    if id(value) in within:
        return None
    describe = partial(_describe, within=[*within, id(value)])
    if isinstance(value, type) or inspect.isfunction(value):
        top, module = str(value.__module__).partition(".")[0], sys.modules.get(value.__module__)
        if top in (*_SHARED, *sys.stdlib_module_names) and top != "__main__":
            return value.__module__, value.__qualname__
        code = module_code(module)
        imported = top != "__main__" and getattr(module, value.__qualname__, None) is value
        return value.__qualname__, source_hash([code.texts]), code.libraries, imported or describe(_parts(value))
    if isinstance(value, ModuleType):
        return value.__name__
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    if isinstance(value, dict | list | tuple | set):
        items = [str(describe(item)) for item in (value.items() if isinstance(value, dict) else value)]
        return sorted(items) if isinstance(value, set) else items
    if hasattr(value, "tolist"):
        return value.tolist()
    if " at 0x" not in (text := repr(value)):
        return text
    # A library's object, such as a logger, differs from process to process in ways that do not matter.
    own = _is_users(type(value).__module__)
    return describe([type(value), getattr(value, "__dict__" if own else "__name__", None)])


def _is_users(module: str) -> bool:
    file, top = imported_file(module), module.partition(".")[0]
    return top == "__main__" or bool(file and top not in sys.stdlib_module_names and not is_library(Path(file), top))


def _parts(value: Any) -> list[Any]:
    """What a class or a function was made from, beyond the text of its file."""
    if isinstance(value, type):
        own = {key: item for key, item in vars(value).items() if inspect.isfunction(item) or not key.startswith("_")}
        return [value.__bases__, own]
    try:
        read = inspect.getclosurevars(value)
    except ValueError:  # A variable has no value yet.
        return [uuid.uuid4()]
    # Lambdas share a name, and may share a line.
    return [list(value.__code__.co_positions()), value.__defaults__, value.__kwdefaults__, read.nonlocals, read.globals]


def _folders_with(name: str) -> list[Path]:
    """Where Python finds that top-level module."""
    with suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(name):
            return [Path(place).parent for place in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


_distributions = cache(metadata.packages_distributions)


def is_library(folder: Path, name: str) -> bool:
    return holds_libraries(folder) and name in _distributions()


@cache
def _versions(name: str) -> dict[str, str]:
    """What was installed from a folder or a repository keeps its version through edits, so it gets a hash as well."""
    versions = {}
    for found in map(metadata.distribution, _distributions().get(name, ())):
        hashes = sorted(file.hash.value.encode() for file in found.files or () if file.hash and file.suffix == ".py")
        versions[found.name] = found.version + (
            f" {text_hash(hashes)[:8]}" if found.read_text("direct_url.json") else ""
        )
    return versions
