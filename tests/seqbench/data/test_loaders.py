import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from seqbench.core.errors import BadInput
from seqbench.data.loaders import torch_dataset
from seqbench.tasks.lookup import get_task
from tests.seqbench.data.conftest import generate

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def numbers(task, batches, split="train", seed=0):
    """Which row each example is. One that is no row of the split raises KeyError."""
    rows = np.concatenate(task.batch(split, 0, 500, seed), axis=1).tolist()
    index = {tuple(row): i for i, row in enumerate(rows)}
    return [index[tuple(row)] for batch in batches for row in torch.cat(batch, dim=1).tolist()]


def test_tokens_suit_an_embedding_and_cross_entropy(task):
    inputs, targets = next(iter(DataLoader(torch_dataset("mqar"), batch_size=4)))
    assert (inputs.dtype, targets.dtype) == (torch.int64, torch.int64)
    logits = torch.nn.Embedding(task.tokens, task.outputs)(inputs)
    assert torch.nn.functional.cross_entropy(logits.transpose(1, 2), targets).isfinite()


def test_real_numbers_stay_float32():
    task = get_task("cumsum")
    for tensor, array in zip(
        torch_dataset(task, "test", seed=2)[-1], task.batch("test", task.rows.test - 1, 1, 2), strict=True
    ):
        np.testing.assert_array_equal(tensor.numpy(), array[0], strict=True)


def test_a_loader_makes_each_batch_in_one_call(task, monkeypatch):
    sizes = []
    monkeypatch.setattr(type(task), "fill", lambda self, rngs, *_: sizes.append(len(rngs)))
    list(DataLoader(torch_dataset(task), batch_size=64))
    assert sizes == [64, 36]


@pytest.mark.parametrize("on_disk", [False, True])
def test_ranks_and_forked_workers_share_out_every_row_once(on_disk, task, made):
    seen = []
    for rank in range(3):
        dataset = torch_dataset(made if on_disk else task, rank=rank, world_size=3)
        dataset[0]  # The workers then inherit open memory maps.
        options = {"shuffle": True, "generator": torch.Generator().manual_seed(0), "multiprocessing_context": "fork"}
        seen += numbers(task, DataLoader(dataset, batch_size=8, num_workers=2, **options))
    assert seen != sorted(seen) == list(range(100))


def test_an_endless_stream_repeats_nothing_across_ranks_with_unequal_workers(task):
    seen = []
    for rank, workers in enumerate([0, 2]):
        dataset = torch_dataset(task, endless=True, start=10, seed=4, rank=rank, world_size=2)
        seen += numbers(task, itertools.islice(DataLoader(dataset, batch_size=10, num_workers=workers), 12), seed=4)
    assert sorted(seen) == list(range(10, 250))


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_an_endless_stream_goes_on_where_it_stopped_whatever_the_workers(task, workers):
    seen = []
    for start in (0, 12):
        loader = DataLoader(torch_dataset(task, endless=True, start=start), batch_size=4, num_workers=workers)
        seen += numbers(task, itertools.islice(loader, 3))
    assert seen == list(range(24))
    rows = itertools.islice(torch.utils.data.ChainDataset([torch_dataset(task, endless=True, start=5)]), 3)
    assert numbers(task, [[part[None] for part in row] for row in rows]) == [5, 6, 7]


@pytest.mark.parametrize("endless", [False, True])
def test_a_dataset_can_be_sent_to_a_spawned_worker(endless, task, made):
    dataset = torch_dataset(task, endless=True) if endless else torch_dataset(str(made))
    loader = DataLoader(pickle.loads(pickle.dumps(dataset)), batch_size=25)
    assert sorted(numbers(task, itertools.islice(loader, 4))) == list(range(100))


def test_the_rank_comes_from_torchrun_or_the_process_group(task, monkeypatch):
    def rows(**options):
        return numbers(task, DataLoader(torch_dataset(task, "validation", **options)), "validation")

    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert rows() == [1, 3, 5]
    assert rows(world_size=1, start=2, rows=3) == [2, 3, 4]
    for name, value in {"is_initialized": True, "get_rank": 0, "get_world_size": 3}.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    assert rows() == [0, 3, 6]
    assert rows(drop_last=True) == [0, 3]


def test_a_tasks_name_is_the_task_and_a_path_is_the_folder(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    generate(task, Path("mqar"), task.rows._replace(train=3))
    assert [len(torch_dataset(source)) for source in ("mqar", "./mqar", "mqar/", Path("mqar"))] == [100, 3, 3, 3]


def test_bad_requests_are_explained(made):
    for source, options, message in [
        ("mqarr", {}, "Did you mean 'mqar'"),
        ("mqar/papr", {}, "Did you mean 'paper'"),
        ("mqar", {"split": "valid"}, "Did you mean 'validation'"),
        ("mqar", {"rows": -1}, "rows=-1"),
        ("mqar", {"start": 101}, "past the 100 rows"),
        ("mqar", {"world_size": 2}, "needs a rank"),
        ("mqar", {"rank": 2, "world_size": 2}, "rank=2"),
        (made, {"endless": True}, "needs a task"),
        (made, {"rows": 101}, "100 rows"),
        (made, {"seed": 1}, "made with seed 0"),
    ]:
        with pytest.raises(BadInput, match=message):
            torch_dataset(source, **options)
