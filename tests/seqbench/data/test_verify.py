import json
import shutil

import pytest

from seqbench.core.errors import CheckFailed
from seqbench.data import pins
from seqbench.data.folder import Folder
from seqbench.data.verify import verify
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Rows
from tests.seqbench.data.conftest import generate


def test_every_fault_is_listed(made, cli):
    assert cli("verify", made).code == 0
    first, second, third = sorted(made.glob("train/*.arrow"))
    first.write_bytes(first.read_bytes()[::-1])
    second.write_bytes(b"")
    third.rename(made / "test/data-stray.arrow")
    (made / "README.md").write_text("# No header\n")
    (made / "dataset_dict.json").unlink()
    shutil.copy(made / "train/state.json", made / "test")
    failed = cli("verify", made)
    assert (failed.code, failed.out) == (1, "")
    faults = ["7 faults", "SHA-256", "truncated", "missing", "README.md", "dataset_dict", "state.json", "data-stray"]
    for expected, line in zip(faults, failed.err.splitlines(), strict=False):
        assert expected in line


def test_exit_codes_tell_a_broken_dataset_from_none(made, cli):
    assert cli("verify", made / "train").code == 2
    (made / "manifest.json").write_text('{"format": 1, "ta')
    assert cli("verify", made).code == 1


def test_a_changed_row_is_caught_though_its_shard_was_hashed_again(made, forge):
    forge(made, row=17)
    with pytest.raises(CheckFailed, match="train row 17 is not what the generator makes"):
        verify(made)


def test_shards_in_the_wrong_order_are_caught(made, edit_manifest):
    def swap(manifest):
        a, b, _ = manifest["splits"]["train"]["shards"]
        a["sha256"], b["sha256"] = b["sha256"], a["sha256"]
        old = [(made / shard["path"]).read_bytes() for shard in (a, b)]
        for shard, data in zip((b, a), old, strict=True):
            shard["bytes"] = (made / shard["path"]).write_bytes(data)

    edit_manifest(made, swap)
    with pytest.raises(CheckFailed, match="another place"):
        verify(made)


def test_a_wrong_row_count_is_caught(made, edit_manifest):
    def shrink(manifest):
        manifest["splits"]["validation"]["rows"] = manifest["splits"]["validation"]["shards"][0]["rows"] = 6

    edit_manifest(made, shrink)
    with pytest.raises(CheckFailed, match="7 rows, not 6"):
        verify(made)


def test_a_wrong_content_hash_is_caught(made, edit_manifest):
    edit_manifest(made, lambda manifest: manifest.update(content_hash="0" * 64))
    with pytest.raises(CheckFailed, match="the rows have the content hash"):
        verify(made)


def test_only_the_official_dataset_is_held_to_the_pin(task, made, tmp_path, cli):
    assert "the official dataset" not in cli("verify", made).out
    pins.add_missing(["mqar/mini"])
    assert "the official dataset" in cli("verify", made).out
    pins.PATH.write_text(pins.PATH.read_text().replace(Folder(made).content_hash, "0" * 64))
    with pytest.raises(CheckFailed, match="pinned"):
        verify(made)
    for other, rows, seed in [
        (task, task.rows, 1),
        (task, Rows(9, 7, 50), 0),
        (get_task("mqar", power=1), task.rows, 0),
    ]:
        generate(other, tmp_path / "other", rows, seed, overwrite=True)
        verify(tmp_path / "other")


def test_a_pin_is_added_once_and_never_changed(task, made, monkeypatch):
    pins.add_missing(["mqar/mini"])
    pinned = pins.PATH.read_text()
    assert json.loads(pinned) == {
        "mqar/mini v1": {
            "fingerprint": task.fingerprint,
            "rows": [100, 7, 50],
            "sample_hash": pins.sample_hash(task),
            "content_hash": Folder(made).content_hash,
        }
    }
    pins.add_missing(["mqar/mini"])
    monkeypatch.setattr(type(task), "fill", lambda *_: None)
    with pytest.raises(CheckFailed, match=r"mqar/mini v1 \(sample_hash\)"):
        pins.add_missing(["mqar/mini"])
    assert pins.PATH.read_text() == pinned
