"""The runs that admit a ladder to ladder-v1, and the figure for each rule. It reads validation scores only.

`python -m tests.benchmarks.calibration OUT [STAGE...]` resumes its runs in OUT. docs/calibration.md has the rules.
"""

import argparse
import itertools
import math
from pathlib import Path
from statistics import fmean, median, stdev

from seqbench.records.ladder import area
from seqbench.runner.machines import Machines, running
from seqbench.runner.protocol import plan_suite, run_suite
from seqbench.runner.suites import SuiteTask, load_suite
from seqbench.tasks.ladders import ladder_names
from tests.benchmarks.timing import show

LAYERS = {"attention": {}, "dlr": {}, "gla": {}, "deltanet": {"model.negative": True}, "none": {}}
FOUR = list(LAYERS)[:4]
TORCH_START = f"{Path(__file__).with_name('torch_start.py')}:torch_start"
SUITE = load_suite("ladder-v1")


def validation_area(result):
    """Over every rung, as the test's is."""
    rungs = result.rungs
    return area([rung.validation for rung in rungs], [rung.floor for rung in rungs]) if rungs else 0.0


def overall(areas):
    """From each ladder's."""
    groups = {task.group for task in SUITE.tasks}
    return fmean(fmean(areas[task.key] for task in SUITE.tasks if task.group == group) for group in groups)


def three_seeds(options, suite):
    """By layer: each ladder's verdict, and its validation areas by seed."""
    verdicts, areas = {}, {}
    for name, settings in LAYERS.items():
        trials = plan_suite(suite, name, settings, options.machines)
        verdict, results, _ = run_suite(suite, trials, settings, options.out / name, options.machines)
        verdicts[name] = {task.task: task for task in verdict.tasks}
        areas[name] = {task.task: [validation_area(results[key]) for key in task.chosen] for task in verdict.tasks}
    return verdicts, areas


def train(options, folder, specs):
    """The validation area of each, under the same key. Nothing is measured."""
    specs = {key: spec.with_train(state_budget=0, ess_budget=0, graph=options.graph) for key, spec in specs.items()}
    with running(options.out / folder, options.others, list(specs.values())) as runner:
        runner.train(list(specs.values()))
    return {key: validation_area(runner.results[spec.id]) for key, spec in specs.items()}


def plan(options, model, suite=SUITE):
    return {t.entry.key: t.base for t in plan_suite(suite, model, LAYERS.get(model, {}), options.others)}


def separation(means):
    best = max(means[name] for name in FOUR)
    return [best - min(means[name] for name in FOUR), best - means["none"]]


def screen(options):
    """The built-in ladders that the suite lacks, on one seed at the middle rate."""
    names = sorted(set(ladder_names()) - {"zoology", *(task.key for task in SUITE.tasks)})
    suite = SUITE.model_copy(update={"tasks": [SuiteTask(name=name, ladder=True, group=name) for name in names]})
    specs = {(key, name): spec for name in LAYERS for key, spec in plan(options, name, suite).items()}
    found = train(options, "screen", specs)
    means = {key: {name: found[key, name] for name in LAYERS} for key in names}
    rows = [[key, *means[key].values(), *separation(means[key])] for key in names]
    show("Not in the suite", ["Ladder", *LAYERS, "Best - worst", "Best - none"], rows)


def rules(options):
    verdicts, areas = three_seeds(options, SUITE)
    rows = []
    for key in areas["none"]:
        means, spreads = ({name: f(areas[name][key]) for name in LAYERS} for f in (fmean, stdev))
        cells = [f"{means[name]:.2f} ± {spreads[name]:.2f}" for name in LAYERS]
        rows.append([key, *cells, *separation(means), median(spreads[name] for name in FOUR)])
    show("Rules 1 and 2", ["Ladder", *LAYERS, "Best - worst", "Best - none", "Median spread"], rows)
    rows = []
    for name, own in areas.items():
        seeds = [overall({key: found[seed] for key, found in own.items()}) for seed in range(len(SUITE.seeds))]
        solved, edges = (
            sum(fmean(found) >= 0.98 for found in own.values()),
            sum(t.at_edge for t in verdicts[name].values()),
        )
        rows.append([name, fmean(seeds), f"{stdev(seeds):.4f}", solved, edges])
    show("Rules 3 and 6", ["Layer", "Overall", "Spread", "Ladders within 0.02 of 1", "Rates at an edge"], rows)


def longer(options):
    verdicts, areas = three_seeds(options, SUITE)
    specs = {
        (name, key): spec.with_train(lr=verdicts[name][key].lr, steps=3 * spec.train.steps)
        for name in FOUR
        for key, spec in plan(options, name).items()
    }
    found, rows = train(options, "longer", specs), []
    for key in areas["none"]:
        apart, reversed_ = 0, []
        for first, second in itertools.permutations(FOUR, 2):
            ahead, behind = areas[first][key], areas[second][key]
            if fmean(ahead) - fmean(behind) > max(0.02, 2 * math.hypot(stdev(ahead), stdev(behind))):
                apart += 1
                reversed_ += [f"{second} passes {first}"] if found[second, key] > found[first, key] + 0.005 else []
        rows.append([key, *(found[name, key] for name in FOUR), apart, ", ".join(reversed_)])
    rows.append(["overall", *(overall({key: found[name, key] for key in areas[name]}) for name in FOUR), None, ""])
    show("Rule 4: three times the steps", ["Ladder", *FOUR, "Pairs that were apart", "Reversed"], rows)


def start(options):
    verdicts, areas = three_seeds(options, SUITE)
    specs = {
        (key, seed): spec.at_rate(verdicts["gla"][key].lr).model_copy(update={"seed": seed})
        for key, spec in plan(options, TORCH_START).items()
        for seed in SUITE.seeds
    }
    found = train(options, "start", specs)
    ours = {key: fmean(seeds) for key, seeds in areas["gla"].items()}
    torchs = {key: fmean(found[key, seed] for seed in SUITE.seeds) for key in ours}
    rows = [*([key, ours[key], torchs[key]] for key in ours), ["overall", overall(ours), overall(torchs)]]
    show("Rule 5: GLA's start", ["Ladder", "Built-in", "torch's"], rows)


STAGES = {"screen": screen, "rules": rules, "longer": longer, "start": start}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"By default all: {' '.join(STAGES)}")
    parser.add_argument("--device", default="cpu", help="For the runs other than the suite's own.")
    arguments = parser.parse_args()
    arguments.machines, arguments.others = Machines("cpu"), Machines(arguments.device)
    arguments.graph = arguments.device != "cpu"
    for stage in arguments.stages or STAGES:
        STAGES[stage](arguments)
