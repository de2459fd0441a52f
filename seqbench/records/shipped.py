"""The baselines' entries, which ship in the package so that a user can compare and rerun without the repository."""

import json
from collections.abc import Iterable
from pathlib import Path

from seqbench.core.files import read_text
from seqbench.records.entry import SUBMISSIONS, Entry, Submission, TaskRuns

FOLDER = Path(__file__).with_name("entries")
"""Holds SUITE/NAME.json, which `python -m seqbench.leaderboard.refresh` copies from the board."""


def shipped_entries(suite: str) -> dict[str, Entry]:
    found = {}
    for path in sorted((FOLDER / suite).glob("*.json"), key=lambda path: path.stem):
        stored = json.loads(read_text(path))
        submission = Submission.model_validate(stored["submission"])
        tasks = {key: TaskRuns.model_validate(record) for key, record in stored["tasks"].items()}
        found[submission.name] = Entry(Path(SUBMISSIONS, suite, submission.name), submission, tasks, [])
    return found


def _is_baseline(entry: Entry) -> bool:
    """A whole entry under a baseline's own name, followed by any switches that it turns on: deltanet-negative."""
    model = entry.submission.model
    switched = all(value is True for value in model.options.values())
    named = "-".join([entry.model_name(Path()), *model.options]) == entry.submission.name
    return named and switched and entry.submission.score is not None


def shipped_files(entries: Iterable[Entry]) -> dict[Path, str]:
    files: dict[Path, str] = {}
    for entry in filter(_is_baseline, entries):
        tasks = {key: record.model_dump(mode="json", exclude_defaults=True) for key, record in entry.tasks.items()}
        stored = {"submission": entry.submission.model_dump(mode="json"), "tasks": tasks}
        path = FOLDER / entry.submission.suite / f"{entry.submission.name}.json"
        files[path] = json.dumps(stored, separators=(",", ":")) + "\n"
    return files
