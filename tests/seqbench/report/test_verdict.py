"""The table of scores, and a verdict's words."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from seqbench.records.verdict import Size
from seqbench.report import words
from seqbench.report.baselines import CONTROL, HEADLINE, baselines, rivals_of, with_usual_noise
from seqbench.report.deciding import for_comparison, for_verdict, seeds_needed
from seqbench.report.stats import usual_noise
from seqbench.report.table import Model, Score, Seed, Task, abilities, gap, overall

USUAL = Size(parameters=1000, state=512)
GROUPS = {"recall": "recall", "parity": "state tracking", "swaps": "state tracking", "copy": "copying"}


def ladder(name, key, areas, size=USUAL, trained=(True, True)):
    task = Task(key, key, levels=[4, 16], trained=trained, unit="steps", suite="ladder-v1", group=GROUPS[key])
    model = Model(name, arguments=["--model", name], **{"folder": "out"} if name == "Mine" else {"entry": Path(name)})
    return Score(model, task, [Seed(area, () if area is None else [1.0, area]) for area in areas], size=size)


def around(name, *means, **more):
    return [ladder(name, key, [m - 0.01, m, m + 0.01], **more) for key, m in zip(GROUPS, means, strict=False)]


MEANS = {
    "attention": (0.98, 0.4, 0.4, 0.9),
    "dlr": (0.2, 0.5, 0.4, 0.7),
    "gla": (0.6, 0.4, 0.4, 0.8),
    "deltanet": (0.8, 0.9, 0.9, 0.8),
    "none": (0.02, 0.1, 0.1, 0.1),
}


def said(own, **more):
    rivals = {name: around(name, *means[: len(own)], **more) for name, means in MEANS.items()}
    found = words.judged(own, rivals, {})
    return " ".join(f"{words.opening('Mine', found, [])} {words.closing(found)}".split())


def test_it_opens_with_what_the_layer_is_best_and_worst_at():
    best, worst, whole = said(around("Mine", 0.6, 0.8, 0.8, 0.3)).split(". ")[:3]
    assert best.endswith("state tracking, where it is ahead of attention, DLR and GLA")
    assert worst.endswith("copying, where it is behind attention, DLR and GLA")
    assert "0.57" in whole


def test_each_baseline_gets_an_outcome_and_an_interval():
    text = said(around("Mine", 0.6, 0.8, 0.8))
    assert "behind attention 0.60 0.98 -0.38 [-0.40, -0.36] the best baseline at this ahead of dlr" in text
    assert "tied with gla 0.60 0.60 +0.00 [-0.02, +0.02]" in text
    assert "behind deltanet 0.80 0.90 -0.10 [-0.12, -0.08] the best baseline" in text
    assert "times the" not in text
    assert (text.count("undecided against attention 0.70 0.69"), text.count("seqbench eval --model Mine")) == (1, 1)
    assert "+0.00 [-1.00, +1.00]" in said([ladder("Mine", "recall", [0.0, 0.8, 1.0])])


def test_an_interval_that_ends_near_zero_agrees_with_its_word():
    texts = (said(around("Mine", mean)) for mean in np.arange(0.56, 0.6, 0.002))
    rows = [re.search(r"(behind|against|with) gla \S+ \S+ \S+ \[\S+ (\S+)\]", text) for text in texts]
    assert {row.groups() for row in rows if float(row[2]) == 0} == {("behind", "-0.00"), ("against", "+0.00")}


@pytest.mark.parametrize(
    ("size", "note"),
    [
        (Size(parameters=1500, state=1024), "yours has 2.0 times the state and 1.5 times the parameters"),
        (Size(parameters=1000, state=1024, lower_bound=True), "yours has at least 2.0 times the state"),
        (Size(parameters=1000, state=100, lower_bound=True), "yours has perhaps more state"),
        (Size(parameters=900), "yours has perhaps more state"),
    ],
)
def test_it_says_when_the_layer_is_larger_than_what_it_beats(size, note):
    text = said(around("Mine", 0.6, size=size))
    assert (f"{note} tied with gla" in text, text.count(note)) == (True, 1)


def test_it_says_when_the_layer_is_smaller_than_what_beats_it():
    text = said(around("Mine", 0.6, size=Size(parameters=1000, state=128)))
    assert (text.count("theirs has 4.0 times the state"), "yours has" in text) == (1, False)


def test_it_says_when_a_lead_comes_only_from_untrained_rungs():
    text = said(around("Mine", 0.6, 0.8, 0.8, trained=(True, False)), trained=(True, False))
    assert text.count("only on inputs longer") == len(re.findall(r"ahead of \w+ 0", text)) > 0
    assert "only on inputs longer" not in said(around("Mine", 0.6, 0.8, 0.8))


def test_one_stalled_seed_does_not_decide_the_reach():
    stalled = Seed(0.1, [0.2, 0.0])
    score = ladder("Mine", "recall", [0.95, 0.8])
    assert score._replace(seeds=[*score.seeds, stalled]).reach.text("steps") == "8 steps"
    assert score._replace(seeds=[score.seeds[0], Seed(None)]).reach.text("steps") == "at least 16 steps"
    assert score._replace(seeds=[score.seeds[0], stalled, stalled]).reach.text("steps") == "under 4 steps"
    assert baselines("ladder-v1")["gated-deltanet-block"]["distance"].reach.level > 256


def test_a_score_is_clipped_then_averaged_within_abilities_then_across():
    def task(group, floor, seeds):
        return Score(Model(""), Task("", "", floor=floor, group=group), [*map(Seed, seeds)])

    scores = [task("a", 0.5, [1.0, 0.75]), task("a", 0.0, [-40.0, None]), task("b", 0.2, [0.6, 1.0])]
    assert {name: each.mean for name, each in abilities(scores).items()} == pytest.approx({"a": 0.375, "b": 0.75})
    assert (overall(scores).mean, overall(scores).spread) == pytest.approx((0.5625, 0.125 / 2**0.5))


def test_more_seeds_go_where_the_noise_is_and_are_just_enough():
    steady, noisy = [0.6, 0.601, 0.602], [0.6, 0.7, 0.8]
    pair = [ladder("Mine", "recall", noisy), ladder("gla", "recall", steady)]
    assert seeds_needed(pair) == (8, 3)  # With 6, the margin is 2.57 × 0.1 / √6 = 0.105, and the gap is 0.099.
    assert for_verdict(pair) == "seqbench eval --model Mine --suite ladder-v1 --only recall --seeds 8 --out out"
    steps = for_verdict([ladder("Mine", "recall", steady), ladder("gla", "recall", noisy)]).split(" && ")
    assert steps == [for_verdict(pair).replace("Mine", "gla"), "seqbench report out"]
    assert for_comparison(pair).endswith("--out out && seqbench report out gla --reference Mine --compare")
    entries = [baselines("ladder-v1")[name]["recall"] for name in ("attention", "gla-block")]
    assert for_comparison(entries).endswith("report runs/attention-and-gla-block --against attention --compare")


def test_further_seeds_of_some_tasks_count_in_the_mean():
    scores = [ladder("gla", "parity", [0.2, 0.5, 0.8]), ladder("gla", "swaps", [0.4])]
    assert overall(scores).mean == pytest.approx(0.45)


def test_a_verdict_takes_a_baseline_s_further_seeds_and_no_other_model_s():
    shipped = baselines("ladder-v1")["gla"]["recall"]
    rerun = shipped.with_scores([0.5] * 8)._replace(model=Model("gla", arguments=["--model", "gla"], folder="out"))
    other = rerun._replace(model=rerun.model._replace(arguments=["--model", "gla", "--set", "model.state=4"]))
    assert [len(rivals_of([shipped], [each])["gla"][0].seeds) for each in (rerun, other)] == [8, 3]


def test_a_quick_look_is_decided_by_the_full_suite_on_that_ability_alone():
    def look(name):
        scores = [ladder(name, key, [0.5]) for key in ("parity", "swaps")]
        return overall(score._replace(task=score.task._replace(suite="ladder-quick")) for score in scores)

    wanted = "seqbench eval --model Mine --suite ladder-v2 --only parity --only swaps --out out"
    assert for_verdict([look("Mine"), look("gla")]) == wanted


def test_the_printed_command_runs_and_its_seeds_are_then_compared(cli, tiny_suite, inline, layer_file):
    from tests.seqbench.report.test_compare import cells

    file = tiny_suite / "tiny-v1.toml"
    file.write_text(file.read_text().replace("1e-3, 1e-2, 3e-2", "1e-2").replace("0, 1, 2", "0"))
    model = layer_file("def forward(self, x): return x * self.k", "self.k = k", "my layer.py", "width, k=1")
    for name, more in ((model, ["--set", "model.k=2", "--set", "train.backend=chunked"]), ("none", [])):
        assert cli("eval", "--model", name, *more, "--suite", "tiny-v1", "--only", "cumsum", "--out", "s 1").code == 0
    for step in cells(cli, "s 1")["none", "cumsum/mini"]["to_decide"].split(" && "):
        assert cli(*shlex.split(step)[1:]).code == 0
    assert {model: len(cell["seeds"]) for (model, _), cell in cells(cli, "s 1").items()} == {"Mine k=2": 3, "none": 3}
    assert "from 1 seed" not in cli("report", "s 1").out


def quick_look(name):
    """Its comparisons, and those of them that are decided."""
    look = baselines("ladder-v2", dict.fromkeys(baselines("ladder-v2")[name], 0.01))[name].values()
    own = with_usual_noise(s._replace(seeds=s.seeds[:1], task=s.task._replace(suite="ladder-quick")) for s in look)
    rivals = {rival: scores for rival, scores in rivals_of(own).items() if rival != name}
    matches = [(ability.name, match) for ability in words.judged(own, rivals, {}) for match in ability.matches]
    decided = [(key, rival, apart) for key, (rival, apart, *_) in matches if apart.outcome() != "undecided"]
    return matches, decided


@pytest.mark.xfail(strict=True, reason="this aim is missed by one comparison, as docs/verdict.md reports")
def test_a_quick_look_at_gated_deltanet_decides_two_thirds():
    matches, decided = quick_look("gated-deltanet-block")
    assert len(decided) >= 2 / 3 * len(matches)


def test_a_quick_look_at_gated_deltanet_foretells_its_other_seeds():
    board, name = baselines("ladder-v2"), "gated-deltanet-block"
    matches, decided = quick_look(name)
    rest = {rival: [s._replace(seeds=s.seeds[1:]) for s in scores.values()] for rival, scores in board.items()}
    rest = {rival: abilities(scores) | {"overall": overall(scores)} for rival, scores in rest.items()}
    print(f"{len(decided)} of {len(matches)} decided")
    assert len(decided) >= 20
    for key, rival, apart in decided:
        assert apart.value * (rest[name][key].mean - rest[rival.model.name][key].mean) > 0


@pytest.mark.parametrize("suite", ["ladder-v1", "ladder-v2"])
def test_one_seed_of_a_layer_on_the_board_foretells_its_other_two(suite):
    """Each layer in turn leaves the board, and each of its seeds meets the others' first seed."""
    board, found = baselines(suite), []
    means = {name: abilities(scores.values()) for name, scores in board.items()}

    def only(name, seeds, usual):
        scores = board[name].items()
        return abilities(s._replace(seeds=[s.seeds[i] for i in seeds], usual_noise=usual[key]) for key, s in scores)

    for name in sorted(board.keys() - {*HEADLINE, CONTROL}):
        others = sorted(board.keys() - {name, CONTROL})
        usual = {key: usual_noise(board[other][key].counted for other in others) for key in board[name]}
        firsts = {other: only(other, [0], usual) for other in others}
        for seed in range(3):
            own, rest = only(name, [seed], usual), only(name, {0, 1, 2} - {seed}, usual)
            for ability in own:
                best = max((firsts[other][ability] for other in others), key=lambda score: score.mean).model.name
                for rival in {*HEADLINE, best}:
                    apart, later = gap(own[ability], firsts[rival][ability]), rest[ability].mean
                    claims, decides = apart.outcome() in ("ahead", "behind"), apart.outcome() != "undecided"
                    found.append((*apart, claims, decides, later - means[rival][ability].mean))
    value, low, high, claimed, decided, later = np.array(found).T
    contradicted, wide_gaps_found = np.mean((value * later <= 0)[claimed > 0]), np.mean(claimed[abs(later) > 0.2])
    print(f"{decided.mean():.0%} decided, {contradicted:.1%} contradicted, {wide_gaps_found:.0%} of wide gaps found")
    assert contradicted <= 0.01
    assert np.mean((later < low) | (later > high)) <= 0.05
    assert wide_gaps_found >= 2 / 3
