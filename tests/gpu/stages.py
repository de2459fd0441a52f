"""`make gpu`: all that needs a card, in stages that each stop after nine minutes and write their part of one report.

It needs no network and no install of seqbench. Repeating a stage goes on from Triton's cache and from checkpoints.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from datetime import date
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = os.pathsep.join(str(ROOT / folder) for folder in (".", "generators", "baselines"))


def python(options, *arguments):
    """What it printed, and its exit code or None if its time ran out. Its progress goes to the terminal."""
    path = os.pathsep.join(filter(None, [SOURCES, os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": path, "PYTHONUTF8": "1", "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    )
    try:
        return process.communicate(timeout=options.seconds)[0], process.returncode
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        return process.communicate()[0], None
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def tests(options, *chosen):
    workers = ["-n", min(8, os.cpu_count()), "--dist", "worksteal"] if find_spec("xdist") else []
    marks = "gpu" if options.device == "cuda" else "not gpu"
    printed, code = python(options, "-m", "pytest", "-v", "-rN", "--tb=short", "-m", marks, *workers, *chosen)
    print(printed, file=sys.stderr)
    lines = {word: re.findall(rf"^.*\b{word}\b.*$", printed, re.M) for word in ("PASSED", "FAILED", "ERROR", "SKIPPED")}
    failed = re.findall(r"tests/\S+::\w+(?:\[.*?\])?", "\n".join(lines["FAILED"] + lines["ERROR"]))
    counts = ", ".join(f"{len(found)} {word.lower()}" for word, found in lines.items())
    return f"{counts}.\n" + "".join(f"\n- `{name}`" for name in failed[:20]), code


def speed(options):
    return python(options, "-m", "benchmarks.gpu", options.device)


def suite(options):
    """Target: 3 minutes, and the scores of the CPU's entry on the board."""
    out = options.runs / "suite"
    code = command(options, out, "eval", "--model", "gla", "--suite", "ladder-v2")
    text = f"`gla` on `ladder-v2`: {len(list(out.glob('runs/*/result.json')))} runs finished."
    text += " A cell has the mean and standard deviation of three seeds, and the rate that was chosen."
    board = read(ROOT / "leaderboard/submissions/ladder-v2/gla/submission.json")["tasks"]
    for path in out.glob("ladder-v2-*.verdict.json"):
        pairs = [(task["task"], task, board[task["task"]]) for task in read(path)["tasks"]]
        rows = [[name, *("{mean:.3f} ± {spread:.3f} at {lr}".format(**x) for x in both)] for name, *both in pairs]
        text += table(["Ladder", "Here", "On the board, from a CPU"], rows)
    return text, code


def published(options, name, models, tasks):
    """Presets with their own recipes, except that a run ends once it is solved. One task ends before the next."""
    out, grid = options.runs / name, options.runs / f"{name}.toml"
    options.runs.mkdir(parents=True, exist_ok=True)
    # A checkpoint is written at each validation, and only what has one can be reported or resumed.
    train = "train = { evaluations = 40, stop_at = 0.995, ess_budget = 0, state_budget = 0 }"
    deadline = time.monotonic() + options.seconds
    for task in tasks:
        grid.write_text(f"models = {models}\ntasks = {[task]}\n{train}\n", "utf-8")
        left = argparse.Namespace(seconds=deadline - time.monotonic(), device=options.device)
        if (code := command(left, out, "sweep", grid)) != 0:
            break
    cells = {}
    for path in out.glob("runs/*/run.json"):
        spec = read(path)
        cells[f"{spec['task']['name']}/{spec['task']['preset']}", spec["model"]["name"]] = outcome(path.parent, spec)
    rows = [[task, *(cells.get((task, model), "not run") for model in models)] for task in tasks]
    return "The test score, or for an unfinished run its best validation score." + table(["Task", *models], rows), code


def outcome(folder, spec):
    steps = spec["train"]["steps"]
    if (folder / "result.json").exists():
        result = read(folder / "result.json")
        if result["status"] != "ok":
            return result["status"]
        return f"{result['metrics'][result['metric']]:.3f} after {result['curves'][-1]['step']:,} steps"
    if not (folder / "checkpoint.json").exists():
        return "reached no validation"
    so_far = read(folder / "checkpoint.json")
    return f"unfinished: {so_far['best_score']:.3f} after {so_far['step']:,} of {steps:,} steps"


def command(options, out, *arguments):
    return python(options, "-m", "seqbench", *arguments, "--device", options.device, "--out", out)[1]


def read(path):
    return json.loads(path.read_bytes())


def table(header, rows):
    return "\n" + "".join(f"\n| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


ATOMIC = "shift select-fixed select cumsum mips cummax context-shift reverse sort solve-fixed solve"
OTHER_TESTS = [
    "tests/gpu/test_capture.py",
    "tests/gpu/test_fitting.py",
    "tests/baselines",
    "tests/seqbench/train/test_eval.py",
]
STAGES = {
    "tests": lambda options: tests(options, *OTHER_TESTS),
    "fla": lambda options: tests(options, "tests/gpu/test_fla.py"),
    "speed": speed,
    "suite": suite,
    "atomic": lambda options: published(
        options, "atomic", ["attention", "dlr", "dss"], [f"{task}/512" for task in ATOMIC.split()]
    ),
    "mqar": lambda options: published(options, "mqar", ["attention", "gla"], ["mqar/paper"]),
}


def card_name(options):
    asked = f"import torch; print(torch.cuda.get_device_name() if {options.device == 'cuda'} else 'CPU')"
    name, code = python(argparse.Namespace(seconds=120), "-c", asked)
    if code != 0:
        sys.exit("error: torch sees no CUDA device. To try the stages without one, pass --device cpu")
    return name.strip()


def versions():
    found = []
    for name in ("torch", "triton", "fla-core"):
        try:
            found.append(f"{name} {metadata.version(name)}")
        except metadata.PackageNotFoundError:
            found.append(f"no {name}")
    return ", ".join(found)


def write_section(report, title, stage, text):
    """The other stages' sections stay as they are."""
    earlier = report.read_text("utf-8").split("\n## ")[1:] if report.exists() else []
    sections = dict(section.split("\n", 1) for section in earlier) | {stage: f"\n{text.strip()}\n"}
    report.parent.mkdir(parents=True, exist_ok=True)
    report.write_text(f"# {title}\n" + "".join(f"\n## {s}\n{sections[s]}" for s in STAGES if s in sections), "utf-8")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"By default all: {' '.join(STAGES)}")
    parser.add_argument("--seconds", type=float, default=540, help="The limit for each stage.")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--runs", type=lambda text: Path(text).resolve(), default=ROOT / "runs/gpu")
    parser.add_argument("--reports", type=Path, default=ROOT / "docs/gpu-reports")
    options = parser.parse_args(arguments)
    if unknown := set(options.stages) - set(STAGES):
        parser.error(f"unknown stage {unknown.pop()!r}: choose from {', '.join(STAGES)}")
    card, failed = card_name(options), False
    report = options.reports / (re.sub(r"\W+", "-", card).lower() + ".md")
    for stage in options.stages or STAGES:
        print(f"== {stage}, for at most {options.seconds:.0f} s", file=sys.stderr, flush=True)
        started = time.perf_counter()
        text, code = STAGES[stage](options)
        ending = {0: "Finished", None: "**Unfinished**: stopped"}.get(code, f"**Failed** with exit code {code}")
        facts = f"{ending} after {time.perf_counter() - started:.0f} s, on {date.today()}, with {versions()}."
        write_section(report, card, stage, f"{facts}\n\n{text.strip()}")
        failed |= bool(code) or (code is None and stage not in ("atomic", "mqar"))
    print(report)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
