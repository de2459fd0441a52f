"""The board's layers as small language models: whether the suites rank them, and whether they forget at separators."""

import itertools
import math
import statistics
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seqbench.core.files import json_hash
from seqbench.core.settings import Settings, flatten
from seqbench.data.folder import Folder
from seqbench.layers.recipes import recipe_settings
from seqbench.records.shipped import shipped_entries
from seqbench.report.comparison import CONTROL
from seqbench.runner.suites import load_suite
from seqbench.studies import separators
from seqbench.studies.corpus import standard_library, write_corpus
from seqbench.studies.evidence import (
    Claim,
    Interval,
    Row,
    both,
    column,
    correlation,
    gap,
    grouped,
    having,
    levels,
    listed,
    over_seeds,
    partial_correlation,
)
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import name_points, panels
from seqbench.studies.sizes import seeds
from seqbench.tasks.ladders import load_ladder

LADDERS, MINI = "ladder-v1", "mini-v1"
ORDER = ["attention", "gla", "wla", "la"]
"""The ESS paper's four, from the most modulation to the least."""
MEASURES = {"perplexity": "perplexity", "repeat_perplexity": "perplexity on repeats"}

_VALIDATION_ROWS, _TEST_ROWS = 256, 2048
_SIZES: dict[str, tuple[int, Settings]] = {
    "quick": (128, {"train.steps": 300, "train.batch_size": 12, "train.lr": 1e-2}),
    "full": (128, {"model.width": 64, "train.steps": 2000, "train.batch_size": 16, "train.lr": [5e-3, 1.5e-2]}),
    "published": (
        2048,
        {
            "model.width": 256,
            "model.layers": 6,
            "train.steps": 20_000,
            "train.batch_size": 16,
            "train.lr": [1e-3, 3e-3],
        },
    ),
}
"""The length of a row, and what replaces the ladders' recipe."""


def abilities() -> list[str]:
    return list(dict.fromkeys(task.group for task in load_suite(LADDERS).tasks))


def board_layers() -> dict[str, tuple[Settings, Row]]:
    """By the entry's name: the layer with the options that it has on the ladders, and its scores on the board."""
    found: dict[str, tuple[Settings, Row]] = {}
    for suite in (LADDERS, MINI):
        for name, entry in shipped_entries(suite).items():
            model = entry.model_name(Path())
            recipe = {k: v for k, v in recipe_settings(load_ladder("recall"), model).items() if not k.endswith("_rows")}
            options = recipe | flatten({"model": entry.submission.model.options})
            scores = found.setdefault(name, ({"models": model} | options, {}))[1]
            scores[suite] = entry.submission.score
            for ability in abilities() if suite == LADDERS else ():
                ladders = (task.key for task in load_suite(suite).tasks if task.group == ability)
                scores[ability] = statistics.fmean(entry.submission.tasks[key].mean for key in ladders)
    return found


def _data(lab: Lab, length: int) -> Settings:
    texts = lab.texts or standard_library()
    path = lab.out / f"text-{json_hash([length, *texts])[:8]}"
    write_corpus(texts, length, path)
    folder = Folder(path)
    validation, test = min(folder.rows.validation, _VALIDATION_ROWS), min(folder.rows.test, _TEST_ROWS)
    separators.lone_separators(folder.take("test", np.arange(test))[1].ravel())  # Refuse now, not after training.
    return {"data": path, "train.validation_rows": validation, "train.test_rows": test}


def collect(lab: Lab) -> list[Row]:
    length, size = _SIZES[lab.size]
    size = size | _data(lab, length) | {"train.evaluations": 4, "train.ess_budget": 0}
    layers, sweeps = board_layers(), []
    for name, (model, scores) in layers.items():
        sweeps.append(
            ({"part": "board", "layer": name} | scores, model | size | {"seeds": seeds(lab, quick=1, full=1)})
        )
    for name in ORDER:
        own = {"model.short_conv": 0, "seeds": seeds(lab, quick=2, full=4)}
        sweeps.append(({"part": "no convolution", "layer": name}, layers[name][0] | size | own))
    return [_row(run) for run in lab.run(sweeps)]


def _row(run: LabelledRun) -> Row:
    """A failed run has the floor's perplexity."""
    result = run.result
    row = {key: run.row()[key] for key in ("seed", "lr", "status")} | {"parameters": result.model.parameter_count}
    row |= {key: result.metrics.get(key) or result.metrics["floor"] for key in MEASURES}
    if run.labels["part"] == "no convolution" and result.status == "ok":
        row |= {f"ess at {offset}": ess for offset, ess in separators.ess_by_offset(run.folder).items()}
    return {"part": None, "layer": None} | row | run.labels


def _layers(rows: list[Row], suite: str) -> list[Row]:
    """One row for each mixer on that suite's board, with minus its mean log-perplexities, so that higher is better.

    The control is left out, as any score would rank it last, and so look the better for it.
    """
    found = []
    for (name,), own in grouped(having(rows, part="board"), "layer").items():
        if name != CONTROL and own[0].get(suite) is not None:
            found.append(own[0] | {key: -statistics.fmean(map(math.log, column(own, key))) for key in MEASURES})
    return found


def _far(row: Row) -> float:
    return max(1e-9, statistics.fmean(row[f"ess at {offset}"] for offset in (-separators.FAR, separators.FAR)))


def judge(rows: list[Row]) -> list[Claim]:
    return [*_rankings(rows), *_modulation(having(rows, part="no convolution", status="ok"))]


def _rankings(rows: list[Row]) -> list[Claim]:
    climbed, small = _layers(rows, LADDERS), _layers(rows, MINI)

    def claim(text: str, found: Interval, layers: list[Row], kind: str = "rank") -> Claim:
        return Claim(text, found.above(0), f"The {kind} correlation over {len(layers)} layers: {found}.")

    return [
        claim(
            f"A higher score on {LADDERS} means a lower perplexity.",
            correlation(climbed, LADDERS, "perplexity"),
            climbed,
        ),
        claim(
            "It does so beyond what the number of parameters tells.",
            partial_correlation(climbed, LADDERS, "perplexity", held="parameters"),
            climbed,
            "partial rank",
        ),
        claim(
            "A higher area on recall means a lower perplexity on repeated bigrams.",
            correlation(climbed, "recall", "repeat_perplexity"),
            climbed,
        ),
        claim(f"A higher score on {MINI} means a lower perplexity.", correlation(small, MINI, "perplexity"), small),
    ]


def _modulation(rows: list[Row]) -> list[Claim]:
    falls = {name: [100 * (1 - row["ess at 0"] / _far(row)) for row in having(rows, layer=name)] for name in ORDER}
    repeats = {name: column(rows, "repeat_perplexity", layer=name) for name in ORDER}
    pairs = list(itertools.pairwise(ORDER))
    return [
        Claim(
            "ESS falls at a separator most in attention, then in GLA, WLA and LA.",
            both(*(gap(falls[first], falls[second]).above(0) for first, second in pairs)),
            f"Its fall in percent, against {separators.FAR} tokens before and after: "
            f"{listed({name: over_seeds(values) for name, values in falls.items()})}.",
        ),
        Claim(
            "Their perplexities on repeated bigrams rise in that order.",
            both(*(gap(repeats[first], repeats[second]).below(0) for first, second in pairs)),
            f"Perplexity: {listed({name: over_seeds(values) for name, values in repeats.items()})}.",
        ),
    ]


def _predictors(rows: list[Row], measure: str) -> dict[str, Interval]:
    climbed = _layers(rows, LADDERS)
    found = {key: correlation(climbed, key, measure) for key in (LADDERS, *abilities(), "parameters")}
    return found | {MINI: correlation(_layers(rows, MINI), MINI, measure)}


def notes(rows: list[Row]) -> list[str]:
    found = [
        f"Rank correlations with a low {words}: {listed(_predictors(rows, key))}." for key, words in MEASURES.items()
    ]
    means = {
        name: [statistics.geometric_mean(column(own, key)) for key in MEASURES]
        for (name,), own in grouped(having(rows, part="board"), "layer").items()
    }
    each = (f"{name} {means[name][0]:.1f} ({means[name][1]:.1f})" for name in sorted(means, key=means.__getitem__))
    return [*found, f"Test perplexity, and in brackets on repeated bigrams: {'; '.join(each)}."]


def draw(rows: list[Row]) -> Figure:
    figure, (overall, repeats, ranks, dips) = panels(4, rows=2, width=6.4, height=5.4)
    for shift, (key, words) in zip((-0.15, 0.15), MEASURES.items(), strict=True):
        found = _predictors(rows, key)
        values, lows, highs = zip(*found.values(), strict=True)
        places = [place + shift for place in range(len(found))]
        ranks.hlines(places, lows, highs, ranks.plot(values, places, "o", label=words)[0].get_color())
    ranks.set_yticks(range(len(found)), list(found))
    ranks.axvline(0, color="0.6", linewidth=0.8)
    ranks.set(xlabel="rank correlation with a low perplexity", xlim=(-1, 1), ylim=(len(found) - 0.5, -1.5))
    ranks.legend(frameon=False, fontsize=8, ncols=2, loc="upper center")
    measured = having(rows, part="no convolution", status="ok")
    for name in levels(measured, "layer"):
        own = having(measured, layer=name)
        shares = [statistics.fmean(row[f"ess at {at}"] / _far(row) for row in own) for at in separators.OFFSETS]
        dips.plot(separators.OFFSETS, shares, ".-", label=name)
    dips.set(
        xlabel="tokens after the separator", ylabel=f"total ESS at {separators.TOLERANCE:g}, over that far from it"
    )
    dips.legend(frameon=False, fontsize=8)
    _draw_layers(figure, overall, rows, LADDERS, "perplexity")
    _draw_layers(figure, repeats, rows, "recall", "repeat_perplexity")
    return figure


def _draw_layers(figure: Figure, axes: Axes, rows: list[Row], score: str, measure: str) -> None:
    points = {row["layer"]: (row[score], math.exp(-row[measure])) for row in _layers(rows, LADDERS)}
    axes.plot(*zip(*points.values(), strict=True), "o", markersize=4)
    axes.set(xlabel=f"score on {score}", ylabel=f"test {MEASURES[measure]}", xmargin=0.25)
    name_points(figure, axes, points)
