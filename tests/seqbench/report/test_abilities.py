import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from seqbench.leaderboard.baselines import ladder_baselines
from seqbench.records.verdict import LadderVerdict, Size, TaskVerdict, Verdict
from seqbench.report.abilities import abilities, words
from seqbench.report.comparison import CONTROL, HEADLINE, Baselines, Climbs, Difference, difference, risk_of_each
from seqbench.report.ladder_charts import frontier_figure, ladders_figure
from seqbench.runner.suites import load_suite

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


def verdict_of(layer, groups=GROUPS, trained=(True, True)):
    fixed = {"metric": "area", "floor": 0, "lr": 0.01, "validation": {}, "at_edge": False, "chosen": [], "runs": []}
    tasks = []
    for key, own in layer.items():
        ladder = LadderVerdict(unit="steps", levels=[4, 16], trained=trained, scores=own.scores, size=own.size)
        scores = {"scores": own.areas, "mean": own.mean, "spread": None}
        tasks.append(TaskVerdict(task=key, group=groups[key], ladder=ladder, **scores, **fixed))
    return Verdict(suite="ladder-v1", ranked=True, model="Mine", options={}, source_hash="", tasks=tasks)


def said(layer):
    return " ".join(words(verdict_of(layer), "Mine", BASELINES).split())


def test_it_answers_the_question_in_words():
    text = said(around(0.6, 0.8, 0.8))
    assert text.startswith("Mine is ahead of all of attention, DLR and GLA on state tracking. recall: area 0.60.")
    assert "Reach: 5.7 steps on recall. behind attention -0.38 [-0.40, -0.36] the best baseline ahead of dlr" in text
    assert "level with gla +0.00 [-0.02, +0.02]" in text
    assert "behind deltanet -0.10 [-0.12, -0.08] the best baseline" in text
    assert "No seed failed, in 9 runs." in text
    assert "its state" not in text
    assert "on no ability. It is behind all three on recall and state tracking." in said(around(0.1, 0.1, 0.1))


def test_an_interval_that_ends_near_zero_agrees_with_its_word():
    means = np.arange(0.56, 0.6, 0.002)
    rows = [re.search(r"(behind|level with) gla \S+ \[\S+ (\S+)\]", said(around(mean, 0.4, 0.4))) for mean in means]
    assert {row.groups() for row in rows if float(row[2]) == 0} == {("behind", "-0.00"), ("level with", "+0.00")}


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


def test_it_names_the_baseline_that_a_suite_lacks():
    some = {name: layer for name, layer in LAYERS.items() if name != "gla"}
    text = " ".join(words(verdict_of(LAYERS["deltanet"]), "Mine", Baselines(some, some)).split())
    assert "this suite has no results of gla." in text
    assert "is ahead of all" not in text


def test_it_says_when_a_lead_comes_only_from_untrained_rungs():
    text = words(verdict_of(around(0.6, 0.8, 0.8), trained=(True, False)), "Mine", BASELINES)
    assert "its lead over attention, dlr and gla comes only from untrained rungs" in " ".join(text.split())
    assert all(("only on untrained" in line) == ("  ahead" in line) for line in text.splitlines())
    assert "untrained" not in said(around(0.6, 0.8, 0.8))


def test_a_failed_seed_counts_and_is_named():
    text = said({"recall": climbs([0.9, None, 0.9])})
    assert "area 0.60. Reach: under 4 steps" in text
    assert "Only 1 of the 3 ladders were run" in text
    assert "1 of 3 runs failed, which counts as an area of 0: 1 on recall." in text
    assert text.count("the seeds differ too much to tell") == 3


def test_one_seed_is_marked_and_has_wider_intervals():
    one, three = ({"recall": climbs(areas)} for areas in ([0.7], [0.69, 0.7, 0.71]))
    assert ("This is one seed" in said(one), "one seed" in said(three)) == (True, False)
    wide, narrow = (abilities(verdict_of(layer), BASELINES)[0].comparisons[0].gap.margin for layer in (one, three))
    assert wide / narrow == pytest.approx(2**0.5 * stats.t.ppf(0.975, 3.2) / stats.t.ppf(0.975, 4))


def test_one_seed_does_not_take_on_the_spread_of_a_noisy_bystander():
    layers = LAYERS | {"noisy": {"recall": climbs([0.1, 0.5, 0.9])}}
    steady, beside, against = (
        difference({"recall": climbs([0.7])}, name, Baselines(board, board), {"recall": 1}).estimates[0].variance
        for name, board in (("gla", LAYERS), ("gla", layers), ("noisy", layers))
    )
    assert (beside, against) == (steady, pytest.approx(0.4**2 * (1 + 1 / 3)))


def test_for_a_noisy_layer_the_interval_is_welch_s():
    four = {name: layer for name, layer in LAYERS.items() if name != "none"}
    found = difference({"recall": climbs([0.6, 0.7, 0.75])}, "gla", Baselines(four, four), {"recall": 1})
    wanted, (value, margin) = stats.ttest_ind([0.6, 0.7, 0.75], [0.59, 0.6, 0.61], equal_var=False), found.at(0.02)
    assert (found.p_value, value - margin, value + margin) == pytest.approx(
        (wanted.pvalue, *wanted.confidence_interval(0.98))
    )


def test_seeds_that_agree_by_chance_get_the_baselines_spread():
    four = {name: layer for name, layer in LAYERS.items() if name != "none"} | {"gla": {"recall": climbs([0.6] * 3)}}
    found = difference({"recall": climbs([0.61] * 3)}, "gla", Baselines(four, four), {"recall": 1}).at(0.05)
    assert (found.word, found.margin) == ("level with", pytest.approx(stats.t.ppf(0.975, 8) * 0.0071, rel=0.01))


@given(st.lists(st.floats(0, 6), min_size=1, max_size=12))
def test_the_claims_are_those_of_benjamini_and_hochberg(values):
    found = [Difference(value, [(1.0, 8)]) for value in values]
    adjusted = stats.false_discovery_control([each.p_value for each in found])
    assert [each.at(risk_of_each(found)).word == "ahead of" for each in found] == list(adjusted < 0.05)


@pytest.mark.parametrize(
    ("seeds", "spread", "dlr_spread", "shared"),
    [(3, 1, 1, 0), (3, 3, 1, 0), (3, 1, 8, 0), (3, 1, 1, 2), (1, 1, 1, 0), (1, 3, 3, 0)],
)
def test_equal_layers_are_told_apart_in_at_most_one_verdict_of_twenty(seeds, spread, dlr_spread, shared):
    """With a noisy layer, with a noisy baseline, and with luck that a seed has on every ladder."""
    rng, groups, wrong = np.random.default_rng(0), {f"l{i}": f"a{i // 2}" for i in range(6)}, 0

    def layer(seeds, spread):
        luck = rng.normal(0, shared, seeds)
        return {key: climbs((0.5 + 0.01 * (luck + rng.normal(0, spread, seeds))).tolist()) for key in groups}

    for _ in range(100):
        full = {name: layer(3, dlr_spread if name == "dlr" else 1) for name in ("attention", "dlr", "gla", "deltanet")}
        rivals = {name: {key: climbs(c.areas[:seeds]) for key, c in each.items()} for name, each in full.items()}
        found = abilities(verdict_of(layer(seeds, spread), groups), Baselines(full, rivals))
        wrong += any(each.gap.word != "level with" for ability in found for each in ability.comparisons)
    assert wrong <= 5


def test_the_figures_have_every_ladder_and_every_baseline():
    verdict = verdict_of(around(0.6, 0.8, 0.8) | {"swaps": climbs([None] * 3, Size())})
    figure = ladders_figure(verdict, "$Mine", LAYERS)
    markers = [[line.get_marker() for line in axes.lines] for axes in figure.axes]
    assert [(len(each), each.count("x")) for each in markers] == [(len(LAYERS) + 2 + n, n) for n in (0, 0, 2)]
    assert [text.get_text() for text in figure.legends[0].texts][:5] == [r"\$Mine", *list(LAYERS)[:4]]
    assert "no state size: Mine" in frontier_figure(verdict, "Mine", LAYERS).axes[0].get_title()


def test_one_seed_of_a_layer_on_the_board_foretells_its_other_two():
    """Each layer in turn leaves the board, and each of its seeds gets a verdict beside the others' first seed."""
    board = ladder_baselines("ladder-v1").full
    groups = {task.key: task.group for task in load_suite("ladder-v1").tasks}

    def only(layer, seeds):
        return {key: climbs([each.areas[seed] for seed in seeds]) for key, each in layer.items()}

    def area(layer, ability):
        return np.mean([layer[key].mean for key, group in groups.items() if group == ability])

    found = []
    for name in sorted(board.keys() - {*HEADLINE, CONTROL}):
        full = {other: layer for other, layer in board.items() if other != name}
        baselines = Baselines(full, {other: only(layer, [0]) for other, layer in full.items()})
        for seed in range(3):
            rest = only(board[name], {0, 1, 2} - {seed})
            for ability in abilities(verdict_of(only(board[name], [seed]), groups), baselines)[:-1]:
                for each in ability.comparisons:
                    found.append((*each.gap, area(rest, ability.name) - area(full[each.baseline], ability.name)))
    value, margin, later = np.array(found).T
    claimed = abs(value) > margin
    assert np.mean((value * later <= 0)[claimed]) <= 0.01
    assert np.mean(abs(value - later) > margin) <= 0.05
    assert np.mean(claimed[abs(later) > 0.2]) >= 2 / 3


def test_an_interval_ends_where_areas_do():
    assert "+0.00 [-1.00, +1.00]" in said({"recall": climbs([0.2, 0.6, 1.0])})
