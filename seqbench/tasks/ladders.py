"""Ladders: one task at several difficulties, its rungs. The built-in ones are the files in ladder_files/."""

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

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
    longer: bool = False
    """Whether it is scored apart from the others, as length generalization."""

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
    primers: tuple[Rung, ...] = ()
    """Easy rungs that come before the others. Each trains alone until it is solved."""
    recipe: str | None = None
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
        return self.top.fingerprint if self.single else rungs_hash(self.rungs, self.primers)

    @property
    def metric(self) -> str:
        return self.top.metric if self.single else "area"

    @property
    def floor(self) -> float:
        return self.top.floor() if self.single else 0.0

    @property
    def tested(self) -> list[Rung]:
        return sorted((rung for rung in self.rungs if rung.tested), key=lambda rung: rung.level)


def rungs_hash(rungs: Iterable[Any], primers: Iterable[Any]) -> str:
    """The same for rungs and for their stored form."""
    fields = [[r.level, r.task.fingerprint, r.trained, r.tested, r.rows] + ["longer"] * r.longer for r in rungs]
    return json_hash([*fields, *(primer.task.fingerprint for primer in primers)])[:16]


class _File(BaseModel):
    """docs/tasks.md explains the keys."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    task: str
    level: str
    rungs: _Rungs = Field(min_length=1)
    primers: _Rungs = []
    longer: _Rungs = []
    untrained: _Rungs = []
    tested: _Rungs = []
    rows: list[Annotated[int, Field(ge=1, le=2**60)]] = []
    params: dict[str, Any] = {}
    summary: str = ""
    unit: str = Field(default="", max_length=40)
    recipe: Literal["ladder", "ladder-v1"] | None = None
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}


def ladder_names(earlier: bool = False) -> list[str]:
    """With `earlier`, also those that frozen suites keep, such as v1/recall."""
    paths = _FOLDER.glob("**/*.toml" if earlier else "*.toml")
    return sorted(path.relative_to(_FOLDER).with_suffix("").as_posix() for path in paths)


def is_ladder_file(name: str) -> bool:
    return name.strip().lower().endswith(".toml")


def load_ladder(name: str | Path, changes: Mapping[str, Any] | None = None) -> Ladder:
    """A built-in ladder, or a TOML file. `changes` are task parameters for every rung."""
    name = str(name).strip()
    known = ladder_names(earlier="/" in name)
    path = Path(name) if is_ladder_file(name) else _FOLDER / f"{choose(name, known, 'ladder')}.toml"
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
    if file.rows and file.primers:
        raise BadInput("`rows` fixes the order of training, so it cannot go with `primers`")
    if file.rows and len(file.rows) != len(file.rungs):
        raise BadInput(f"`rows` has {len(file.rows)} counts for {len(file.rungs)} trained rungs")
    source = str(path.parent / file.task) if names_code(file.task) and ".py" in file.task.lower() else file.task
    keys = list(get_task(source).settable)
    level = choose(file.level, keys, "level")

    def named(params: Mapping[str, Any]) -> dict[str, Any]:
        return {choose(key, keys, "task parameter"): value for key, value in params.items()}

    def rung(given: dict[str, Any] | Level, is_primer: bool = False) -> Rung:
        own, what = named(given) if isinstance(given, dict) else {level: given}, "primer" if is_primer else "rung"
        if not is_primer and (varied := [key for key in own if key in named(changes)]):
            raise Forbidden(f"task.{varied[0]} cannot be set, as the rungs set it")
        value: Any = own.get(level)
        if type(value) not in (int, float) or (value <= 0 and not is_primer):
            raise BadInput(f"the {what} {given} needs {level} as its level, a number above 0")
        try:
            return Rung(value, get_task(source, **named(file.params) | named(changes) | own))
        except BadInput as fault:
            raise type(fault)(f"the {what} with {level}={value} is refused: {fault}") from None

    trained = [rung(given)._replace(rows=rows) for given, rows in itertools.zip_longest(file.rungs, file.rows)]
    tested = [*map(rung, file.tested)] or [*trained, *map(rung, file.untrained)]
    tested += [rung(given)._replace(longer=True) for given in file.longer]
    primers = tuple(rung(given, is_primer=True)._replace(tested=False) for given in file.primers)
    for rungs in (trained, tested, *([primer] for primer in primers)):
        _require_alike(rungs, trained[0], level)
    rungs = [each._replace(tested=each.task in [other.task for other in tested]) for each in trained]
    rungs += [each._replace(trained=False) for each in tested if each.task not in [other.task for other in trained]]
    top = max(trained, key=lambda each: (each.task.length, each.level)).task
    settings = flatten({"model": file.model, "train": file.train})
    if short := [each.level for each in tested if each.longer and each.task.length <= top.length]:
        raise BadInput(f"{level}={short[0]} is in `longer`, and no longer than a trained rung: put it in `untrained`")
    if long := [each.level for each in primers if each.task.length > top.length]:
        raise BadInput(f"the primer with {level}={long[0]} is longer than every trained rung: make it shorter")
    summary, unit = file.summary or rungs[0].task.summary(), file.unit or level
    return Ladder(path.stem, summary, unit, tuple(rungs), top, settings, primers, file.recipe)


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
