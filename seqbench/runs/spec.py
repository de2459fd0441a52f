"""Everything that decides a run, as data. A run is known by the hash of it."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveFloat, model_validator

from seqbench.core.errors import BadInput
from seqbench.core.settings import Settings, section
from seqbench.tasks.lookup import stored_task
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.task import MAX_LENGTH, Rows, Task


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
    schedule: Literal["constant", "cosine"] = "constant"
    warmup: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: float = Field(default=0.0, ge=0)
    clip: float = Field(default=0.0, ge=0)
    decay_penalty: float = Field(default=0.0, ge=0)
    decay_penalty_layers: Annotated[tuple[NonNegativeInt, ...], _ONE_OR_MORE] = ()

    evaluations: int = Field(default=10, ge=1, le=10_000)
    stop_at: float | None = Field(default=None, le=1)
    eval_batch_size: int | None = Field(default=None, ge=1, le=2**20)
    validation_rows: int | None = Field(default=None, ge=1, le=10**8)
    test_rows: int | None = Field(default=None, ge=1, le=10**8)
    eval_lengths: Lengths = ()
    speed_lengths: Lengths = ()

    ess_budget: float = Field(default=60.0, ge=0)
    ess_samples: int = Field(default=8, ge=1, le=1024)
    ess_tolerances: Annotated[tuple[PositiveFloat, ...], _ONE_OR_MORE, Field(min_length=1)] = (1e-3,)

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool = False
    threads: int | None = Field(default=None, ge=1, le=1024)
    tensorboard: bool = False

    @model_validator(mode="after")
    def _divisible(self) -> Self:
        if self.accumulation > self.batch_size:
            raise ValueError(f"accumulation={self.accumulation} must be at most batch_size={self.batch_size}")
        return self


class TaskSpec(Frozen):
    name: str
    preset: str
    version: int
    params: dict[str, Any]
    fingerprint: str

    @classmethod
    def of(cls, task: Task) -> Self:
        return cls(**{key: getattr(task, key) for key in cls.model_fields})

    @property
    def label(self) -> str:
        return f"{self.name}/{self.preset}"

    def load(self) -> Task:
        return stored_task(self.name, self.version, self.preset, self.params)


class Part(Frozen):
    """One class of a model, and the options that it is built with."""

    name: str
    """A baseline's name, or the user's class's."""
    location: str | None = None
    """Where a user's class is: /path/file.py:Class or package.module:Class."""
    options: dict[str, Any]


class ModelSpec(Frozen):
    name: str
    parts: tuple[Part, ...]
    """The mixers, which the layers take in turn; or one whole model."""
    backbone: BackboneConfig | None
    """None for a whole model."""
    source_hash: str

    @property
    def params(self) -> dict[str, Any]:
        """The resolved `model.*` keys."""
        hybrid = len({part.name for part in self.parts}) > 1
        options = {f"{p.name}.{key}" if hybrid else key: value for p in self.parts for key, value in p.options.items()}
        return (self.backbone.model_dump() if self.backbone else {}) | options

    @property
    def file_name(self) -> str:
        return "+".join(dict.fromkeys(part.name for part in self.parts))[:80]

    def at_length(self, length: int) -> Self:
        """The same model, for those of its parts that are told the sequence length."""
        told = [
            p.model_copy(update={"options": p.options | {"seq_len": length}}) if "seq_len" in p.options else p
            for p in self.parts
        ]
        return self.model_copy(update={"parts": tuple(told)})


class DataSpec(Frozen):
    path: str
    content_hash: str


def open_data(path: Path, settings: Settings) -> tuple[Task, tuple[DataSpec, Rows]]:
    """The task of a dataset folder, whose bytes are checked first."""
    from seqbench.data.verify import verify

    if given := section(settings, "task"):
        raise BadInput(f"task.{next(iter(given))} cannot be set with --data: the folder fixes the task")
    manifest = verify(path)
    task, _, rows = manifest.identity
    return task, (DataSpec(path=str(path.resolve()), content_hash=manifest.content_hash), rows)


class RunSpec(Frozen):
    format: Literal[1] = 1
    task: TaskSpec
    model: ModelSpec
    train: TrainConfig
    seed: int = Field(ge=0, le=2**63 - 1)
    data: DataSpec | None = None

    @property
    def id(self) -> str:
        """The same for two specs exactly when they would give the same result. Paths play no part."""
        paths = {"model": {"name": True, "parts": {"__all__": {"location"}}}, "data": {"path"}}
        content = self.model_dump(mode="json", exclude=paths, exclude_defaults=True)  # type: ignore[arg-type]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    def at_rate(self, rate: float) -> Self:
        return self.model_copy(update={"train": self.train.model_copy(update={"lr": rate})})

    @property
    def folder_name(self) -> str:
        return f"{self.model.file_name}-{self.task.name}-{self.id[:10]}"
