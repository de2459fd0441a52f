"""The source that a model is made of, so that an edited mixer is never served an old result."""

import ast
import hashlib
import inspect
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

_OURS = ("seqbench", "seqbench_baselines", "seqbench_generators")


def import_root(path: Path) -> Path:
    """The file's folder or, if that is a package, the folder that holds the outermost one."""
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def source_files(path: Path) -> list[Path]:
    """`path`, and every file of its own folder or package that importing it runs, however indirectly.

    seqbench is no part of a user's source, even where their file lies beside it in a clone.
    """
    root = import_root(path)
    packages = path.relative_to(root).parts[:-1]
    foreign = [name for name in _OURS if name not in packages[:1]]
    files = [path]
    for file in files:
        wanted = [(base, dotted) for base, dotted in _imports(file, {root, path.parent}) if dotted[0] not in foreign]
        for base, dotted in [*wanted, (root, list(packages))]:
            for depth in range(1, len(dotted) + 1):
                stem = base.joinpath(*dotted[:depth])
                found = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                files += [each for each in found if each not in files and each.is_file()]
    return files


def _imports(file: Path, roots: set[Path]) -> Iterator[tuple[Path, list[str]]]:
    for level, dotted in _imported_names(file.read_bytes()):
        for base in file.parents[level - 1 : level] if level else sorted(roots):
            yield base, dotted


@lru_cache(maxsize=256)
def _imported_names(source: bytes) -> list[tuple[int, list[str]]]:
    """Each with the number of dots before it."""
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


def source_hash(paths: Iterable[Path]) -> str:
    """The SHA-256 of those files and what they import. Line ends do not count."""
    digest = hashlib.sha256()
    for file in dict.fromkeys(file for path in dict.fromkeys(paths) for file in source_files(path)):
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return digest.hexdigest()


def class_file(kind: type) -> Path | None:
    file = getattr(inspect.getmodule(kind), "__file__", None)
    return Path(file) if file and Path(file).is_file() else None


def hash_or_unique(files: Sequence[Path | None]) -> str:
    """Where there is no file, as in a notebook, the hash matches no earlier one."""
    return f"unknown-{uuid.uuid4().hex}" if None in files else source_hash(filter(None, files))
