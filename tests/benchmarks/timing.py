"""What the benchmarks share. They print figures beside their targets and never pass or fail."""

import subprocess
import sys
import time
from pathlib import Path

from seqbench.report.tables import Table


def best(work, repeats=5, clock=time.process_time, warm=True):
    """The least of several timings, after one call that is not timed."""
    if warm:
        work()
    return min(once(work, clock) for _ in range(repeats))


def once(work, clock=time.process_time):
    started = clock()
    work()
    return clock() - started


def peak_gb(code):
    """Run `code` in a new process, and return what it printed and its peak resident memory."""
    report = "\nimport re; print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    done = subprocess.run(
        [sys.executable, "-c", code + report],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    *printed, kilobytes = done.stdout.split()
    return [float(word) for word in printed], int(kilobytes) * 1024 / 1e9


def show(title, header, rows):
    print(f"\n### {title}\n\n{Table(header, list(rows)).markdown()}", flush=True)
