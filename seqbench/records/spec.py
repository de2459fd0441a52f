"""run.json: what a run trains, whose hash is its id, and what is to be measured on it."""

from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from seqbench.core.files import json_hash
from seqbench.records.probe import Probe
from seqbench.tasks.ladders import Ladder, rungs_hash
from seqbench.tasks.lookup import stored_task
from seqbench.tasks.own import PREFIX
from seqbench_baselines.backends import Backend
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.task import MAX_LENGTH, Task

TRAINER_VERSION = 1
"""Raise it when anything that models share computes something else: a backbone, an operator, a loss or the loop.
The pinned loss curves will tell. A faster way to the same numbers is no new version."""

_FEWEST_ROWS = 16  # However long an untrained rung is.

ESS_KEYS, LENGTH_KEYS = ("ess_budget", "ess_samples", "ess_tolerances"), ("eval_lengths", "speed_lengths")
LOGS = ("tensorboard", "wandb")
MEASUREMENTS = (*ESS_KEYS, *LENGTH_KEYS, *LOGS, "log_every", "state_budget", "eval_batch_size", "memory_gb", "graph")
"""The `train.*` keys that change the weights by rounding at most. They are no part of a run's id."""


def told_lengths(length: int, longest: int) -> dict[str, int]:
    """The usual names under which a layer asks for the task's length, or for the longest that it will be given."""
    most = ("l_max", "max_length", "max_len", "max_seq_len", "max_seq_length", "max_position_embeddings", "n_ctx")
    return dict.fromkeys(("seq_len", "seq_length", "sequence_length"), length) | dict.fromkeys(most, longest)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


_ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
Lengths = Annotated[tuple[Annotated[int, Field(ge=1, le=MAX_LENGTH)], ...], _ONE_OR_MORE]
LIST_KEYS = ("train.eval_lengths", "train.speed_lengths", "train.ess_tolerances", "train.decay_penalty_layers")


class TrainConfig(Frozen):
    """The `train.*` keys, which docs/training.md explains. A preset's recipe replaces these defaults.

    Run ids leave out what is at its default, so a default must never change. Change a recipe instead.
    """

    steps: int = Field(default=1000, ge=0, le=10**9)
    batch_size: int = Field(default=32, ge=1, le=2**20)
    accumulation: int = Field(default=1, ge=1)
    rows: int | None = Field(default=None, ge=1, le=2**60)
    lr: float = Field(default=1e-3, gt=0)
    schedule: Literal["constant", "cosine", "trapezoid"] = "constant"
    warmup: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    beta2: float = Field(default=0.999, ge=0, lt=1)
    clip: float = Field(default=0.0, ge=0)
    decay_penalty: float = Field(default=0.0, ge=0)
    decay_penalty_layers: Annotated[tuple[NonNegativeInt, ...], _ONE_OR_MORE] = ()
    primer_score: float = Field(default=0.8, gt=0, le=1)
    primer_share: float = Field(default=1.0, ge=0, le=100)

    evaluations: int = Field(default=10, ge=1, le=10_000)
    stop_at: float | None = None
    eval_batch_size: int | None = Field(default=None, ge=1, le=2**20)
    validation_rows: int | None = Field(default=None, ge=1, le=10**8)
    test_rows: int | None = Field(default=None, ge=1, le=10**8)
    eval_lengths: Lengths = ()
    speed_lengths: Lengths = ()

    ess_budget: float = Field(default=60.0, ge=0)
    ess_samples: int = Field(default=8, ge=1, le=1024)
    ess_tolerances: Annotated[tuple[PositiveFloat, ...], _ONE_OR_MORE, Field(min_length=1)] = (1e-3,)
    state_budget: float | None = Field(default=None, ge=0)

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    backend: Backend = "auto"
    compile: bool = False
    graph: bool = True
    memory_gb: PositiveFloat | None = None
    threads: int | None = Field(default=None, ge=1, le=1024)
    tensorboard: bool = False
    wandb: bool = False
    log_every: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.accumulation > self.batch_size:
            raise ValueError(f"accumulation={self.accumulation} must be at most batch_size={self.batch_size}")
        return self

    def trained_with(self, **options: Any) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude=set(MEASUREMENTS), **options)

    def with_lengths_of(self, other: "TrainConfig") -> Self:
        """Lengths are only ever added to a run."""
        lengths = {key: tuple(dict.fromkeys(getattr(other, key) + getattr(self, key))) for key in LENGTH_KEYS}
        return self.model_copy(update=lengths)


class TaskSpec(Frozen):
    name: str
    preset: str
    version: int
    params: dict[str, Any]
    fingerprint: str

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls.model_validate(task, from_attributes=True)

    @property
    def label(self) -> str:
        return f"{self.name}/{self.preset}"

    @property
    def without_code(self) -> object:
        return (self.label, self.params["options"]) if self.name.startswith(PREFIX) else (self.label, self.fingerprint)

    def load(self) -> Task:
        return stored_task(self.name, self.version, self.preset, self.params)


class RungSpec(Frozen):
    level: int | float
    task: TaskSpec
    trained: bool
    tested: bool
    rows: int | None
    longer: bool = False


class LadderSpec(Frozen):
    name: str
    unit: str
    rungs: tuple[RungSpec, ...] = Field(min_length=1)
    primers: tuple[RungSpec, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.name} ladder"

    @property
    def tested(self) -> list[RungSpec]:
        return sorted((rung for rung in self.rungs if rung.tested), key=lambda rung: rung.level)

    @cached_property
    def fingerprint(self) -> str:
        return rungs_hash(self.rungs, self.primers)


def ladder_fields(ladder: Ladder) -> dict[str, Any]:
    """The `task` and `ladder` of a RunSpec. A plain task is stored without a ladder."""
    stored = None if ladder.single else LadderSpec.model_validate(ladder, from_attributes=True)
    return {"task": TaskSpec.of(ladder.top), "ladder": stored}


class OnLadder:
    """What a spec and a result say of their data, whether that is stored as a task or as a ladder."""

    if TYPE_CHECKING:
        task: TaskSpec
        ladder: LadderSpec | None

    @property
    def label(self) -> str:
        return (self.ladder or self.task).label

    @property
    def fingerprint(self) -> str:
        return (self.ladder or self.task).fingerprint

    @property
    def unit(self) -> str:
        return self.ladder.unit if self.ladder else "steps"


class Part(Frozen):
    """One class or function of a model, and the options that it is built with."""

    name: str
    """A baseline's name, or the user's class's."""
    location: str | None = None
    """Where a user's class is: /path/file.py:Class or package.module:Class."""
    options: dict[str, Any]
    version: int = 1
    """A baseline's declared version."""
    libraries: dict[str, str] = {}
    """What a user's class is made of, beyond its own files."""

    @property
    def told_length(self) -> int | None:
        """The length that the layer was built for, if an option gave it one. It need not take longer inputs."""
        told = (self.options.get(name) for name in told_lengths(0, 0))
        return min((length for length in told if type(length) is int), default=None)


class ModelSpec(Frozen):
    name: str
    parts: tuple[Part, ...]
    """The mixers, which the layers take in turn; or one whole model."""
    backbone: BackboneConfig | None
    """None for a whole model."""
    source_hash: str
    """Of the user's code, and of what stands for each baseline's version."""
    behaviour: str = ""
    """Tells apart models that have one source: a hash of the first probe that was taken of a user's model."""

    @property
    def is_users(self) -> bool:
        return any(part.location for part in self.parts)

    @property
    def params(self) -> dict[str, Any]:
        """The resolved `model.*` keys."""
        hybrid = len({part.name for part in self.parts}) > 1
        shared = self.backbone.model_dump() if self.backbone else {}
        return shared | {
            f"{part.name}.{key}" if hybrid or key in shared else key: value
            for part in self.parts
            for key, value in part.options.items()
        }

    @property
    def width(self) -> int | None:
        return self.backbone.width if self.backbone else None

    @property
    def short_conv_state(self) -> int:
        config = self.backbone
        return max(0, config.short_conv - 1) * config.width * config.layers if config else 0

    @property
    def file_name(self) -> str:
        return "+".join(dict.fromkeys(part.name for part in self.parts))[:80]


class DataSpec(Frozen):
    path: str
    content_hash: str


class RunSpec(Frozen, OnLadder):
    format: Literal[1, 2, 3, 4] = 4
    task: TaskSpec
    """Of a ladder, its longest trained rung."""
    ladder: LadderSpec | None = None
    model: ModelSpec
    train: TrainConfig
    seed: int = Field(ge=0, le=2**63 - 1)
    data: DataSpec | None = None
    device: str | None = None
    """cpu, cuda or mps. Format 1 did not record it."""
    trainer: int = 1
    probe: Probe = {}
    """Of the model as it is built. Formats 1 and 2 have none, and hash the user's files as text."""
    declared: tuple[int | None, ...] = ()
    """The state that each of a user's mixers declares. When that changes, the state is counted again."""

    @property
    def id(self) -> str:
        """A hash of what is trained. It leaves out paths, measurements, and each setting that is at its default."""
        model = self.model.model_dump(mode="json", exclude={"parts": {"__all__": {"location"}}}, exclude_defaults=True)
        task, data = [self.task.label, self.task.fingerprint], self.data and self.data.content_hash
        task += [self.ladder.name, self.ladder.fingerprint] if self.ladder else []
        train = self.train.trained_with(exclude_defaults=True)
        return json_hash([task, data, model, train, self.seed, self.device, self.trainer])[:16]

    @property
    def settings_hash(self) -> str:
        """Of what is trained, without the user's code and how it behaves, and without the device."""
        every = (*self.rungs, *self.primers) if self.ladder else ()
        rungs = [(rung.task.without_code, rung.model_dump(exclude={"task"})) for rung in every]
        parts = [part.model_dump(mode="json", exclude={"location", "libraries"}) for part in self.model.parts]
        model = parts, self.model.backbone and self.model.backbone.model_dump(), self.train.trained_with()
        data = self.label, self.task.without_code, rungs, self.data and self.data.content_hash
        return json_hash([data, model, self.seed, self.trainer])

    @property
    def rungs(self) -> tuple[RungSpec, ...]:
        """Of a plain task, one."""
        if self.ladder:
            return self.ladder.rungs
        return (RungSpec(level=self.task.load().length, task=self.task, trained=True, tested=True, rows=None),)

    @property
    def primers(self) -> tuple[RungSpec, ...]:
        return self.ladder.primers if self.ladder else ()

    @property
    def has_probe(self) -> bool:
        """False for a run from before there were probes, whose `source_hash` is of the user's files as text."""
        return self.format > 2

    @property
    def versions(self) -> dict[str, str]:
        """The versions that are part of the id: the trainer's, the baselines' and the user's libraries'."""
        versions = {"trainer": str(self.trainer)}
        for part in self.model.parts:
            versions |= part.libraries if part.location else {part.name: str(part.version)}
        return versions

    @property
    def metric(self) -> str:
        return "area" if self.ladder else self.task.load().metric

    def with_train(self, **changes: Any) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update=changes)})

    def with_model(self, **changes: Any) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update=changes)})

    def at_length(self, length: int) -> Self:
        """With another length for those of the model's parts that are told it."""
        lengths = told_lengths(length, length)
        told = [
            part.model_copy(update={"options": {key: lengths.get(key, value) for key, value in part.options.items()}})
            for part in self.model.parts
        ]
        return self.with_model(parts=tuple(told))

    def at_rung(self, rung: RungSpec) -> Self:
        """A spec for that rung alone. Unless the ladder fixes its rows, row counts scale to the top rung's tokens."""
        ratio = 1 if self.rungs[0].rows else self.task.load().length / rung.task.load().length
        counts = {key: getattr(self.train, key) for key in ("batch_size", "validation_rows", "test_rows")}
        counts = {key: max(min(count, _FEWEST_ROWS), round(count * ratio)) for key, count in counts.items()}
        return self.with_train(**counts).model_copy(update={"task": rung.task, "ladder": None})
