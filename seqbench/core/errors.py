"""Errors. BadInput and CheckFailed print no traceback, and an error in the user's code prints only their frames."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager


class BadInput(ValueError):
    """A request that cannot be met. The message names the value, the rule and the way out. Exit code 2."""


class Forbidden(BadInput):
    """Values that are each fine but do not go together, or do not fit the machine. A sweep skips these."""


class CheckFailed(RuntimeError):
    """Data or a model that did not pass a check. Exit code 1."""


class Leak(CheckFailed):
    """A model that sees the future."""


user_files: set[str] = set()
"""The user's own source files. The traceback of an error that passed through one starts there."""


@contextmanager
def optional(loss: str) -> Iterator[None]:
    """Turn any error in the block but a Leak into a warning. `loss` says what the run then goes without."""
    try:
        yield
    except Leak:
        raise
    except (Exception, SystemExit) as error:
        logging.getLogger("seqbench").warning("warning: %s: %.200r", loss, error)


def explain_error(error: BaseException) -> str | None:
    """The traceback from the user's first frame on, or one line for a failure of the system. None for our own bugs."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename not in user_files:
        frames = frames.tb_next
    if frames or (isinstance(error, SyntaxError) and error.filename in user_files):
        return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    if isinstance(error, OSError):
        place = f"{error.filename}: " if error.filename else ""
        return f"error: {place}{error.strerror or error}. Put that right and repeat the command, which resumes."
    return None
