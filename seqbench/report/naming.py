"""The settings that tell runs apart, and the names that follow from them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from seqbench.records.result import Result
from seqbench.records.verdict import Verdict
from seqbench.report.table import Column, Score, grouped
from seqbench.report.tables import setting_text
from seqbench_baselines.config import BackboneConfig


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


def task_names(scores: Sequence[Score]) -> dict[Column, str]:
    """Tasks of one name are told apart by their parameters, or else by their hashes."""
    tasks = [same[0].task for same in grouped(scores, lambda score: score.task.column).values()]
    names: dict[Column, str] = {}
    for name, same in grouped(tasks, lambda task: task.name).items():
        params = [task.spec.params if task.spec else {} for task in same]
        keys = differing(params)
        texts = [" ".join(f"{key}={setting_text(own[key])}" for key in keys if key in own) for own in params]
        if len(set(texts)) < len(texts) or max(map(len, texts)) > 60:
            texts = [f"#{task.fingerprint[-6:]}" for task in same]
        names |= {task.column: f"{name} {text}".strip() for task, text in zip(same, texts, strict=True)}
    return {task.column: names[task.column] for task in tasks}
