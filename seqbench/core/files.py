"""Files that appear whole or not at all, and folders that one command works in at a time."""

import codecs
import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from seqbench.core.errors import BadInput

LOCK_NAME = ".seqbench.lock"
PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic(path: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path, in `scratch` or beside `path`, that becomes `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = (scratch or path.parent) / f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}"
    try:
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


def read_text(path: Path) -> str:
    """A text file as editors save it: UTF-8 with or without a BOM, or UTF-16 with one, any line ends."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (see byte {error.start}): save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None


def json_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def refuse_to_replace(path: Path, overwrite: bool) -> None:
    """For a single output file that the user named."""
    if path.is_dir():
        raise BadInput(f"{path} is a folder: name a file")
    if path.exists() and not overwrite:
        raise BadInput(f"{path} exists: choose another name, or pass --overwrite")


def is_locked(folder: Path) -> bool:
    """Whether a command is working in the folder, which must exist."""
    try:
        with FileLock(folder / LOCK_NAME, timeout=0):
            return False
    except Timeout:
        return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create `folder` and hold it, waiting for any other command that does. A kill releases it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / LOCK_NAME)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            logging.getLogger("seqbench").warning("waiting for another seqbench command that is working in %s", folder)
            lock.acquire()
    except OSError as error:
        reason = "it is a file" if folder.is_file() else error.strerror
        raise BadInput(f"cannot write to the folder {folder}: {reason}") from None
    try:
        for leftover in folder.glob(f".*{PARTIAL_SUFFIX}"):
            if leftover.is_file() and Path(leftover.stem).suffix[1:].isdigit():  # as `atomic` names them
                leftover.unlink()
        yield
    finally:
        lock.release()
