"""Reading what users type: names in any case, and values checked with a message in plain words."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError

from seqbench.core.errors import BadInput, Forbidden

Schema = TypeVar("Schema", bound=BaseModel)


def fold(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def choose(name: str, choices: Iterable[str], what: str) -> str:
    """The choice that `name` spells, whatever its case and its use of `_` or `-`."""
    choices = list(choices)
    if name in choices:
        return name
    folded = {fold(choice): choice for choice in choices}
    if fold(name) in folded:
        return folded[fold(name)]
    nearest = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.5)
    hint = f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""
    raise BadInput(f"unknown {what} {name!r}.{hint}\nChoose from: {', '.join(folded.values()) or '(none)'}.")


def validate(schema: type[Schema], values: Mapping[str, Any], what: str) -> Schema:
    """An instance of `schema`. `what` names the values in messages: "task", "model" or "train"."""
    cleaned = {}
    for key, value in values.items():
        key = choose(key, schema.model_fields, f"{what} key")
        annotation = schema.model_fields[key].annotation
        kinds = (annotation, *get_args(annotation))
        if get_origin(annotation) is Literal and all(isinstance(choice, str) for choice in get_args(annotation)):
            value = choose(str(value), get_args(annotation), f"{what}.{key}")
        elif isinstance(value, bool) and bool not in kinds and (int in kinds or float in kinds):
            raise BadInput(f"{what}.{key}={str(value).lower()} must be a number")
        cleaned[key] = value
    try:
        return schema(**cleaned)
    except ValidationError as error:
        # A rule about several values has no location. Limits on a task's values differ from task to task.
        fault = error.errors()[0]
        forbidden = not fault["loc"] or (what == "task" and fault["type"].startswith(("greater", "less", "multiple")))
        raise (Forbidden if forbidden else BadInput)(explain(error, what)) from None


def explain(error: ValidationError, what: str) -> str:
    """The first fault of a failed validation, in one line."""
    fault = error.errors()[0]
    rule = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if not fault["loc"]:
        return f"{what}: {rule}"
    key = ".".join(str(part) for part in (what, *fault["loc"]))
    if fault["type"] == "missing":
        return f"{key} is missing"
    value = repr(fault["input"])
    if fault["type"] == "multiple_of":
        step = fault["ctx"]["multiple_of"]
        rule += f", such as {(int(fault['input']) // step + 1) * step}"
    return f"{key}={value if len(value) < 60 else value[:57] + '...'}: {rule}"
