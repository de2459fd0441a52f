"""What every task is: checked parameters, the shape of a row, and a pure function from index to row."""

import hashlib
import json
import math
import operator
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, ConfigDict

from seqbench_generators.facts import Facts
from seqbench_generators.rng import Array, streams
from seqbench_generators.scoring import IGNORE, Accuracy, Scoring

SPLITS = ("train", "validation", "test")
MAX_LENGTH = 2**22
MAX_VOCAB = 2**24
MAX_INDEX = 2**63 - 1


class Rows(NamedTuple):
    train: int
    validation: int
    test: int


MINI_ROWS = Rows(20_000, 256, 1024)


@dataclass(frozen=True)
class Preset:
    """A named size: the parameters, the official dataset's rows, and how the harness trains on it.

    `recipe` names a table of seqbench's recipes.toml; `settings` are `--set` keys laid over it.
    """

    params: Mapping[str, Any]
    rows: Rows = MINI_ROWS
    recipe: str = "mini"
    settings: Mapping[str, Any] = field(default_factory=dict)


Presets = Mapping[str, Preset]


def mad_presets(mini: Mapping[str, Any], paper: Mapping[str, Any]) -> Presets:
    return {"mini": Preset(mini, recipe="mini-small"), "paper": Preset(paper, Rows(12_800, 1280, 1280), "mad")}


class Column(NamedTuple):
    """The shape and type of one row's inputs or targets."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def integers(length: int, low: int, high: int) -> Column:
    """`length` integers in the narrowest type that holds low..high."""
    types = (np.uint8, np.int8, np.int16, np.uint16, np.int32)
    return Column((length,), next(np.dtype(t) for t in types if np.iinfo(t).min <= low <= high <= np.iinfo(t).max))


class Task(BaseModel):
    """A task at fixed parameters. A row depends on (name, version, params, seed, split, index) alone.

    A subclass declares its parameters as fields. The first line of its docstring is its summary.
    Any change to the bytes that it makes needs a new class with the next `version`, beside the old one.
    A new parameter is no such change, so long as its default makes the rows as before.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    name: ClassVar[str]
    version: ClassVar[int] = 1
    presets: ClassVar[Presets]
    scoring: ClassVar[type[Scoring]] = Accuracy
    """Its loss and its metrics."""
    first_defaults: ClassVar[tuple[str, ...]] = ()
    """The parameters with a default that its first release had. Their values key the rows even at the default."""
    causal: ClassVar[bool] = True
    """Whether a model must not see the future."""
    bottleneck: ClassVar[bool] = False
    """Whether all targets must be decoded from the last position's hidden vector."""
    pooled: ClassVar[bool] = False
    """Whether the one target, at the last position, is read from the mean of all positions' hidden vectors."""
    next_token: ClassVar[bool] = False
    """Whether training predicts every next token, though only the targets are scored."""
    facts_in_metrics: ClassVar[bool] = False
    """Whether every result has the accuracy by each of `facts`."""
    floor_rows: ClassVar[int] = 16_384
    """The most rows that an estimated floor draws."""
    fills_everything: ClassVar[bool] = False
    """Whether `fill` writes every number, so that its arrays need not start as zeros."""

    preset: str = "mini"
    """Where the parameters, row counts and recipe started from. It has no effect on the bytes."""

    @property
    @abstractmethod
    def input_column(self) -> Column:
        """[length] for tokens or pixels, [length, channels] for real numbers."""

    @property
    @abstractmethod
    def target_column(self) -> Column:
        """[length] class labels, or [steps, outputs] real numbers that align with the last steps."""

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers a model gives at each step: classes, or target channels."""

    @abstractmethod
    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        """Write row b of both arrays, which start as zeros, with draws from `rngs[b]` only."""

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        """`fill` for the validation and test splits."""
        self.fill(rngs, inputs, targets)

    @abstractmethod
    def floor(self) -> float:
        """The score of the best predictor that ignores the input."""

    @property
    def tokens(self) -> int | None:
        """The size of the input vocabulary; None where inputs are real numbers or pixels."""
        return None

    @property
    def padded(self) -> bool:
        """Whether rows may end in padding: the last token, or steps whose last channel is 0 and not 1."""
        return False

    @property
    def demand(self) -> int | None:
        """How many things a model must remember: the divisor of task-adjusted ESS."""
        return None

    @property
    def log_distinct_rows(self) -> float:
        """The natural log of about how many different rows there are."""
        return math.inf

    def facts(self, inputs: Array, targets: Array) -> Facts:
        """What is known of one row's targets, such as the distance to their sources: by name, a value for each step."""
        return {}

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str | None:
        """The kind of mistake that it is to give that label there, in one row."""
        return None

    def word(self, token: int) -> str:
        """An input token as a person would read it."""
        return str(token)

    def at_length(self, length: int) -> Self:
        """The same problem at another length, for testing a trained model there."""
        if "seq_len" not in self.params:
            raise ValueError(f"{self.name} has no form at other lengths")
        return self._with(seq_len=length)

    def _with(self, **changes: object) -> Self:
        """A validated copy. Without `iter`, `dict` would take a parameter named `keys` for a mapping's method."""
        return self.model_validate(dict(iter(self)) | changes)

    @classmethod
    def summary(cls) -> str:
        return str(cls.__doc__).partition("\n")[0]

    @property
    def length(self) -> int:
        """The number of steps in an input."""
        return self.input_column.shape[0]

    @property
    def channels(self) -> int:
        """The numbers in one step of an input."""
        return math.prod(self.input_column.shape[1:])

    @property
    def row_bytes(self) -> int:
        return self.input_column.nbytes + self.target_column.nbytes

    @property
    def params(self) -> dict[str, Any]:
        return {key: value for key, value in self if key != "preset"}

    @property
    def keyed_params(self) -> dict[str, Any]:
        """The parameters that rows and ids depend on. One that was added later counts only away from its default."""
        fields = type(self).model_fields
        return {k: v for k, v in self.params.items() if v != fields[k].default or k in self.first_defaults}

    @property
    def metric(self) -> str:
        return self.scoring.metric

    @property
    def settable(self) -> dict[str, Any]:
        """The `task.*` keys."""
        return self.params

    @property
    def argument(self) -> str:
        """What names it on the command line."""
        return self.label

    @property
    def can_draw(self) -> bool:
        """False for imported rows, and for a user's task that is known only from a stored description."""
        return True

    @property
    def label(self) -> str:
        return f"{self.name}/{self.preset}"

    @property
    def rows(self) -> Rows:
        """The row counts of the official dataset."""
        return self.presets[self.preset].rows

    @property
    def fingerprint(self) -> str:
        """Equal for two tasks exactly when they make the same rows."""
        identity = json.dumps([self.name, self.version, self.keyed_params], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:16]

    def batch(self, split: str, start: int = 0, count: int = 1, seed: int = 0) -> tuple[Array, Array]:
        """Inputs and targets of rows start..start+count-1."""
        start, count = operator.index(start), operator.index(count)
        if start < 0 or count < 0 or start + count > MAX_INDEX:
            raise ValueError(f"start={start} and count={count} must give rows between 0 and 2^63")
        return self.take(split, start + np.arange(count, dtype=np.int64), seed)

    def take(self, split: str, rows: Array, seed: int = 0) -> tuple[Array, Array]:
        """Inputs and targets of the rows with these indices, in their order."""
        if split.lower() not in SPLITS:
            raise ValueError(f"unknown split {split!r}: choose from {', '.join(SPLITS)}")
        rows = np.asarray(rows)
        if rows.ndim != 1 or (rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0)):
            raise ValueError("rows must be a list of whole numbers, none negative")
        if operator.index(seed) < 0:
            raise ValueError(f"seed={seed} must not be negative")
        return self.draw([int(seed), split.lower()], rows, held_out=split.lower() != "train")

    def draw(self, stream: object, rows: Array, held_out: bool = True) -> tuple[Array, Array]:
        """Rows of any named stream. The splits are such streams, and so is the one that floors use."""
        blank = np.empty if self.fills_everything else np.zeros
        inputs, targets = (blank((len(rows), *c.shape), c.dtype) for c in (self.input_column, self.target_column))
        (self.fill_held_out if held_out else self.fill)(self.rngs(stream, rows), inputs, targets)
        return inputs, targets

    def rngs(self, stream: object, rows: Array) -> Array:
        return streams([self.name, self.version, self.keyed_params, stream], rows)

    def fixed_rng(self) -> Array:
        """For what is the same in every row, split and seed."""
        rng: Array = self.rngs("fixed", np.zeros(1))[0]
        return rng


class TokenTask(Task):
    """Tokens in, and a token or IGNORE at every position out. Trained by cross-entropy."""

    seq_len: int
    vocab_size: int

    @property
    def input_column(self) -> Column:
        return integers(self.seq_len, 0, self.tokens - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.seq_len, IGNORE, self.vocab_size - 1)

    @property
    def tokens(self) -> int:
        return self.vocab_size

    @property
    def outputs(self) -> int:
        return self.tokens
