"""Our recurrences beside FLA's kernels and SDPA, and small training steps, with and without CUDA graphs.

It prints each row of its tables as soon as it has it. On a CPU it times what exists there, at a small size.
"""

import sys
from functools import partial
from importlib import import_module

import torch

from benchmarks.work import both_passes, milliseconds, training_step
from seqbench import Attention, use_backend
from seqbench.train.capture import CapturedSteps, Graphs
from seqbench_baselines.operators import fla
from tests.gpu.recurrences import FORMS, features

REPEATS = 10  # Between waits, so that the card's queue stays full.


def row(*cells):
    texts = ("-" if cell is None else f"{cell:.3g}" if isinstance(cell, float) else cell for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)


def header(title, *names):
    print(f"\n{title}\n")
    row(*names)
    row(*["---"] * len(names))


def one_call(works, device):
    """The milliseconds of each work, and None for a work that is None."""
    found = iter(
        milliseconds([lambda work=work: [work() for _ in range(REPEATS)] for work in works if work], device, 5)
    )
    return [work and next(found) / REPEATS for work in works]


def as_graph(work):
    graphs = Graphs()
    with graphs.warming():
        work()
    return graphs.capture(work)


def ways(form, given):
    """The operator as a layer calls it, FLA's kernel on tensors that are ready for it, our own scan, and SDPA."""
    op, u = FORMS[form].operator(*given[:4]), given[4]
    held = {name: x.clone() for name, x in vars(op).items() if isinstance(x, torch.Tensor)}

    def apply(u, *tensors):
        vars(op).update(zip(held, tensors, strict=True))
        return op.apply(u)

    def own(*tensors):
        with use_backend("chunked"):
            return apply(*tensors)

    operator, direct = both_passes(apply, [u, *held.values()]), None
    path, (a, b, beta) = op.path, op._terms()
    for kernel in fla.candidates(op.log_decay, a, beta):
        if path == f"fla.{kernel.name}":
            function = getattr(import_module("fla.ops"), kernel.name)
            ready = fla.arguments(kernel, op.q, op.k, u, op.log_decay, a, b, beta)
            direct = both_passes(lambda *x, function=function: function(*x, scale=1.0)[0], ready)
    sdpa = both_passes(lambda q, k, u: Attention(q, k).apply(u), [*given[:2], u])
    return path, [operator, direct, both_passes(own, [u, *held.values()]), sdpa]


def recurrences(device):
    batch, length = (32, 4096) if device == "cuda" else (1, 128)
    title = (
        f"Both passes in bfloat16, in ms: batch {batch}, 2 heads of 32×32, length {length}. Target: ours ÷ FLA ≤ 1.1."
    )
    header(title, "Recurrence", "Path", "Graph", "Ours", "FLA directly", "Our own scan, float32", "SDPA", "Ours ÷ FLA")
    for form in FORMS:
        # As projections leave them, with the length before the heads in memory.
        given = [x.to(device).transpose(1, 2).contiguous().transpose(1, 2) for x in features(length, 32, 32, batch)]
        path, works = ways(form, [x if index == 2 else x.bfloat16() for index, x in enumerate(given)])
        for graph in ["no", "yes"] if device == "cuda" else ["no"]:
            taken = one_call([work and (as_graph(work) if graph == "yes" else work) for work in works], device)
            row(form, path, graph, *taken, taken[1] and taken[0] / taken[1])


def steps(device):
    header("A training step on mqar/mini, in ms. Target: a ratio of 5.", "Model", "Eager", "Captured", "Ratio")
    for model in ("attention", "dlr", "s6", "gla", "gated-deltanet"):
        eager, learner, batch = training_step(model, "mqar", {}, device)
        step = CapturedSteps(learner, partial(print, file=sys.stderr))
        for _ in range(4):
            step([batch], 1e-4)
        replay = partial(step, [batch], 1e-4) if step.replayed else None
        plain, captured = one_call([eager, replay], device)
        row(model, plain, captured, captured and plain / captured)


if __name__ == "__main__":
    torch.manual_seed(0)
    steps(sys.argv[1])
    recurrences(sys.argv[1])
