"""One side of `kernels`, in a process of its own, for whichever seqbench is on its path: today's or the first release.

It reads one JSON line at a time. A list names the work to set up, which it answers with that work's FLOP in matrix
products. A number asks for the median seconds of that many calls.
"""

import gc
import json
import statistics
import sys
import timeit

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import seqbench
from seqbench.train.batches import make_batches
from seqbench.train.learner import Learner

FIRST_RELEASE = "LowRankRecurrence" not in seqbench.__all__
if FIRST_RELEASE:
    from seqbench.train.build import build_model
    from seqbench.train.hardware import keep_freed_memory
    from seqbench.train.resolve import resolve
else:
    from seqbench.core.devices import keep_freed_memory
    from seqbench.layers.build import build_model
    from seqbench.layers.resolve import resolve


def step(model, width, rows, length):
    task, cpu = seqbench.get_task("mqar", seq_len=length), torch.device("cpu")
    spec = resolve(model, task, {"model.width": width, "train.batch_size": rows}, 0, cpu)
    learner = Learner(build_model(spec.model, task), *([] if FIRST_RELEASE else [task]), spec.train, cpu)
    batches = make_batches(task, *task.take("train", np.arange(rows)))
    return lambda: learner.train_step(batches, 1e-4)


def scan_inputs(kind, shape, gates):
    """q, k, values, log_decay and beta, or a and b in its place. Wiping gates reach -400."""
    q, k, v, g, a = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    k, beta, g = F.normalize(k, dim=-1), a[..., :1].sigmoid(), F.logsigmoid(g) * {"mild": 1 / 16, "wiping": 100}[gates]
    return {
        "gla": [q, k, v, g],
        "mamba2": [q, k, v, g[..., :1]],
        "gated-deltanet": [q, k, v, g[..., :1], beta],
        "kda": [q, k, v, g, k * g.exp(), -beta * k],
    }[kind]


SCANS = {
    "gla": lambda q, k, v, g: seqbench.Recurrence(q, k, g).apply(v),
    "mamba2": lambda q, k, v, g: seqbench.Recurrence(q, k, g).apply(v),
    "gated-deltanet": lambda q, k, v, g, beta: seqbench.DeltaRule(q, k, beta, g).apply(v),
    "kda": lambda q, k, v, g, a, b: seqbench.LowRankRecurrence(q, k, g, a, b).apply(v),
}


def with_backward(function, inputs):
    inputs = [x.detach().clone(memory_format=torch.contiguous_format).requires_grad_() for x in inputs]
    dy = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, dy)


def scan(kind, shape, gates):
    return with_backward(SCANS[kind], scan_inputs(kind, shape, gates))


def product(size):
    matrix = torch.randn(size, size)
    return lambda: matrix @ matrix


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    for request in map(json.loads, sys.stdin):
        if isinstance(request, list):
            torch.manual_seed(0)
            work = {"step": step, "scan": scan, "product": product}[request[0]](*request[1:])
            with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
                work()
            print(counter.get_total_flops(), flush=True)
        else:
            work()
            print(statistics.median(timeit.repeat(work, gc.enable, number=1, repeat=request)), flush=True)
