import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from seqbench import get_task
from seqbench.train.batches import training_batches
from tests.generators.solvers import assert_solved


def solved(name, **params):
    task = get_task(name, **params)
    for split in ("train", "test"):
        assert_solved(task, *task.batch(split, 0, 6))


@given(pairs=st.integers(2, 40), vocab=st.sampled_from([4, 5, 127, 256, 70_001]), noise=st.sampled_from([0, 0.5, 0.99]))
def test_recall_at_any_size(pairs, vocab, noise):
    solved("recall", seq_len=2 * pairs, vocab_size=vocab)
    solved("noisy-recall", seq_len=2 * pairs, vocab_size=vocab, noise=noise, noise_tokens=pairs)


@given(spare=st.integers(0, 50), vocab=st.sampled_from([4, 5, 16, 4096]), longest=st.integers(1, 5))
def test_fuzzy_recall_at_any_size(spare, vocab, longest):
    solved("fuzzy-recall", seq_len=4 * longest + spare, vocab_size=vocab, longest=longest)


@given(length=st.integers(1, 60), group=st.sampled_from(["s3", "a5", "s5"]), vocab=st.sampled_from([5, 6, 301]))
def test_the_others_at_any_size(length, group, vocab):
    solved("parity", seq_len=length)
    solved("permutations", seq_len=length, group=group)
    solved("memorization", seq_len=2 * length, vocab_size=vocab)
    solved("listops-classify", min_len=1, max_len=length + 3)


def test_a_fifth_of_the_pairs_are_noise():
    inputs = get_task("noisy-recall/paper").batch("train", 0, 300)[0]
    assert (inputs >= 16).mean() == pytest.approx(0.2 * 62 / 64, abs=0.01)
    assert inputs.max() == 31


@pytest.mark.parametrize(("split", "sizes"), [("train", {1, 2, 3}), ("validation", {3}), ("test", {3})])
def test_held_out_rows_of_fuzzy_recall_have_only_the_longest_keys(split, sizes):
    rows = get_task("fuzzy-recall/paper").batch(split, 0, 20)[0].tolist()
    assert {len(list(run)) for row in rows for key, run in itertools.groupby(row, lambda t: t < 8) if key} == sizes


def test_recall_trains_on_every_next_token():
    task = get_task("recall")
    inputs, targets = task.batch("train", 0, 2)
    (batch,) = training_batches(task, inputs, targets)
    assert batch.targets.tolist() == inputs[:, 1:].ravel().tolist() == inputs.ravel()[batch.scored + 1].tolist()
    assert (targets[:, :-1] == inputs[:, 1:])[targets[:, :-1] != -100].all()


def test_memorization_keeps_its_mapping_at_another_length():
    task, mapping = get_task("memorization"), {}
    for each in (task, task.at_length(50)):
        inputs, targets = each.batch("test", 0, 20)
        assert all(
            mapping.setdefault(k, v) == v for k, v in zip(inputs[:, ::2].flat, targets[:, 1::2].flat, strict=True)
        )


@pytest.mark.parametrize(("group", "size"), [("s3", 6), ("a5", 60), ("s5", 120)])
def test_the_groups_are_groups_and_do_not_commute(group, size):
    table = get_task("permutations", group=group).products
    assert len(table) == size
    assert (table[table] == np.take(table, table, 1)).all()
    assert (table != table.T).any()
