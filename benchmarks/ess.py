"""ESS of recurrences beside one SVD for each position, and what it costs by length."""

import torch

from benchmarks.timing import in_new_process, in_turns, once, peak_gb, run_parts, show
from seqbench import Recurrence, measure_ess


def recurrence(length, n):
    q, k, g = torch.randn(3, 1, 1, length, n, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return Recurrence(q, k, torch.nn.functional.logsigmoid(g) / 16)


def beside_svd(length, n, target):
    op, plain = recurrence(length, n), []
    matrix = op.matrix()[0, 0]
    blocks = (matrix[i:, :i] for i in range(1, length))
    tall = (block if block.shape[0] > block.shape[1] else block.T for block in blocks)
    slow = once(lambda: plain.extend(map(torch.linalg.svdvals, tall)))
    (fast,) = in_turns([lambda: measure_ess(op)])
    wanted = torch.stack([torch.special.entr(values / values.sum()).sum().exp() for values in plain])
    return [n, fast, slow, slow / fast, target, f"{(measure_ess(op).entropy[0, 0] - wanted).abs().max():.0e}"]


def svd():
    header = ["n", "Ours, s", "One SVD a position, s", "Ratio", "Target", "Largest difference"]
    show("A recurrence at L=1024", header, [beside_svd(1024, 16, 200), beside_svd(1024, 64, 30)])


def at_length(length, n):
    torch.set_num_threads(1)
    measure_ess(recurrence(999, n))  # This loads the kernel.
    op = recurrence(length, n)
    seconds = once(lambda: measure_ess(op, budget=None))
    return [n, length, 1e6 * seconds / length, f"{peak_gb():.2f}"]


def lengths():
    rows = (in_new_process(at_length, length, n) for n in (16, 64) for length in (4096, 65_536))
    show("By length", ["n", "Length", "µs a position", "Peak GB"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_parts(svd, lengths)
