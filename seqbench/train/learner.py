"""A model on its device, and the two things that it does: a training step and a prediction."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqbench.records.spec import TrainConfig
from seqbench.train.batches import Batch, Source, make_batches
from seqbench.train.optimizer import make_optimizer, take_step
from seqbench.train.penalty import decay_terms
from seqbench_baselines.operators.base import with_same_listeners
from seqbench_generators.rng import Array
from seqbench_generators.scoring import Metrics
from seqbench_generators.task import Task


class Cut(NamedTuple):
    """How one rank takes its share of a batch."""

    pieces: int
    recompute: bool = False
    """Whether each block keeps only its input, and runs again in the backward pass."""


class Learner:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        config: TrainConfig,
        device: torch.device,
        ranks: int = 1,
        cut: Cut | None = None,
    ) -> None:
        self.cut = cut or Cut(config.accumulation)
        if self.cut.recompute:
            _recompute_blocks(model)
        self.model, self.config, self.device, self.ranks = model.to(device), config, device, ranks
        self.optimizer = make_optimizer(model, config)
        self.loss = task.scoring.loss
        # A user's mixer may have parameters that its forward pass skips.
        self.ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if ranks > 1 else None
        compiled: Callable[..., Any] = _compiled if config.compile else lambda module: module
        self.training_forward, self.forward = compiled(self.ddp or model), compiled(model)

    def train_step(self, pieces: list[Batch], lr: float | Tensor) -> Tensor:
        """One update from this rank's pieces of a batch. The loss stays on the device: nothing here waits for it."""
        total = torch.zeros((), device=self.device)
        for batch in pieces:
            with self.ddp.no_sync() if self.ddp and batch is not pieces[-1] else nullcontext():
                total += self.backward(batch)
        take_step(self.model, self.optimizer, lr, self.config.clip)
        return total

    def backward(self, batch: Batch) -> Tensor:
        """Add one piece's gradients, and return its part of the loss."""
        with self.autocast(), decay_terms(self.model, self.config) as penalties:
            outputs = self.training_forward(batch.inputs, batch.scored)
        loss: Tensor = self.loss(outputs.float(), batch.targets) @ batch.weights
        for penalty in penalties:
            loss = loss + penalty * batch.share
        if self.ddp:  # It averages over ranks, and the weights need a sum.
            loss = loss * self.ranks
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        with self.autocast():
            outputs: Tensor = self.forward(batch.inputs, batch.scored)
        return outputs.float()

    @property
    def eval_rows(self) -> int:
        """Rows in an evaluation batch: by default as many as one piece of a training batch has."""
        return self.config.eval_batch_size or max(1, self.config.batch_size // (self.cut.pieces * self.ranks))

    def predictions(
        self, task: Task, source: Source, split: str, rows: int, size: int | None = None
    ) -> Iterator[tuple[Array, Array, Array | None]]:
        """Inputs, targets and predictions of the split's first `rows`, `size` at a time; None if one is not finite."""
        self.model.eval()
        scoring, size = task.scoring(task), size or self.eval_rows
        for start in range(0, rows, size):
            inputs, targets = source(split, np.arange(start, min(start + size, rows)))
            (batch,) = make_batches(task, inputs, targets)
            outputs = self.predict(batch.to(self.device))
            yield inputs, targets, scoring.from_outputs(outputs, targets) if outputs.sum().isfinite() else None

    def score(self, task: Task, source: Source, split: str, rows: int, size: int | None = None) -> Metrics | None:
        scoring = task.scoring(task)
        for inputs, targets, predictions in self.predictions(task, source, split, rows, size):
            if predictions is None:
                return None
            scoring.add(inputs, targets, predictions)
        return scoring.metrics()

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.config.precision == "bf16" else nullcontext()


def _compiled(model: nn.Module) -> Callable[[Tensor, Tensor], Any]:
    """Each shape of input gets its own code, as torch's code for any length can keep the first length's strides."""
    compiled = torch.compile(model, dynamic=False)

    def forward(inputs: Tensor, scored: Tensor) -> Any:
        torch._dynamo.maybe_mark_dynamic(scored, 0)
        return compiled(inputs, scored)

    return forward


def _recompute_blocks(module: nn.Module) -> None:
    """The blocks are the items of the outermost ModuleLists, in a backbone and in a user's whole model alike."""
    for child in module.children():
        if not isinstance(module, nn.ModuleList):
            _recompute_blocks(child)
        elif "forward" not in vars(child):
            child.forward = partial(_recomputed, child.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return checkpoint(with_same_listeners(forward), *args, use_reentrant=False, **kwargs)
