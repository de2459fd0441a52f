"""What is told of a run while it trains: to a callback, to TensorBoard and to Weights & Biases."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from seqbench.core.devices import same_random_numbers_after
from seqbench.core.errors import optional
from seqbench.records.folder import TENSORBOARD_NAME, WANDB_NAME
from seqbench.records.result import Point, Result
from seqbench.records.spec import LOGS, RunSpec

Event = dict[str, Any]
Callback = Callable[[Event], object]
_FIGURES = ("loss", "validation", "ess", "tolerance_ess", "utilization")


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


def _figures(event: Event) -> dict[str, float]:
    return {name: event[name] for name in _FIGURES if event.get(name) is not None}


class Logs:
    def __init__(self, spec: RunSpec, folder: Path | None, closing: ExitStack) -> None:
        self.spec, self.folder, self.closing = spec, folder, closing
        self.sinks: list[Callback] = []
        self.summary: Callback | None = None

    def add(self, step: int, **figures: float | None) -> None:
        for sink in self.sinks:
            sink(self._event(step, **figures))

    def _event(self, step: int, **figures: float | None) -> Event:
        spec = self.spec
        about = {"id": spec.id, "model": spec.model.name, "task": spec.label, "seed": spec.seed, "lr": spec.train.lr}
        return (
            about | {"metric": spec.metric, "step": step, "steps": spec.train.steps} | dict.fromkeys(_FIGURES) | figures
        )

    def begin(self, curves: Sequence[Point], names: Sequence[str] = LOGS) -> None:
        """Open the logs that the run asks for. A new log first gets the validations so far."""
        for name, home, start in (
            ("tensorboard", TENSORBOARD_NAME, self._tensorboard),
            ("wandb", f"{WANDB_NAME}/id", self._wandb),
        ):
            if name not in names or not getattr(self.spec.train, name):
                continue
            if self.folder is None:
                logging.getLogger("seqbench").warning("warning: train.%s needs a folder: pass out=", name)
                continue
            with optional(f"{name} could not start, and the run goes on without it"):
                is_new = not (self.folder / home).exists()
                self.sinks.append(Guarded(name, start(self.folder, curves[-1].step + 1 if curves else 0)))
                for point in curves if is_new else ():
                    self.sinks[-1](self._event(**point.model_dump()))

    def end(self, result: Result) -> None:
        if self.summary:
            scores = {f"test/{key}": value for key, value in result.metrics.items()}
            self.summary(scores | {"status": result.status, "parameters": result.model.parameter_count})

    def _at_exit(self, name: str, close: Callable[[], object]) -> None:
        self.closing.callback(Guarded(name, lambda _: close()), {})

    def _tensorboard(self, folder: Path, first_step: int) -> Callback:
        from torch.utils.tensorboard import SummaryWriter

        # An interrupted run may have logged past its checkpoint.
        writer = SummaryWriter(str(folder / TENSORBOARD_NAME), purge_step=first_step)
        self._at_exit("tensorboard", writer.close)

        def send(event: Event) -> None:
            for name, value in _figures(event).items():
                writer.add_scalar(name, value, event["step"])
            writer.flush()

        return send

    def _wandb(self, folder: Path, first_step: int) -> Callback:
        import wandb

        spec, home = self.spec, folder / WANDB_NAME
        home.mkdir(exist_ok=True)
        if not (tag := home / "id").exists():  # A run in another folder, or overwritten, is a new run to W&B.
            tag.write_text(f"{spec.id}-{os.urandom(4).hex()}")
        settings = {"task": spec.task.params, "model": spec.model.params, "train": spec.train.model_dump(mode="json")}
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "seqbench"),
            id=tag.read_text(),
            name=f"{spec.model.name} on {spec.label}, seed {spec.seed}, lr {spec.train.lr:g}",
            config=settings | {"model_name": spec.model.name, "task_name": spec.label, "seed": spec.seed},
            dir=home,
            resume="allow",
            reinit="create_new",
            settings=wandb.Settings(console="off", quiet=True, x_disable_stats=True),
        )
        self._at_exit("wandb", run.finish)
        self.summary = Guarded("wandb", run.summary.update)
        return lambda event: run.log(_figures(event), step=event["step"], commit=True)


@contextmanager
def open_logs(spec: RunSpec, folder: Path | None, callback: Callback | None = None) -> Iterator[Logs]:
    with ExitStack() as closing:
        logs = Logs(spec, folder, closing)
        logs.sinks += [Guarded("the callback", callback)] if callback else []
        yield logs
