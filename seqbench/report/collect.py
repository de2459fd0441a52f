"""Finding the results in some folders, where copies count once and namesakes are told apart."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash
from seqbench.records.flat import flat
from seqbench.records.folder import RESULT_NAME
from seqbench.records.probe import agree
from seqbench.records.result import Result
from seqbench.records.spec import MEASUREMENTS
from seqbench.records.stored import read_stored
from seqbench.records.verdict import VERDICT_PATTERN, Finished, TaskVerdict, Verdict
from seqbench.report.table import grouped

NO_VERDICT = "some of its runs ran out of memory or have been redone since, so repeat its eval command"


class Found(NamedTuple):
    suites: list[Finished]
    results: dict[Path, Result]
    """Every run, by its file."""
    loose: list[Result]
    """The runs that are part of no suite, and the unfinished ones."""
    void: Sequence[Verdict] = ()
    """Verdict files that count an unfinished run as a failure, and so are no verdict."""

    @property
    def verdicts(self) -> list[Verdict]:
        return [suite.verdict for suite in self.suites]

    def shown(self) -> list[Result]:
        """The results, without the runs at rates that a suite tried and did not choose."""
        chosen = [runs.get(key) for verdict, runs, _ in self.suites for task in verdict.tasks for key in task.chosen]
        return [*{id(run): run for run in chosen if run}.values(), *self.loose]

    def rows(self) -> list[dict[str, Any]]:
        """Every figure of every run."""
        shown = set(map(id, self.shown()))
        return [
            flat(run) | {"chosen": id(run) in shown, "folder": str(path.parent), "failed": run.failure}
            for path, run in self.results.items()
        ]


def is_unfinished(run: Result) -> bool:
    """Whether it failed for a passing cause, which says nothing of the layer."""
    return run.status == "out-of-memory"


def model_label(verdict: Verdict, others: Sequence[Verdict] = ()) -> str:
    options = [f"{key}={value}" for key, value in verdict.options.items()]
    edited = any(other.model == verdict.model and other.source_hash != verdict.source_hash for other in others)
    return " ".join([verdict.model, *options, *([f"@{verdict.source_hash[:8]}"] if edited else [])])


def settings_of(result: Result) -> dict[str, Any]:
    sections = {"task": result.task.params, "model": result.model.params, "train": result.train}
    flat = {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
    flat |= {f"{name} version": version for name, version in result.model.versions.items()}
    return flat | {
        "device": result.hardware.get("device"),
        "source": result.model.source_hash[:8],
        "data": result.data and result.data[:8],
        "task.rungs": result.ladder and result.ladder.fingerprint[:8],
    }


def collect(folders: Sequence[Path]) -> Found:
    """Copies count once. A model with different results under one name is called NAME (FOLDER) in each folder."""
    verdicts, results = _read(folders)
    at = {path.resolve(): path for path in results}
    owned = {path: [at[file] for file in _run_files(path, verdict) if file in at] for path, verdict in verdicts.items()}
    void = [path for path, verdict in verdicts.items() if _is_void(verdict, [results[file] for file in owned[path]])]
    for path in void:
        warnings.warn(f"{path} is no verdict: {NO_VERDICT}", stacklevel=2)
    tags = _behaviours(results)
    for path, verdict in verdicts.items():
        verdict.model += "".join(sorted({tags.get(file, "") for file in owned[path]}))
    for path, tag in tags.items():
        results[path].model.name += tag
    asked = {path: _what_was_trained(run) for path, run in results.items()}
    finished = {asked[path] for path, run in results.items() if not is_unfinished(run)}
    current = (path for path, run in results.items() if not (is_unfinished(run) and asked[path] in finished))
    run_copies = grouped(current, lambda path: (asked[path], _outcome(results[path])))
    verdict_copies = grouped((p for p in verdicts if p not in void), lambda path: (path.name, _scores(verdicts[path])))

    firsts = {files[0]: (results[files[0]].model.name, key) for (key, _), files in run_copies.items()}
    firsts |= {files[0]: (verdicts[files[0]].model, key) for (key, _), files in verdict_copies.items()}
    names, kept, standing_for = _names(firsts), {}, dict[Path, Result]()
    for files in run_copies.values():
        fullest = max(files, key=lambda path: _fullness(results[path])) if files[1:] else files[0]
        kept[fullest] = results[fullest]
        kept[fullest].model.name = names[files[0]]
        standing_for |= dict.fromkeys(files, kept[fullest])
    suites = []
    for files in verdict_copies.values():
        fullest = max(files, key=lambda path: sum(_has_state(task) for task in verdicts[path].tasks))
        runs = {results[file].id: standing_for[file] for path in files for file in owned[path]}
        suites.append(Finished(verdicts[fullest].model_copy(update={"model": names[files[0]]}), runs, fullest))

    kept = dict(sorted(kept.items(), key=lambda item: _order(item[1])))
    in_suites = {id(standing_for.get(file)) for files in owned.values() for file in files}
    loose = [run for run in kept.values() if id(run) not in in_suites or is_unfinished(run)]
    return Found(suites, kept, loose, list({path.name: verdicts[path] for path in void}.values()))


def _read(folders: Sequence[Path]) -> tuple[dict[Path, Verdict], dict[Path, Result]]:
    """An unreadable file is skipped with a warning. It is an error if no result can be read."""
    files: dict[Path, Path] = {}
    for folder in folders:
        if not folder.exists():
            raise BadInput(f"there is no folder {folder}")
        if not (paths := [folder] if folder.is_file() else list(folder.rglob(RESULT_NAME))):
            raise BadInput(f"{folder} holds no {RESULT_NAME}: name the --out folder of an eval or a sweep")
        files |= {path.resolve(): path for path in (*paths, *folder.rglob(VERDICT_PATTERN))}
    verdicts, results, faults = {}, {}, []
    for _, path in sorted(files.items()):
        try:
            if path.match(VERDICT_PATTERN) and path not in folders:
                verdicts[path] = read_stored(Verdict, path)
            else:
                results[path] = read_stored(Result, path)
        except BadInput as fault:
            faults.append(fault)
    if not results:
        raise faults[0]
    for skipped in faults:
        warnings.warn(f"left out: {skipped}", stacklevel=3)
    return verdicts, results


def _run_files(path: Path, verdict: Verdict) -> list[Path]:
    return [(path.parent / "runs" / name / RESULT_NAME).resolve() for task in verdict.tasks for name in task.runs]


def _is_void(verdict: Verdict, runs: Sequence[Result]) -> bool:
    """Whether a run is unfinished, or the verdict lacks a score where no run shows a failure of the layer's own."""
    failed = {run.id for run in runs if run.failure}
    rates = {run.train["lr"] for run in runs if run.id in failed}
    for task in verdict.tasks:
        rungs = task.ladder.scores if task.ladder else [None] * len(task.scores)
        seeds = zip(task.chosen, task.scores, rungs, strict=False)
        if any(None in (score, *(scores or ())) and key not in failed for key, score, scores in seeds):
            return True
        if any(score is None and rate not in rates for rate, score in task.validation.items()):
            return True
    return any(map(is_unfinished, runs))


def _behaviours(results: Mapping[Path, Result]) -> dict[Path, str]:
    """A tag for each run of a model that behaved in several ways. Probes tell, as ids also differ by processor."""

    def model(path: Path) -> str:
        run = results[path]
        whole = "" if "backbone" in run.model.params else run.task.fingerprint  # It is built for its task.
        return repr([run.model.name, run.model.source_hash, run.model.params, whole])

    tags: dict[Path, str] = {}
    for paths in grouped((path for path in results if results[path].model.probe), model).values():
        runs = grouped(paths, lambda path: json_hash(results[path].model.probe))
        probes = {key: results[runs[key][0]].model.probe for key in sorted(runs)}
        kinds: list[list[str]] = []
        for key, probe in probes.items():
            alike = (kind for kind in kinds if all(agree(probe, probes[other]) is not False for other in kind))
            if (kind := next(alike, None)) is None:
                kinds.append(kind := [])
            kind.append(key)
        tags |= {path: f" @{kind[0][:6]}" for kind in kinds if kinds[1:] for key in kind for path in runs[key]}
    return tags


def _what_was_trained(run: Result) -> str:
    settings = {k: v for k, v in settings_of(run).items() if k.removeprefix("train.") not in MEASUREMENTS}
    return repr([run.model.name, run.label, run.seed, settings])


def _outcome(run: Result) -> str:
    """What no later measurement changes."""
    return repr([run.status, run.score, run.validation, [rung.score for rung in run.rungs]])


def _scores(verdict: Verdict) -> str:
    return repr([(task.validation, task.scores, task.ladder and task.ladder.scores) for task in verdict.tasks])


def _fullness(run: Result) -> tuple[bool, bool, int]:
    whole = run.memory.model_state
    return run.tested_for_leaks, bool(whole and whole.numbers is not None and not whole.lower_bound), len(flat(run))


def _has_state(task: TaskVerdict) -> bool:
    return bool(task.ladder and task.ladder.size.state is not None and not task.ladder.size.lower_bound)


def _names(files: Mapping[Path, tuple[str, str]]) -> dict[Path, str]:
    """The model's name for each file, from its model and what its run trained or its verdict's name.

    Where two files share both, all of that model's files in the largest folder that holds only one are named after it.
    """
    above = {path: [path.resolve(), *path.resolve().parents] for path in files}
    homes, names = set(), {}
    for (model, _), same in grouped(files, files.__getitem__).items():
        for path in same if same[1:] else ():
            shared = {folder for other in same if other != path for folder in above[other]}
            homes.add((model, [folder for folder in above[path] if folder not in shared][-1]))
    common = len(set.intersection(*(set(home.parents) for _, home in homes))) if homes else 0
    for path, (model, _) in files.items():
        home = next((folder for folder in above[path] if (model, folder) in homes), None)
        names[path] = f"{model} ({'/'.join(home.parts[common:])})" if home else model
    return names


def _order(result: Result) -> tuple[Any, ...]:
    settings = settings_of(result).values()
    values = [(0, value, "") if isinstance(value, int | float) else (1, 0, str(value)) for value in settings]
    return result.label, result.model.name, values, result.seed
