"""What a worker needs of a run's code and cannot load by name: a notebook's class, a lambda or a partial.

These pickles go only from a process to the workers that it starts. No result holds one.
"""

import io
import pickle
from functools import lru_cache
from types import FunctionType
from typing import Any

import cloudpickle

from seqbench.core.errors import BadInput
from seqbench.layers.classes import adopt, held, must_be_sent, plain_name, relocated
from seqbench.records.spec import RunSpec
from seqbench.tasks.own import adopt_tasks, held_task


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Never pickle an object of `__main__` by name, as workers do not have that module."""
        if not isinstance(value, type | FunctionType) and getattr(value, "__module__", None) == "__main__":
            if hasattr(value, "cache_parameters"):
                return _cached, (value.__wrapped__, value.cache_parameters())
            if callable(value) and type(value) not in self.dispatch_table and isinstance(value.__reduce_ex__(4), str):
                raise pickle.PicklingError(f"{value!r} is pickled only by its name")
        return super().reducer_override(value)


def pack(spec: RunSpec) -> bytes | None:
    builders, tasks = held(filter(must_be_sent, spec.model.parts)), held_task(spec.task.name, spec.task.params)
    if not builders and not tasks:
        return None
    try:
        _ByValue(file := io.BytesIO()).dump((builders, tasks))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        advice = "make that object inside the class, or move the class to a file"
        raise BadInput(f"{spec.model.name} cannot be sent to a worker ({error}): {advice}") from None
    return file.getvalue()


def unpack(spec: RunSpec, parcel: bytes | None) -> RunSpec:
    """Load the run's code anew. An edited mixer's result must not be filed under the old id."""
    builders, tasks = pickle.loads(parcel) if parcel else ({}, {})
    adopt(builders)
    adopt_tasks(tasks)
    found = relocated(spec, [part if part.location in builders else plain_name(part) for part in spec.model.parts])
    if found.id != spec.id:
        raise BadInput(f"the source of {spec.model.name}, or a library that it uses, has changed since it was loaded")
    return found
