"""result.json: what a run found. docs/results.md describes each field."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from seqbench.core.errors import BadInput
from seqbench.core.files import read_json, write_json
from seqbench.core.names import explain
from seqbench.runs.spec import TaskSpec

Stored = TypeVar("Stored", bound=BaseModel)
Status = Literal["ok", "diverged", "out-of-memory"]

RESULT_NAME, SPEC_NAME, WEIGHTS_NAME = "result.json", "run.json", "model.safetensors"


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class StateUse(Record):
    """Averages are per channel; totals sum over channels. None is for what is undefined."""

    ess: float | None = None
    tss: float | None = None
    utilization: float | None = None
    total_ess: float | None = None
    total_tss: float | None = None
    tolerance_ess: float | None = None
    by_tolerance: dict[str, float] = {}
    max_ess: float | None = None
    """The mean of min(TSS, i, L - i), which no ESS can exceed."""
    complete: bool = False
    """Whether every sample, head and position was measured. Each value that was measured is exact either way."""
    reason: str | None = None

    @property
    def alive(self) -> float | None:
        """The share of the usable state that carries a signal above the tolerance."""
        return self.tolerance_ess / self.max_ess if self.tolerance_ess is not None and self.max_ess else None


class LayerMemory(StateUse):
    layer: int
    mixer: str
    direction: Literal["forward", "backward"] = "forward"
    channels: int = 0
    method: str | None = None
    samples: int = 0
    positions: list[int] | Literal["all"] = "all"
    heads: list[int] | Literal["all"] = "all"


class Memory(StateUse):
    task_adjusted_ess: float | None = None
    task_adjusted_tss: float | None = None
    short_conv_state: int = 0
    diagnosis: str | None = None
    layers: list[LayerMemory] = []


class Speed(Record):
    length: int
    batch_size: int
    train_tokens_per_s: float
    eval_tokens_per_s: float
    peak_memory_bytes: int


def hardware_text(device: str, name: str, threads: int) -> str:
    """Speeds are compared only where this is the same."""
    return f"{name}, {threads} thread{'s' * (threads > 1)}" if device == "cpu" else name


class Throughput(Speed):
    compile_seconds: float
    alone: bool
    """False if other work was using the processors, which makes the figures unfit to compare."""
    hardware: dict[str, Any]
    by_length: list[Speed] = []

    @property
    def place(self) -> str:
        name = hardware_text(self.hardware["device"], self.hardware["name"], self.hardware["threads"])
        return name if self.alone else f"{name}, beside other work"


class Point(Record):
    """One validation."""

    step: int
    loss: float | None
    validation: float
    ess: float | None
    tolerance_ess: float | None
    utilization: float | None


class ModelRecord(Record):
    name: str
    params: dict[str, Any]
    parameter_count: int | None
    source_hash: str


class Result(Record):
    format: Literal[1] = 1
    id: str
    status: Status
    reason: str | None = None
    task: TaskSpec
    model: ModelRecord
    seed: int
    data: str | None = None
    """The content hash of the folder that was trained on; None for a stream."""
    train: dict[str, Any]
    metric: str
    metrics: dict[str, Any]
    """On the test split. The main metric is None unless the status is ok."""
    validation: float | None = None
    best_step: int | None = None
    lengths: dict[int, dict[str, Any] | None] = {}
    memory: Memory
    throughput: Throughput | None = None
    paths: list[str] = []
    curves: list[Point] = []
    seconds: dict[str, float] = {}
    hardware: dict[str, Any]
    versions: dict[str, str]

    @property
    def score(self) -> float | None:
        score: float | None = self.metrics.get(self.metric)
        return score

    @property
    def score_at_length(self) -> dict[str, float | None]:
        return {str(length): metrics[self.metric] if metrics else None for length, metrics in self.lengths.items()}

    @property
    def needs_timing(self) -> bool:
        """Whether it has no throughput, or only one that was taken beside other work."""
        return self.status == "ok" and not (self.throughput and self.throughput.alone)

    def write(self, folder: Path) -> None:
        write_json(folder / RESULT_NAME, self.model_dump(mode="json"))


def read_stored(schema: type[Stored], path: Path) -> Stored:
    """A JSON file that seqbench wrote, at any format that it has ever had."""
    content = read_json(path)
    if isinstance(content, dict) and isinstance(content.get("format"), int) and content["format"] > 1:
        raise BadInput(f"{path} has format {content['format']}, which is newer than this seqbench: upgrade it")
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        raise BadInput(f"{path} is damaged or is not seqbench's: {explain(error, path.stem)}") from None
