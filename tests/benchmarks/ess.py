"""ESS of recurrences beside one SVD per position, and what ESS adds to a run."""

import sys
import time

import torch

from seqbench import Recurrence, get_task, measure_ess
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.train.batches import open_source
from seqbench.train.learner import Learner
from seqbench.train.memory import curve_memory, curve_points, final_memory
from tests.benchmarks.timing import best, once, peak_gb, show

LONG = """
import torch, seqbench
from tests.benchmarks.ess import once, recurrence
torch.set_num_threads(1)
seqbench.measure_ess(recurrence(999, {n}))
op = recurrence({length}, {n})
print(once(lambda: seqbench.measure_ess(op, budget=None)))
"""
PAPER_RUNS = [
    ("gla", "mqar/paper"),
    ("s6", "selective-copy/paper"),
    ("dlr", "shift/paper"),
    ("attention", "reverse/paper"),
    ("dlr", "pathfinder/paper"),
]


def recurrence(length, n):
    q, k, g = torch.randn(3, 1, 1, length, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return Recurrence(q, k, torch.nn.functional.logsigmoid(g) / 16)


def against_svd(n, target):
    op, plain = recurrence(1024, n), []
    matrix = op.matrix()[0, 0]
    tall = (block if block.shape[0] > block.shape[1] else block.T for block in (matrix[i:, :i] for i in range(1, 1024)))
    slow, fast = once(lambda: plain.extend(map(torch.linalg.svdvals, tall))), best(lambda: measure_ess(op))
    wanted = torch.stack([torch.special.entr(values / values.sum()).sum().exp() for values in plain])
    return [n, fast, slow, slow / fast, target, f"{(measure_ess(op).entropy[0, 0] - wanted).abs().max():.0e}"]


def by_length(n, length):
    (seconds,), peak = peak_gb(LONG.format(n=n, length=length))
    return [n, length, 1e6 * seconds / length, f"{peak:.2f}"]


def added_to_a_run(model, label):
    """On an untrained model: the final measurement, and one point of the curve times their number."""
    task, device = get_task(label), torch.device("cpu")
    spec = resolve(model, task, {}, 0, device)
    arguments = spec, task, open_source(spec, task), Learner(build_model(spec.model, task), task, spec.train, device)
    task.floor()
    found = []
    final = once(lambda: found.append(final_memory(*arguments, 0.0)), time.perf_counter)
    curve = once(lambda: curve_memory(*arguments), time.perf_counter) * curve_points(spec, task)
    layer = found[0].layers[0]
    positions, heads = ("all" if part == "all" else str(len(part)) for part in (layer.positions, layer.heads))
    coverage = "null: over budget" if layer.ess is None else f"{layer.samples}, {heads}, {positions}"
    return [model, label, final + curve, layer.method, coverage]


if __name__ == "__main__":
    if "runs" not in sys.argv:
        cores = torch.get_num_threads()
        torch.set_num_threads(1)
        header = ["n", "Ours, s", "One SVD a position, s", "Ratio", "Target", "Largest difference"]
        show("A recurrence at L=1024", header, [against_svd(16, 200), against_svd(64, 30)])
        rows = (by_length(n, length) for n in (16, 64) for length in (4096, 65_536))
        show("By length", ["n", "Length", "µs a position", "Peak GB"], rows)
        torch.set_num_threads(cores)
    header = ["Model", "Task", "Seconds", "Method", "Samples, heads, positions"]
    show("What ESS adds to a paper run", header, (added_to_a_run(*run) for run in PAPER_RUNS))
