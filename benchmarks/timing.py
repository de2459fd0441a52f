"""What the benchmarks share. They print figures, and never pass or fail.

A shared machine's speed drifts, so the two sides of a ratio are timed in turns.
"""

import argparse
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from seqbench.report.tables import Table

RELEASE = "2f3c06b"


def once(work):
    """Its seconds."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _one_turn(work):
    """The least seconds of the calls that begin within 30 ms. The first finds the other side's data in the caches."""
    taken = []
    while sum(taken) < 0.03:
        taken.append(once(work))
    return min(taken)


def in_turns(works, turns=7):
    """The least seconds of each work, after one call that is not timed."""
    for work in works:
        work()
    return np.min([[_one_turn(work) for work in works] for _ in range(turns)], axis=0).tolist()


def command(*words, env=None):
    """The seconds of a seqbench command. It runs in an empty folder, so PYTHONPATH can name another checkout."""
    arguments = [sys.executable, "-m", "seqbench", *map(str, words)]
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        done = subprocess.run(arguments, cwd=folder, env=os.environ | (env or {}), capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if done.returncode:
        raise RuntimeError(done.stderr)
    return seconds


@contextmanager
def released_code():
    """The environment in which Python runs the code of RELEASE."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "clone", "-q", "--shared", Path(__file__).parents[1], folder], check=True)
        subprocess.run(["git", "-C", folder, "checkout", "-q", RELEASE], check=True)
        yield {"PYTHONPATH": os.pathsep.join(f"{folder}/{part}" for part in ("", "baselines", "generators"))}


def peak_gb():
    """The most memory that this process has held, on Linux. getrusage would also count its parent's."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def in_new_process(function, *arguments):
    """Its result, from a process whose peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def show(title, header, rows):
    print(f"\n### {title}\n\n{Table(header, list(rows)).markdown()}", flush=True)


def run_parts(*parts):
    """Call those that the command line names, or else all."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"By default all: {' '.join(by_name)}")
    names = parser.parse_args().parts or list(by_name)
    if unknown := set(names) - set(by_name):
        parser.error(f"unknown part {unknown.pop()!r}: choose from {', '.join(by_name)}")
    for name in names:
        by_name[name]()
