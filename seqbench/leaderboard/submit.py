"""From the folder of a finished suite to a submission, which the validator must then accept."""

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
from seqbench.core.sources import OTHER_FILES, import_root, is_library, own_texts, text_hash
from seqbench.layers.classes import relocated
from seqbench.leaderboard.rules import TaskRules, recorded_settings
from seqbench.leaderboard.validate import Reader, source_of
from seqbench.records import entry as schema
from seqbench.records.folder import RESULT_NAME, read_spec
from seqbench.records.result import Result, require_all_finished, require_none_leaked
from seqbench.records.spec import ESS_KEYS, MEASUREMENTS, RunSpec
from seqbench.records.stored import read_stored
from seqbench.records.verdict import VERDICT_PATTERN, Size, Verdict
from seqbench.runner.suites import load_suite
from seqbench.train.identity import difference, probed


def submit(
    runs_dir: Path, board: Path, name: str, author: str, description: str, model_name: str | None, overwrite: bool
) -> schema.Entry:
    if not re.fullmatch(schema.NAME_PATTERN, name):
        raise BadInput(f"--name {name!r} names a folder: use at most 64 letters and digits, with . _ + - between them")
    reader = Reader()
    verdict, folder = _find_verdict(runs_dir, list(reader.rules))
    home, rules = board / schema.SUBMISSIONS / verdict.suite, reader.rules[verdict.suite]
    there = next((path for path in home.glob("*") if fold(path.name) == fold(name)), None)
    if there and not (overwrite and there.name == name):
        raise BadInput(f"{there} exists: choose another --name, or pass --name {there.name} --overwrite")

    judged = {task.task.partition("/")[0]: task for task in verdict.tasks}
    results = {run: read_stored(Result, folder / run / RESULT_NAME) for task in verdict.tasks for run in task.runs}
    every = list(results.values())
    require_none_leaked(every)
    require_all_finished(every)
    if any(result.status == "ok" and not result.tested_for_leaks for result in every):
        raise BadInput("these runs' trained weights were never tested for leaks: repeat `eval`, which trains nothing")
    specs = {run: _spec(folder / run, model_name) for run in results}
    try:
        model, source = _model(list(specs.values()), verdict)
        tasks = {
            key: _task_runs([specs[run] for run in task.runs], [results[run] for run in task.runs], model, rules[key])
            for key, task in judged.items()
        }
        submission = schema.Submission(
            format=3,
            suite=verdict.suite,
            name=name,
            author=author,
            description=description,
            model=model,
            hardware=schema.hardware_of(every),
            versions=every[0].versions,
            score=reader.overall(verdict.suite, {key: task.scores for key, task in judged.items()}),
            tasks={key: schema.TaskSummary(lr=t.lr, mean=t.mean, spread=t.spread) for key, t in judged.items()},
        )
    except ValidationError as error:
        raise BadInput(explain(error, "submission")) from None

    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=board, prefix=".submitting-") as scratch:
        draft = Path(scratch, name)
        write_json(draft / schema.SUBMISSION_NAME, submission.model_dump(mode="json"))
        for key, record in tasks.items():
            write_json(draft / schema.TASKS / f"{key}.json", record.model_dump(mode="json", exclude_defaults=True))
        for file, text in source.items():
            (draft / schema.SOURCE / file).parent.mkdir(parents=True, exist_ok=True)
            (draft / schema.SOURCE / file).write_bytes(text)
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


def _find_verdict(path: Path, suites: list[str]) -> tuple[Verdict, Path]:
    """The verdict at `path`, or the one in that folder, and the folder of its runs."""
    if not path.exists():
        raise BadInput(f"there is no folder {path}")
    found = {}
    for file in [path] if path.is_file() else sorted(path.glob(VERDICT_PATTERN)):
        verdict = read_stored(Verdict, file)
        if verdict.suite in suites and len(verdict.tasks[0].scores) == len(load_suite(verdict.suite).seeds):
            found[file] = verdict
    if not found:
        raise BadInput(
            f"{path} holds no finished run of {' or '.join(suites)}: name the --out folder of `seqbench eval --suite`, "
            "and repeat that command if it was cut short, or without --seeds if it had them"
        )
    parts = [part for verdict in found.values() for part in verdict.alone]
    found = {file: verdict for file, verdict in found.items() if verdict.ranked and verdict not in parts} or found
    if len(found) > 1:
        lines = [f"{path} holds {len(found)} verdicts. Name one in its place:"]
        for file, each in found.items():
            lines.append(f"{file}  ({each.model}, {each.options or 'no options'}, source {each.source_hash[:8]})")
        raise BadInput("\n  ".join(lines))
    file, verdict = found.popitem()
    return verdict, file.parent / "runs"


def _spec(folder: Path, model: str | None) -> RunSpec:
    """If `model` says where the run's code now is, that must be what it was trained with."""
    if not model:
        return read_spec(folder)
    spec, device = relocated(read_spec(folder), model).model_copy(update={"format": 4}), pick_device("auto")
    if reason := difference(folder, probed(spec, device), device):
        raise BadInput(f"{folder} is not a run of {model}: {reason}")
    return spec


def _model(specs: list[RunSpec], verdict: Verdict) -> tuple[schema.ModelSource, dict[str, bytes]]:
    """The model, and its source files by name. A baseline is named, not copied."""
    model = specs[0].model
    if model.backbone is None:
        raise BadInput(f"{model.name} is a whole model, and a board compares mixers in one backbone")
    files = {part.location: _file_of(part.location) for part in model.parts if part.location}
    if OTHER_FILES in specs[0].versions:
        raise BadInput(
            f"an entry holds its source, and {model.name} uses files from another folder or without an import "
            "statement: put them beside it, import them plainly, and repeat the suite"
        )
    changed = BadInput(
        f"{', '.join(map(str, files.values()))} is gone, has changed since the runs or was not all of their model: "
        f"name the file as it was with --model FILE.py:{model.name}, or repeat the suite on it"
    )
    if not all(file.is_file() for file in files.values()):
        raise changed

    roots = [import_root(each) for file in files.values() for each in own_texts(file)]
    top = Path(os.path.commonpath(roots)) if roots else Path()
    mixers = []
    for part in model.parts:
        file = files[part.location].relative_to(top).as_posix() if part.location else None
        mixers.append(schema.MixerSource(name=part.name, file=file, version=part.version, libraries=part.libraries))
    texts, digest = source_of(mixers, top)
    as_text = text_hash(texts.values())
    if texts and any(spec.model.source_hash != (digest if spec.has_probe else as_text) for spec in specs):
        raise changed
    source = {file.relative_to(top).as_posix(): text for file, text in texts.items()}
    hashes = {name: text_hash([text]) for name, text in source.items()}
    fields = {"mixers": mixers, "options": verdict.options, "source_hash": digest, "files": hashes}
    return schema.ModelSource.model_validate(fields | {"trainer": specs[0].trainer}), source


def _file_of(location: str) -> Path:
    """The file that holds the class at `location`, found without running the user's code."""
    module, _, name = location.rpartition(":")
    if module.lower().endswith(".py"):
        return Path(module)
    if module == "__main__":
        raise BadInput(
            f"an entry holds its source, and {name.partition('@')[0]} came from a notebook or a script: "
            "move it to a file of its own, and repeat the suite with --model FILE.py:NAME"
        )
    found, search = None, [*sys.path, str(Path.cwd())]
    for word in module.split("."):
        found = PathFinder.find_spec(word, search)
        search = list((found and found.submodule_search_locations) or ())
    file = Path(found.origin if found and found.origin else module)
    if is_library(file.parent, module.partition(".")[0]):
        raise BadInput(f"an entry holds its source: run the suite on a file with `from {module} import {name}`")
    return file


def _task_runs(
    specs: list[RunSpec], results: list[Result], model: schema.ModelSource, rules: TaskRules
) -> schema.TaskRuns:
    """One task's file. Measurements that the user added to the suite's are left out."""
    fixed, longer = rules.spec(model.mixers[0]).train, rules.task.longer
    ess = fixed.model_dump(mode="json", include=set(ESS_KEYS))
    if any(result.status == "ok" and not ess.items() <= result.train.items() for result in results):
        raise BadInput("a board has ESS as its suite measures it: repeat `eval` without your train.ess_* settings")
    runs = [
        schema.RunRecord(
            **result.model_dump(include={"seed", "status", "reason", "validation", "best_step"}),
            **result.memory.model_dump(include={"ess", "tss", "total_tss"}),
            id=spec.with_model(source_hash=model.source_hash, behaviour="").id,
            lr=spec.train.lr,
            score=result.part(longer).score,
            rungs=[rung.score for rung in result.part(longer).rungs],
            primed=result.primed,
            score_at_length={n: score for n, score in result.score_at_length.items() if int(n) in fixed.eval_lengths},
        )
        for spec, result in zip(specs, results, strict=True)
    ]
    size = Size.of(results)
    has_state = size.state is not None and not rules.ladder.single
    timings = [result.throughput for result in results if result.throughput and result.throughput.alone]
    return schema.TaskRuns(
        format=2,
        **recorded_settings(specs[0].with_train(**{key: getattr(fixed, key) for key in MEASUREMENTS})),
        options=[part.model_dump(mode="json")["options"] for part in specs[0].model.parts],
        parameters=size.parameters,
        parameter_budget=size.budget,
        state=schema.State(**size.model_dump(include={"state", "lower_bound"})) if has_state else None,
        speed=schema.Speed.of(timings[0]) if timings else None,
        runs=runs,
    )
