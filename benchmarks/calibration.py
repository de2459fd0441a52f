"""The runs that admit a ladder to ladder-v1, and the figure for each rule. It reads validation scores only.

`python -m benchmarks.calibration OUT [STAGE...]` resumes its runs in OUT, and takes some hours on 2 cores.
"""

import argparse
import functools
import itertools
import math
from pathlib import Path
from statistics import fmean, median, stdev
from typing import NamedTuple

import seqbench
from benchmarks.timing import show
from seqbench_generators.scoring import normalized

LAYERS = {"attention": {}, "dlr": {}, "gla": {}, "deltanet": {"model.negative": True}, "none": {}}
FOUR = list(LAYERS)[:4]
LEFT_OUT = ["listops", "hops", "modular-arithmetic", "s3", "compression", "context-shift", "pathfinder"]
SUITE, SEEDS = "ladder-v1", [0, 1, 2]
AS_IN_THE_SUITE = {"train.precision": "fp32", "train.threads": 1}
UNMEASURED = {"train.state_budget": 0, "train.ess_budget": 0}


class Climbed(NamedTuple):
    """One layer on one ladder of the suite, at the rate that the suite chose."""

    ability: str
    rate: float
    at_edge: bool
    steps: int
    areas: list[float]


def torch_start(width):
    """GLA as a user's layer would start. The baseline's output map starts as the transpose of its values' map."""
    layer = seqbench.get_mixer("gla", width)
    layer.to_output.reset_parameters()
    return layer


def validation_area(result):
    """Over every rung, as the test's is."""
    scores = [0.0 if rung.validation is None else normalized(rung.validation, rung.floor) for rung in result.rungs]
    return fmean(scores) if scores else 0.0


@functools.cache
def in_suite(out, name):
    """By ladder."""
    verdict = seqbench.evaluate(name, settings=LAYERS[name], suite=SUITE, out=out / name, device="cpu")
    results, found = {result.id: result for result in verdict.results}, {}
    for task in verdict.tasks:
        seeds = [results[key] for key in task.chosen]
        areas = [validation_area(result) for result in seeds]
        found[task.task] = Climbed(task.group, task.lr, task.at_edge, seeds[0].train["steps"], areas)
    return found


def mean_area(out, model, ladder, settings, seeds=(0,)):
    """Of runs outside the suite."""
    grid = {"ladders": [ladder], "seeds": list(seeds)}
    settings = AS_IN_THE_SUITE | UNMEASURED | LAYERS.get(model, {}) | settings
    return fmean(map(validation_area, seqbench.evaluate(model, settings=settings, sweep=grid, out=out, device="cpu")))


def overall(out, areas):
    """From each ladder's area: the mean over abilities of the mean over their ladders."""
    by_ability = {}
    for ladder, climbed in in_suite(out, "gla").items():
        by_ability.setdefault(climbed.ability, []).append(areas[ladder])
    return fmean(map(fmean, by_ability.values()))


def separation(means):
    best = max(means[name] for name in FOUR)
    return [best - min(means[name] for name in FOUR), best - means["none"]]


def screen(out):
    """The built-in ladders that the suite lacks, on one seed at the middle rate."""
    rows = []
    for ladder in LEFT_OUT:
        means = {name: mean_area(out / "screen", name, ladder, {"train.lr": 1e-2}) for name in LAYERS}
        rows.append([ladder, *means.values(), *separation(means)])
    show("Not in the suite", ["Ladder", *LAYERS, "Best - worst", "Best - none"], rows)


def rules(out):
    rows = []
    for ladder in in_suite(out, "gla"):
        means = {name: fmean(in_suite(out, name)[ladder].areas) for name in LAYERS}
        spreads = {name: stdev(in_suite(out, name)[ladder].areas) for name in LAYERS}
        cells = [f"{means[name]:.2f} ± {spreads[name]:.2f}" for name in LAYERS]
        rows.append([ladder, *cells, *separation(means), median(spreads[name] for name in FOUR)])
    show("Rules 1 and 2", ["Ladder", *LAYERS, "Best - worst", "Best - none", "Median spread"], rows)

    rows = []
    for name in LAYERS:
        own = in_suite(out, name)
        seeds = [overall(out, {ladder: climbed.areas[seed] for ladder, climbed in own.items()}) for seed in SEEDS]
        solved = sum(fmean(climbed.areas) >= 0.98 for climbed in own.values())
        edges = sum(climbed.at_edge for climbed in own.values())
        rows.append([name, fmean(seeds), f"{stdev(seeds):.4f}", solved, edges])
    show("Rules 3 and 6", ["Layer", "Overall", "Spread", "Ladders within 0.02 of 1", "Rates at an edge"], rows)


def clearly_ahead(first, second):
    return fmean(first) - fmean(second) > max(0.02, 2 * math.hypot(stdev(first), stdev(second)))


def longer(out):
    found, rows = {name: {} for name in FOUR}, []
    for name in FOUR:
        for ladder, climbed in in_suite(out, name).items():
            settings = {"train.lr": climbed.rate, "train.steps": 3 * climbed.steps}
            found[name][ladder] = mean_area(out / "longer", name, ladder, settings)
    for ladder in found["gla"]:
        areas = {name: in_suite(out, name)[ladder].areas for name in FOUR}
        apart = [(a, b) for a, b in itertools.permutations(FOUR, 2) if clearly_ahead(areas[a], areas[b])]
        passed = [f"{b} passes {a}" for a, b in apart if found[b][ladder] > found[a][ladder] + 0.005]
        rows.append([ladder, *(found[name][ladder] for name in FOUR), len(apart), ", ".join(passed)])
    rows.append(["overall", *(overall(out, found[name]) for name in FOUR), None, ""])
    show("Rule 4: three times the steps", ["Ladder", *FOUR, "Pairs that were apart", "Reversed"], rows)


def start(out):
    ours, torchs = {}, {}
    for ladder, climbed in in_suite(out, "gla").items():
        ours[ladder] = fmean(climbed.areas)
        torchs[ladder] = mean_area(out / "start", f"{__file__}:torch_start", ladder, {"train.lr": climbed.rate}, SEEDS)
    rows = [[ladder, ours[ladder], torchs[ladder]] for ladder in ours]
    rows.append(["overall", overall(out, ours), overall(out, torchs)])
    show("Rule 5: GLA's start", ["Ladder", "Built-in", "torch's"], rows)


STAGES = {"screen": screen, "rules": rules, "longer": longer, "start": start}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"By default all: {' '.join(STAGES)}")
    arguments = parser.parse_args()
    for stage in arguments.stages or STAGES:
        STAGES[stage](arguments.out)
