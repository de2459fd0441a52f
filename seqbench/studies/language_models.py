"""The board's layers as small language models: whether the suite ranks them, and whether they forget at separators."""

import itertools
import math
import statistics
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from seqbench.core import devices
from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash
from seqbench.core.settings import Settings, flatten
from seqbench.data.folder import Folder
from seqbench.ess.measure import measure_ess
from seqbench.ess.reading import read_operators
from seqbench.ess.running import mixer_inputs
from seqbench.layers.recipes import recipe_settings
from seqbench.records.shipped import shipped_entries
from seqbench.report.baselines import CONTROL, baselines
from seqbench.report.stats import Claim, Comparison
from seqbench.report.table import abilities, overall
from seqbench.report.tables import Table
from seqbench.runner.suites import load_suite
from seqbench.studies.corpus import SEPARATOR, standard_library, write_corpus
from seqbench.studies.lab import Lab, LabelledRun
from seqbench.studies.panels import lines, name_points, panels
from seqbench.studies.rows import Row, Rows
from seqbench.tasks.ladders import load_ladder
from seqbench.train.stored import stored_model, stored_run
from seqbench_generators.rng import Array

SUITE = "ladder-v2"
AIM = 0.8
ORDER = ["attention", "gla", "wla", "la"]
"""The ESS paper's four, from the most modulation to the least."""
MEASURES = {"perplexity": "perplexity", "repeat_perplexity": "perplexity on repeats"}
TOLERANCE = 1e-2
FAR = 32
OFFSETS = (-FAR, -16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, FAR)
_WINDOW, _MOST_SEPARATORS = 128, 48

_VALIDATION_ROWS, _TEST_ROWS = 256, 2048
_SIZES: dict[str, tuple[int, Settings]] = {
    "quick": (128, {"train.steps": 300, "train.batch_size": 12}),
    "full": (512, {"model.width": 64, "train.steps": 3000, "train.batch_size": 4, "train.precision": "fp32"}),
    "published": (2048, {"model.width": 256, "model.layers": 6, "train.steps": 20_000, "train.lr": [1e-3, 3e-3]}),
}
"""The length of a row, and what replaces the ladders' recipe."""


def board_layers() -> dict[str, tuple[Settings, Row]]:
    """By the entry's name: the layer with the options that it has on the ladders, and its scores on the board.

    FLA's own layers are left out, as they need an extra.
    """
    found: dict[str, tuple[Settings, Row]] = {}
    for name, tasks in baselines(SUITE).items():
        entry = shipped_entries(SUITE)[name]
        if not entry.submission.model.fla_layer:
            model = entry.model_name(Path())
            recipe = recipe_settings(load_ladder("recall"), model)
            options = {key: value for key, value in recipe.items() if not key.endswith("_rows")}
            options |= flatten({"model": entry.submission.model.options})
            scores = {ability: score.mean for ability, score in abilities(tasks.values()).items()}
            found[name] = {"models": model} | options, {SUITE: overall(tasks.values()).mean} | scores
    return found


def _data(lab: Lab, length: int) -> Settings:
    texts = lab.texts or standard_library()
    path = lab.out / f"text-{json_hash([length, *texts])[:8]}"
    write_corpus(texts, length, path)
    folder = Folder(path)
    validation, test = min(folder.rows.validation, _VALIDATION_ROWS), min(folder.rows.test, _TEST_ROWS)
    lone_separators(folder.take("test", np.arange(test))[1].ravel())  # Refuse now, not after training.
    return {"data": path, "train.validation_rows": validation, "train.test_rows": test}


def collect(lab: Lab) -> list[Row]:
    length, size = _SIZES[lab.size]
    size = {"train.batch_size": 16, "train.ess_budget": 0} | size | _data(lab, length)
    layers, sweeps = board_layers(), []
    for name, (model, scores) in layers.items():
        sweeps.append(({"part": "board", "layer": name} | scores, model | size | lab.seeds(quick=1, full=1)))
    for name in ORDER:
        own = {"model.short_conv": 0} | lab.seeds(quick=2, full=4)
        sweeps.append(({"part": "no convolution", "layer": name}, layers[name][0] | size | own))
    return [_row(run) for run in lab.run(sweeps)]


def lone_separators(stream: Array) -> Array:
    """The places of those that are the only one within 1.5·FAR, and that have room for every window."""
    places = np.flatnonzero(stream == SEPARATOR)
    gaps = np.diff(places, prepend=0, append=len(stream))
    alone = np.minimum(gaps[:-1], gaps[1:]) >= 1.5 * FAR
    inside = np.minimum(places, len(stream) - places) >= FAR + _WINDOW // 2
    if not (alone & inside).any():
        raise BadInput(f"no two test passages in a row have {1.5 * FAR:.0f} words each: give more text")
    return places[alone & inside][:_MOST_SEPARATORS]


@torch.no_grad()
def ess_by_offset(run: Path) -> dict[int, float]:
    """Total tolerance-ESS carried into the token that is so far past a separator, on test text.

    That token is always the middle one of its window, so ESS has the same bound at every offset.
    """
    spec, _ = stored_run(run)
    model, source = stored_model(run, spec)
    stream = source("test", np.arange(spec.train.test_rows or 1))[1].ravel().astype(np.int64)
    places, totals = lone_separators(stream), dict.fromkeys(OFFSETS, 0.0)
    with devices.using(torch.device("cpu"), 1):
        for offset in OFFSETS:
            windows = stream[places[:, None] + offset + np.arange(_WINDOW) - _WINDOW // 2]
            for *_, mixer, x in mixer_inputs(model.eval(), torch.from_numpy(windows)):
                for op, channels in read_operators(mixer, x):
                    counts = measure_ess(op, TOLERANCE, positions=[_WINDOW // 2], budget=None).tolerance
                    totals[offset] += float(counts.mean()) * op.heads * channels
    return totals


def _row(run: LabelledRun) -> Row:
    """A failed run has the floor's perplexity."""
    result = run.result
    row = {key: run.row()[key] for key in ("seed", "lr", "status")} | {"parameters": result.model.parameter_count}
    row |= {key: result.metrics.get(key) or result.metrics["floor"] for key in MEASURES}
    if run.labels["part"] == "no convolution" and result.status == "ok":
        row |= {f"ess at {offset}": ess for offset, ess in ess_by_offset(run.folder).items()}
    return {"part": None, "layer": None} | row | run.labels


def _layers(rows: Rows) -> Rows:
    """One row for each mixer on the board, with minus its mean log-perplexities, so that higher is better.

    The control is left out, as any score would rank it last, and so look the better for it.
    """
    mixers = (own for name, own in rows.where(part="board").by("layer").items() if name != CONTROL)
    return Rows(own[0] | {key: -np.log(own.column(key)).mean() for key in MEASURES} for own in mixers)


def _by_offset(rows: Rows) -> dict[str, Rows]:
    """For each of the paper's layers, a row for each seed and offset, with ESS in percent of that far away."""
    found = Rows()
    for row in rows.where(part="no convolution", status="ok"):
        far = max(1e-9, (row[f"ess at {-FAR}"] + row[f"ess at {FAR}"]) / 2)
        found += [row | {"offset": offset, "percent": 100 * row[f"ess at {offset}"] / far} for offset in OFFSETS]
    return found.by("layer")


def judge(rows: Rows) -> list[Claim]:
    return [*_rankings(_layers(rows)), *_modulation(_by_offset(rows))]


def _rankings(layers: Rows) -> list[Claim]:
    text = f"rank correlation over {len(layers)} layers"
    on_all = Comparison(text, layers.correlation(SUITE, "perplexity"))
    on_repeats = Comparison(text, layers.correlation("recall", "repeat_perplexity"))
    return [
        Claim(f"A higher score on {SUITE} means a lower perplexity.", [on_all]),
        Claim("A higher area on recall means a lower perplexity on repeated bigrams.", [on_repeats]),
        Claim(f"That rank correlation is above {AIM}.", [on_repeats._replace(bar=AIM)]),
    ]


def _modulation(layers: dict[str, Rows]) -> list[Claim]:
    falls, rises = [], []
    for first, second in itertools.pairwise(ORDER):
        a, b = layers[first].where(offset=0), layers[second].where(offset=0)
        falls.append(Comparison(f"fall in percent: {first}'s minus {second}'s", b.minus(a, "percent")))
        rises.append(Comparison(f"perplexity: {second}'s minus {first}'s", b.minus(a, "repeat_perplexity")))
    note = f"The fall is against {FAR} tokens before and after."
    return [
        Claim("ESS falls at a separator most in attention, then in GLA, WLA and LA.", falls, note=note),
        Claim("Their perplexities on repeated bigrams rise in that order.", rises),
    ]


def tables(rows: Rows) -> dict[str, Table]:
    predictors = dict.fromkeys((SUITE, *(task.group for task in load_suite(SUITE).tasks), "parameters"))
    ranks = [[key, *(str(_layers(rows).correlation(key, measure)) for measure in MEASURES)] for key in predictors]
    layers = rows.where(part="board").by("layer")
    means = [[name, *(statistics.geometric_mean(own.column(key)) for key in MEASURES)] for name, own in layers.items()]
    return {
        "Rank correlations with a low perplexity:": Table(["of", *MEASURES.values()], ranks),
        "On the test text:": Table(["layer", *MEASURES.values()], sorted(means, key=lambda line: line[1])),
    }


def draw(rows: Rows) -> Figure:
    figure, (everywhere, repeats, dips) = panels(1, 3, width=6.4, height=6.4)
    lines(dips, _by_offset(rows), "offset", "percent")
    dips.set(xlabel="tokens after the separator", ylabel=f"total ESS at {TOLERANCE:g}, in percent of that far from it")
    dips.legend(frameon=False, fontsize=8)
    for axes, score, measure in ((everywhere, SUITE, "perplexity"), (repeats, "recall", "repeat_perplexity")):
        points = {row["layer"]: (row[score], math.exp(-row[measure])) for row in _layers(rows)}
        axes.plot(*zip(*points.values(), strict=True), "o", markersize=4)
        axes.set(xlabel=f"score on {score}", ylabel=f"test {MEASURES[measure]}", xmargin=0.25)
        name_points(figure, axes, points)
    return figure
