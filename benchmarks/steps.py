"""Whole training steps on one CPU thread: beside torch's operations alone, the core's own rate, and GLA."""

import os
import subprocess
import sys
from subprocess import PIPE

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import RELEASE, in_turns, released_code, run_parts, show
from benchmarks.work import PRODUCT_FLOP, milliseconds, product, share_of_the_rate, training_step, use_one_thread
from seqbench import use_backend
from seqbench.layers.recipes import recipe_settings
from seqbench.tasks.ladders import load_ladder
from seqbench_baselines.registry import MIXERS

MODELS = ["none", "attention", "dlr", "dss", "s6", "la", "gla", "mamba2", "deltanet", "gated-deltanet", "linear-elu"]
PUBLISHED = list(MIXERS)[list(MIXERS).index("mamba-block") : -1]
FLA = ["GatedDeltaNet", "HGRN2Attention", "Comba", "GatedDeltaNet2", "LogLinearMamba2", "GatedSlotAttention", "MesaNet"]
LARGER = [(128, 16, 64), (32, 1, 4096), (128, 1, 4096)]

# For each line with a model's name, it prints the least seconds of 8 steps. Its argument has `training_step`.
TIMER = """
import functools, importlib, sys, timeit, torch

work = importlib.import_module(sys.argv[1])
torch.set_num_threads(1)
work.keep_freed_memory()
settings = {"model.width": 32, "train.batch_size": 16}
step = functools.cache(lambda name: work.training_step(name, "mqar", settings, "cpu", seq_len=64)[0])
for line in sys.stdin:
    print(min(timeit.repeat(step(line.strip()), number=1, repeat=8)), flush=True)
"""


def measure(model, width, rows, length, turns):
    """The seconds of a step, those on the `chunked` back end, and the step's share of the core's rate.

    The share counts the matrix products of the `chunked` step. That leaves out FFTs, and has all of attention's square.
    """
    step = training_step(model, "mqar", {"model.width": width, "train.batch_size": rows}, seq_len=length)[0]

    def chunked():
        with use_backend("chunked"):
            step()

    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        chunked()
    ours, plain, product_seconds = in_turns([step, chunked, product()], turns)
    return ours, plain, share_of_the_rate(counter.get_total_flops(), ours, product_seconds)


def small():
    def row(model):
        ours, plain, share = measure(model, 32, 16, 64, turns=30)
        return [model, 1000 * ours, 1000 * plain, plain / ours, share]

    header = ["Mixer", "Ours, ms", "torch alone, ms", "Ratio", "Share of the core's rate"]
    show("A training step at width 32, on 16 rows of 64 tokens", header, map(row, MODELS))
    print(f"\nThe core multiplies 512×512 matrices at {PRODUCT_FLOP / in_turns([product()])[0] / 1e9:.0f} GFLOP/s.")


def large():
    def cell(model, size):
        ours, plain, share = measure(model, *size, turns=5)
        return f"{plain / ours:.2f} ({share})"

    header = ["Mixer", *(f"Width {width}, {rows} × {length}" for width, rows, length in LARGER)]
    rows = ([model, *(cell(model, size) for size in LARGER)] for model in MODELS)
    show("Larger steps: the ratio to torch alone, and the share of the core's rate", header, rows)


def published():
    """In the model of the ladders, on 1,024 tokens."""
    names, steps, parameters = ["gla", *PUBLISHED], [], []
    for name in names:
        settings = recipe_settings(load_ladder("reverse"), name) | {"train.batch_size": 16}
        step, learner, _ = training_step(name, "reverse/mini", settings, seq_len=32)
        steps.append(step)
        parameters.append(sum(p.numel() for p in learner.model.blocks[0].mixer.parameters()))
    taken = milliseconds(steps, turns=20)
    rows = [
        [name, count, ms, taken[0] / ms, taken[0] / ms * count / parameters[0]]
        for name, count, ms in zip(names, parameters, taken, strict=True)
    ]
    show("Published layers", ["Layer", "Its parameters", "A step, ms", "Speed over GLA's", "For each parameter"], rows)


def beside_release():
    """The model of `small`. Both sides take 60 turns, and the ratio is the median of the turns'."""

    def ask(timer, model):
        print(model, file=timer.stdin, flush=True)
        return 1000 * float(timer.stdout.readline())

    def row(name, first, second, target):
        taken = np.array([[ask(*first), ask(*second)] for _ in range(60)])
        return [name, *np.median(taken, 0), np.median(taken[:, 1] / taken[:, 0]), target]

    def timer(module, env):
        command = [sys.executable, "-Pc", TIMER, module]
        return subprocess.Popen(command, env=os.environ | env, stdin=PIPE, stdout=PIPE, text=True)

    with (
        released_code() as released,
        timer("benchmarks.work", {"PYTHONPATH": os.getcwd()}) as now,
        timer("tests.benchmarks.layers", released) as then,
    ):
        rows = [row(name, (now, name), (then, name), 1.3) for name in ("gated-deltanet-block", "mamba2-block", "kda")]
        show(f"Beside {RELEASE}", ["Layer", "Now, ms", "Then, ms", "Speed ratio", "Target"], rows)
        ours = now, "gated-deltanet-block"
        rows = [row(name, (now, f"fla.layers:{name}"), ours, 0.8 if name == FLA[0] else None) for name in FLA]
        show("FLA's layers", ["Layer", "Its step, ms", "Our block's, ms", "Speed ratio", "Target"], rows)


if __name__ == "__main__":
    use_one_thread()
    run_parts(small, large, published, beside_release)
