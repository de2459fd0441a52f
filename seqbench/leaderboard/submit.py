"""From the folder of a finished suite to a submission."""

import inspect
import os
import re
import shutil
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from pydantic import ValidationError

from seqbench.core.errors import BadInput
from seqbench.core.files import write_json
from seqbench.core.names import explain, fold
from seqbench.core.sources import source_files, source_hash
from seqbench.harness.stored import relocated
from seqbench.leaderboard import schema
from seqbench.leaderboard.rules import budget_of
from seqbench.leaderboard.scoring import TaskScores, standing
from seqbench.leaderboard.validate import Reader
from seqbench.models.classes import load
from seqbench.runs.result import RESULT_NAME, SPEC_NAME, Result, Throughput, read_stored
from seqbench.runs.spec import Part, RunSpec
from seqbench.runs.verdict import VERDICT_PATTERN, TaskVerdict, Verdict


def find_verdict(path: Path, suites: list[str]) -> tuple[Verdict, Path]:
    """The verdict at `path`, or the one in that folder, and the folder of its runs."""
    if not path.exists():
        raise BadInput(f"there is no folder {path}")
    files = [path] if path.is_file() else sorted(path.glob(VERDICT_PATTERN))
    found = {file: verdict for file in files if (verdict := read_stored(Verdict, file)).suite in suites}
    if not found:
        raise BadInput(
            f"{path} holds no finished run of {' or '.join(suites)}: "
            "name the --out folder of `seqbench eval --suite`, and repeat that command if it was cut short"
        )
    found = {file: verdict for file, verdict in found.items() if verdict.ranked} or found
    if len(found) > 1:
        choices = "".join(
            f"\n  {file}  ({v.model}, {v.options or 'no options'}, source {v.source_hash[:8]})"
            for file, v in found.items()
        )
        raise BadInput(f"{path} holds {len(found)} verdicts. Name one in its place:{choices}")
    ((file, verdict),) = found.items()
    return verdict, file.parent / "runs"


def _file_of(part: Part) -> Path:
    """Found without running a user's code."""
    if part.location is None:
        return Path(inspect.getfile(load(part)))
    place = part.location.rpartition(":")[0]
    if place.lower().endswith(".py"):
        return Path(place)
    found, search = None, [*sys.path, str(Path.cwd())]
    for word in place.split("."):
        found = PathFinder.find_spec(word, search)
        search = list((found and found.submodule_search_locations) or ())
    return Path(found.origin if found and found.origin else place)


def _model(spec: RunSpec, verdict: Verdict) -> tuple[schema.Model, dict[str, bytes]]:
    """A baseline is named, not copied: its source is seqbench's own."""
    parts, contents, names = spec.model.parts, {}, {}
    if own := [_file_of(part) for part in parts if part.location]:
        if not all(map(Path.is_file, own)) or source_hash(map(_file_of, parts)) != spec.model.source_hash:
            raise BadInput(
                f"{', '.join(map(str, own))} is gone or has changed since the runs: "
                f"name the file as it was with --model FILE.py:{spec.model.name}, or repeat the suite"
            )
        files = [file for root in own for file in source_files(root)]
        top = Path(os.path.commonpath([file.parent for file in files]))
        while top / "__init__.py" in files:  # A package keeps its name.
            top = top.parent
        names = {file: file.relative_to(top).as_posix() for file in files}
        contents = {name: file.read_bytes().replace(b"\r\n", b"\n") for file, name in names.items()}
    fields = {
        "mixers": [{"name": p.name, "file": names[_file_of(p)] if p.location else None} for p in parts],
        "options": verdict.options,
        "source_hash": spec.model.source_hash,
        "files": {name: schema.file_hash(content) for name, content in contents.items()},
    }
    return schema.Model.model_validate(fields), contents


def _speed(timed: Throughput) -> schema.Speed:
    return schema.Speed(
        train_tokens_per_s=round(timed.train_tokens_per_s, 1),
        eval_tokens_per_s=round(timed.eval_tokens_per_s, 1),
        hardware=schema.Hardware.of(timed.hardware),
    )


def _task_runs(spec: RunSpec, results: list[Result]) -> schema.TaskRuns:
    if spec.model.backbone is None:
        raise BadInput(f"{spec.model.name} is a whole model, and a board compares mixers in one backbone")
    timed = next((result.throughput for result in results if result.throughput and result.throughput.alone), None)
    runs = [
        schema.Run(
            **result.model_dump(include={"id", "seed", "status", "reason", "validation", "best_step"}),
            **result.memory.model_dump(include={"ess", "tss", "total_tss"}),
            lr=result.train["lr"],
            score=result.score,
            score_at_length=result.score_at_length,
        )
        for result in results
    ]
    return schema.TaskRuns(
        format=1,
        task=spec.task.label,
        fingerprint=spec.task.fingerprint,
        backbone=spec.model.backbone.model_dump(exclude_defaults=True),
        train=budget_of(spec.train),
        options=[part.model_dump(mode="json")["options"] for part in spec.model.parts],
        parameters=max((result.model.parameter_count or 0 for result in results), default=0) or None,
        speed=_speed(timed) if timed else None,
        runs=runs,
    )


def hardware_of(results: list[Result]) -> list[schema.Hardware]:
    return list({str(found := schema.Hardware.of(result.hardware)): found for result in results}.values())


def _key(task: TaskVerdict) -> str:
    return task.task.partition("/")[0]


def submit(
    runs_dir: Path, board: Path, name: str, author: str, description: str, model_name: str | None, overwrite: bool
) -> schema.Entry:
    if not re.fullmatch(schema.NAME_PATTERN, name):
        raise BadInput(f"--name {name!r} names a folder: use at most 64 letters and digits, with . _ + - between them")
    reader = Reader()
    verdict, runs = find_verdict(runs_dir, list(reader.rules))
    home = board / schema.SUBMISSIONS / verdict.suite
    there = next((path for path in home.glob("*") if fold(path.name) == fold(name)), None)
    if there and not (overwrite and there.name == name):
        raise BadInput(f"{there} exists: choose another --name, or pass --name {there.name} --overwrite")

    specs = {_key(task): read_stored(RunSpec, runs / task.runs[0] / SPEC_NAME) for task in verdict.tasks}
    results = {_key(t): [read_stored(Result, runs / run / RESULT_NAME) for run in t.runs] for t in verdict.tasks}
    every, first = [result for group in results.values() for result in group], next(iter(specs.values()))
    whole = len(verdict.tasks) == len(reader.rules[verdict.suite])
    try:
        tasks = {key: _task_runs(specs[key], results[key]) for key in specs}
        model, contents = _model(relocated(first, model_name) if model_name else first, verdict)
        submission = schema.Submission(
            format=1,
            suite=verdict.suite,
            name=name,
            author=author,
            description=description,
            model=model,
            hardware=hardware_of(every),
            versions=every[0].versions,
            score=standing(TaskScores(t.group, t.floor, t.scores) for t in verdict.tasks).score if whole else None,
            tasks={_key(t): schema.TaskSummary(lr=t.lr, mean=t.mean, spread=t.spread) for t in verdict.tasks},
        )
    except ValidationError as error:
        raise BadInput(explain(error, "submission")) from None

    try:
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=board, prefix=".submitting-") as scratch:
            draft = Path(scratch, name)
            write_json(draft / schema.SUBMISSION_NAME, submission.model_dump(mode="json"))
            for key, record in tasks.items():
                write_json(draft / schema.TASKS / f"{key}.json", record.model_dump(mode="json", exclude_defaults=True))
            for file, content in contents.items():
                (draft / schema.SOURCE / file).parent.mkdir(parents=True, exist_ok=True)
                (draft / schema.SOURCE / file).write_bytes(content)
            reader.entry(draft)
            reader.require_sound()
            if there:
                shutil.move(there, Path(scratch, f".{name}"))
            draft.rename(home / name)
    except OSError as error:
        raise BadInput(f"cannot write to {home}: {error.strerror}") from None
    return schema.Entry(home / name, submission, tasks, [])


def void_records(entry: schema.Entry) -> list[Path]:
    """The reproductions that a resubmitted entry has left behind."""
    reader = Reader()
    reader.entry(entry.folder)
    return [fault.file for fault in reader.faults if fault.field == "entry_hash"]
