"""What is told of a run while it trains: to a callback, to TensorBoard and to Weights & Biases."""

import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from seqbench.core.devices import same_random_numbers_after
from seqbench.core.errors import optional
from seqbench.records.folder import TENSORBOARD_NAME, WANDB_NAME
from seqbench.records.result import Point, Result
from seqbench.records.spec import LOGS, RunSpec, TrainConfig

Event = dict[str, Any]
Callback = Callable[[Event], object]
_FIGURES = [name for name in Point.model_fields if name != "step"]


class Guarded:
    """A callback that cannot stop a run: its first failure is a warning, and it is not called again."""

    def __init__(self, name: str, send: Callback) -> None:
        self.name, self.send, self.works = name, send, True

    def __call__(self, event: Event) -> None:
        if self.works:
            self.works = False
            with optional(f"{self.name} failed, and the run goes on without it"), same_random_numbers_after():
                self.send(dict(event))
                self.works = True


def unwritten_logs(result: Result, config: TrainConfig) -> list[str]:
    return [name for name in LOGS if getattr(config, name) and not result.train.get(name)]


def _figures(event: Event) -> dict[str, float]:
    return {name: event[name] for name in _FIGURES if event.get(name) is not None}


class Logs(ExitStack):
    """The logs of one run, which are closed as its `with` block ends."""

    def __init__(self, spec: RunSpec, folder: Path | None = None, callback: Callback | None = None) -> None:
        super().__init__()
        self.spec, self.folder = spec, folder
        self.sinks = [Guarded("the callback", callback)] if callback else []
        self.summary: Callback | None = None
        self.is_ok = False

    def begin(self, curves: Sequence[Point], names: Sequence[str] = LOGS) -> None:
        """Open those of the logs that the run asks for. A new one first gets the validations so far."""
        kinds = {"tensorboard": (TENSORBOARD_NAME, self._tensorboard), "wandb": (f"{WANDB_NAME}/id", self._wandb)}
        for name in (name for name in names if getattr(self.spec.train, name)):
            if self.folder is None:
                logging.getLogger("seqbench").warning("warning: train.%s needs a folder: pass out=", name)
                continue
            path, start = kinds[name]
            is_new = not (self.folder / path).exists()
            with optional(f"{name} could not start, and the run goes on without it"):
                self.sinks.append(Guarded(name, start(self.folder / path, curves[-1].step + 1 if curves else 0)))
                for point in curves if is_new else ():
                    self.sinks[-1](point.model_dump())

    def add(self, step: int, **figures: float | None) -> None:
        spec = self.spec
        for sink in self.sinks:
            event = {"id": spec.id, "model": spec.model.name, "task": spec.label, "seed": spec.seed}
            event |= {"lr": spec.train.lr, "metric": spec.metric, "step": step, "steps": spec.train.steps}
            sink(event | dict.fromkeys(_FIGURES) | figures)

    def end(self, result: Result) -> None:
        self.is_ok = result.status == "ok"
        if self.summary:
            scores = {f"test/{key}": value for key, value in result.metrics.items()}
            self.summary(scores | {"status": result.status, "parameters": result.model.parameter_count})

    def _tensorboard(self, folder: Path, first_step: int) -> Callback:
        from torch.utils.tensorboard import SummaryWriter

        writer = SummaryWriter(str(folder), purge_step=first_step)  # A run may have logged past its checkpoint.
        self.callback(Guarded("tensorboard", lambda _: writer.close()), {})

        def send(event: Event) -> None:
            for name, value in _figures(event).items():
                writer.add_scalar(name, value, event["step"])
            writer.flush()

        return send

    def _wandb(self, id_file: Path, first_step: int) -> Callback:
        import wandb

        spec = self.spec
        if not id_file.exists():  # A run in another folder, or overwritten, is a new run to W&B.
            id_file.parent.mkdir(exist_ok=True)
            id_file.write_text(f"{spec.id}-{os.urandom(4).hex()}")
        settings = {"task": spec.task.params, "model": spec.model.params, "train": spec.train.model_dump(mode="json")}
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "seqbench"),
            id=id_file.read_text(),
            name=f"{spec.model.name} on {spec.label}, seed {spec.seed}, lr {spec.train.lr:g}",
            config=settings | {"model_name": spec.model.name, "task_name": spec.label, "seed": spec.seed},
            dir=id_file.parent,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, x_disable_stats=True),
        )
        self.callback(Guarded("wandb", lambda _: run.finish(exit_code=0 if self.is_ok else 1)), {})
        self.summary = Guarded("wandb", run.summary.update)
        return lambda event: run.log(_figures(event), step=event["step"], commit=True)
