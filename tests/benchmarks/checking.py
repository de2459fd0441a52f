"""What it costs to check the probes of a finished suite, beside the time that its runs trained for."""

import sys
import tempfile
import time
from pathlib import Path

import seqbench
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite, run_suite
from seqbench.runner.suites import load_suite
from tests.benchmarks.timing import show

SUITE = "ladder-quick"
GRU = "import torch\n\ndef gru(width):\n    return torch.nn.GRU(width, width, batch_first=True)\n"


def row(model, out):
    suite, machines = load_suite(SUITE), Machines("cpu")
    started = time.perf_counter()
    results = seqbench.evaluate(model, suite=SUITE, out=out, device="cpu").results
    first, started = time.perf_counter() - started, time.perf_counter()
    run_suite(suite, plan_suite(suite, model, {}, machines), {}, out, machines)
    again, training = time.perf_counter() - started, sum(result.seconds["train"] for result in results)
    return [results[0].model.name, first, training, again, f"{again / first:.1%}", f"{again / training:.1%}"]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "mine.py").write_text(GRU)
        rows = [row(model, Path(scratch)) for model in sys.argv[1:] or ("gla", f"{scratch}/mine.py:gru")]
    show(SUITE, ["Model", "First time", "Training steps", "Again", "Of the first", "Of training"], rows)
