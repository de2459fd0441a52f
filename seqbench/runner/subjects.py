"""What a run trains on: a task, a ladder or a dataset folder. Opening one does not import torch."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.settings import Settings, section
from seqbench.records.spec import DataSpec
from seqbench.tasks.ladders import Ladder, load_ladder
from seqbench.tasks.lookup import get_task, with_params
from seqbench_generators.task import Rows, Task


class Subject(NamedTuple):
    kind: Literal["task", "ladder", "data"]
    name: Any
    """From Python, a task may also be a Task or the user's class."""

    def __str__(self) -> str:
        return f"{Path(self.name).stem} ladder" if self.kind == "ladder" else str(self.name)

    def open(self, settings: Settings) -> tuple[Task | Ladder, tuple[DataSpec, Rows] | None]:
        """With the `task.*` settings. A folder's bytes are checked, and it also gives its record and its row counts."""
        params = section(settings, "task")
        if self.kind == "ladder":
            return load_ladder(self.name, params), None
        if self.kind == "task":
            task = with_params(self.name, params) if isinstance(self.name, Task) else get_task(self.name, **params)
            return task, None
        if params:
            raise BadInput(f"task.{next(iter(params))} cannot be set with --data: the folder fixes the task")

        from seqbench.data.verify import verify  # It is slow to import.

        manifest = verify(Path(self.name))
        task, _, rows = manifest.identity
        return task, (DataSpec(path=str(Path(self.name).resolve()), content_hash=manifest.content_hash), rows)

    def settable(self) -> set[str]:
        if self.kind == "data":
            return set()
        return {f"task.{key}" for key in Ladder.of(self.open({})[0]).top.settable}
