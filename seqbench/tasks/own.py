"""A user's own task. What is stored about one describes it fully, so reading a dataset or a result runs no code."""

import inspect
import json
import math
import os
import re
import sys
from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from types import ModuleType
from typing import Annotated, Any, ClassVar, Self, cast

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from seqbench.core.errors import BadInput
from seqbench.core.fingerprint import builder_code
from seqbench.core.names import validate
from seqbench.core.sources import module_code, text_hash
from seqbench.core.user_code import find_class, is_named_file
from seqbench_generators.facts import Facts
from seqbench_generators.floors import accuracy_floor, r2_floor
from seqbench_generators.rng import Array, streams
from seqbench_generators.scoring import IGNORE, R2, Accuracy
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB, Column, Preset, Presets, Task, integers

PREFIX = "own-"
NAMED = "SEQBENCH_TASKS"
"""The environment variable that lists, a line each, the classes that the user has named. Workers inherit it."""

Size = Annotated[int, Field(ge=1, le=MAX_LENGTH)]


class OwnTask(BaseModel):
    """Subclass this, declare the task's parameters as fields with defaults, and write `sample`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    causal: ClassVar[bool] = True
    added_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that came later. At their defaults, the rows are drawn as they were before them."""

    @abstractmethod
    def sample(self, rng: np.random.Generator) -> tuple[Any, Any]:
        """The inputs and targets of one row, drawn from `rng` alone.

        With a field `vocab_size`: tokens [length] and labels [length] below it, where a label of -100 is not scored.
        Without: real numbers [length, channels], and real targets [steps, outputs] that align with the last steps.
        """

    def floor(self) -> float | None:
        """The score of the best predictor that ignores the input. None has it estimated."""
        return None

    def facts(self, inputs: Any, targets: Any) -> Mapping[str, Any]:
        """For `seqbench inspect`: by name, a number or a word for each step of one row, or one for all its steps."""
        return {}

    def mistake(self, inputs: Any, targets: Any, position: int, given: int) -> str | None:
        """For `seqbench inspect`: the kind of mistake that it is to give that label there, in one row."""
        return None


_classes: dict[tuple[str, str], type[OwnTask]] = {}
"""By name and source hash."""


class Described(Task):
    """An OwnTask as data. It makes rows only where the user has named its class."""

    presets: ClassVar[Presets] = {"mini": Preset({})}
    floor_rows = 2048

    options: str
    """The task's own parameters, as JSON."""
    source_hash: str
    bidirectional: bool
    vocab_size: int | None = Field(ge=1, le=MAX_VOCAB)
    steps: Size
    input_size: Size
    target_steps: Size
    target_size: Size
    stated_floor: float = Field(ge=0, le=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return described, (self.name, self.params)

    @property
    def input_column(self) -> Column:
        if self.vocab_size:
            return integers(self.steps, 0, self.vocab_size - 1)
        return Column((self.steps, self.input_size), np.dtype(np.float32))

    @property
    def target_column(self) -> Column:
        if self.vocab_size:
            return integers(self.steps, IGNORE, self.vocab_size - 1)
        return Column((self.target_steps, self.target_size), np.dtype(np.float32))

    @property
    def tokens(self) -> int | None:
        return self.vocab_size

    @property
    def outputs(self) -> int:
        return self.vocab_size or self.target_size

    def floor(self) -> float:
        return self.stated_floor

    @property
    def log_distinct_rows(self) -> float:
        return _log_distinct_rows(self) if self.can_draw else math.inf

    @property
    def settable(self) -> dict[str, Any]:
        return dict(json.loads(self.options))

    @property
    def argument(self) -> str:
        return f"FILE.py:{self.name.removeprefix(PREFIX)}"

    @property
    def can_draw(self) -> bool:
        key = self.name, self.source_hash
        for location in os.environ.get(NAMED, "").split("\n"):
            if key not in _classes and location.lower().endswith(f":{self.name.removeprefix(PREFIX).lower()}"):
                _register(find_class(location, OwnTask)[1])
        return key in _classes

    @property
    def own_class(self) -> type[OwnTask]:
        if not self.can_draw:
            raise BadInput(f"making rows of {self.name} runs its code, as it was then: set {NAMED}={self.argument}")
        return _classes[self.name, self.source_hash]

    def at_length(self, length: int) -> Self:
        if "seq_len" not in self.settable:
            raise ValueError(f"{self.name} has no parameter seq_len")
        return cast(Self, describe(self.own_class, self.settable | {"seq_len": length}))

    def facts(self, inputs: Array, targets: Array) -> Facts:
        """Only the scored steps are read. The others get the value of the first of those."""
        if not self.can_draw:
            return {}
        found, scored = (
            _own(self).facts(_widened(inputs), _widened(targets)),
            self.scoring(self).scored(targets[None])[0][0],
        )
        steps = np.where(scored, np.arange(self.steps), scored.argmax())
        with suppress(TypeError, ValueError):
            facts = {str(k): np.array(np.broadcast_to(v, self.steps)[steps].tolist()) for k, v in dict(found).items()}
            is_sound = all(values.dtype.kind in "biuU" or np.isfinite(values).all() for values in facts.values())
            if is_sound and not {"position", "rung"} & facts.keys() and facts.keys() == _fact_names(self):
                return facts
        raise BadInput(
            f"{self.name}: facts must give the same names in every row, other than position and rung, each with a "
            f"finite number or a word for the row or for all {self.steps} steps"
        )

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str | None:
        kind = _own(self).mistake(_widened(inputs), _widened(targets), position, given) if self.can_draw else None
        return None if kind is None else str(kind)

    def rngs(self, stream: object, rows: Array) -> Array:
        """Neither the floor nor an edit to the file changes what a row is drawn from."""
        own = self.own_class.model_validate_json(self.options)
        fields = type(own).model_fields
        unused = {key for key, value in own if key in own.added_fields and value == fields[key].default}
        return streams([self.name, own.model_dump_json(exclude=unused) if unused else self.options, stream], rows)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        own = _own(self)
        for key, *places in zip(rngs, inputs, targets, strict=True):
            for what, found, place in zip(("inputs", "targets"), _sample(own, key), places, strict=True):
                if found.shape != place.shape:
                    raise BadInput(f"{self.name}: {what} must always be {list(place.shape)}, not {list(found.shape)}")
                if self.vocab_size:
                    unscored = (found == IGNORE) & (what == "targets")
                    if not (unscored | (found >= 0) & (found < self.vocab_size) & (found % 1 == 0)).all():
                        raise BadInput(f"{self.name}: {what} must be whole numbers in 0..{self.vocab_size - 1}")
                elif not (np.abs(found) <= np.finfo(np.float32).max).all():
                    raise BadInput(f"{self.name}: {what} must be finite in float32")
                place[:] = found


def _own(task: Described) -> OwnTask:
    return task.own_class(**task.settable)


@cache
def _fact_names(task: Described) -> set[str]:
    return set(map(str, _own(task).facts(*(_widened(part[0]) for part in task.draw("facts", np.arange(1))))))


def _widened(row: Array) -> Array:
    """Stored tokens may be bytes, on which a user's arithmetic would wrap around."""
    return row if row.dtype.kind == "f" else row.astype(np.int64)


@cache
def _log_distinct_rows(task: Described) -> float:
    """A birthday estimate, from how many pairs of drawn rows have the same inputs. A single pair is taken for luck."""
    rows = min(max(2**24 // task.row_bytes, 32), task.floor_rows)
    counts = Counter(hash(task.draw("distinct", np.array([row]))[0].tobytes()) for row in range(rows))
    same = sum(math.comb(count, 2) for count in counts.values())
    return math.log(math.comb(rows, 2) / same) if same > 1 else math.inf


def _sample(own: OwnTask, key: Array) -> list[Array]:
    made = own.sample(np.random.default_rng(key))
    if not isinstance(made, tuple) or len(made) != 2:
        raise BadInput(f"{type(own).__name__}.sample must return (inputs, targets), not a {type(made).__name__}")
    try:
        return [np.asarray(part, np.float64) for part in made]
    except (TypeError, ValueError) as error:
        raise BadInput(f"{type(own).__name__}.sample must return two arrays of numbers: {error}") from None


@cache
def _kind(name: str, real: bool, causal: bool) -> type[Described]:
    attributes = {"name": name, "scoring": R2 if real else Accuracy, "causal": causal}
    return type("Described", (Described,), attributes | {"__doc__": "A user's own task.", "__module__": __name__})


def described(name: str, params: Mapping[str, Any]) -> Described:
    if not re.fullmatch(rf"{PREFIX}\w{{1,100}}", name):
        raise BadInput(f"{name!r} is not the name of a task")
    task = validate(_kind(name, params.get("vocab_size") is None, not params.get("bidirectional")), params, "task")
    if task.target_steps > task.steps:
        raise BadInput(f"{name} has {task.target_steps} targets for {task.steps} steps")
    return task


@cache
def _register(kind: type[OwnTask]) -> tuple[str, str]:
    key = PREFIX + kind.__name__, builder_code(kind).digest
    _classes[key] = kind
    module = sys.modules.get(kind.__module__) if kind.__module__ != "abc" else None  # As `type(...)` sets it.
    if getattr(module, "__file__", None):  # Earlier datasets and runs hold this.
        _classes[key[0], text_hash(module_code(cast(ModuleType, module)).texts.values())] = kind
    return key


def is_same_task(stored: Task, task: Task) -> bool:
    """A user's task may be stored under a hash of its files' text, and now be known by one of their code."""
    if not (isinstance(stored, Described) and isinstance(task, Described) and stored.can_draw and task.can_draw):
        return stored == task
    return stored.options == task.options and _register(stored.own_class) == _register(task.own_class)


def held_task(name: str, params: Mapping[str, Any]) -> dict[tuple[str, str], type[OwnTask]]:
    """The task's class, if it came from Python and so a worker cannot find it by itself."""
    key = name, params.get("source_hash", "")
    return {key: _classes[key]} if key in _classes and not is_named_file(_classes[key].__module__) else {}


def adopt_tasks(classes: Mapping[tuple[str, str], type[OwnTask]]) -> None:
    _classes.update(classes)


def describe(source: str | type[OwnTask], params: Mapping[str, Any]) -> Described:
    """Run the user's class to learn its shapes and its floor."""
    if isinstance(source, str):
        location, source, _ = find_class(source, OwnTask)
        os.environ[NAMED] = "\n".join(filter(None, dict.fromkeys([*os.environ.get(NAMED, "").split("\n"), location])))
    if not (isinstance(source, type) and issubclass(source, OwnTask)) or inspect.isabstract(source):
        raise BadInput(f"{source!r:.80} must be a subclass of seqbench.OwnTask with a method sample(self, rng)")
    own = validate(source, params, "task")
    _classes[_register(source)] = source  # A copy of the file may read other settings beside it.
    rows = text_hash(part.tobytes() for key in range(4) for part in _sample(own, np.full(2, key, np.uint64)))
    return _describe(own.model_dump_json(), source, rows)


def named_again(stored: Task, source: str | type[OwnTask]) -> Described:
    """A stored task from its class as it is now, which may have gained its facts since."""
    if not isinstance(stored, Described) or (new := describe(source, stored.settable)).name != stored.name:
        raise BadInput(f"--task must name the class of your own task, and these rows are of {stored.label}")
    return new


@cache
def _describe(options: str, kind: type[OwnTask], rows: str) -> Described:
    """`rows` keeps the cache from answering for a class that now draws others."""
    own, (name, source_hash) = kind.model_validate_json(options), _register(kind)
    (inputs, targets), again = _sample(own, np.zeros(2, np.uint64)), _sample(own, np.zeros(2, np.uint64))
    vocab_size = getattr(own, "vocab_size", None)
    given, wanted = list(inputs.shape), list(targets.shape)
    if (inputs.ndim, targets.ndim) != ((1, 1) if vocab_size else (2, 2)):
        raise BadInput(
            f"{name} gives inputs {given} and targets {wanted}: give [length] tokens and labels with a "
            "field vocab_size, or else real [length, channels] and [steps, outputs]"
        )
    if not inputs.size or not targets.size or len(inputs) > MAX_LENGTH:
        raise BadInput(f"{name} gives {given} and {wanted}: a row has 1 to {MAX_LENGTH:,} steps")
    if vocab_size and all((_sample(own, np.full(2, key))[1] == IGNORE).all() for key in range(64)):
        raise BadInput(f"{name} has no scored target in 64 rows: every label is {IGNORE}")
    if not all(np.array_equal(a, b, equal_nan=True) for a, b in zip((inputs, targets), again, strict=True)):
        raise BadInput(f"{name} gives two different rows from the same rng: draw only from the rng that it is given")
    params = {
        "options": options,
        "source_hash": source_hash,
        "bidirectional": not own.causal,
        "vocab_size": vocab_size,
        "steps": len(inputs),
        "input_size": 1 if vocab_size else inputs.shape[1],
        "target_steps": len(targets),
        "target_size": 1 if vocab_size else targets.shape[1],
    }
    if (floor := own.floor()) is None:
        uncached = (accuracy_floor if vocab_size else r2_floor).__wrapped__
        floor = uncached(described(name, params | {"stated_floor": 0.0}))
    return described(name, params | {"stated_floor": floor})
