"""The one reader of what seqbench has stored. It brings old files up to date, before they are validated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash, read_json
from seqbench.core.names import explain
from seqbench.core.sources import text_hash
from seqbench.records.entry import Submission
from seqbench.records.ladder import reach
from seqbench.records.result import Result
from seqbench.records.spec import RunSpec, TrainConfig
from seqbench_generators.task import Task

Stored = TypeVar("Stored", bound=BaseModel)
Json = dict[str, Any]
Migration = Callable[[Json, Path], None]
"""Changes a file's content in place."""

_migrations: dict[type[BaseModel], list[tuple[int, Migration]]] = defaultdict(list)


def migration(schema: type[BaseModel], format: int) -> Callable[[Migration], Migration]:
    """Have the function applied to each file of that format. If it raises content["format"], the next one follows."""

    def register(migrate: Migration) -> Migration:
        _migrations[schema].append((format, migrate))
        return migrate

    return register


def is_newer(content: Any, schema: type[BaseModel]) -> bool:
    found = content.get("format") if isinstance(content, dict) else None
    return isinstance(found, int) and found > max(get_args(schema.model_fields["format"].annotation))


def read_stored(schema: type[Stored], path: Path) -> Stored:
    """A JSON file that seqbench wrote, at any format that it has ever had. `schema.format` is a Literal of numbers."""
    content = read_json(path)
    if is_newer(content, schema):
        raise BadInput(f"{path} has format {content['format']}, which is newer than this seqbench: upgrade it")
    try:
        for format, migrate in _migrations[schema]:
            if isinstance(content, dict) and content.get("format") == format:
                migrate(content, path)
        return schema.model_validate(content)
    except ValidationError as error:
        fault = explain(error, path.stem)
    except (LookupError, TypeError, AttributeError) as error:
        fault = f"reading it raised {error!r}"
    raise BadInput(f"{path} is damaged or is not seqbench's: {fault}")


@migration(RunSpec, format=1)
def _device_from_the_result(spec: Json, path: Path) -> None:
    if (path := path.with_name("result.json")).exists():
        result = read_stored(Result, path)
        spec["device"] = None if result.status == "out-of-memory" else result.hardware.get("device")


@migration(Result, format=1)
def _no_guess_as_a_fact(result: Json, _: Path) -> None:
    """An estimate, or a rank that is only a lower bound, was once given as the model's state."""
    memory, reason = result.get("memory", {}), "it was not counted, which repeating its command does"
    if not (memory.get("state") and (whole := memory.get("model_state"))):
        return
    sources = {layer.get("counted_from") for layer in memory["state"]["layers"]}
    if "estimate" in sources:
        memory["model_state"] = {"length": whole["length"], "reason": reason}
    elif sources & {"operators", "measurement"} and whole["numbers"] and not whole.get("lower_bound"):
        whole.update(lower_bound=True, reason=reason)


@migration(Result, format=1)
def _no_credit_for_a_missing_rung(result: Json, _: Path) -> None:
    """The reach once passed a rung that had failed, and a rung that ran out of memory counted as 0."""
    rungs, reason = result.get("rungs", []), "it ran out of memory, and repeating the command tries it again"
    if None in (scores := [rung["score"] for rung in rungs]):
        result["metrics"]["reach"] = reach([rung["level"] for rung in rungs], scores).level
    if any(rung["reason"] == reason for rung in rungs):
        result.update(status="out-of-memory", reason=reason, validation=None)
        result["metrics"].update(area=None, reach=None)


@migration(Result, format=1)
def _later_settings_at_their_defaults(result: Json, _: Path) -> None:
    result["train"] = TrainConfig().model_dump(include={"primer_score", "primer_share"}) | result["train"]
    if {"backbone", "short_conv"} <= (params := result["model"]["params"]).keys():
        result["model"]["params"] = {"conv_skip": False, "equal_parameters": False} | params


# An entry of the board cannot be migrated, as its hashes are what is checked. These say how old ones were made.


def format1_id(spec: RunSpec) -> str:
    """`spec.task.params` must be without the parameters that the task has gained since."""
    model = {"name": True, "parts": {"__all__": {"location", "version", "libraries"}}}
    unknown: dict[str, Any] = {"format": True, "device": True, "trainer": True, "data": {"path"}, "model": model}
    return json_hash(spec.model_dump(mode="json", exclude=unknown, exclude_defaults=True))[:16]


def entry_ids(entry: Submission, spec: RunSpec, task: Task) -> Iterator[str]:
    """The ids that an entry may give a run. A suite that was begun in format 1 has ids of both kinds."""
    for hardware in entry.hardware if entry.format > 1 else ():
        yield spec.model_copy(update={"device": hardware.device}).id
    yield format1_id(spec.model_copy(update={"task": spec.task.model_copy(update={"params": task.keyed_params})}))


def entry_source_hash(entry: Submission, code_hash: str, texts: Iterable[bytes]) -> str:
    """Before format 3 it was of the files' text, and in a hybrid also of baselines' text that is now gone."""
    if entry.format > 2:
        return code_hash
    return text_hash(texts) if all(mixer.file for mixer in entry.model.mixers) else entry.model.source_hash


def may_have_lacked_memory(entry: Submission) -> bool:
    """Before format 3, a run that ran out of memory could be submitted."""
    return entry.format < 3
