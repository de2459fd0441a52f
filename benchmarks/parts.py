"""What each public part of the baselines is worth: one layer with all of them, and with each left out in turn.

It follows mini-v1's protocol on four of its tasks, takes about 20 minutes on 2 cores, and resumes.
"""

from pathlib import Path

import torch.nn.functional as F
from torch import nn

import seqbench
from benchmarks.timing import show

TASKS = ("mqar", "selective-copy", "reverse", "sort")
PARTS = ("nothing", "projections", "transposed start", "rotary", "head_norm")


class Forgetful(seqbench.ProjectedMixer):
    def __init__(self, width, without: str = "nothing"):
        super().__init__(width, heads=2)
        self.without = without
        self.to_q, self.to_k = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.to_rate = nn.Linear(width, 2)
        if without == "projections":
            self.to_values = self.to_output = nn.Identity()
        if without == "transposed start":
            self.to_output.reset_parameters()

    def operator(self, x):
        q, k = self.split(self.to_q(x)), self.split(self.to_k(x))
        if self.without != "rotary":
            q, k = seqbench.rotary(q), seqbench.rotary(k)
        return seqbench.Recurrence(q * q.shape[-1] ** -0.5, k, F.logsigmoid(self.split(self.to_rate(x)) + 4))

    def output(self, y, x):
        return super().output(y if self.without == "head_norm" else seqbench.head_norm(y), x)


def row(part):
    model, out = f"{__file__}:Forgetful", Path("runs/parts", part)
    verdict = seqbench.evaluate(model, settings={"model.without": part}, suite="mini-v1", only=TASKS, out=out)
    cells = {task.task.partition("/")[0]: f"{task.mean:.2f} ± {task.spread:.2f}" for task in verdict.tasks}
    return [part, *(cells[task] for task in TASKS)]


if __name__ == "__main__":
    show("The baselines' parts", ["Without", *TASKS], map(row, PARTS))
