"""Training steps and scans on one CPU thread, beside the first release. It needs the git history.

The sides take short turns on one core, as a shared machine's speed drifts, and each figure is a median over the turns.
Name parts to run only those: python -m tests.benchmarks.kernels steps scans
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests.benchmarks.timing import once, peak_gb, show

ROOT, RELEASE = Path(__file__).parents[2], "52d33de"
STEPS = {"none": None, "attention": 1.3, "dlr": 1.3, "gla": 2, "gla-s6": 3, "gated-deltanet": 3}
OTHERS = ("la", "mamba2", "deltanet", "s6", "dss", "linear-elu")
SHAPES = ((16, 2, 64, 16), (8, 4, 512, 32))


class Contestant:
    def __init__(self, root):
        path = os.pathsep.join(str(root / folder) for folder in (".", "generators", "baselines"))
        command = [sys.executable, "-P", str(Path(__file__).with_name("contestant.py"))]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": path}, **pipes)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(self.process.pid, [min(os.sched_getaffinity(0))])

    def ask(self, request):
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def in_turns(sides, seconds=5):
    """Each side's seconds in each turn."""
    calls = [max(1, round(0.03 / side.ask(1))) for side in sides]
    turns, started = [], time.perf_counter()
    while len(turns) < 5 or time.perf_counter() - started < seconds:
        turns.append([side.ask(count) for side, count in zip(sides, calls, strict=True)])
    return np.array(turns).T


def steps(release, ours, yardstick):
    def row(model):
        flop, _ = (side.ask(["step", model, 32, 16, 64]) for side in (release, ours))
        old, new, product = in_turns([release, ours, yardstick], 8)
        shares = (f"{np.median(flop / taken / (product_flop / product)):.0%}" for taken in (old, new))
        times = (1000 * float(np.median(taken)) for taken in (old, new))
        return [model, *times, float(np.median(old / new)), STEPS.get(model), flop / 1e6, *shares]

    product_flop = yardstick.ask(["product", 512])
    header = ["Mixer", "First release, ms", "Ours, ms", "Ratio", "Target", "MFLOP", "Its share of the rate", "Ours"]
    show("A training step at width 32, on 16 rows of 64 tokens", header, map(row, [*STEPS, *OTHERS]))
    print(f"\nThe core multiplies 512×512 matrices at {product_flop / yardstick.ask(100) / 1e9:.0f} GFLOP/s.")


def large_steps(release, ours, yardstick):
    def cell(model, size):
        flop, _ = (side.ask(["step", model, *size]) for side in (release, ours))
        old, new, product = in_turns([release, ours, yardstick], 3)
        return f"{np.median(old / new):.2f} ({np.median(flop / new / (product_flop / product)):.0%})"

    product_flop, sizes = yardstick.ask(["product", 512]), [(128, 16, 64), (32, 1, 4096), (128, 1, 4096)]
    header = ["Mixer", *(f"Width {width}, {rows} × {length}" for width, rows, length in sizes)]
    rows = ([model, *(cell(model, size) for size in sizes)] for model in [*STEPS, *OTHERS])
    show("Larger steps: the ratio (target: 1), and our share of the rate", header, rows)


def scans(release, ours, _):
    def row(kind, shape, gates):
        for side in (release, ours):
            side.ask(["scan", kind, shape, gates])
        old, new = in_turns([release, ours], 3)
        return [kind, str(shape), gates, 1000 * np.median(old), 1000 * np.median(new), np.median(old / new)]

    cases = [(k, s, g) for k in ("gla", "mamba2", "gated-deltanet") for s in SHAPES for g in ("mild", "wiping")]
    header = ["Scan of", "Shape", "Gates", "First release, ms", "Ours, ms", "Ratio"]
    show("Scans with backward (target: 4)", header, (row(*case) for case in cases))


LONG = """
import sys, time, torch
from tests.benchmarks.contestant import scan
torch.set_num_threads(1)
scan("{kind}", (1, 4, 16, 32), "mild")()
before = int(open("/proc/self/statm").read().split()[1]) * 4096
work = scan("{kind}", (1, 4, {length}, 32), "wiping")
work(); started = time.perf_counter(); work()
print(time.perf_counter() - started, before / 1e9)
"""


def lengths(*_):
    def cell(kind, length):
        (seconds, before), peak = peak_gb(LONG.format(kind=kind, length=length))
        return f"{1e6 * seconds / length:.1f} µs, {1e6 * (peak - before) / length:.1f} kB"

    sizes = (4096, 16_384, 65_536)
    rows = ([kind, *(cell(kind, length) for length in sizes)] for kind in ("gla", "gated-deltanet", "kda"))
    show("Time and peak memory a token, for one row of 4 heads of 32", ["Scan of", *map(str, sizes)], rows)


def command_seconds(*arguments, env=None):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "seqbench", "eval", "--task", "mqar", *arguments]
        options = {"cwd": folder, "env": os.environ | (env or {}), "capture_output": True}
        return once(lambda: subprocess.run(command, check=True, **options), time.perf_counter)


def compiling(*_):
    def row(model):
        with tempfile.TemporaryDirectory() as cache:
            short, env = (
                ("--model", model, "--set", "train.steps=3", "--set", "train.evaluations=1"),
                {"NUMBA_CACHE_DIR": cache},
            )
            first = command_seconds(*short, env=env)
            for folder in Path(cache).glob("kernels_*"):  # The generators' and ESS's kernels stay.
                shutil.rmtree(folder)
            again, cached = (command_seconds(*short, env=env) for _ in range(2))
        return [model, first - cached, again - cached]

    header = ["Mixer", "All compiling, s", "The layers' kernels, s"]
    show("What compiling adds to the first run (target: 20)", header, map(row, ("gla", "gated-deltanet")))


def busy(*_):
    def row(name, settings):
        given = ["--model", "gla", *(f"--set={each}" for each in (*settings, "train.evaluations=1"))]
        default, alone = np.median(
            [[command_seconds(*given), command_seconds(*given, "--set=train.threads=1")] for _ in range(2)], 0
        )
        return [name, default, alone, default / alone]

    cases = {
        "mini": ["train.steps=200"],
        "width 256": ["train.steps=40", "model.width=256", "train.validation_rows=64", "train.test_rows=64"],
    }
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            show(
                "Beside a busy process",
                ["Run", "Default, s", "One thread, s", "Ratio"],
                (row(*case) for case in cases.items()),
            )
        finally:
            neighbour.kill()


PARTS = {part.__name__: part for part in (steps, large_steps, scans, lengths, compiling, busy)}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "--output", f"{folder}/release.tar", RELEASE], cwd=ROOT, check=True)
        subprocess.run(["tar", "xf", "release.tar"], cwd=folder, check=True)
        sides = [Contestant(root) for root in (Path(folder), ROOT, ROOT)]
        for name in sys.argv[1:] or PARTS:
            PARTS[name](*sides)
