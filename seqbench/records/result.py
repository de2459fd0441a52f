"""result.json: what a run found. docs/results.md describes each field."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, computed_field, model_validator

from seqbench.core.errors import CheckFailed, Leak
from seqbench.core.names import counted
from seqbench.records.ladder import area, reach
from seqbench.records.probe import Probe
from seqbench.records.provenance import versions
from seqbench.records.spec import LadderSpec, OnLadder, RunSpec, TaskSpec

Status = Literal["ok", "diverged", "out-of-memory", "leaked"]

MEASURING_FAILED = "measuring it raised an error or ran out of memory"
NEVER_MEASURED = "it was not measured, which repeating its command does"
NO_OPERATOR = "it applies no seqbench operator, and has neither operator(x) nor mix(x, values)"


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
    def filled(self) -> float | None:
        """The share of the whole state that carries a signal above the tolerance."""
        return self.tolerance_ess / self.tss if self.tolerance_ess is not None and self.tss else None


class LayerMemory(StateUse):
    layer: int
    mixer: str
    direction: Literal["forward", "backward"] = "forward"
    channels: int = 0
    method: str | None = None
    samples: int = 0
    positions: list[int] | Literal["all"] = "all"
    heads: list[int] | Literal["all"] = "all"


class StateSize(Record):
    """What a layer carries past a step, measured from its gradients. It is neither TSS nor ESS."""

    size: int | None = None
    grows: bool | None = None
    """Whether the state grows with the length. None if the measurement ended before that could be told."""
    used: float | None = None
    lower_bound: bool = False
    reason: str | None = None
    """Why there is no size, or why it is only a lower bound."""
    window: int | None = None
    """The steps on each side of the cut."""
    declared: int | None = None
    above_declared: bool = False

    def __str__(self) -> str:
        if self.size is None:
            return f"- ({self.reason})"
        growth = {True: "grows with the length", False: "fixed", None: "growth unknown"}[self.grows]
        text = f"{'at least ' if self.lower_bound else ''}{self.size:,} numbers, {growth}, {self.used:,.1f} used"
        if self.declared is not None:
            text += f"; it declares {self.declared:,}" + (", which is too few" if self.above_declared else "")
        return text


class LayerState(StateSize):
    layer: int
    mixer: str
    direction: Literal["forward", "backward"] = "forward"
    numbers: int | None = None
    """Its part of the whole model's state."""
    counted_from: Literal["decoding", "declaration", "trace", "operators", "measurement", "estimate"] | None = None


class MeasuredState(StateSize):
    """Summed over the model's mixers."""

    layers: list[LayerState] = []


class ModelState(Record):
    """All that the model must keep to go on from the end of a row: its mixers' states and its short convolutions'."""

    numbers: int | None = None
    bytes: int | None = None
    """In float32."""
    length: int
    lower_bound: bool = False
    reason: str | None = None


class Memory(StateUse):
    state: MeasuredState | None = None
    model_state: ModelState | None = None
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
    decode_tokens_per_s: float | None = None
    """One position at a time, at the end of rows of this length."""
    decode_rows: int | None = None
    decode_state_bytes: int | None = None
    """What each row carries there."""
    decode_method: str | None = None
    decode_reason: str | None = None
    """Why it does not decode."""


def hardware_text(device: str, name: str, threads: int) -> str:
    """Speeds are compared only where this is the same."""
    return f"{name}, {counted(threads, 'thread')}" if device == "cpu" else name


class Throughput(Speed):
    compile_seconds: float
    alone: bool
    """False if other work was using the processors, which makes the figures unfit to compare."""
    hardware: dict[str, Any]
    by_length: list[Speed] = []
    versions: dict[str, str] = {}

    @property
    def out_of_date(self) -> bool:
        """Whether it was timed with other kernels or libraries than those that are installed."""
        return self.versions != versions()

    @property
    def place(self) -> str:
        name = hardware_text(self.hardware["device"], self.hardware["name"], self.hardware["threads"])
        name += "" if self.alone else ", beside other work"
        return f"{name}, out of date" if self.out_of_date else name


class Point(Record):
    """One validation."""

    step: int
    loss: float | None
    validation: float
    ess: float | None
    tolerance_ess: float | None
    utilization: float | None


class RungResult(Record):
    level: int | float
    trained: bool
    longer: bool = False
    """Whether it is scored apart from the others, as length generalization."""
    score: float | None = None
    """On the test split, in the task's own metric."""
    floor: float
    length: int
    reason: str | None = None
    """Why it has no score."""
    validation: float | None = None
    """The validation score of the same weights. An untrained rung's had no part in choosing them."""
    metrics: dict[str, Any] = {}
    ess: float | None = None
    tss: float | None = None
    state: StateSize | None = None


class PrimerResult(Record):
    level: int | float
    step: int
    """The steps on primers until training left it. They come on top of `train.steps`."""
    score: float
    """On validation rows at that step, from 0 at its floor to 1."""
    solved: bool


class ModelRecord(Record):
    name: str
    params: dict[str, Any]
    parameter_count: int | None
    parameter_budget: int | None = None
    """What `model.equal_parameters` aims at."""
    source_hash: str
    versions: dict[str, str] = {}
    probe: Probe = {}
    """As it is built."""

    @classmethod
    def of(cls, spec: RunSpec, parameter_count: int | None) -> Self:
        fields = {key: getattr(spec.model, key) for key in ("name", "params", "source_hash")}
        return cls(**fields, parameter_count=parameter_count, versions=spec.versions, probe=spec.probe)


class Result(Record, OnLadder):
    format: Literal[1, 2] = 2
    id: str
    status: Status
    reason: str | None = None
    task: TaskSpec
    """Of a ladder, its longest trained rung."""
    ladder: LadderSpec | None = None
    model: ModelRecord
    seed: int
    data: str | None = None
    """The content hash of the folder that was trained on; None for a stream."""
    train: dict[str, Any]
    metric: str
    metrics: dict[str, Any]
    """On the test split. The main metric is None unless the status is ok."""
    rungs: list[RungResult] = []
    """A ladder's tested rungs, by level."""
    primers: list[PrimerResult] = []
    """Those that training reached, in their order."""
    validation: float | None = None
    best_step: int | None = None
    tested_for_leaks: bool = False
    """Whether the trained weights were tested at every scored length. The first release tested only untrained ones."""
    lengths: dict[int, dict[str, Any] | None] = {}
    memory: Memory
    throughput: Throughput | None = None
    paths: list[str] = []
    pieces: int | None = None
    """How many pieces each rank cut its share of a batch into, when training ended."""
    curves: list[Point] = []
    seconds: dict[str, float] = {}
    hardware: dict[str, Any]
    versions: dict[str, str]
    probe: Probe = {}
    """Of the weights that were scored."""

    @classmethod
    def of(
        cls,
        spec: RunSpec,
        hardware: dict[str, Any],
        parameters: int | None = None,
        rungs: Sequence[RungResult] = (),
        status: Status = "ok",
        reason: str | None = None,
    ) -> Self:
        """With these test scores, which a failed run lacks, and nothing measured yet."""
        return cls(
            id=spec.id,
            status=status,
            reason=reason,
            task=spec.task,
            ladder=spec.ladder,
            model=ModelRecord.of(spec, parameters),
            seed=spec.seed,
            data=spec.data.content_hash if spec.data else None,
            train=spec.train.model_dump(mode="json"),
            metric=spec.metric,
            metrics=_metrics(spec, rungs),
            rungs=list(rungs) if spec.ladder else [],
            memory=Memory(reason=None if status == "ok" else f"the run ended as {status}"),
            hardware=hardware,
            versions=versions(),
        )

    @model_validator(mode="after")
    def _has_what_reports_read(self) -> Self:
        numbers = {"metrics.floor": self.metrics.get("floor"), "train.lr": self.train.get("lr")}
        numbers |= {f"metrics.{self.metric}": self.score} if self.status == "ok" else {}
        numbers |= {f"lengths.{n}.{self.metric}": at.get(self.task_metric) for n, at in self.lengths.items() if at}
        if missing := [key for key, value in numbers.items() if not isinstance(value, int | float)]:
            raise ValueError(f"{missing[0]} is missing or is not a number")
        if self.throughput and not self.throughput.hardware.keys() >= {"device", "name", "threads"}:
            raise ValueError("throughput.hardware lacks its device, name or threads")
        return self

    @computed_field  # type: ignore[prop-decorator]
    @property
    def checkpoint(self) -> dict[str, Any] | None:
        """How the weights that were scored were chosen."""
        if self.best_step is None:
            return None
        steps = [point.step for point in self.curves if point.step] or [0]
        best = "lowest" if self.metric == "perplexity" else "highest"
        return {
            "step": self.best_step,
            "chosen_on": "validation",
            "rule": f"the {best} {self.metric}, and the latest of equals",
            "among_steps": steps,
            "stopped_early": steps[-1] != self.train.get("steps"),
        }

    @property
    def by_rung(self) -> list[RungResult]:
        """`rungs`, or the one rung of a plain task. Empty unless the status is ok."""
        if self.ladder or self.status != "ok":
            return self.rungs
        length, memory = self.task.load().length, self.memory
        scores = {"score": self.score, "floor": self.floor, "validation": self.validation, "metrics": self.metrics}
        sizes = {"ess": memory.ess, "tss": memory.tss, "state": memory.state}
        return [RungResult.model_validate({"level": length, "length": length, "trained": True} | scores | sizes)]

    @property
    def has_longer(self) -> bool:
        return bool(self.ladder and any(rung.longer for rung in self.ladder.rungs))

    def part(self, longer: bool) -> Self:
        """The run as if it had been tested only on its `longer` rungs, or only on the others."""
        if not (self.ladder and self.has_longer):
            return self
        rungs = [rung for rung in self.rungs if rung.longer == longer]
        return self.model_copy(update={"rungs": rungs, "metrics": _area_and_reach(rungs)})

    @property
    def primed(self) -> bool:
        return all(primer.solved for primer in self.primers)

    @property
    def failure(self) -> str | None:
        """How the layer itself failed, if it did. Running out of memory says nothing of the layer."""
        if self.status != "ok":
            return None if self.status == "out-of-memory" else self.status
        levels = [f"{rung.level:g}" for rung in self.rungs if rung.score is None]
        return f"no score at {', '.join(levels)} {self.unit}" if levels else None

    @property
    def floor(self) -> float:
        return float(self.metrics["floor"])

    @property
    def task_metric(self) -> str:
        return self.task.load().metric if self.ladder else self.metric

    @property
    def score(self) -> float | None:
        return self.metrics.get(self.metric)

    @property
    def score_at_length(self) -> dict[str, float | None]:
        return {str(length): at[self.task_metric] if at else None for length, at in self.lengths.items()}


def _metrics(spec: RunSpec, rungs: Sequence[RungResult]) -> dict[str, Any]:
    """A plain task's one rung is stored as the run's metrics."""
    if not spec.ladder:
        return (rungs[0].metrics if rungs else {spec.metric: None}) | {"floor": spec.task.load().floor()}
    return ladder_metrics(rungs)


def ladder_metrics(rungs: Sequence[RungResult]) -> dict[str, Any]:
    longer = [rung for rung in rungs if rung.longer]
    apart = {f"longer_{key}": _area_and_reach(longer)[key] for key in ("area", "reach") if longer}
    return _area_and_reach([rung for rung in rungs if not rung.longer]) | apart


def _area_and_reach(rungs: Sequence[RungResult]) -> dict[str, Any]:
    if not rungs:
        return {"area": None, "reach": None, "floor": 0.0}
    levels, scores, floors = ([getattr(rung, key) for rung in rungs] for key in ("level", "score", "floor"))
    return {"area": area(scores, floors), "reach": reach(levels, scores).level, "floor": 0.0}


def require_none_leaked(results: Sequence[Result]) -> None:
    if leaks := [result for result in results if result.status == "leaked"]:
        count, first = f"{len(leaks)} of {len(results)} runs", f"On {leaks[0].label}, {leaks[0].reason}"
        raise Leak(f"{count} leaked, so they have no score and cannot be submitted. {first}")


def require_all_finished(results: Iterable[Result]) -> None:
    """Running out of memory says nothing of the layer, so nothing may be concluded while such a run is left."""
    if short := [result for result in results if result.status == "out-of-memory"]:
        count, first = counted(len(short), "run"), f"{short[0].model.name} on {short[0].label}: {short[0].reason}"
        raise CheckFailed(f"{count} ran out of memory and gave no score. The first was {first}")
