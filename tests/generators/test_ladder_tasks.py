import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqbench import get_task
from seqbench.core.errors import BadInput
from seqbench.data import pins
from seqbench.tasks.ladders import ladder_names, load_ladder
from seqbench_generators.floors import accuracy_floor
from tests.generators.solvers import assert_solved


def solved(name, version=None, **params):
    task = get_task(name, version, **params)
    assert_solved(task, *task.batch("test", 0, 6))


@given(size=st.integers(1, 40), spare=st.integers(0, 300), scored=st.sampled_from(["all", "later-half"]))
def test_at_any_size(size, spare, scored):
    solved("overwrite", keys=size, writes=size + spare, values=2 + spare)
    solved("overwrite", keys=size, writes=size + spare, names=size + spare, retire=bool(spare % 2))
    solved("variables", depth=size, chains=1 + spare % 16, names=16 * size + spare, scored="deepest")
    solved("mqar", kv_pairs=size, seq_len=4 * size, pool=size + spare)
    solved("copy", letters=size)
    solved("modular-arithmetic", digits=size, modulus=2 + spare % 99, scored=scored)
    solved("hops", nodes=size + 1, hops=min(size, 1 + spare % 32), vocab_size=size + 1 + spare)
    solved("parity", seq_len=size, scored=scored)
    solved("permutations/swaps", seq_len=size, scored=scored)
    solved("mqar", kv_pairs=size, gap=2 * spare, seq_len=4 * size + 2 * spare, filler="noise")
    solved("listops", min_len=4, max_len=size + 3, digits=2 + spare % 9, operators=1 + spare % 4, scored="root")
    solved("fuzzy-recall", 2, seq_len=6 * (1 + size % 5) + spare, vocab_size=11 + size, longest=1 + size % 5)


@pytest.mark.parametrize(("size", "cells"), [(4, 2), (4, 4), (8, 16), (100, 64)])
@pytest.mark.parametrize("scored", ["all", "ends"])
def test_a_grid_is_made_up_to_its_limits(size, cells, scored):
    solved("pathfinder-grid", size=size, cells=cells, scored=scored)


def test_the_longest_paths_find_room_in_the_smallest_grid_that_allows_them():
    task = get_task("pathfinder-grid", size=16, cells=64)
    assert_solved(task, *task.batch("test", 0, 1))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("parity", {"scored": "later-half"}),
        ("modular-arithmetic", {"scored": "later-half"}),
        ("listops", {"scored": "root"}),
        ("variables", {"scored": "deepest"}),
        ("pathfinder-grid", {"scored": "ends"}),
    ],
)
def test_training_rows_keep_the_targets_that_are_not_scored(name, params):
    narrow, whole = get_task(name, **params), get_task(name)
    assert_solved(whole, *narrow.batch("train", 0, 8))
    assert (narrow.batch("validation", 0, 8)[1] >= 0).sum() <= (whole.batch("validation", 0, 8)[1] >= 0).sum() / 2


def test_hops_trains_on_every_count_and_can_be_scored_on_the_longest():
    task = get_task("hops", hops=3, scored="longest")
    counts = {split: set(task.batch(split, 0, 20)[0][:, 24::2].flat) for split in ("train", "test")}
    assert counts == {"train": {13, 14, 15}, "test": {15}}
    task, (inputs, targets) = get_task("hops"), get_task("hops").batch("test", 0, 20)
    tally = task.scoring(task)
    tally.add(inputs, targets, np.where(np.roll(inputs, 1, 1) == 13, targets, 40))
    assert tally.metrics()["accuracy_by_hops"] == {"1": 1.0, "2": 0.0}


def test_every_order_of_writes_is_as_likely():
    orders = Counter(map(bytes, get_task("overwrite", keys=3, writes=3).batch("train", 0, 6000)[0][:, :6:2]))
    assert len(orders) == 6
    assert all(abs(count - 1000) < 120 for count in orders.values())


def test_keys_retire_one_by_one_in_a_random_order():
    keys = get_task("overwrite", keys=4, writes=404, retire=True).batch("train", 0, 200)[0][:, 8:808:2]
    assert {tuple(len(set(part)) for part in row.reshape(4, 100)) for row in keys} == {(4, 3, 2, 1)}
    assert set(keys[:, -1]) == {0, 1, 2, 3}


def test_swaps_are_the_identity_and_the_ten_transpositions():
    elements, drawn = sorted(itertools.permutations(range(5))), get_task("permutations/swaps").batch("train", 0, 50)[0]
    assert sorted(sum(a != b for a, b in enumerate(elements[token])) for token in set(drawn.flat)) == [0] + [2] * 10
    assert get_task("permutations/swaps", seq_len=1).floor() == pytest.approx(1 / 11, abs=0.01)


def test_a_pool_narrows_the_keys_and_values_and_raises_the_floor():
    task = get_task("mqar", pool=8)
    assert (set(task.batch("test", 0, 50)[0].flat), task.floor()) == ({*range(9), *range(128, 136)}, 1 / 8)


@pytest.mark.parametrize("depth", [1, 3])
def test_no_place_in_a_row_of_variables_gives_its_constant_away(depth):
    task = get_task("variables", depth=depth, chains=4)
    assert accuracy_floor(task) == pytest.approx(task.floor(), abs=0.005)
    targets = task.batch("test", 0, 4000)[1][:, 1::3]
    assert depth == 1 or (targets[:, -4:] == targets[:, -8:-4]).mean() == pytest.approx(1 / 4, abs=0.02)


def test_a_gap_holds_only_noise():
    inputs, targets = get_task("mqar", seq_len=48, kv_pairs=4, gap=32, filler="noise").batch("test", 0, 50)
    assert (inputs[:, 8:40] >= 256).all()
    assert (targets[:, :40] == -100).all()


def test_fuzzy_recall_2_has_the_ids_runs_and_targets_of_mad():
    """MAD's generator gives 4.4 targets a row at length 128, and about 150 at 1,024."""
    task = get_task("fuzzy-recall/mad")
    inputs, targets = task.batch("test", 0, 3000)
    assert (task.version, set(inputs.flat), set(targets.flat)) == (2, set(range(16)), {-100, *range(7, 15)})
    for row in inputs[:100].tolist():
        runs = [list(run) for _, run in itertools.groupby((t for t in row if t != 15), lambda token: token < 7)]
        assert all(len(set(run)) == len(run) for run in runs)
    assert (targets >= 0).sum(1).mean() == pytest.approx(4.4, abs=0.15)
    assert (task.at_length(1024).batch("test", 0, 200)[1] >= 0).sum(1).mean() == pytest.approx(150, abs=6)


def test_a_released_name_keeps_its_version():
    assert [get_task(name).version for name in ("fuzzy-recall", "fuzzy-recall/paper")] == [1, 1]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("overwrite", {"writes": 3}, "use writes=4"),
        ("overwrite", {"names": 3}, "use names=4"),
        ("mqar", {"pool": 7}, "do not fit in pool=7"),
        ("variables", {"depth": 11}, "use names=33"),
        ("variables", {"chains": 5, "constants": 4}, "use constants=5"),
        ("hops", {"hops": 8}, "use nodes=9"),
        ("hops", {"nodes": 40}, "use vocab_size=40"),
        ("permutations/a5", {"swaps": True}, "A5 has none"),
        ("mqar", {"gap": 40}, "use seq_len=72"),
        ("pathfinder-grid", {"cells": 17}, "use cells=16"),
        ("fuzzy-recall/mad", {"vocab_size": 6}, "vocab_size=7"),
    ],
)
def test_what_cannot_be_made_is_refused_with_a_way_on(name, params, message):
    with pytest.raises(BadInput, match=message):
        get_task(name, **params)


@pytest.mark.parametrize("name", ladder_names(earlier=True))
def test_every_rung_is_solved_and_the_lowest_has_its_pinned_rows(name):
    ladder = load_ladder(name)
    for rung in (rungs := (*ladder.rungs, *ladder.primers)):
        assert_solved(rung.task, *rung.task.batch("test", 0, 2))
    pinned = [pins.pinned_hash(rung.task, 0, rung.official_rows) for rung in rungs]
    assert None not in pinned, "pin a new ladder with: python -m seqbench.data.pins"
    assert pinned[0] == pins.content_hash(ladder.rungs[0].task, ladder.rungs[0].official_rows)


@pytest.mark.parametrize("name", ["overwrite", "copy", "modular-arithmetic", "hops", "listops", "variables"])
def test_a_task_whose_length_follows_from_its_parameters_has_a_longer_form(name):
    task = get_task(name, **{"hops": {"vocab_size": 16}}.get(name, {}))
    longer = task.at_length(2 * task.length)
    assert 2 * task.length - 5 < longer.length <= 2 * task.length
    assert_solved(longer, *longer.batch("test", 0, 6))
