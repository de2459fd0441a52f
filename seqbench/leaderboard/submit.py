"""From the folder of a finished suite to a submission."""

import os
import re
import shutil
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

from pydantic import ValidationError

from seqbench.core.devices import pick_device
from seqbench.core.errors import BadInput
from seqbench.core.files import write_json
from seqbench.core.names import explain, fold
from seqbench.core.sources import OTHER_FILES, code_hash, is_library, joint_hash, own_texts, text_hash
from seqbench.layers.classes import baseline_hash, relocated
from seqbench.leaderboard.rules import recorded_train
from seqbench.leaderboard.scoring import TaskScores, standing
from seqbench.leaderboard.validate import Reader
from seqbench.records import entry as schema
from seqbench.records.folder import RESULT_NAME, read_spec
from seqbench.records.result import Result, Throughput, read_stored, require_all_finished, require_none_leaked
from seqbench.records.spec import ESS_KEYS, MEASUREMENTS, RunSpec, TrainConfig
from seqbench.records.verdict import VERDICT_PATTERN, Size, TaskVerdict, Verdict
from seqbench.train.identity import difference, probed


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


def _file_of(location: str) -> Path:
    """The file that holds the class at `location`, found without running the user's code."""
    place = location.rpartition(":")[0]
    if place.lower().endswith(".py"):
        return Path(place)
    found, search = None, [*sys.path, str(Path.cwd())]
    for word in place.split("."):
        found = PathFinder.find_spec(word, search)
        search = list((found and found.submodule_search_locations) or ())
    return Path(found.origin if found and found.origin else place)


def _model(specs: list[RunSpec], verdict: Verdict) -> tuple[schema.ModelSource, dict[str, bytes]]:
    """A baseline is named, not copied: its source is seqbench's own."""
    parts = (spec := specs[0]).model.parts
    roots = {part.location: _file_of(part.location) for part in parts if part.location}
    for location, root in roots.items():
        module, _, name = location.rpartition(":")
        if module == "__main__":
            raise BadInput(
                f"an entry holds its source, and {spec.model.name} came from a notebook or a script: "
                "move it to a file of its own, and repeat the suite with --model FILE.py:NAME"
            )
        if not module.lower().endswith(".py") and is_library(root.parent, module.partition(".")[0]):
            raise BadInput(f"an entry holds its source: run the suite on a file with `from {module} import {name}`")
    if OTHER_FILES in spec.versions:
        raise BadInput(
            f"an entry holds its source, and {spec.model.name} uses files from another folder or without an import "
            "statement: put them beside it, import them plainly, and repeat the suite"
        )
    own = {location: own_texts(root) if root.is_file() else {} for location, root in roots.items()}
    texts = {file: text for found in own.values() for file, text in found.items()}
    digest = joint_hash(
        code_hash(own[part.location].values()) if part.location else baseline_hash(part.name, part.version)
        for part in parts
    )
    for each in specs if own else ():
        if each.model.source_hash not in (digest, text_hash(texts.values()) if each.format < 3 else None):
            raise BadInput(
                f"{', '.join(map(str, roots.values()))} is gone, has changed since the runs or was not all of their "
                f"model: name the file as it was with --model FILE.py:{spec.model.name}, or repeat the suite on it"
            )
    top = Path(os.path.commonpath([file.parent for file in texts] or [Path()]))
    while top / "__init__.py" in texts:  # A package keeps its name.
        top = top.parent
    names = {location: root.relative_to(top).as_posix() for location, root in roots.items()}
    contents = {file.relative_to(top).as_posix(): text for file, text in texts.items()}
    fields = {
        "mixers": [
            part.model_dump(include={"name", "version", "libraries"}) | {"file": names.get(part.location or "")}
            for part in parts
        ],
        "options": verdict.options,
        "source_hash": digest,
        "files": {name: text_hash([text]) for name, text in contents.items()},
        "trainer": spec.trainer,
    }
    return schema.ModelSource.model_validate(fields), contents


def _speed(timed: Throughput) -> schema.Speed:
    return schema.Speed(
        train_tokens_per_s=round(timed.train_tokens_per_s, 1),
        eval_tokens_per_s=round(timed.eval_tokens_per_s, 1),
        hardware=schema.Hardware.of(timed.hardware),
    )


def _task_runs(spec: RunSpec, results: list[Result], model: schema.ModelSource, fixed: TrainConfig) -> schema.TaskRuns:
    """One task's record, with only the measurements that the suite has `fixed`."""
    if spec.model.backbone is None:
        raise BadInput(f"{spec.model.name} is a whole model, and a board compares mixers in one backbone")
    ess = fixed.model_dump(mode="json", include=set(ESS_KEYS))
    if any(result.status == "ok" and not ess.items() <= result.train.items() for result in results):
        raise BadInput("a board has ESS as its suite measures it: repeat `eval` without your train.ess_* settings")
    pairs = zip(spec.model.parts, model.mixers, strict=True)
    parts = tuple(part.model_copy(update={"libraries": mixer.libraries}) for part, mixer in pairs)
    entered = spec.with_model(parts=parts, source_hash=model.source_hash, behaviour="")
    lengths = set(map(str, fixed.eval_lengths))
    timed = next((result.throughput for result in results if result.throughput and result.throughput.alone), None)
    runs = [
        schema.RunRecord(
            **result.model_dump(include={"seed", "status", "reason", "validation", "best_step"}),
            id=entered.at_rate(result.train["lr"])
            .model_copy(update={"seed": result.seed, "device": result.hardware["device"]})
            .id,
            **result.memory.model_dump(include={"ess", "tss", "total_tss"}),
            lr=result.train["lr"],
            score=result.score,
            rungs=[rung.score for rung in result.rungs],
            score_at_length={length: score for length, score in result.score_at_length.items() if length in lengths},
        )
        for result in results
    ]
    size = Size.of(results if spec.ladder else [])
    return schema.TaskRuns(
        format=1,
        task=spec.label,
        fingerprint=(spec.ladder or spec.task).fingerprint,
        backbone=spec.model.backbone.model_dump(exclude_defaults=True),
        train=recorded_train(spec.train.model_copy(update={key: getattr(fixed, key) for key in MEASUREMENTS})),
        options=[part.model_dump(mode="json")["options"] for part in spec.model.parts],
        parameters=max((result.model.parameter_count or 0 for result in results), default=0) or None,
        state=None if size.state is None else schema.State(state=size.state, lower_bound=size.lower_bound),
        speed=_speed(timed) if timed else None,
        runs=runs,
    )


def hardware_of(results: list[Result]) -> list[schema.Hardware]:
    return list({str(found := schema.Hardware.of(result.hardware)): found for result in results}.values())


def _named(folder: Path, model: str) -> RunSpec:
    """The run's spec with the code that `model` names, which must be what it was trained with."""
    spec, device = relocated(read_spec(folder), model).model_copy(update={"format": 3}), pick_device("auto")
    if reason := difference(folder, probed(spec, device), device):
        raise BadInput(f"{folder} is not a run of {model}: {reason}")
    return spec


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

    specs = {_key(task): read_spec(runs / task.runs[0]) for task in verdict.tasks}
    results = {_key(t): [read_stored(Result, runs / run / RESULT_NAME) for run in t.runs] for t in verdict.tasks}
    every = [result for group in results.values() for result in group]
    require_none_leaked(every)
    require_all_finished(every)
    rules = reader.rules[verdict.suite]
    whole = len(verdict.tasks) == len(rules)
    if any(result.status == "ok" and not result.tested_for_leaks for result in every):
        raise BadInput("these runs' trained weights were never tested for leaks: repeat `eval`, which trains nothing")
    try:
        folders = [runs / run for task in verdict.tasks for run in task.runs]
        stored = [_named(folder, model_name) if model_name else read_spec(folder) for folder in folders]
        model, contents = _model(stored, verdict)
        tasks = {key: _task_runs(specs[key], results[key], model, rules[key].fixed(model).train) for key in specs}
        submission = schema.Submission(
            format=3,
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
    return schema.Entry(home / name, submission, tasks, [])


def void_records(entry: schema.Entry) -> list[Path]:
    """The files of reproductions that are of an earlier version of the entry."""
    reader = Reader()
    reader.entry(entry.folder)
    return [fault.file for fault in reader.faults if fault.field == "entry_hash"]
