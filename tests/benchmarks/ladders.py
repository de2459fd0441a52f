"""The suites of ladders for `gla`, beside mini-v1 at the first release. Each starts from nothing, on all cores.

`python -m tests.benchmarks.ladders OUT [SUITE...]` leaves the runs in OUT/SUITE, and takes about 40 minutes.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.kernels import RELEASE, ROOT
from tests.benchmarks.timing import show

TARGETS = {"mini-v1": None, "ladder-v1": 1.5, "ladder-quick": 1.5 / 4}


def seconds(root, suite, out):
    path = os.pathsep.join(str(root / folder) for folder in (".", "generators", "baselines"))

    def evaluate(*arguments):
        command = [sys.executable, "-P", "-m", "seqbench", "eval", "--model", "gla", *arguments]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True, stdout=sys.stderr)

    with tempfile.TemporaryDirectory() as scratch:  # This compiles the kernels that all tasks share.
        evaluate("--task", "mqar", "--set", "train.steps=2", "--out", scratch)
    out.mkdir(parents=True)
    started = time.perf_counter()
    evaluate("--suite", suite, "--out", out)
    return time.perf_counter() - started


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["git", "archive", "--output", f"{folder}/release.tar", RELEASE], cwd=ROOT, check=True)
        subprocess.run(["tar", "xf", "release.tar"], cwd=folder, check=True)
        taken = {
            suite: seconds(Path(folder) if suite == "mini-v1" else ROOT, suite, Path(sys.argv[1], suite))
            for suite in sys.argv[2:] or TARGETS
        }
    then = taken.get("mini-v1")
    rows = [[suite, each / 60, then and each / then, TARGETS[suite]] for suite, each in taken.items()]
    show("Whole suites for gla", ["Suite", "Minutes", f"Over mini-v1 at {RELEASE}", "Target"], rows)
