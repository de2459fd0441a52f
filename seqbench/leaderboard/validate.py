"""Reading a board as data. No submitted code is imported, and every fault is listed with its file and field."""

import json
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import ValidationError

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import read_text
from seqbench.core.limits import size_text
from seqbench.core.names import counted, fold
from seqbench.core.sources import code_hash, joint_hash, own_texts, text_hash
from seqbench.layers.classes import baseline_hash
from seqbench.leaderboard.rules import SLACK, TaskRules, option_faults, summary_of, task_faults
from seqbench.leaderboard.scoring import TaskScores, standing
from seqbench.records.entry import (
    NAME_PATTERN,
    REPRODUCTIONS,
    SOURCE,
    SUBMISSION_NAME,
    SUBMISSIONS,
    TASKS,
    Entry,
    Reproduction,
    Strict,
    Submission,
    TaskRuns,
)
from seqbench.records.result import is_newer
from seqbench.records.shipped import shipped_entries
from seqbench.report.tables import number
from seqbench.runner.suites import load_suite, suite_names
from seqbench_baselines.registry import MIXERS

MAX_FILE_BYTES, MAX_FOLDER_BYTES, MAX_FILES = 250_000, 1_000_000, 200
_LITTER = ("__pycache__", ".DS_Store", "Thumbs.db", ".gitkeep")  # `reproduce` copies only the files that are listed.

Form = TypeVar("Form", bound=Strict)


class Fault(NamedTuple):
    file: Path
    field: str
    text: str

    def __str__(self) -> str:
        return number(" ".join(filter(None, [f"{self.file}:", self.field, self.text])))


class Reader:
    """Reads entries, and gathers what is wrong with them in `faults`."""

    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self._shipped: dict[Path, dict[str, Entry]] = {}
        suites = [suite for suite in map(load_suite, suite_names()) if suite.ranked]
        self.rules = {suite.name: {task.key: TaskRules(suite, task) for task in suite.tasks} for suite in suites}

    def fault(self, file: Path, field: str, text: str) -> None:
        self.faults.append(Fault(file, field, text))

    def require_sound(self) -> None:
        if count := len(self.faults):
            raise CheckFailed("\n  ".join([f"{counted(count, 'fault')}:", *map(str, self.faults)]))

    def scores(self, entry: Entry) -> dict[str, TaskScores]:
        rules = self.rules[entry.submission.suite]
        return {key: rules[key].scores([run.score for run in entry.chosen(key)]) for key in rules if key in entry.tasks}

    def board(self, board: Path) -> list[Entry]:
        """The entries in its folders."""
        if not _is_board(board):
            raise BadInput(f"{board} has no {SUBMISSIONS}/ folder: submit an entry, or name a board with --board")
        folders = list(self._entry_folders(board / SUBMISSIONS))
        seen: dict[tuple[Path, str], Path] = {}
        for folder in folders:
            if (twin := seen.setdefault((folder.parent, fold(folder.name)), folder)) != folder:
                self.fault(folder, "", f"has a name too like that of {twin.name}")
        shipped = self.shipped(board)
        for folder in self._entry_folders(board / REPRODUCTIONS):
            place = f"{folder.parent.name}/{folder.name}"
            if not (place in shipped or (board / SUBMISSIONS / place).is_dir()):
                self.fault(folder, "", "reproduces an entry that is not there")
        return [entry for folder in folders if (entry := self.entry(folder))]

    def shipped(self, board: Path) -> dict[str, Entry]:
        """By SUITE/NAME, the baselines' entries that `board` has no namesake of, with its reproductions of them."""
        if board not in self._shipped:
            own = {(path.parent.name, fold(path.name)) for path in board.glob(f"{SUBMISSIONS}/*/*")}
            self._shipped[board] = {
                f"{suite}/{name}": entry._replace(reproductions=[])
                for suite in self.rules
                for name, entry in shipped_entries(suite).items()
                if (suite, fold(name)) not in own
            }
            for place, entry in self._shipped[board].items():
                self._reproductions(entry, board / REPRODUCTIONS / place)
        return self._shipped[board]

    def under(self, path: Path) -> list[Entry]:
        """`path` is a board, its submissions, one suite's, one entry or that entry's submission.json."""
        path = path.parent if path.is_file() and path.name == SUBMISSION_NAME else path
        if not path.is_dir():
            raise BadInput(f"there is no folder {path}")
        if _is_board(path) and not (path / SUBMISSION_NAME).exists():
            return self.board(path)
        depth = 2 if path.resolve().name == SUBMISSIONS else 1 if path.resolve().parent.name == SUBMISSIONS else 0
        if not depth and not any((path / name).exists() for name in (SUBMISSION_NAME, TASKS)):
            raise BadInput(f"{path} is neither an entry nor a board: it has no {SUBMISSION_NAME} and no {SUBMISSIONS}/")
        return [entry for folder in self._entry_folders(path, depth) if (entry := self.entry(folder))]

    def _entry_folders(self, root: Path, depth: int = 2) -> Iterator[Path]:
        if root.is_symlink() or root.is_file():
            self.fault(root, "", "must be a folder, not a link or a file")
        elif not depth:
            yield root
        elif root.exists():
            for path in sorted(root.iterdir()):
                yield from () if path.name in _LITTER else self._entry_folders(path, depth - 1)

    def entry(self, folder: Path) -> Entry | None:
        """None if it has a fault. Where it is on a board, its place is checked and its reproductions are read."""
        before, files, path = len(self.faults), self._files(folder), folder / SUBMISSION_NAME
        if files is None or (submission := self._parse(Submission, path)) is None:
            return None
        suite_folder, root = folder.resolve().parent, folder.resolve().parent.parent
        if root.name == SUBMISSIONS:
            for key, place in (("suite", suite_folder.name), ("name", folder.resolve().name)):
                if getattr(submission, key) != place:
                    self.fault(path, key, f"is {getattr(submission, key)!r}, and its folder is {place!r}")
        if (rules := self.rules.get(submission.suite)) is None:
            self.fault(path, "suite", f"is {submission.suite!r}, and the ranked suites are {', '.join(self.rules)}")
            return None
        listed = {SUBMISSION_NAME, *(f"{SOURCE}/{name}" for name in submission.model.files)}
        for name in sorted(files - listed - {f"{TASKS}/{key}.json" for key in submission.tasks}):
            self.fault(folder / name, "", f"is not listed in {SUBMISSION_NAME}")
        self._source(folder, submission)
        entry = Entry(folder, submission, {}, [])
        for key in submission.tasks:
            if key not in rules:
                self.fault(path, f"tasks.{key}", f"is not a task of {submission.suite}")
            else:
                self._task(entry, key, rules[key])
        for key, field, text in option_faults(rules, entry):
            self.fault(folder / TASKS / f"{key}.json", field, text)
        if len(self.faults) == before:
            score = standing(self.scores(entry).values()).score if len(entry.tasks) == len(rules) else None
            self._check_stated(path, "score", submission.score, score)
        if len(self.faults) > before:
            return None
        if root.name == SUBMISSIONS:
            self._reproductions(entry, root.parent / REPRODUCTIONS / submission.suite / submission.name)
        return entry

    def _files(self, folder: Path) -> set[str] | None:
        """The folder's files, if they are all plain and small enough to read."""
        before, waiting = len(self.faults), [""]
        sizes: dict[str, int] = {}
        while waiting and len(sizes) + len(waiting) <= MAX_FILES:
            prefix = waiting.pop()
            for item in os.scandir(folder / prefix):
                if item.is_symlink() or not (item.is_dir() or item.is_file()) or len(prefix) > 200:
                    self.fault(Path(item.path), "", "is a link, a special file or too deep: entries hold plain files")
                elif item.name in _LITTER:
                    continue
                elif item.is_dir():
                    waiting.append(f"{prefix}{item.name}/")
                else:
                    sizes[prefix + item.name] = item.stat().st_size
        for name, size in sizes.items():
            if size > MAX_FILE_BYTES:
                self.fault(folder / name, "", f"has {size_text(size)}, and the limit is {size_text(MAX_FILE_BYTES)}")
        if waiting or len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_FOLDER_BYTES:
            self.fault(folder, "", f"has more than {MAX_FILES} files or {size_text(MAX_FOLDER_BYTES)}")
        return set(sizes) if len(self.faults) == before else None

    def _parse(self, form: type[Form], path: Path) -> Form | None:
        try:
            content = json.loads(
                read_text(path), object_pairs_hook=_no_repeats, parse_float=_finite, parse_constant=_finite
            )
            if is_newer(content, form):
                self.fault(path, "format", f"is {content['format']}, which is newer than this seqbench: upgrade it")
                return None
            return form.model_validate(content)
        except ValidationError as error:
            for fault in error.errors():
                rule = fault["msg"].replace("Input should", "must").replace("String should", "must")
                text = {"missing": "is missing", "extra_forbidden": "is not a known field"}.get(fault["type"])
                self.fault(path, ".".join(map(str, fault["loc"])), text or f"is {fault['input']!r:.60}: {rule}")
        except BadInput as error:
            self.fault(path, "", str(error).removeprefix(f"{path} ") if path.exists() else "is missing")
        except (ValueError, RecursionError) as error:
            self.fault(path, "", f"is not valid JSON: {error}")
        return None

    def _task(self, entry: Entry, key: str, rules: TaskRules) -> None:
        path = entry.folder / TASKS / f"{key}.json"
        if (record := self._parse(TaskRuns, path)) is None:
            return
        if faults := [Fault(path, *fault) for fault in task_faults(rules, entry.submission, record)]:
            self.faults += faults
            return
        entry.tasks[key] = record
        for field, value in summary_of(rules, record.runs):
            stated = getattr(entry.submission.tasks[key], field)
            self._check_stated(
                entry.folder / SUBMISSION_NAME, f"tasks.{key}.{field}", stated, value, exact=field == "lr"
            )

    def _check_stated(
        self, path: Path, field: str, stated: float | None, true: float | None, exact: bool = False
    ) -> None:
        if stated != true and (exact or stated is None or true is None or abs(stated - true) > SLACK):
            self.fault(path, field, f"is {json.dumps(stated)}, and the runs give {json.dumps(true)}")

    def _source(self, folder: Path, submission: Submission) -> None:
        model, path, before = submission.model, folder / SUBMISSION_NAME, len(self.faults)
        for index, mixer in enumerate(model.mixers):
            if mixer.file is None and mixer.name not in MIXERS:
                self.fault(path, f"model.mixers.{index}.name", f"is {mixer.name!r}: not a baseline, and without a file")
            elif mixer.file and mixer.file not in model.files:
                self.fault(path, f"model.mixers.{index}.file", "is not among model.files")
        for name, digest in model.files.items():
            if not (file := folder / SOURCE / name).is_file():
                self.fault(file, "", "is missing")
            elif text_hash([_text(file)]) != digest:
                self.fault(file, "", f"does not match its hash in {SUBMISSION_NAME}, model.files")
        if len(self.faults) > before:
            return
        own = {mixer.file: own_texts(folder / SOURCE / mixer.file, _text) for mixer in model.mixers if mixer.file}
        texts = {file: text for found in own.values() for file, text in found.items()}
        if submission.format > 2:
            parts = (
                code_hash(own[m.file].values()) if m.file else baseline_hash(m.name, m.version) for m in model.mixers
            )
            wanted = joint_hash(parts)
        else:  # These hashed the files' text, and in a hybrid with it that of the baselines as they then were.
            wanted = text_hash(texts.values()) if all(mixer.file for mixer in model.mixers) else model.source_hash
        if set(texts) != {folder / SOURCE / name for name in model.files}:
            self.fault(path, "model.files", "must be the mixers' files and those that they import, all within source/")
        elif own and wanted != model.source_hash:
            self.fault(path, "model.source_hash", "is not the hash of the files in source/: the runs had other code")

    def _reproductions(self, entry: Entry, folder: Path) -> None:
        names = self._files(folder) if folder.is_dir() and not folder.is_symlink() else None
        for name in sorted(names or ()):
            path, before = folder / name, len(self.faults)
            if not re.fullmatch(NAME_PATTERN, name):
                self.fault(path, "", "is not the name of a reproduction")
            elif record := self._parse(Reproduction, path):
                if record.entry_hash != entry.content_hash:
                    self.fault(path, "entry_hash", "is that of another version of the entry: remove this record")
                for key, scores in record.scores.items():
                    if key not in entry.tasks or len(scores) != len(entry.chosen(key)):
                        self.fault(path, f"scores.{key}", "must be a task of the entry, with a score for each seed")
                if len(self.faults) == before:
                    entry.reproductions.append(record)


def _is_board(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in (SUBMISSIONS, REPRODUCTIONS))


def _text(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


def _no_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated JSON key, as a reviewer might read one of its values and a parser the other."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value
