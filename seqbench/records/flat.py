"""Results as the rows of one table, with a column for each figure, such as memory.state.size."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from seqbench.records.result import Result

_NAMED_BY = {"rungs": "level", "by_length": "length"}
"""The items of other lists are named by their places."""
_LEFT_OUT: dict[str, Any] = {"ladder": {"rungs"}, "probe": True, "model": {"probe"}}


def _leaves(value: Any, path: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = {item.get(_NAMED_BY.get(path[-1]), place): item for place, item in enumerate(value)}
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, str(key)))
    elif value not in (None, []):
        yield ".".join(path), json.dumps(value) if isinstance(value, list) else value


def flat(result: Result) -> dict[str, Any]:
    """Without what is null. A ladder's tasks and the probes are left to result.json."""
    first = {"model": result.model.name, "task": result.label, "seed": result.seed, "status": result.status}
    first |= {"metric": result.metric, "score": result.score}
    return first | dict(_leaves(result.model_dump(mode="json", exclude=_LEFT_OUT), ()))


def columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    """A column whose values are of different kinds, as two layers' options may be, becomes text."""
    found = {}
    for name in dict.fromkeys(name for row in rows for name in row):
        values = [row.get(name) for row in rows]
        kinds = {type(value) for value in values if value is not None}
        too_large = any(type(value) is int and abs(value) >= 2 ** (53 if float in kinds else 63) for value in values)
        as_text = too_large or (len(kinds) > 1 and kinds != {int, float})
        found[name] = [None if value is None else str(value) for value in values] if as_text else values
    return found
