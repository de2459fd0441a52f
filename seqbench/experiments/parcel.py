"""What a worker needs of a run's code and cannot load by name: a notebook's class, a lambda or a partial."""

import pickle
from pathlib import Path
from typing import NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.imports import imported_files, read_source
from seqbench.core.pickled import by_value
from seqbench.core.sources import users_texts
from seqbench.models.classes import adopt, held, must_be_sent, plain_name, relocated
from seqbench.runs.spec import RunSpec
from seqbench.tasks.own import adopt_tasks, held_task


class Parcel(NamedTuple):
    pickled: bytes
    texts: dict[str, bytes | None]
    """The user's files as the sender imported them. The pickled code may refer to them."""


def pack(spec: RunSpec) -> Parcel | None:
    builders = {part.location: held(part) for part in spec.model.parts if must_be_sent(part)}
    tasks = held_task(spec.task.name, spec.task.params)
    if not builders and not tasks:
        return None
    try:
        return Parcel(by_value((builders, tasks)), users_texts())
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        advice = "make that object inside the class, or move the class to a file"
        raise BadInput(f"{spec.model.name} cannot be sent to a worker ({error}): {advice}") from None


def unpack(spec: RunSpec, parcel: Parcel | None) -> RunSpec:
    """Load the run's code anew. An edited mixer's result must not be filed under the old id."""
    builders = {}
    if parcel:
        builders, tasks = pickle.loads(parcel.pickled)
        adopt(builders)
        adopt_tasks(tasks)
        for file in filter(None, imported_files().values()):
            if file in parcel.texts and parcel.texts[file] != read_source(Path(file)):
                raise BadInput(f"{file} has changed since it was imported: restart Python")
    return relocated(spec, [part if part.location in builders else plain_name(part) for part in spec.model.parts])
