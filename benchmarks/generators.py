"""Rows a second on one core, beside the authors' generators and NumPy's draws; and how time and memory grow."""

import tracemalloc

import numpy as np

from benchmarks.timing import in_turns, once, show
from seqbench import get_task

# Rows a second of the authors' code, and our target as a multiple. They were timed on a machine whose NumPy drew
# 88 million normal values a second, and are scaled by that yardstick.
YARDSTICK = 88e6
AUTHORS = {
    "mqar/paper": (3850, 50),
    "selective-copy/mad": (10_200, 50),
    "compression/paper": (49_100, 50),
    "shift/paper": (1720, 2),
    "cumsum/paper": (15_600, 2),
    "cummax/paper": (15_400, 2),
    "reverse/paper": (6800, 2),
    "sort/paper": (2530, 2),
    "select/paper": (8800, 2),
    "context-shift/paper": (8560, 2),
    "solve/paper": (2020, 2),
    "mips/paper": (10, 10),
    "listops/paper": (3.4, 300),
    "pathfinder/paper": (0.15, 3000),
}


def usual_rows(task):
    return 4 if task.name == "mips" else max(4, 2**21 // task.row_bytes)


def generating(task, rows):
    return lambda: task.batch("train", 0, rows)


def memory(task, rows):
    tracemalloc.start()
    task.batch("train", 0, rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def longer(task):
    """About ten times the length."""
    if task.name == "pathfinder":
        return get_task(task.label, size=810)
    if task.name == "listops":  # The limit on max_len allows seven times, with depth enough to reach it.
        return get_task(task.label, min_len=7 * task.min_len, max_len=7 * task.max_len, max_depth=18)
    return task.at_length(10 * task.length)


def draw_normals():
    np.random.default_rng(0).standard_normal(1_000_000)


def measure(label):
    (theirs, target), task = AUTHORS[label], get_task(label)
    rows, long = usual_rows(task), longer(task)
    fewer = max(1, rows // 4)
    drawing, usual = in_turns([draw_normals, generating(task, rows)], 10)
    more_rows, longer_rows = in_turns([generating(task, 10 * rows), generating(long, fewer)], 4)
    normals, held, work = 1e6 / drawing, memory(task, rows), long.length * fewer / (task.length * rows)
    growth = [
        more_rows / usual / 10,
        memory(task, 10 * rows) / held / 10,
        longer_rows / usual / work,
        memory(long, fewer) / held / work,
    ]
    over_authors = rows / usual / (theirs * normals / YARDSTICK)
    draws_a_token = usual * normals / (rows * task.length)
    return [label, rows / usual, draws_a_token, over_authors, target, *(f"{value:.2f}" for value in growth)]


if __name__ == "__main__":
    print(f"NumPy draws {1 / in_turns([draw_normals])[0]:.0f} million normal values a second here.")
    print(f"listops/paper sets up its table in {once(lambda: get_task('listops/paper')):.1f} s.")
    header = ["Task", "Rows/s", "A token, in NumPy's draws", "× authors", "Target"]
    show("Generators", [*header, "Time, 10× rows", "Memory", "Time, 10× length", "Memory"], map(measure, AUTHORS))
