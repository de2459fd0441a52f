"""The operator of DeltaProduct: a delta rule that takes several steps for each position."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.operators.base import Operator, StateSpace
from seqbench_baselines.operators.delta import DeltaRule


class DeltaSteps(Operator):
    """`rule`, with `stride` of its steps to a position. Their values lie side by side, and so do their outputs."""

    def __init__(self, rule: DeltaRule, stride: int) -> None:
        self.rule, self.stride, self.path = rule, stride, rule.path
        self.batch, self.heads, self.length, self.order = rule.batch, rule.heads, rule.length // stride, rule.order

    @classmethod
    def of(cls, q: Tensor, k: Tensor, beta: Tensor, log_decay: Tensor) -> "DeltaSteps":
        """k and `beta` are for each step. A position's decay comes with its first step, and its query with its last."""
        others = k.shape[2] // q.shape[2] - 1
        q = F.pad(q, (others * q.shape[3], 0)).reshape(k.shape)
        return cls(DeltaRule(q, k, beta, F.pad(log_decay, (0, others)).reshape(beta.shape)), others + 1)

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        rule, outputs = self.rule, []
        for i, part in enumerate(value.chunk(self.stride, -1), rule.length - self.stride):
            q, k, beta = (x[:, :, i : i + 1] for x in (rule.q, rule.k, rule.beta))
            log_decay = None if rule.log_decay is None else rule.log_decay[:, :, i : i + 1]
            y, state = DeltaRule(q, k, beta, log_decay).step(part, state)
            outputs.append(y)
        assert state is not None
        return torch.cat(outputs, -1), state

    def head(self, sample: int, head: int) -> "DeltaSteps":
        return DeltaSteps(self.rule.head(sample, head), self.stride)

    def state_space(self) -> StateSpace:
        return self.rule.state_space()

    def eigenvalues(self) -> Tensor:
        """Those of each step, not of a position's product."""
        return self.rule.eigenvalues()

    def _by_step(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:2], self.rule.length, -1)

    def _apply(self, values: Tensor) -> Tensor:
        y = self.rule._apply(self._by_step(values))
        self.path, self.compiled_path = self.rule.path, self.rule.compiled_path
        return y.reshape(values.shape)

    def _reference(self, values: Tensor) -> Tensor:
        return self.rule._reference(self._by_step(values)).reshape(values.shape)

    def _entries(self, rows: range, columns: range) -> Tensor:
        return self.rule._entries(*(range(r.start * self.stride, r.stop * self.stride) for r in (rows, columns)))
