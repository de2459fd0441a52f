"""What a user's module is made of: a hash of their own files' code, and installed libraries by their versions."""

import ast
import hashlib
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, lru_cache
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import cache_from_source, decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from seqbench.core.errors import BadInput, user_files

OURS = ("seqbench", "seqbench_baselines", "seqbench_generators")
SHARED = ("torch", "numpy")  # The baselines use these too. Their versions are a run's provenance.
KNOWN = frozenset([*OURS, *SHARED, *sys.stdlib_module_names])
OTHER_FILES = "other files"
DECLARATION = "state_size"

_first_seen: dict[int, tuple[ModuleSpec, bytes | None]] = {}
"""The text of each imported module, by the id of its spec, which a reload replaces."""


class Code(NamedTuple):
    digest: str
    libraries: dict[str, str]
    """The version of each library that it imports, and a hash for any other code that it uses."""
    texts: dict[Path, bytes]
    """The file, and those of its folder or package that it imports. A submission holds these."""


def read_source(path: Path) -> bytes:
    """The file's bytes, with CRLF turned into LF so that line ends change no hash."""
    text = path.read_bytes().replace(b"\r\n", b"\n")
    with suppress(SyntaxError, UnicodeDecodeError):
        if "\0" not in decode_source(text):
            return text
    raise BadInput(f"{path} is not UTF-8 text: save it as UTF-8")


def text_hash(texts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(texts)).hexdigest()


def code_hash(texts: Iterable[bytes]) -> str:
    """The same whatever the files' comments, docstrings, layout and declared state, and on every version of Python."""
    return text_hash(_parsed(text)[0] for text in texts)


def joint_hash(digests: Iterable[str]) -> str:
    """Of a model, from its parts'."""
    first, *others = dict.fromkeys(digests)
    return text_hash(each.encode() for each in (first, *others)) if others else first


@lru_cache(maxsize=256)
def _parsed(source: bytes) -> tuple[bytes, list[tuple[int, list[str]]]]:
    """The code, and each imported name with the number of dots before it."""
    try:
        tree = ast.parse(source)
        code = ascii(_code(tree)).encode()
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return source, []  # Running the file will show the error better.
    imports = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imports += [(0, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            imports += [(node.level, [*package, alias.name]) for alias in node.names]
    return code, imports


def _code(node: Any) -> object:
    """Empty fields are left out, as each Python adds some."""
    if isinstance(node, ast.AST):
        return type(node).__name__, [(k, _code(v)) for k, v in ast.iter_fields(node) if v not in (None, [])]
    return [_code(item) for item in node if not _only_describes(item)] if isinstance(node, list) else node


def _only_describes(node: object) -> bool:
    match node:
        case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
            return DECLARATION in (getattr(target, "id", None), getattr(target, "attr", None))
        case ast.FunctionDef(name=name):
            return name == DECLARATION
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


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
        for level, dotted in _parsed(read(file))[1]:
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


_cached_path = cache(Path)  # Thousands of modules are listed, several times for each class that is named.


def imported_modules() -> dict[str, tuple[Path, ModuleType]]:
    """By name, with their files. Those are read from `__dict__`, as asking a lazy module for an attribute loads it."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if file and name.partition(".")[0] not in KNOWN:
            found[name] = _cached_path(file), module
    return found


def _has_stale_bytecode(path: Path) -> bool:
    """Whether the file has been saved since its cached bytecode was."""
    with suppress(OSError):
        return Path(cache_from_source(path)).stat().st_mtime < path.stat().st_mtime < time.time()
    return False


def drop_stale_bytecode(files: Iterable[Path]) -> None:
    """Python judges bytecode by size and whole seconds, and so would run it after a quick edit."""
    for file in filter(_has_stale_bytecode, files):
        with suppress(OSError):
            Path(cache_from_source(file)).unlink()


def loaded_text(module: ModuleType, path: Path) -> bytes | None:
    """Its text when seqbench first saw it, or None if its bytecode shows an edit between its import and then."""
    if not (spec := module.__spec__):
        return read_source(path)
    if id(spec) not in _first_seen:
        edited = not sys.dont_write_bytecode and _has_stale_bytecode(path)
        _first_seen[id(spec)] = spec, None if edited else read_source(path)
    return _first_seen[id(spec)][1]


def module_code(module: ModuleType, also_ran: Iterable[Path] = ()) -> Code:
    """Text that cannot be known gets a random stand-in, which makes a new run."""
    path, top = Path(module.__file__ or ""), module.__name__.partition(".")[0]
    user_files.add(str(path))
    if top in OURS or is_library(path.parent, top):
        name = module.__name__.encode()
        return Code(text_hash([name]), _versions(top), {Path(module.__name__): name})
    libraries: dict[str, str] = {}
    modules = dict(imported_modules().values()) | {path: module}

    @cache
    def read(file: Path) -> bytes:
        text = loaded_text(modules[file], file) if file in modules else read_source(file)
        if text is not None:
            return text
        advice = "restart Python, or name the class as 'FILE.py:Class'"
        warnings.warn(f"{file} has changed since it was imported, so this is a new run: {advice}", stacklevel=2)
        return f"unknown = {uuid.uuid4().int}".encode()

    def other_folders(name: str) -> list[Path]:
        folders = [] if name in sys.stdlib_module_names or name in SHARED else _folders_with(name)
        if any(is_library(folder, name) for folder in folders):
            libraries.update(_versions(name))
        return folders

    texts = own_texts(path, read)
    others = [file for file in dict.fromkeys([*own_texts(path, read, other_folders), *also_ran]) if file not in texts]
    user_files.update(map(str, [*texts, *others]))
    if others:
        libraries[OTHER_FILES] = code_hash(map(read, others))[:16]
    return Code(code_hash(texts.values()), libraries, texts)


def _folders_with(name: str) -> list[Path]:
    """Where Python finds that top-level module."""
    with suppress(ImportError, ValueError):
        if spec := find_spec(name):
            return [Path(place).parent for place in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


_distributions = cache(metadata.packages_distributions)


@cache
def holds_libraries(folder: Path) -> bool:
    if {"site-packages", "dist-packages"} & set(folder.parts):
        return True
    return any(any(home.glob("*.dist-info")) for home in map(Path, sys.path) if folder.is_relative_to(home.absolute()))


def is_library(folder: Path, name: str) -> bool:
    return holds_libraries(folder) and name in _distributions()


@cache
def _versions(name: str) -> dict[str, str]:
    """What was installed from a folder or a repository keeps its version through edits, so it gets a hash as well."""
    versions = {}
    for found in map(metadata.distribution, _distributions().get(name, ())):
        hashes = sorted(file.hash.value.encode() for file in found.files or () if file.hash and file.suffix == ".py")
        suffix = f" {text_hash(hashes)[:8]}" if found.read_text("direct_url.json") else ""
        versions[found.name] = found.version + suffix
    return versions
