"""Standard output holds a command's results, and nothing that a user's code or a library prints."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

_results: list[object] = []


def emit(text: object) -> None:
    """Print this when the command ends."""
    _results.append(text)


@contextmanager
def results_only() -> Iterator[None]:
    """Around a command. It moves the file descriptor too, which compiled code and child processes write to."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        while _results:
            print(_results.pop(0), flush=True)
