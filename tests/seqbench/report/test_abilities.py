import numpy as np
import pytest
from scipy import stats

from seqbench.report.abilities import Baselines, abilities, words
from seqbench.report.comparison import Climbs, gap, usual_noise
from seqbench.report.ladder_charts import frontier_figure, ladders_figure
from seqbench.runs.verdict import LadderVerdict, Size, TaskVerdict, Verdict

USUAL = Size(parameters=1000, state=512)
GROUPS = {"recall": "recall", "parity": "state tracking", "swaps": "state tracking"}


def climbs(areas, size=USUAL):
    return Climbs(areas=areas, scores=[None if area is None else [1.0, area] for area in areas], size=size)


def around(*means):
    return {key: climbs([mean - 0.01, mean, mean + 0.01]) for key, mean in zip(GROUPS, means, strict=True)}


LAYERS = {
    "attention": around(0.98, 0.4, 0.4),
    "dlr": around(0.2, 0.5, 0.4),
    "gla": around(0.6, 0.4, 0.4),
    "deltanet": around(0.8, 0.9, 0.9),
    "none": around(0.02, 0.1, 0.1),
}
BASELINES = Baselines(LAYERS, LAYERS)


def verdict_of(layer, groups=GROUPS):
    fixed = {"metric": "area", "floor": 0, "lr": 0.01, "validation": {}, "at_edge": False, "chosen": [], "runs": []}
    tasks = []
    for key, own in layer.items():
        ladder = LadderVerdict(unit="steps", levels=[4, 16], trained=[True, False], scores=own.scores, size=own.size)
        scores = {"scores": own.areas, "mean": own.mean, "spread": None}
        tasks.append(TaskVerdict(task=key, group=groups[key], ladder=ladder, **scores, **fixed))
    return Verdict(suite="ladder-v1", ranked=True, model="Mine", options={}, source_hash="", tasks=tasks)


def said(layer):
    return " ".join(words(verdict_of(layer), "Mine", BASELINES).split())


def test_it_answers_the_question_in_words():
    text = said(around(0.6, 0.8, 0.8))
    assert text.startswith("Mine is ahead of all of attention, DLR and GLA on state tracking. recall: area 0.60.")
    assert "Reach: 5.7 steps on recall. behind attention -0.38 [-0.41, -0.35] the best baseline ahead of dlr" in text
    assert "level with gla +0.00 [-0.03, +0.03]" in text
    assert "behind deltanet -0.10 [-0.12, -0.08] the best baseline" in text
    assert "No seed failed, in 9 runs." in text
    assert "its state" not in text
    assert "on no ability. It is behind all three on recall and state tracking." in said(around(0.1, 0.1, 0.1))


@pytest.mark.parametrize(
    ("size", "note"),
    [
        (Size(parameters=1500, state=1024), "with 2.0 times its state and 1.5 times its parameters"),
        (Size(parameters=1000, state=1024, lower_bound=True), "with at least 2.0 times its state"),
        (Size(parameters=1000, state=100, lower_bound=True), "with perhaps more state"),
        (Size(parameters=900), "with perhaps more state"),
    ],
)
def test_it_says_when_the_layer_is_larger_than_what_it_beats(size, note):
    text = said({"recall": climbs([0.59, 0.6, 0.61], size)})
    assert (f"{note} level with gla" in text, text.count("with ")) == (True, 3)


def test_a_failed_seed_counts_and_is_named():
    text = said({"recall": climbs([0.9, None, 0.9])})
    assert "area 0.60" in text
    assert "1 of 3 runs failed, which counts as an area of 0: 1 on recall." in text
    assert text.count("the seeds differ too much to tell") == 3


def test_one_seed_is_marked_and_has_wider_intervals():
    one, three = ({"recall": climbs([0.7] * seeds)} for seeds in (1, 3))
    assert ("This is one seed" in said(one), "one seed" in said(three)) == (True, False)
    wide, narrow = (abilities(verdict_of(layer), BASELINES)[0].comparisons[0].gap.margin for layer in (one, three))
    assert wide == pytest.approx(narrow * 2**0.5)


def test_with_equal_spreads_the_interval_is_student_s():
    noise = {"recall": usual_noise(LAYERS, "recall")}
    found = gap(around(0.7, 0.5, 0.5), LAYERS["gla"], noise, {"recall": 1}, 10)
    assert found == pytest.approx((0.1, stats.t.ppf(1 - 0.05 / 20, 8) * 0.01 * (2 / 3) ** 0.5))


@pytest.mark.parametrize(("seeds", "spread"), [(3, 0.02), (1, 0.02), (3, 0.04)])
def test_equal_layers_are_told_apart_in_at_most_one_verdict_of_twenty(seeds, spread):
    """In the last case the layer's seeds vary twice as much as the baselines' do."""
    rng, groups, wrong = np.random.default_rng(0), {f"l{i}": f"a{i // 2}" for i in range(6)}, 0

    def layer(seeds, spread):
        return {key: climbs(rng.normal(0.5, spread, seeds).tolist()) for key in groups}

    for _ in range(200):
        layers = {name: layer(3, 0.02) for name in ("attention", "dlr", "gla", "deltanet")}
        found = abilities(verdict_of(layer(seeds, spread), groups), Baselines(layers, layers))
        wrong += any(each.gap.word != "level with" for ability in found for each in ability.comparisons)
    assert wrong <= 10


def test_the_figures_have_every_ladder_and_every_baseline():
    verdict = verdict_of(around(0.6, 0.8, 0.8) | {"swaps": climbs([None] * 3, Size())})
    figure = ladders_figure(verdict, "$Mine", LAYERS)
    assert [len(axes.lines) for axes in figure.axes] == [len(LAYERS) + 2] * 3
    assert [text.get_text() for text in figure.legends[0].texts][:5] == [r"\$Mine", *list(LAYERS)[:4]]
    assert "no state size: Mine" in frontier_figure(verdict, "Mine", LAYERS).axes[0].get_title()
