"""The files of a submission and of a reproduction. leaderboard/schema/ publishes these as JSON Schema."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, JsonValue

from seqbench.core.files import json_hash
from seqbench.core.sources import text_hash
from seqbench.records.result import Result, Throughput, hardware_text

NAME_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9._+-]{0,62}[A-Za-z0-9])?$"
SUBMISSION_NAME, TASKS, SOURCE = "submission.json", "tasks", "source"
SUBMISSIONS, REPRODUCTIONS = "submissions", "reproductions"

Name = Annotated[str, Field(pattern=NAME_PATTERN)]
Text = Annotated[str, Field(max_length=500)]
Person = Annotated[str, Field(max_length=100, pattern=r"\S")]
Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
SourcePath = Annotated[str, Field(max_length=200, pattern=r"^(\w[\w.-]*/)*\w[\w.-]*\.[pP][yY]$")]
Score = Annotated[float, Field(ge=-1e100, le=1)]
Size = Annotated[float, Field(ge=0, le=1e18)]
Options = dict[Annotated[str, Field(pattern=r"^[\w.-]{1,100}$")], JsonValue]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)


class Hardware(Strict):
    device: Literal["cpu", "cuda", "mps"]
    name: Text
    threads: int = Field(ge=1, le=1024)

    @classmethod
    def of(cls, described: dict[str, Any]) -> "Hardware":
        return cls(**{key: described[key] for key in cls.model_fields})

    def __str__(self) -> str:
        return hardware_text(self.device, self.name, self.threads)


def hardware_of(results: Iterable[Result]) -> list[Hardware]:
    found = [Hardware.of(result.hardware) for result in results]
    return list({str(hardware): hardware for hardware in found}.values())


class RunRecord(Strict):
    id: str = Field(pattern="^[0-9a-f]{16}$")
    """A hash of the entry's source, and of the run's settings, rate, seed and device."""
    lr: float
    seed: int = Field(ge=0, le=2**63 - 1)
    status: Literal["ok", "diverged", "out-of-memory"]
    reason: Text | None = None
    validation: Score | None
    score: Score | None
    """On the test split. Of a ladder, its area."""
    rungs: list[Score | None] = Field(default=[], max_length=64)
    """A ladder's score on each tested rung; null where the model cannot take it."""
    primed: bool = True
    """False if it never solved one of the ladder's primers."""
    score_at_length: dict[Annotated[str, Field(pattern=r"^\d{1,7}$")], Score | None] = {}
    best_step: int | None = Field(ge=0)
    ess: Size | None
    tss: Size | None
    total_tss: Size | None


class Speed(Strict):
    train_tokens_per_s: float = Field(gt=0, le=1e18)
    eval_tokens_per_s: float = Field(gt=0, le=1e18)
    hardware: Hardware

    @classmethod
    def of(cls, timed: Throughput) -> "Speed":
        rates = {key: round(getattr(timed, key), 1) for key in ("train_tokens_per_s", "eval_tokens_per_s")}
        return cls(**rates, hardware=Hardware.of(timed.hardware))


class State(Strict):
    state: int = Field(ge=0, le=10**18)
    """The numbers that the whole model carries at the end of a row."""
    lower_bound: bool


class TaskRuns(Strict):
    """tasks/NAME.json: what was fixed for one task, and every run on it."""

    format: Literal[1, 2]
    task: Text
    fingerprint: Text
    backbone: dict[str, JsonValue]
    train: dict[str, JsonValue]
    """What differs from the defaults, less the rate."""
    options: list[Options]
    """All the options of each of the model's mixers."""
    parameters: int | None = Field(ge=0, le=10**15)
    parameter_budget: int | None = Field(default=None, ge=0, le=10**15)
    """What the suite holds every model to."""
    state: State | None = None
    """On a ladder's longest trained rung."""
    speed: Speed | None
    """Null unless it was timed with the machine to itself."""
    runs: list[RunRecord] = Field(max_length=64)


class MixerSource(Strict):
    name: str = Field(pattern=r"^[\w-]{1,100}$")
    """A baseline's name, or a class in `file`."""
    file: SourcePath | None
    version: int = Field(default=1, ge=1)
    """A baseline's declared version."""
    libraries: dict[Text, Text] = Field(default={}, max_length=64)
    """The version of each installed library that the class imports."""


class ModelSource(Strict):
    mixers: list[MixerSource] = Field(min_length=1, max_length=256)
    options: Options
    """What was given with --set."""
    source_hash: Digest
    files: dict[SourcePath, Digest]
    """The SHA-256 of each file in source/, with LF line ends."""
    trainer: int = Field(default=1, ge=1)
    """The declared version of seqbench's trainer."""

    @property
    def fla_layer(self) -> str | None:
        """What --model takes for it, if its whole source is the line that imports one of FLA's layers."""
        name = self.mixers[0].name
        line = text_hash([f"from fla.layers import {name}\n".encode()])
        return f"fla.layers:{name}" if len(self.mixers) == 1 and list(self.files.values()) == [line] else None


class TaskSummary(Strict):
    lr: float
    mean: Score
    spread: float | None


class Submission(Strict):
    """submission.json."""

    format: Literal[1, 2, 3]
    suite: Name
    name: Name
    author: Person
    description: Text
    model: ModelSource
    hardware: list[Hardware] = Field(min_length=1, max_length=64)
    versions: dict[Text, Text] = Field(max_length=64)
    score: Score | None
    """Null for an entry that lacks some of the suite's tasks."""
    tasks: dict[Name, TaskSummary] = Field(min_length=1)


class Reproduction(Strict):
    """reproductions/SUITE/NAME/*.json: somebody's rerun. Whether it agrees is worked out, never stored."""

    format: Literal[1]
    by: Person
    entry_hash: Digest
    hardware: list[Hardware] = Field(min_length=1, max_length=64)
    versions: dict[Text, Text] = Field(max_length=64)
    scores: dict[Name, Annotated[list[Score | None], Field(max_length=64)]] = Field(min_length=1)
    """For each task that was rerun, each seed's test score."""


SCHEMAS: dict[str, type[Strict]] = {"submission": Submission, "task": TaskRuns, "reproduction": Reproduction}


class Entry(NamedTuple):
    """A submission that has passed validation."""

    folder: Path
    submission: Submission
    tasks: dict[str, TaskRuns]
    reproductions: list[Reproduction]

    @property
    def content_hash(self) -> str:
        """Of the model and its runs. A new description or timing changes neither it nor the reproductions."""
        parts = [self.submission.model, *(self.tasks[key] for key in sorted(self.tasks))]
        content = [part.model_dump(mode="json", exclude={"speed"}, exclude_defaults=True) for part in parts]
        return json_hash(content)

    def chosen(self, task: str, rate: float | None = None) -> list[RunRecord]:
        """The runs at `rate`, or else at the rate that validation chose, by seed."""
        runs = (run for run in self.tasks[task].runs if run.lr == (rate or self.submission.tasks[task].lr))
        return sorted(runs, key=lambda run: run.seed)

    def is_independent(self, record: Reproduction) -> bool:
        author, other = ("".join(filter(str.isalnum, name.casefold())) for name in (self.submission.author, record.by))
        return author != other

    def model_name(self, source: Path) -> str:
        """What --model takes, with the entry's files in `source`."""
        model = self.submission.model
        names = (f"{(source / m.file).as_posix()}:{m.name}" if m.file else m.name for m in model.mixers)
        return model.fla_layer or ",".join(names)


def holds_entries(path: Path) -> bool:
    """Whether `path` is an entry, a suite's folder of entries, or a whole board."""
    marks = (SUBMISSION_NAME, SUBMISSIONS)
    return path.name in marks or path.resolve().parent.name in marks or any((path / name).exists() for name in marks)
