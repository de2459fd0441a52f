"""Ladders: one task at several difficulties, its rungs. The built-in ones are the files in ladder_files/."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.files import json_hash
from seqbench.core.names import choose, fold, validate
from seqbench.core.settings import Settings, flatten, read_toml
from seqbench.core.user_code import names_code
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Rows, Task

_FOLDER = Path(__file__).with_name("ladder_files")

Level = int | float
_Rungs = Annotated[list[dict[str, Any] | StrictInt | StrictFloat], Field(max_length=32)]


class Rung(NamedTuple):
    level: Level
    task: Task
    trained: bool = True
    tested: bool = True
    rows: int | None = None
    """How many training rows it has, in a ladder that fixes a set of rows for each rung."""

    @property
    def official_rows(self) -> Rows:
        """The row counts of the rung's dataset on disk."""
        return self.task.rows._replace(train=self.rows or self.task.rows.train if self.trained else 0)


class Ladder(NamedTuple):
    name: str
    summary: str
    unit: str
    rungs: tuple[Rung, ...]
    """The trained rungs come first, in the order in which training takes them."""
    top: Task
    """The longest trained rung, and the highest of equals. Row counts in `train.*` are for this one."""
    settings: Settings
    """Its `model.*` and `train.*` keys."""
    single: bool = False
    """Whether it stands for a plain task, which keeps its own label, fingerprint and metric."""

    @classmethod
    def of(cls, what: "Task | Ladder") -> "Ladder":
        """A task is a ladder of one rung."""
        if isinstance(what, Ladder):
            return what
        return cls(what.name, what.summary(), "steps", (Rung(what.length, what),), what, {}, single=True)

    @property
    def label(self) -> str:
        return self.top.label if self.single else f"{self.name} ladder"

    @property
    def fingerprint(self) -> str:
        return self.top.fingerprint if self.single else rungs_hash(self.rungs)

    @property
    def metric(self) -> str:
        return self.top.metric if self.single else "area"

    @property
    def floor(self) -> float:
        return self.top.floor() if self.single else 0.0

    @property
    def tested(self) -> list[Rung]:
        return sorted((rung for rung in self.rungs if rung.tested), key=lambda rung: rung.level)


def rungs_hash(rungs: Iterable[Any]) -> str:
    """The same for rungs and for their stored form."""
    return json_hash([[r.level, r.task.fingerprint, r.trained, r.tested, r.rows] for r in rungs])[:16]


class _File(BaseModel):
    """docs/tasks.md explains the keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    task: str
    level: str
    rungs: _Rungs = Field(min_length=1)
    untrained: _Rungs = []
    tested: _Rungs = []
    rows: list[Annotated[int, Field(ge=1, le=2**60)]] = []
    params: dict[str, Any] = {}
    summary: str = ""
    unit: str = Field(default="", max_length=40)
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}


def ladder_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


def is_ladder_file(name: str) -> bool:
    return name.strip().lower().endswith(".toml")


def load_ladder(name: str | Path, changes: Mapping[str, Any] | None = None) -> Ladder:
    """A built-in ladder, or a TOML file. `changes` are task parameters for every rung."""
    name = str(name).strip()
    path = Path(name) if is_ladder_file(name) else _FOLDER / f"{choose(name, ladder_names(), 'ladder')}.toml"
    table = read_toml(path)
    try:
        if any(fold(key) == "task" and isinstance(value, dict) for key, value in table.items()):
            raise BadInput('write task = "NAME", and put the parameters that all rungs share under [params]')
        return _ladder(path, validate(_File, table, "ladder"), changes or {})
    except BadInput as fault:
        raise type(fault)(f"{name}: {fault}") from None


def _ladder(path: Path, file: _File, changes: Mapping[str, Any]) -> Ladder:
    if file.tested and file.untrained:
        raise BadInput("`tested` lists every rung to test, so move those of `untrained` into it")
    if file.rows and len(file.rows) != len(file.rungs):
        raise BadInput(f"`rows` has {len(file.rows)} counts for {len(file.rungs)} trained rungs")
    source = str(path.parent / file.task) if names_code(file.task) and ".py" in file.task.lower() else file.task
    keys = list(get_task(source).settable)
    level = choose(file.level, keys, "level")

    def named(params: Mapping[str, Any]) -> dict[str, Any]:
        return {choose(key, keys, "task parameter"): value for key, value in params.items()}

    def rung(given: dict[str, Any] | Level) -> Rung:
        own = named(given) if isinstance(given, dict) else {level: given}
        if varied := [key for key in own if key in named(changes)]:
            raise Forbidden(f"task.{varied[0]} cannot be set, as the rungs set it")
        if type(value := own.get(level)) not in (int, float) or not value or value < 0:
            raise BadInput(f"the rung {given} needs {level} as its level, a number above 0")
        try:
            return Rung(value, get_task(source, **named(file.params) | named(changes) | own))
        except BadInput as fault:
            raise type(fault)(f"the rung with {level}={value} is refused: {fault}") from None

    trained = [rung(given)._replace(rows=rows) for given, rows in itertools.zip_longest(file.rungs, file.rows)]
    tested = [*map(rung, file.tested)] or [*trained, *map(rung, file.untrained)]
    for rungs in (trained, tested):
        _require_alike(rungs, trained[0], level)
    rungs = [each._replace(tested=each.task in [other.task for other in tested]) for each in trained]
    rungs += [each._replace(trained=False) for each in tested if each.task not in [other.task for other in trained]]
    top = max(trained, key=lambda each: (each.task.length, each.level)).task
    settings = flatten({"model": file.model, "train": file.train})
    return Ladder(path.stem, file.summary or rungs[0].task.summary(), file.unit or level, tuple(rungs), top, settings)


def _require_alike(rungs: list[Rung], first: Rung, level: str) -> None:
    for one, other in itertools.pairwise(sorted(rung.level for rung in rungs)):
        if one == other:
            raise BadInput(f"two rungs have {level}={one}: give each a level of its own")
    for rung in rungs:
        for size in ("tokens", "channels", "outputs"):
            if (found := getattr(rung.task, size)) != (wanted := getattr(first.task, size)):
                raise Forbidden(
                    f"one model must take every rung, but {level}={rung.level} has {found} {size} and "
                    f"{level}={first.level} has {wanted}: vary another parameter, or use `seqbench sweep`"
                )
