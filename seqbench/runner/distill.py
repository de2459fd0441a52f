"""Replace one trained mixer by a smaller one: first match its operator, and then its output."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import json_hash, locked, refuse_to_replace, write_json
from seqbench.core.limits import require_memory
from seqbench.core.names import validate
from seqbench.core.progress import progress
from seqbench.core.settings import Settings, section
from seqbench.ess.measure import measure_ess
from seqbench.ess.reading import Unreadable, has_method, read_operators
from seqbench.layers.arguments import checked_options
from seqbench.layers.build import build_mixer
from seqbench.layers.classes import load, relocated
from seqbench.layers.weights import snapshot
from seqbench.records.result import Record
from seqbench.records.spec import Frozen, RunSpec, TrainConfig
from seqbench.records.stored import read_stored
from seqbench.train.batches import model_inputs, training_rows
from seqbench.train.checkpoint import save_weights
from seqbench.train.conditions import conditions
from seqbench.train.learner import Learner
from seqbench.train.optimizer import learning_rate, make_optimizer, take_step
from seqbench.train.stored import stored_model, stored_run
from seqbench_baselines.backbones import Backbone
from seqbench_baselines.operators.base import Operator, listening
from seqbench_baselines.outputs import output_of

RECORD_NAME, STUDENT_NAME = "distill.json", "student.safetensors"
_MEASURED_ROWS = 8

Loss = Callable[[nn.Module, nn.Module, Tensor], Tensor]


class DistillConfig(Frozen):
    """The `train.*` keys of a distillation. Each of its two stages takes `steps`."""

    steps: int = Field(default=300, ge=1, le=10**7)
    batch_size: int = Field(default=8, ge=1, le=2**16)
    lr: float = Field(default=1e-2, gt=0)


class Distilled(Record):
    """The losses are on the first validation rows, and the scores on the test split."""

    format: Literal[1] = 1
    id: str
    teacher: str
    """The id of the teacher's run."""
    layer: int
    options: dict[str, Any]
    train: DistillConfig
    teacher_ess: float
    """At the midpoint: the least over samples and heads."""
    student_ess: float | None = None
    """The same, at the end of the second stage. The first release did not measure it."""
    teacher_tss: int
    student_tss: int
    operator_loss: float
    """‖Ts - Tt‖²/‖Tt‖² at the end of the first stage."""
    output_loss: float
    """‖ys - yt‖²/‖yt‖² at the end of the second."""
    metric: str
    teacher_score: float | None
    student_score: float | None


def _operator(mixer: Any, x: Tensor) -> Operator:
    applied: list[Operator] = []
    if has_method(mixer, "operator", 1):
        applied.append(mixer.operator(x))
    else:
        with listening(lambda op, _: applied.append(op)):
            mixer(x)
    if len(applied) != 1:
        raise BadInput("distillation needs a mixer that applies or declares exactly one seqbench operator")
    return applied[0]


@torch.no_grad()
def _least_ess(mixer: nn.Module, x: Tensor) -> float:
    op = _operator(mixer, x)
    return float(measure_ess(op, positions=[op.length // 2], budget=None).entropy.min())


def _relative(student: Tensor, teacher: Tensor) -> Tensor:
    return (student - teacher).square().sum() / teacher.square().sum().clamp_min(1e-30)


def operator_loss(student: nn.Module, teacher: nn.Module, x: Tensor) -> Tensor:
    return _relative(_operator(student, x).matrix(), _operator(teacher, x).matrix())


def output_loss(student: nn.Module, teacher: nn.Module, x: Tensor) -> Tensor:
    return _relative(output_of(student(x)), output_of(teacher(x)))


class _Distiller:
    """A trained model, one of its mixers as the teacher, and a student that starts from what it can copy."""

    def __init__(self, run: Path, spec: RunSpec, layer: int, given: Settings, device: torch.device) -> None:
        self.spec, self.task, self.device, backbone = spec, spec.task.load(), device, spec.model.backbone
        if backbone is None or backbone.bidirectional:
            raise BadInput("distillation replaces a causal mixer in a backbone, and this run's model has none")
        if layer >= backbone.layers:
            raise BadInput(f"--layer {layer} is not there: layers count from 0 to {backbone.layers - 1}")
        model, self.source = stored_model(run, spec)
        assert isinstance(model, Backbone)
        self.model, self.layer = model.to(device).eval().requires_grad_(False), layer
        self.teacher = model.blocks[layer].get_submodule("mixer")
        part = spec.model.parts[layer % len(spec.model.parts)]
        self.options = checked_options(load(part), part.options | given)
        self.student = build_mixer(part.model_copy(update={"options": self.options}), backbone.width, layer).to(device)
        theirs, own = self.teacher.state_dict(), self.student.state_dict()
        self.student.load_state_dict(own | {k: t for k, t in theirs.items() if k in own and own[k].shape == t.shape})

    @torch.no_grad()
    def layer_inputs(self, split: str, rows: np.ndarray[Any, Any]) -> Tensor:
        """What the teacher is given for these rows."""
        x = self.model.encoder(model_inputs(self.task, self.source(split, rows)[0]).to(self.device))
        for block in self.model.blocks[: self.layer]:
            x = block(x)
        given: list[Tensor] = []
        with self.teacher.register_forward_pre_hook(lambda _, args: given.append(args[0])):
            self.model.blocks[self.layer](x)
        return given[0]

    def fit(self, loss: Loss, config: DistillConfig, first_step: int, held_out: Tensor) -> float:
        schedule = TrainConfig(**dict(config), schedule="cosine", warmup=0.05, clip=1.0, rows=self.spec.train.rows)
        optimizer, rows_of = make_optimizer(self.student, schedule), self.spec.model_copy(update={"train": schedule})
        with progress(config.steps, loss.__name__.replace("_", " "), "step") as bar:
            for step in range(config.steps):
                x = self.layer_inputs("train", training_rows(rows_of, first_step + step))
                loss(self.student.train(), self.teacher, x).backward()
                take_step(self.student, optimizer, learning_rate(schedule, step), schedule.clip)
                bar.update()
        with torch.no_grad():
            final = loss(self.student.eval(), self.teacher, held_out)
        if not final.isfinite():
            raise CheckFailed("the distillation diverged: lower train.lr")
        return float(final)


def distill(
    run: Path,
    layer: int,
    settings: Settings,
    out: Path,
    device: torch.device,
    model_name: str | None = None,
    overwrite: bool = False,
) -> Distilled:
    """`settings` has the student's options as `model.*`, and DistillConfig's as `train.*`."""
    spec, result = stored_run(run)
    spec, config = relocated(spec, model_name), validate(DistillConfig, section(settings, "train"), "train")
    with conditions(spec, device):
        distiller = _Distiller(run, spec, layer, section(settings, "model"), device)
        held_out = distiller.layer_inputs("validation", np.arange(min(_MEASURED_ROWS, spec.train.validation_rows or 1)))
        try:
            read_operators(distiller.teacher, held_out)
        except Unreadable as error:
            raise BadInput(f"layer {layer} cannot be distilled: {error}") from None
        teacher_op, student_op = _operator(distiller.teacher, held_out), _operator(distiller.student, held_out)
        middle = teacher_op.length // 2
        if student_op.heads != teacher_op.heads or student_op.state_size(middle) >= teacher_op.state_size(middle):
            advice = "try --set model.state=4"
            raise BadInput(f"the student must keep the teacher's heads and have a smaller state: {advice}")
        matrices = 40 * max(config.batch_size, len(held_out)) * teacher_op.heads * teacher_op.length**2
        require_memory(matrices, "matching whole operators", "lower train.batch_size, or use a shorter task")

        identity = {"teacher": result.id, "layer": layer, "options": distiller.options, "train": dict(config)}
        key = json_hash(identity)[:16]
        with locked(out):
            record = out / RECORD_NAME
            if not overwrite and record.is_file() and (earlier := read_stored(Distilled, record)).id == key:
                return earlier
            for path in (record, out / STUDENT_NAME):
                refuse_to_replace(path, overwrite)
            first_loss = distiller.fit(operator_loss, config, 0, held_out)
            second_loss = distiller.fit(output_loss, config, config.steps, held_out)
            distiller.model.blocks[layer].mixer = distiller.student
            scorer = Learner(distiller.model, distiller.task, spec.train.model_copy(update={"compile": False}), device)
            metrics = scorer.score(distiller.task, distiller.source, "test", spec.train.test_rows or 1)
            found = Distilled(
                **identity,
                id=key,
                teacher_ess=_least_ess(distiller.teacher, held_out),
                student_ess=_least_ess(distiller.student, held_out),
                teacher_tss=teacher_op.state_size(middle),
                student_tss=student_op.state_size(middle),
                operator_loss=first_loss,
                output_loss=second_loss,
                metric=result.metric,
                teacher_score=result.score,
                student_score=metrics and metrics[result.metric],
            )
            save_weights(out / STUDENT_NAME, snapshot(distiller.student))
            write_json(record, found.model_dump(mode="json"))
            return found
