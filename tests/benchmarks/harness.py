"""Where the time of a mini run goes, and how soon the quick commands answer."""

import contextlib
import cProfile
import io
import pstats
import subprocess
import sys
import tempfile
import time

from seqbench.cli import main
from tests.benchmarks.timing import best, show

# Functions whose whole time counts, as (the end of the file's name, the function's name).
PARTS = {
    "Training steps": [("learner.py", "train_step")],
    "Validation and test": [("learner.py", "score")],
    "ESS": [("memory.py", "curve_memory"), ("memory.py", "final_memory")],
    "Measuring the state": [("state.py", "measure_states")],
    "Timing the throughput": [("speed.py", "measure_throughput")],
    "Testing the trained weights for leaks": [("leaks.py", "find_leak")],
    "Training data": [("train.py", "load")],
    "Checkpoints": [("checkpoint.py", "save_checkpoint")],
    "Probes": [("probing.py", "take_probe")],
}
RUN = ["eval", "--model", "gla", "--task", "mqar"]


def command(*words):
    subprocess.run([sys.executable, *words], check=True, capture_output=True)


def wall(*words, repeats=3):
    return best(lambda: command(*words), repeats, time.perf_counter)


def profile():
    """Imports are timed apart, because the profiler slows them far more than it slows torch."""
    imports = wall("-c", "import seqbench.cli, seqbench.train.run, seqbench.report.summary")
    torch_alone = wall("-c", "import torch; torch.optim.AdamW([torch.zeros(1)])")
    import seqbench.train.run  # noqa: F401

    quiet, started = contextlib.redirect_stdout(io.StringIO()), time.perf_counter()
    with tempfile.TemporaryDirectory() as out, cProfile.Profile() as profiler, quiet, contextlib.suppress(SystemExit):
        main([*RUN, "--out", out])
    whole, stats = time.perf_counter() - started, pstats.Stats(profiler)

    def seconds(file, name, only_from=None):
        callers = [c for key, (*_, c) in stats.stats.items() if key[0].endswith(file) and key[2] == name]
        return sum(entry[3] for c in callers for caller, entry in c.items() if only_from in (None, caller[2]))

    parts = {part: sum(seconds(*function) for function in functions) for part, functions in PARTS.items()}
    parts["Training steps"] = seconds("learner.py", "train_step", only_from="train")
    parts["Checks, loading kernels and bookkeeping"] = whole - sum(parts.values())
    parts |= {"Importing torch and its optimizer": torch_alone, "Importing the rest": imports - torch_alone}
    return [[part, taken, f"{taken / sum(parts.values()):.1%}"] for part, taken in parts.items()]


if __name__ == "__main__":
    show("Start-up", ["Command", "Seconds"], ([word, wall("-m", "seqbench", word)] for word in ("--help", "list")))
    show(f"seqbench {' '.join(RUN)}", ["Part", "Seconds", "Share"], profile())
