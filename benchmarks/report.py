"""`seqbench report` on 1,000 runs, beside parsing their files and nothing more.

The runs are copies of a few real ones, under other names and seeds and with other scores. They are made in FOLDER
unless they are there already, so that another checkout can be timed on the same files:

    python -m benchmarks.report runs/report
    PYTHONPATH=/absolute/path/of/another python -m benchmarks.report runs/report
"""

import argparse
import functools
import itertools
import json
import random
import tempfile
from pathlib import Path

from benchmarks.timing import command, in_turns, show

SHORT = ["--set=train.steps=10", "--set=train.validation_rows=8", "--set=train.test_rows=8", "--device=cpu"]
TASKS = ["mqar", "selective-copy", "reverse", "sort"]
LADDERS = ["recall", "copy", "select", "parity"]
FORMATS = ["table", "csv", "json", "html"]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2))


def make_sweep(folder, count):
    """Of four tasks, five rates and five seeds for each model."""
    with tempfile.TemporaryDirectory() as out:
        for task in TASKS:
            command("eval", "--model", "gla", "--task", task, *SHORT, "--out", f"{out}/{task}")
        real = [Path(out, task, "result.json").read_text() for task in TASKS]
    rng, grid = random.Random(0), itertools.product(range(count), real, [1e-3, 3e-3, 5e-3, 1e-2, 3e-2], range(5))
    for number, (model, text, rate, seed) in enumerate(itertools.islice(grid, count)):
        run = json.loads(text) | {"id": f"{number:010x}", "seed": seed, "validation": rng.random()}
        run["model"]["name"], run["train"]["lr"] = f"layer-{model}", rate
        run["metrics"][run["metric"]] = rng.random()
        write(folder / run["id"] / "result.json", run)


def make_suites(folder, count):
    """Of four ladders of ladder-v1 for each model, with their verdicts. The control is the quickest to train."""
    with tempfile.TemporaryDirectory() as out:
        only = [f"--only={name}" for name in LADDERS]
        command("eval", "--model", "none", "--suite", "ladder-v1", *only, "--out", out)
        runs = {path.relative_to(out): json.loads(path.read_bytes()) for path in Path(out).rglob("result.json")}
        (path,) = Path(out).glob("*.verdict.json")
        verdict = json.loads(path.read_bytes())
    for model in range(max(1, round(count / len(runs)))):
        name = f"layer-{model}"
        write(folder / name / path.name.replace("none", name), verdict | {"model": name})
        for place, run in runs.items():
            write(folder / name / place, run | {"model": run["model"] | {"name": name}})


def rows(folder):
    files = list(folder.rglob("result.json"))
    reports = [functools.partial(command, "report", folder, "--format", form) for form in FORMATS]
    parsing, *taken = in_turns([lambda: [json.loads(path.read_bytes()) for path in files], *reports], 2)
    for form, seconds in zip(FORMATS, taken, strict=True):
        yield [folder.name, len(files), form, seconds, seconds / parsing]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", nargs="?", type=Path, help="By default a temporary one.")
    parser.add_argument("--runs", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.folder or Path(scratch)).resolve()
        for name, make in {"sweep": make_sweep, "suites": make_suites}.items():
            if not (root / name).exists():
                make(root / name, options.runs)
        header = ["Runs of", "Runs", "Format", "Seconds", "Over parsing the files"]
        show("seqbench report", header, [*rows(root / "sweep"), *rows(root / "suites")])
