"""A model on its device, and the two things that it does: a training step and a prediction."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqbench.harness.batches import Batch, Source, make_batches
from seqbench.harness.optimizer import make_optimizer, take_step
from seqbench.harness.penalty import decay_terms
from seqbench.runs.spec import TrainConfig
from seqbench_generators.scoring import Metrics
from seqbench_generators.task import Task


class Learner:
    def __init__(self, model: nn.Module, task: Task, config: TrainConfig, device: torch.device, ranks: int = 1) -> None:
        self.model, self.config, self.device, self.ranks = model.to(device), config, device, ranks
        self.optimizer = make_optimizer(model, config)
        self.loss = task.scoring.loss
        # A user's mixer may have parameters that its forward pass skips.
        self.ddp = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True) if ranks > 1 else None
        compiled: Callable[..., Any] = torch.compile if config.compile else lambda module: module
        self.training_forward, self.forward = compiled(self.ddp or model), compiled(model)

    def train_step(self, pieces: list[Batch], lr: float) -> Tensor:
        """One update from this rank's pieces of a batch. The loss stays on the device: nothing here waits for it."""
        total = torch.zeros((), device=self.device)
        for batch in pieces:
            with self.ddp.no_sync() if self.ddp and batch is not pieces[-1] else nullcontext():
                with self._autocast(), decay_terms(self.model, self.config) as penalties:
                    outputs = self.training_forward(batch.inputs, batch.scored)
                loss = self.loss(outputs.float(), batch.targets) @ batch.weights
                for penalty in penalties:
                    loss = loss + penalty * (len(batch.inputs) / self.config.batch_size)
                if self.ddp:  # It averages over ranks, and the weights need a sum.
                    loss = loss * self.ranks
                loss.backward()
            total += loss.detach()
        take_step(self.model, self.optimizer, lr, self.config.clip)
        return total

    @torch.no_grad()
    def predict(self, batch: Batch) -> Tensor:
        with self._autocast():
            outputs: Tensor = self.forward(batch.inputs, batch.scored)
        return outputs.float()

    @property
    def eval_rows(self) -> int:
        """Rows in an evaluation batch: by default as many as one piece of a training batch has."""
        return self.config.eval_batch_size or max(1, self.config.batch_size // (self.config.accumulation * self.ranks))

    def score(self, task: Task, source: Source, split: str, rows: int) -> Metrics | None:
        """The metrics on the split's first `rows`; None if an output is not finite."""
        self.model.eval()
        scoring, size = task.scoring(task), self.eval_rows
        for start in range(0, rows, size):
            inputs, targets = source(split, np.arange(start, min(start + size, rows)))
            (batch,) = make_batches(task, inputs, targets)
            outputs = self.predict(batch.to(self.device))
            if not outputs.sum().isfinite():
                return None
            scoring.add(inputs, targets, scoring.from_outputs(outputs, targets))
        return scoring.metrics()

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16) if self.config.precision == "bf16" else nullcontext()
