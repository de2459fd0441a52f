"""The ways in which a command stops: two without a traceback, and one with the user's own."""

import traceback


class BadInput(ValueError):
    """A request that cannot be met. The message names the value, the rule and the way out. Exit code 2."""


class Forbidden(BadInput):
    """Values that are each fine but do not go together, or do not fit the machine. A sweep skips these."""


class CheckFailed(RuntimeError):
    """Data or a model that did not pass a check. Exit code 1."""


user_files: set[str] = set()
"""The user's own source files. The traceback of an error that passed through one starts there."""


def user_traceback(error: BaseException) -> str | None:
    """The traceback from the user's first frame on; None if the error did not come from their code."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename not in user_files:
        frames = frames.tb_next
    if frames is None and not (isinstance(error, SyntaxError) and error.filename in user_files):
        return None
    return "".join(traceback.format_exception(type(error), error, frames))
