"""Finding the results in some folders, and naming them so that they can be told apart."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seqbench.core.errors import BadInput
from seqbench.runs.folder import RESULT_NAME
from seqbench.runs.result import Result, read_stored
from seqbench.runs.verdict import VERDICT_PATTERN, Verdict
from seqbench_baselines.config import BackboneConfig


class Found(NamedTuple):
    verdicts: list[Verdict]
    results: dict[str, Result]
    """Every run, by id."""
    loose: list[Result]
    """The runs that are part of no suite."""
    folders: Mapping[str, Path] = {}

    def as_runs(self) -> "Found":
        return Found([], self.results, list(self.results.values()), self.folders)

    def shown(self) -> list[Result]:
        """The results, without the runs at rates that a suite tried and did not choose."""
        chosen = dict.fromkeys(key for verdict in self.verdicts for task in verdict.tasks for key in task.chosen)
        return [self.results[key] for key in chosen if key in self.results] + self.loose


def collect(folders: Sequence[Path]) -> Found:
    """An unreadable file is skipped with a warning. It is an error if no result can be read."""
    verdicts: dict[str, Verdict] = {}
    results, homes, faults = {}, {}, []
    for folder in folders:
        if not folder.exists():
            raise BadInput(f"there is no folder {folder}")
        paths = [folder] if folder.is_file() else sorted(folder.rglob(RESULT_NAME))
        if not paths:
            raise BadInput(f"{folder} holds no {RESULT_NAME}: name the --out folder of an eval or a sweep")
        for path in (*paths, *sorted(folder.rglob(VERDICT_PATTERN))):
            try:
                if path != folder and path.match(VERDICT_PATTERN):
                    verdicts[path.name] = read_stored(Verdict, path)
                else:
                    result = read_stored(Result, path)
                    results[result.id], homes[result.id] = result, path.parent
            except BadInput as fault:
                faults.append(fault)
    if not results:
        raise faults[0]
    for skipped in faults:
        warnings.warn(f"left out: {skipped}", stacklevel=2)
    in_suites = {name for verdict in verdicts.values() for task in verdict.tasks for name in task.runs}
    ordered = dict(sorted(results.items(), key=lambda item: _order(item[1])))
    loose = [result for key, result in ordered.items() if homes[key].name not in in_suites]
    return Found(list(verdicts.values()), ordered, loose, homes)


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


def differing(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    every = list(settings)
    keys = dict.fromkeys(key for each in every for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in every}) > 1]


def varying_keys(results: Sequence[Result]) -> list[str]:
    """The settings that differ between runs on one task. A mixer's own are compared within that mixer."""
    shared = ("task.", "train.", "device", *(f"model.{key}" for key in BackboneConfig.model_fields))
    seen: dict[tuple[str, str, str], set[str]] = defaultdict(set)
    for result in results:
        for key, value in settings_of(result).items():
            seen[key, "" if key.startswith(shared) else result.model.name, result.label].add(repr(value))
    return list(dict.fromkeys(key for (key, _, _), values in seen.items() if len(values) > 1))


def _order(result: Result) -> tuple[Any, ...]:
    values = [
        (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))
        for value in settings_of(result).values()
    ]
    return result.label, result.model.name, values, result.seed
