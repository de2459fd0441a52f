"""The operators of Mamba-2, Gated DeltaNet and KDA, kept in factors, which the CPU's kernel multiplies as it goes."""

from typing import Any

from torch import Tensor

from seqbench_baselines.functional import unit_length
from seqbench_baselines.kernels.fused import serves
from seqbench_baselines.kernels.scan import SCAN, Form
from seqbench_baselines.kernels.sweeps import UNIT_EPS
from seqbench_baselines.operators.base import Operator, by_step, common_shape
from seqbench_baselines.operators.delta import DeltaRule
from seqbench_baselines.operators.low_rank import LowRankRecurrence
from seqbench_baselines.operators.recurrence import Recurrence, kernel_pays


class Factored(Operator):
    """S_i = diag(α_i) S_(i-1) + β_i k_i u_iᵀ, with α = exp(log_decay) and one β for each head.

    If it `erases`, it is a delta rule, with the transition (I - β_i k_i k_iᵀ) diag(α_i). With a `scale`, q and k are
    first brought to unit length, and q is then multiplied by it.
    """

    def __init__(self, q: Tensor, k: Tensor, beta: Tensor, log_decay: Tensor, erases: bool, scale: float = 0.0) -> None:
        self.batch, self.heads, self.length, self.order = common_shape(q=q, k=k)
        self.q, self.k, self.form = q, k, Form(erases, float(scale), dense=False)
        self.beta, self.log_decay = by_step("beta", beta, (*q.shape[:3], 1)), by_step("log_decay", log_decay, q.shape)
        self.kind = "scan" if not erases else "delta-rule" if self.log_decay.shape[3] == 1 else "low-rank"
        self.path = f"chunked-{self.kind}"

    def expanded(self) -> Recurrence:
        q, k, beta, log_decay = self.q, self.k, self.beta, self.log_decay
        if self.form.scale:
            q, k = unit_length(q, UNIT_EPS) * self.form.scale, unit_length(k, UNIT_EPS)
        if self.kind == "scan":
            return Recurrence(q, beta * k, log_decay)
        if self.kind == "delta-rule":
            return DeltaRule(q, k, beta, log_decay)
        return LowRankRecurrence(q, written := beta * k, log_decay, a=log_decay.exp() * k, b=-written)

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.expanded().step(value, state)

    def head(self, sample: int, head: int) -> Recurrence:
        return self.expanded().head(sample, head)

    def eigenvalues(self) -> Tensor:
        return self.expanded().eigenvalues()

    def distance_from_identity(self) -> Tensor | None:
        return self.expanded().distance_from_identity()

    def _apply(self, values: Tensor) -> Tensor:
        features = self.q, self.k, values, self.log_decay, None, None, self.beta
        is_whole = all(x is None or x.shape[:3] == values.shape[:3] for x in features)
        if is_whole and kernel_pays(self.kind, self.q, values, self.log_decay) and serves(*features):
            self.path, self.compiled_path = f"fused-{self.kind}", f"chunked-{self.kind}"
            return SCAN.apply(_plain, *features, form=self.form)
        y = (op := self.expanded())._apply(values)
        self.path, self.compiled_path = op.path, op.compiled_path
        return y

    def _reference(self, values: Tensor) -> Tensor:
        return self.expanded()._reference(values)

    def _entries(self, rows: range, columns: range) -> Tensor:
        return self.expanded()._entries(rows, columns)


def _plain(*features: Any, form: Form) -> Tensor:
    q, k, u, log_decay, _, _, beta = features
    op = Factored(q, k, beta, log_decay, form.erases, form.scale).expanded()
    return op._chunked(op.q, op.k, u, log_decay, *op._terms())
