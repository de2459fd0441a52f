"""The runs that admit ladder-v2, and the figure for each of its rules. It scores validation rows only.

`python -m benchmarks.calibration OUT [STAGE...]` resumes its runs in OUT, and takes some hours on 2 cores. It takes
the rates, the stored validation scores and the orders that are decided from the nine layers' entries on the board.
"""

import argparse
import itertools
import math
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import seqbench
from benchmarks.timing import show
from seqbench.layers.resolve import resolve
from seqbench.records.ladder import area
from seqbench.records.shipped import shipped_entries
from seqbench.report.baselines import baselines
from seqbench.report.stats import difference, spearman
from seqbench.report.table import abilities, gap, overall
from seqbench.runner.machines import Machines, running
from seqbench.runner.suites import load_suite
from seqbench.tasks.ladders import load_ladder

BLOCKS = ["mamba2-block", "gated-deltanet-block"]
NINE = ["attention", "dlr", "gla", "deltanet-negative", "gla-block", "mlstm", *BLOCKS, "none"]
SUITE, FRONTIER, MACHINES = load_suite("ladder-v2"), load_suite("frontier-v2"), Machines("cpu")
LEFT_OUT = {"mips": "mips", "RegBench": Path(__file__).with_name("regbench.toml")}
UNMEASURED = {"train.state_budget": 0, "train.ess_budget": 0}


def torch_start(width):
    """GLA as a user's layer would start. The baseline's output map starts as the transpose of its values' map."""
    layer = seqbench.get_mixer("gla", width)
    layer.to_output.reset_parameters()
    return layer


class Third(nn.Module):
    def __init__(self, qkv, place):
        super().__init__()
        self.qkv, self.place = qkv, place

    def forward(self, x):
        return F.linear(x, self.qkv.weight.chunk(3)[self.place])


def one_matrix(width):
    """The same, with q, k and v stored as one matrix."""
    layer, qkv = torch_start(width), nn.Linear(width, 3 * width, bias=False)
    layer.to_queries, layer.to_keys, layer.to_values = (Third(qkv, place) for place in range(3))
    return layer


def validation_area(run, longer):
    rungs = run.part(longer).rungs
    return area([rung.validation for rung in rungs], [rung.floor for rung in rungs]) if rungs else 0.0


def specs_of(name, ladder, settings, model=None, seeds=3):
    mixer = name.removesuffix("-negative")
    given = settings | UNMEASURED | ({"model.negative": True} if mixer != name else {})
    return [resolve(model or mixer, ladder, given, seed, MACHINES.local_device()) for seed in range(seeds)]


def trained(out, specs):
    """Their results and folders."""
    with running(out, MACHINES, specs) as runner:
        runner.train(specs)
        return [(runner.results[spec.id], runner.folders.of(spec).folder) for spec in specs]


def retrained(out, name, tasks, model=None, settings={}, longer_by=1, seeds=3):  # noqa: B006
    """The validation scores of an entry's layer, or of a changed one, at the entry's rates."""
    scores, specs = baselines(SUITE.name)[name], []
    for task in tasks:
        given = SUITE.settings(task) | {"train.lr": scores[task.key].lr} | settings
        specs += specs_of(name, task.load(), given, model, seeds)
    runs = iter(trained(out, [spec.with_train(steps=longer_by * spec.train.steps) for spec in specs]))
    return [
        score.with_scores([validation_area(next(runs)[0], score.task.longer) for _ in range(seeds)])
        for score in (scores[task.key] for task in tasks)
    ]


def validated(out, name, suite=SUITE):
    """An entry's validation scores. It stores none of its longer rungs, so those ladders are trained again."""
    entry, scores = shipped_entries(suite.name)[name], baselines(suite.name)[name]
    stored = [
        score.with_scores([run.validation for run in entry.chosen(key)])
        for key, score in scores.items()
        if not score.task.longer
    ]
    longer = [task for task in suite.tasks if scores[task.key].task.longer]
    return stored + (retrained(out, name, longer) if longer else [])


def over_noise(cells):
    """The spread of the layers over the noise of a score. A cell is the areas of a layer's seeds."""
    return stdev(map(fmean, cells)) / math.sqrt(fmean(stdev(cell) ** 2 / len(cell) for cell in cells))


def rule_one_row(name, cells):
    areas = [f"{fmean(cell):.2f} ± {stdev(cell):.2f}" for cell in cells]
    return [name, *areas, f"{over_noise(cells):.1f}", f"{over_noise(cells[:-1]):.1f}"]


def steady(out):
    for suite in (SUITE, FRONTIER):
        columns = list(zip(*(validated(out, name, suite=suite) for name in NINE), strict=True))
        rows = [rule_one_row(cells[0].task.key, [cell.counted for cell in cells]) for cells in columns]
        show(f"Rule 1 on {suite.name}", ["Ladder", *NINE, "Over noise", "Without none"], rows)
        wide = [cell for cells in columns for cell in cells if max(cell.counted) - min(cell.counted) > 0.15]
        rows = [[cell.model.name, cell.task.key, f"{cell.lr:g}", *cell.counted] for cell in wide]
        title = f"Seeds differ by over 0.15 in {len(wide)} of {len(NINE) * len(columns)} cells"
        show(title, ["Layer", "Ladder", "Rate", "Seed 0", "Seed 1", "Seed 2"], rows)


@torch.no_grad()
def accuracy(model, task):
    inputs, targets = (torch.from_numpy(array.astype("int64")) for array in task.batch("validation", count=128))
    return (model(inputs).argmax(-1) == targets)[targets >= 0].float().mean().item()


def heads(out):
    """What Gated DeltaNet's seeds learnt: the accuracy on a middle rung as each head's values are zeroed."""
    rows, name = [], "gated-deltanet-block"
    for task in SUITE.only(["recall", "copy"]).tasks:
        settings = SUITE.settings(task) | {"train.lr": baselines(SUITE.name)[name][task.key].lr}
        rung = task.load().rungs[3].task
        for run, folder in trained(out, specs_of(name, task.load(), settings)):
            model = seqbench.load_model(folder)
            row = [task.key, run.seed, validation_area(run, False), accuracy(model, rung)]
            for block, kept in itertools.product(model.blocks, torch.eye(2).flip(0).repeat_interleave(16, 1)):
                with block.mixer.to_values.register_forward_hook(lambda _, __, values, kept=kept: values * kept):
                    row.append(accuracy(model, rung))
            rows.append(row)
    without = [f"Without layer {layer}, head {head}" for layer in (0, 1) for head in (0, 1)]
    show("Gated DeltaNet's heads", ["Ladder", "Seed", "Area", "Accuracy", *without], rows)


def show_gains(title, changes):
    figures = [(text, overall(before), overall(after)) for text, before, after in changes]
    show(title, ["Change", "Before", "After", "Gain"], [[t, b.mean, a.mean, str(gap(a, b))] for t, b, a in figures])


def convolution(out):
    without = {name: retrained(out, name, SUITE.tasks, settings={"model.short_conv": 0}) for name in BLOCKS}
    changes = [(name, validated(out, name), without[name]) for name in BLOCKS]
    show_gains("Rule 2: without the backbone's convolution", changes)


def weights(out):
    torchs, joined = (
        retrained(out, "gla", SUITE.tasks, f"{__file__}:{name}") for name in ("torch_start", "one_matrix")
    )
    changes = [("torch's start", validated(out, "gla"), torchs), ("that, with one matrix", torchs, joined)]
    show_gains("Rule 2: GLA as a user might write it", changes)


def ability_means(out):
    found = [abilities(validated(out, name)) for name in NINE]
    return {ability: np.array([own[ability].mean for own in found]) for ability in found[0]}


def distinct(out):
    means = ability_means(out)
    rows = [
        [name, *(f"{spearman(own, other):.2f}" for other in means.values()), int((own >= 0.97).sum())]
        for name, own in means.items()
    ]
    show("Rule 3", ["Ability", *means, "Layers within 0.03 of 1"], rows)


def left_out(out):
    """Rules 1, 3 and 4 at the middle rate."""
    rows, means = [], ability_means(out)
    settings = SUITE.settings(SUITE.tasks[0]) | {"train.lr": SUITE.rates[1]}
    for label, ladder in LEFT_OUT.items():
        specs = [spec for name in NINE for spec in specs_of(name, load_ladder(ladder), settings)]
        specs += [spec.with_train(steps=3 * spec.train.steps) for spec in specs[::3]]
        areas = [validation_area(run, False) for run, _ in trained(out, specs)]
        cells, longer = np.reshape(areas[: -len(NINE)], (-1, 3)), areas[-len(NINE) :]
        alike = sorted(((spearman(cells.mean(1), own), name) for name, own in means.items()), reverse=True)
        pairs = itertools.permutations(zip(cells.tolist(), longer, strict=True), 2)
        lost = [b_longer >= a_longer for (a, a_longer), (b, b_longer) in pairs if difference(a, b).outcome() == "ahead"]
        most_alike = ", ".join(f"{name} {rho:.2f}" for rho, name in alike[:2])
        rows.append([*rule_one_row(label, cells.tolist()), most_alike, f"{sum(lost)} of {len(lost)}"])
    show("Left out", ["Ladder", *NINE, "Over noise", "Without none", "Most alike", "Orders not kept"], rows)


def settled(out):
    usual = {name: abilities(baselines(SUITE.name)[name].values()) for name in NINE}
    longer = {name: abilities(retrained(out, name, SUITE.tasks, longer_by=3, seeds=1)) for name in NINE}
    rows, doubts = [], []
    for key in usual["none"]:
        pairs = itertools.permutations(NINE, 2)
        decided = [(a, b) for a, b in pairs if gap(usual[a][key], usual[b][key]).outcome() == "ahead"]
        lost = [(a, b) for a, b in decided if longer[b][key].mean >= longer[a][key].mean]
        rows.append([key, *(f"{longer[name][key].mean:.2f}" for name in NINE), len(decided), len(lost)])
        tasks = [task for task in SUITE.tasks if task.group == key]
        for a, b in lost:
            three = [abilities(retrained(out, name, tasks, longer_by=3))[key] for name in (a, b)]
            leads = [scores[a][key].mean - scores[b][key].mean for scores in (usual, longer)]
            doubts.append([key, a, b, *leads, str(gap(*three))])
    show("Rule 4", ["Ability", *NINE, "Orders decided", "Not kept"], rows)
    show("Not kept", ["Ability", "Ahead", "Of", "Lead", "Longer, first seed", "Longer, three seeds"], doubts)


STAGES = {stage.__name__: stage for stage in (steady, heads, distinct, left_out, convolution, weights, settled)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"By default all: {' '.join(STAGES)}")
    arguments = parser.parse_args()
    for stage in arguments.stages or STAGES:
        STAGES[stage](arguments.out)
