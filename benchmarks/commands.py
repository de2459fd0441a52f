"""Whole commands: how soon they answer, how much of their time is training, and what slows them."""

import json
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.timing import RELEASE, command, in_new_process, in_turns, released_code, run_parts, show

MQAR = ["eval", "--task", "mqar"]


def start_up():
    def python(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    works = {
        "seqbench --help": lambda: command("--help"),
        "seqbench list": lambda: command("list"),
        "Python alone": python("pass"),
        "Importing torch and its optimizer": python("import torch; torch.optim.AdamW([torch.zeros(1)])"),
    }
    show("Start-up", ["What", "Seconds"], zip(works, in_turns(works.values(), 3), strict=True))


def first_and_again(*words):
    """A command from nothing, and then repeated, which checks its runs' probes and trains nothing."""
    with tempfile.TemporaryDirectory() as out:
        first, again = (command(*words, "--out", out) for _ in range(2))
        results = [json.loads(path.read_bytes()) for path in Path(out).rglob("result.json")]
    training = sum(result["seconds"].get("train", 0) for result in results)
    return [" ".join(words), len(results), first, training, again, f"{again / training:.1%}"]


def show_runs(title, *commands):
    header = ["Command", "Runs", "Seconds", "Training steps of all workers, s", "Repeated, s", "Over the training"]
    show(title, header, (first_and_again(*words) for words in commands))


def one_run():
    command(*MQAR, "--model", "gla", "--set", "train.steps=2")  # This compiles the kernels.
    show_runs("One run", [*MQAR, "--model", "gla"])


def quick_suite():
    show_runs("A quick verdict", ["eval", "--model", "gla", "--suite", "ladder-quick"])


def ranked_suite():
    show_runs("A ranked verdict", ["eval", "--model", "gla", "--suite", "ladder-v2"])


def seconds_and_gb(words, env):
    """The memory is that of the command's largest process."""
    return command(*words, env=env), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9


def beside_release():
    """Each ranked suite goes on from its quick look, so its seconds are those of both commands."""
    model = ["--model", "gated-deltanet-block"]
    with tempfile.TemporaryDirectory() as folder, released_code() as released:
        sides = {"ladder-v2": {}, "ladder-v1": released}
        for env in sides.values():
            command(*MQAR, *model, "--set", "train.steps=2", env=env)  # This compiles the kernels.
        rows, taken = [], dict.fromkeys(sides, 0.0)
        for look, target in (("ladder-quick", 0.7), (None, 0.8)):
            memory = []
            for suite, env in sides.items():
                words = ["eval", *model, "--suite", look or suite, "--out", f"{folder}/{suite}"]
                seconds, gb = in_new_process(seconds_and_gb, words, env)
                taken[suite] += seconds
                memory.append(gb)
            now, then = taken.values()
            rows.append([look or "the ranked suite", now, then, now / then, target, *memory])
    show(f"Beside {RELEASE}", ["Suite", "Now, s", "Then, s", "Ratio", "Target", "Now, GB", "Then, GB"], rows)


def compiling():
    def row(model):
        words = [*MQAR, "--model", model, "--set", "train.steps=3", "--set", "train.evaluations=1"]
        with tempfile.TemporaryDirectory() as cache:
            first, cached = (command(*words, env={"NUMBA_CACHE_DIR": cache}) for _ in range(2))
        return [model, first - cached]

    show("What compiling adds to the first run (target: 20)", ["Mixer", "Seconds"], map(row, ["gla", "gated-deltanet"]))


def busy():
    def row(name, *settings):
        words = [*MQAR, "--model", "gla", *(f"--set={each}" for each in (*settings, "train.evaluations=1"))]
        default, alone = in_turns([lambda: command(*words), lambda: command(*words, "--set=train.threads=1")], 2)
        return [name, default, alone, default / alone]

    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            rows = [
                row("mini", "train.steps=200"),
                row("width 256", "train.steps=40", "model.width=256", "train.validation_rows=64", "train.test_rows=64"),
            ]
        finally:
            neighbour.kill()
    show("Beside a busy process", ["Run", "Default, s", "One thread, s", "Ratio"], rows)


if __name__ == "__main__":
    run_parts(start_up, one_run, compiling, busy, quick_suite, ranked_suite, beside_release)
