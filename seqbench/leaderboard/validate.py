"""Reading a board as data. No submitted code is imported, and every fault is listed with its file and field."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import read_text
from seqbench.core.limits import size_text
from seqbench.core.names import counted, fold
from seqbench.core.sources import code_hash, joint_hash, own_texts, text_hash
from seqbench.layers.classes import baseline_hash
from seqbench.leaderboard.rules import SLACK, TaskRules
from seqbench.records import entry as schema
from seqbench.records.entry import REPRODUCTIONS, SOURCE, SUBMISSION_NAME, SUBMISSIONS, TASKS, Entry
from seqbench.records.shipped import shipped_entries
from seqbench.records.stored import entry_source_hash, is_newer
from seqbench.report.table import overall
from seqbench.report.tables import number
from seqbench.runner.suites import load_suite, suite_names
from seqbench_baselines.registry import MIXERS

MAX_FILE_BYTES, MAX_FOLDER_BYTES, MAX_FILES = 250_000, 1_000_000, 200
_LITTER = {"__pycache__", ".DS_Store", "Thumbs.db", ".gitkeep"}  # `reproduce` copies only the files that are listed.

Form = TypeVar("Form", bound=schema.Strict)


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
        suites = [suite for suite in map(load_suite, suite_names()) if suite.ranked]
        self.rules = {suite.name: {task.key: TaskRules(suite, task) for task in suite.tasks} for suite in suites}

    def fault(self, file: Path, field: str, text: str) -> None:
        self.faults.append(Fault(file, field, text))

    def require_sound(self) -> None:
        if faults := list(dict.fromkeys(self.faults)):
            raise CheckFailed("\n  ".join([f"{counted(len(faults), 'fault')}:", *map(str, faults)]))

    def overall(self, suite: str, seeds: Mapping[str, list[float | None]]) -> float | None:
        """An entry's score, from each task's by seed. None if it lacks a task."""
        rules = self.rules[suite]
        return overall([rules[key].score(seeds[key]) for key in rules]).mean if len(seeds) == len(rules) else None

    def board(self, board: Path) -> list[Entry]:
        """The entries in its folders."""
        if not _is_board(board):
            raise BadInput(f"{board} has no {SUBMISSIONS}/ folder: submit an entry, or name a board with --board")
        folders = list(self._entry_folders(board / SUBMISSIONS))
        seen: dict[str, Path] = {}
        for folder in folders:
            if (twin := seen.setdefault(fold(place_of(folder)), folder)) != folder:
                self.fault(folder, "", f"has a name too like that of {twin.name}")
        reruns = self._entry_folders(board / REPRODUCTIONS)
        elsewhere = [folder for folder in reruns if not (board / SUBMISSIONS / place_of(folder)).is_dir()]
        shipped = self.shipped(board) if elsewhere else {}
        for folder in elsewhere:
            if place_of(folder) not in shipped:
                self.fault(folder, "", "reproduces an entry that is not there")
        return [entry for entry in map(self.entry, folders) if entry]

    def shipped(self, board: Path) -> dict[str, Entry]:
        """By SUITE/NAME, the baselines' entries that `board` has no namesake of, with its reproductions of them."""
        own = {fold(place_of(folder)) for folder in board.glob(f"{SUBMISSIONS}/*/*")}
        entries = {place_of(entry.folder): entry for suite in self.rules for entry in shipped_entries(suite).values()}
        return {place: self._reproduced(entry, board) for place, entry in entries.items() if fold(place) not in own}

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
        return [entry for entry in map(self.entry, self._entry_folders(path, depth)) if entry]

    def entry(self, folder: Path) -> Entry | None:
        """None if it has a fault. Where it is on a board, its place is checked and its reproductions are read."""
        before, files, path = len(self.faults), self._files(folder), folder / SUBMISSION_NAME
        if files is None or (submission := self._parse(schema.Submission, path)) is None:
            return None
        home = folder.resolve()
        on_a_board = home.parent.parent.name == SUBMISSIONS
        for key, name in {"suite": home.parent.name, "name": home.name}.items():
            if on_a_board and getattr(submission, key) != name:
                self.fault(path, key, f"is {getattr(submission, key)!r}, and its folder is {name!r}")
        if submission.suite not in self.rules:
            self.fault(path, "suite", f"is {submission.suite!r}, and the ranked suites are {', '.join(self.rules)}")
            return None
        listed = {SUBMISSION_NAME, *(f"{SOURCE}/{name}" for name in submission.model.files)}
        for name in sorted(files - listed - {f"{TASKS}/{key}.json" for key in submission.tasks}):
            self.fault(folder / name, "", f"is not listed in {SUBMISSION_NAME}")
        self._check_source(folder, submission)
        entry = Entry(folder, submission, self._tasks(folder, submission), [])
        if len(self.faults) == before:
            seeds = {key: [run.score for run in entry.chosen(key)] for key in entry.tasks}
            self._check_stated(path, "score", submission.score, self.overall(submission.suite, seeds), SLACK)
        if len(self.faults) > before:
            return None
        return self._reproduced(entry, home.parents[2]) if on_a_board else entry

    def _tasks(self, folder: Path, submission: schema.Submission) -> dict[str, schema.TaskRuns]:
        found, head = {}, folder / SUBMISSION_NAME
        options_seen: dict[tuple[int, str], Any] = {}
        for key, stated in submission.tasks.items():
            path, rules = folder / TASKS / f"{key}.json", self.rules[submission.suite].get(key)
            if rules is None:
                self.fault(head, f"tasks.{key}", f"is not a task of {submission.suite}")
            elif (record := self._parse(schema.TaskRuns, path)) is None:
                continue
            elif faults := [Fault(path, *fault) for fault in rules.faults(submission, record)]:
                self.faults += faults
            else:
                found[key] = record
                self.faults += [Fault(path, *f) for f in rules.option_faults(submission.model, record, options_seen)]
                for field, true in rules.summary(record.runs):
                    slack = 0 if field == "lr" else SLACK
                    self._check_stated(head, f"tasks.{key}.{field}", getattr(stated, field), true, slack)
        return found

    def _check_stated(self, path: Path, field: str, stated: float | None, true: float | None, slack: float) -> None:
        if stated != true and (stated is None or true is None or abs(stated - true) > slack):
            self.fault(path, field, f"is {json.dumps(stated)}, and the runs give {json.dumps(true)}")

    def _check_source(self, folder: Path, submission: schema.Submission) -> None:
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
        texts, digest = source_of(model.mixers, folder / SOURCE)
        if set(texts) != {folder / SOURCE / name for name in model.files}:
            self.fault(path, "model.files", "must be the mixers' files and those that they import, all within source/")
        elif texts and model.source_hash != entry_source_hash(submission, digest, texts.values()):
            self.fault(path, "model.source_hash", "is not the hash of the files in source/: the runs had other code")

    def _reproduced(self, entry: Entry, board: Path) -> Entry:
        """The entry with the board's sound records of its reruns."""
        folder, records = board / REPRODUCTIONS / entry.submission.suite / entry.submission.name, []
        names = self._files(folder) if folder.is_dir() and not folder.is_symlink() else None
        for name in sorted(names or ()):
            path, before = folder / name, len(self.faults)
            if not re.fullmatch(schema.NAME_PATTERN, name):
                self.fault(path, "", "is not the name of a reproduction")
            elif record := self._parse(schema.Reproduction, path):
                if record.entry_hash != entry.content_hash:
                    self.fault(path, "entry_hash", "is that of another version of the entry: remove this record")
                for key, scores in record.scores.items():
                    if key not in entry.tasks or len(scores) != len(entry.chosen(key)):
                        self.fault(path, f"scores.{key}", "must be a task of the entry, with a score for each seed")
                if len(self.faults) == before:
                    records.append(record)
        return entry._replace(reproductions=records)

    def _entry_folders(self, root: Path, depth: int = 2) -> Iterator[Path]:
        if root.is_symlink() or root.is_file():
            self.fault(root, "", "must be a folder, not a link or a file")
        elif not depth:
            yield root
        elif root.exists():
            for path in sorted(path for path in root.iterdir() if path.name not in _LITTER):
                yield from self._entry_folders(path, depth - 1)

    def _files(self, folder: Path) -> set[str] | None:
        """The folder's files, if they are all plain and small enough to read."""
        before, sizes = len(self.faults), {}
        paths = list(islice(folder.rglob("*"), 3 * MAX_FILES))  # There is room for folders and litter.
        for path in paths:
            name = path.relative_to(folder)
            if path.is_symlink() or not (path.is_file() or path.is_dir()):
                self.fault(path, "", "is a link or a special file: entries hold plain files")
            elif path.is_file() and _LITTER.isdisjoint(name.parts):
                sizes[name.as_posix()] = size = path.stat().st_size
                if size > MAX_FILE_BYTES:
                    self.fault(path, "", f"has {size_text(size)}, and the limit is {size_text(MAX_FILE_BYTES)}")
        if len(paths) == 3 * MAX_FILES or len(sizes) > MAX_FILES or sum(sizes.values()) > MAX_FOLDER_BYTES:
            self.fault(folder, "", f"has more than {MAX_FILES} files or {size_text(MAX_FOLDER_BYTES)}")
        return set(sizes) if len(self.faults) == before else None

    def _parse(self, form: type[Form], path: Path) -> Form | None:
        try:
            content = json.loads(read_text(path), object_pairs_hook=_no_repeats)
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


def place_of(folder: Path) -> str:
    """SUITE/NAME."""
    return f"{folder.parent.name}/{folder.name}"


def source_of(mixers: Sequence[schema.MixerSource], folder: Path) -> tuple[dict[Path, bytes], str]:
    """The mixers' files in `folder` with those that they import, and the `source_hash` of a run of them."""
    own = {mixer.file: own_texts(folder / mixer.file, _text) for mixer in mixers if mixer.file}
    digests = [code_hash(own[m.file].values()) if m.file else baseline_hash(m.name, m.version) for m in mixers]
    return {file: text for texts in own.values() for file, text in texts.items()}, joint_hash(digests)


def _is_board(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in (SUBMISSIONS, REPRODUCTIONS))


def _text(file: Path) -> bytes:
    return file.read_bytes().replace(b"\r\n", b"\n")


def _no_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuse a repeated JSON key, as a reviewer might read one of its values and a parser the other."""
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a key is given twice")
    return found
