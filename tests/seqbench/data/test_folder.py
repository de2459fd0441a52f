import pickle

import numpy as np
import pytest

from seqbench.core.errors import BadInput
from seqbench.data.folder import Folder
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Rows
from tests.seqbench.data.conftest import generate

SHARD = "train/data-00001-of-00003.arrow"


@pytest.mark.parametrize("name", ["mqar", "cumsum"])
def test_take_gives_what_the_task_gives(name, task, tmp_path):
    task = get_task(name)
    generate(task, tmp_path, Rows(100, 7, 50), seed=9)
    folder = Folder(str(tmp_path))
    assert (folder.task, folder.seed, folder.rows) == (task, 9, (100, 7, 50))
    shuffled = np.random.default_rng(0).permutation(100)
    for split, rows in [("train", shuffled), ("Test", np.uint64([49, 0, 49])), ("validation", [6]), ("test", [])]:
        for stored, expected in zip(folder.take(split, rows), task.take(split, rows, 9), strict=True):
            np.testing.assert_array_equal(stored, expected, strict=True)
            assert stored.flags.writeable


@pytest.mark.parametrize("rows", [[100], [-1], [0.5], [[1]]])
def test_rows_outside_the_split_are_refused(rows, made):
    with pytest.raises(BadInput, match="below 100"):
        Folder(made).take("train", np.array(rows))


def test_a_pickle_holds_no_rows_and_survives_a_change_of_directory(made, monkeypatch):
    monkeypatch.chdir(made.parent)
    folder = Folder(made.name)
    inputs, _ = folder.take("train", np.array([3]))
    assert inputs.tobytes() not in pickle.dumps(folder)
    monkeypatch.chdir(made / "test")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(folder)).take("train", np.array([3]))[0], inputs)


def test_a_folder_that_was_replaced_while_open_is_noticed(task, made):
    folder = Folder(made)
    generate(task, made, task.rows, seed=1, overwrite=True)
    with pytest.raises(BadInput, match="another dataset"):
        folder.take("train", np.array([0]))


@pytest.mark.parametrize(
    ("path", "message"), [("nowhere", "does not exist"), ("README.md", "is a file"), ("train", "json: name .*made")]
)
def test_what_is_not_a_dataset_is_named(path, message, made):
    with pytest.raises(BadInput, match=message):
        Folder(made / path)


def test_missing_and_truncated_shards_are_named(made):
    (made / SHARD).write_bytes((made / SHARD).read_bytes()[:-1])
    with pytest.raises(BadInput, match=r"00001-of-00003\.arrow is truncated"):
        Folder(made)
    (made / SHARD).unlink()
    with pytest.raises(BadInput, match=r"00001-of-00003\.arrow is missing"):
        Folder(made)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format=2, novelty=1), "format 2.*upgrade"),
        (lambda m: m.clear(), "not the manifest"),
        (lambda m: m.update(seed="1"), "manifest.seed"),
        (lambda m: m.update(content_hash=""), "hash is missing"),
        (lambda m: m["task"].update(version=99), "version 99"),
        (lambda m: m["task"]["params"].update(kv_pairs=2), "fingerprint"),
        (lambda m: m["columns"]["inputs"].update(dtype="object"), "columns"),
        (lambda m: m["splits"].pop("test"), "splits must be"),
        (lambda m: m["splits"]["test"].update(rows=51), "51 rows"),
    ],
)
def test_a_bad_manifest_is_explained(change, message, made, edit_manifest):
    edit_manifest(made, change)
    with pytest.raises(BadInput, match=message):
        Folder(made)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_saved_on_windows_still_opens(encoding, made):
    (made / "manifest.json").write_text((made / "manifest.json").read_text(), encoding, newline="\r\n")
    assert Folder(made).rows == (100, 7, 50)
