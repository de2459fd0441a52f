"""The baselines' entries, which ship in the package so that a user can compare and rerun without the repository."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.records.entry import SUBMISSION_NAME, SUBMISSIONS, TASKS, Entry, Submission, TaskRuns
from seqbench.records.stored import read_stored

_IN_A_WHEEL = Path(__file__).with_name("entries")  # pyproject.toml has the build put the board's submissions here.
FOLDER = _IN_A_WHEEL if _IN_A_WHEEL.is_dir() else Path(__file__).parents[2] / "leaderboard" / SUBMISSIONS


def shipped_entries(suite: str) -> dict[str, Entry]:
    """By name. They are read once and shared, so copy an entry before changing it."""
    return dict(_baselines_in(FOLDER / suite))


@cache
def _baselines_in(home: Path) -> dict[str, Entry]:
    found = {}
    for folder in sorted(home.glob("*")):
        with suppress(BadInput):  # A clone may hold an unsound entry. It is for `validate` to say what is wrong.
            submission = read_stored(Submission, folder / SUBMISSION_NAME)
            if _is_baseline(submission) and submission.name == folder.name:
                tasks = {key: read_stored(TaskRuns, folder / TASKS / f"{key}.json") for key in submission.tasks}
                found[submission.name] = Entry(folder, submission, tasks, [])
    return found


def _is_baseline(submission: Submission) -> bool:
    model = submission.model
    named = submission.name == baseline_name([mixer.name for mixer in model.mixers], model.options)
    is_flas = bool(model.fla_layer) and submission.name.startswith("fla-") and not model.options
    return (is_flas or (named and not model.files)) and submission.score is not None


def baseline_name(mixers: Iterable[str], options: Mapping[str, object]) -> str | None:
    """The mixers, and any switches that are turned on: deltanet-negative, or gla+attention. None for other options."""
    return "-".join(["+".join(mixers), *options]) if all(value is True for value in options.values()) else None
