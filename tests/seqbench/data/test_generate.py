import hashlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from seqbench.core import limits
from seqbench.core.errors import BadInput
from seqbench.data import manifest, stream
from seqbench.data.folder import Folder
from seqbench.data.verify import verify
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import SPLITS, Rows
from tests.conftest import KILLED
from tests.seqbench.data.conftest import generate


def stamps(folder, pattern="*/*.arrow"):
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob(pattern)}


@pytest.fixture
def datasets(monkeypatch, tmp_path):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


@pytest.mark.parametrize("name", ["mqar", "cumsum"])
def test_stock_readers_see_the_rows_of_the_task(name, task, tmp_path, datasets):
    task, rows, out = get_task(name), Rows(50, 3, 9), tmp_path / "data"
    generate(task, out, rows, seed=5)
    loaded, saved = datasets.load_dataset(str(out)), datasets.load_from_disk(out)
    for split, count in zip(SPLITS, rows, strict=True):
        shards = [pa.ipc.open_stream(path).read_all() for path in sorted(out.glob(f"{split}/*.arrow"))]
        for table in (loaded[split].data, saved[split].data, pa.concat_tables(shards)):
            for column, expected in zip(("inputs", "targets"), task.batch(split, 0, count, seed=5), strict=True):
                values = table[column].combine_chunks().flatten().to_numpy()
                np.testing.assert_array_equal(values, expected.ravel(), strict=True)


def test_a_regenerated_folder_is_not_served_stale(task, tmp_path, datasets):
    for seed in (0, 1):
        generate(task, tmp_path / "data", Rows(5, 1, 1), seed, overwrite=True)
        for load in (datasets.load_dataset, datasets.load_from_disk):
            train = load(str(tmp_path / "data"))["train"].map(dict)
            assert train[0]["inputs"] == task.batch("train", seed=seed)[0][0].tolist()


def test_a_split_may_be_empty(task, cli, datasets):
    assert cli("generate", "mqar", "--out", "data", "--train", 0).code == 0
    assert cli("verify", "data").code == 0
    assert datasets.load_dataset("data").num_rows == {"validation": 7, "test": 50}
    assert datasets.load_from_disk("data").num_rows == {"train": 0, "validation": 7, "test": 50}
    assert Folder("data").take("train", np.arange(0))[0].shape == (0, 64)


def test_the_card_is_valid_and_its_command_makes_the_same_files(task, cli, contents):
    from huggingface_hub import DatasetCard

    Path("task.toml").write_text("[task]\nkv_pairs = 4\n[train]\nlr = 0.1\n")
    cli("generate", "MQAR", "--out", "first", "--seed", 3, "--config", "task.toml", "--set", "task.filler=random")
    assert (Folder("first").task.kv_pairs, Folder("first").task.filler, Folder("first").seed) == (4, "random", 3)
    card = DatasetCard.load("first/README.md")
    assert Folder("first").content_hash in card.data["configs"][0]["description"]
    cli(*card.text.split("```")[1].split()[1:])
    assert contents("data") == contents("first")


def test_bytes_do_not_depend_on_workers_batches_or_shards(task, made, tmp_path, monkeypatch, contents):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for workers in (1, 8):
        generate(task, tmp_path / str(workers), task.rows, workers=workers)
        assert contents(tmp_path / str(workers)) == contents(made)
    monkeypatch.setattr(stream, "BATCH_BYTES", 1)
    monkeypatch.setattr(manifest, "SHARD_BYTES", 10**6)
    arrays = [array for split, count in task.rows._asdict().items() for array in task.batch(split, 0, count)]
    expected = hashlib.sha256(b"".join(hashlib.sha256(array).digest() for array in arrays)).hexdigest()
    assert generate(task, tmp_path / "recut", task.rows).content_hash == Folder(made).content_hash == expected


def test_repeating_a_finished_command_touches_nothing(made, cli):
    before = stamps(made, "**/[!.]*")
    assert cli("generate", "mqar", "--out", made).code == 0
    assert stamps(made, "**/[!.]*") == before


def test_repeating_restores_damaged_files_and_keeps_an_edited_card(made, cli, contents):
    (made / "README.md").write_text((made / "README.md").read_text() + "My notes.\n")
    expected = contents(made)
    (made / "test/state.json").unlink()
    (made / "train/data-00000-of-00003.arrow").unlink()
    (made / "train/data-00001-of-00003.arrow").write_bytes(expected["train/data-00000-of-00003.arrow"])
    assert cli("generate", "mqar", "--out", made).code == 0
    assert contents(made) == expected


def test_overwrite_makes_the_same_dataset_anew(made, cli, contents, forge):
    expected = contents(made)
    forge(made)
    assert cli("generate", "mqar", "--out", made, "--overwrite").code == 0
    assert contents(made) == expected


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_resumes_after_a_full_disk(flags, made, cli, contents):
    Path("data").mkdir()
    Path(f"data/.data-00002-of-00003.arrow.{os.getpid()}.partial").symlink_to("/dev/full")
    failed = cli("generate", "mqar", "--out", "data", *flags)
    assert failed.code == 2
    assert "No space left" in failed.err
    kept = stamps("data")
    assert len(kept) == 2
    with pytest.raises(BadInput, match="unfinished"):
        Folder("data")
    assert cli("generate", "mqar", "--out", "data", *flags).code == 0
    assert kept.items() <= stamps("data").items()
    assert contents("data") == contents(made)


def test_resumes_after_sigkill(tmp_path, monkeypatch):
    task, rows, out = get_task("mqar/64"), Rows(200_000, 1, 1), tmp_path / "data"
    script = "from seqbench import cli; import seqbench.data.manifest as g; g.SHARD_BYTES = 2**20; cli.main()"
    flags = ["--out", out, "--train", "200000", "--validation", "1", "--test", "1", "--workers", "1"]
    with subprocess.Popen([sys.executable, "-c", script, "generate", "mqar/64", *flags]) as child:
        while child.poll() is None and len(stamps(out)) < 3:
            time.sleep(0.001)
        child.kill()
    assert child.returncode == KILLED
    survivors = stamps(out)
    assert {len(pa.ipc.open_stream(path).read_all()) for path in survivors} == {4096}
    monkeypatch.setattr(stream, "BATCH_BYTES", 2**20)
    generate(task, out, rows)
    assert len(survivors.items() - stamps(out).items()) <= 1  # The last one may not have been noted yet.
    assert not list(out.rglob("*.partial"))
    verify(out)


def test_any_interruption_of_an_overwrite_can_be_resumed(task, made, monkeypatch, contents, tmp_path):
    """Stop before the first rename or deletion, then before the second, and so on."""
    rows, left = Rows(41, 0, 1), 0
    generate(task, tmp_path / "clean", rows, seed=1)

    def counted(function):
        def call(*args, **options):
            nonlocal left
            if (left := left - 1) < 0:
                raise KeyboardInterrupt
            return function(*args, **options)

        return call

    monkeypatch.setattr(os, "fsync", lambda _: None)
    for steps in range(200):
        left = steps
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", counted(os.replace))
            patch.setattr(Path, "unlink", counted(Path.unlink))
            try:
                generate(task, made, rows, seed=1, overwrite=True)
                break
            except KeyboardInterrupt:
                pass
        generate(task, made, rows, seed=1, overwrite=True)
        assert contents(made) == contents(tmp_path / "clean")
        generate(task, made, task.rows, overwrite=True)
    assert 30 < steps < 199


@pytest.mark.parametrize("change", [["--seed", 1], ["--train", 5], ["--set", "task.kv_pairs=2"]])
def test_another_dataset_needs_overwrite_which_spares_the_users_files(change, made, cli, contents):
    (made / "train/notes.txt").write_text("mine")
    before = contents(made)
    refused = cli("generate", "mqar", "--out", made, *change)
    assert (refused.code, contents(made)) == (2, before)
    assert "--overwrite" in refused.err
    cli("generate", "mqar", "--out", made, *change, "--overwrite")
    cli("generate", "mqar", "--out", "fresh", *change)
    assert contents(made) == contents("fresh") | {"train/notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["README.md", "manifest.json", "train/state.json", "test/data-mine.arrow"])
def test_the_users_files_are_never_replaced(name, task, cli, contents):
    Path("data", name).parent.mkdir(parents=True)
    Path("data", name).write_text("{}")
    refused = cli("generate", "mqar", "--out", "data", "--overwrite")
    assert (refused.code, contents("data")) == (2, {name: b"{}"})
    assert Path(name).name in refused.err


def test_overwrite_stops_at_an_edited_card(made, cli, contents):
    (made / "README.md").write_text("My own words.")
    before = contents(made)
    assert cli("generate", "mqar", "--out", made, "--seed", 1, "--overwrite").code == 2
    assert contents(made) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("mqar --train 1000000000000000000", "TB of disk"),
        ("shift/1m --set task.shifts=1024", "GB of memory"),
        ("shift/1m --set task.shifts=1024 --set task.seq_len=4194304", "Arrow allows"),
        ("mqar --train 0 --validation 0 --test 0", "at least one row"),
        ("mqar --set train.lr=1", "unknown section"),
    ],
)
def test_what_cannot_work_is_refused_before_any_file_is_made(words, message, cli, monkeypatch):
    monkeypatch.setattr(limits, "machine_memory", lambda: 8 * 10**9)
    refused = cli("generate", *words.split(), "--out", "data")
    assert refused.code == 2
    assert message in refused.err
    assert not Path("data").exists()


def test_warns_when_splits_must_overlap(tmp_path):
    with pytest.warns(UserWarning, match="overlap"):
        generate(get_task("compression", seq_len=3), tmp_path, Rows(100, 1, 1))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_bounded_and_torch_is_not_loaded(tmp_path):
    """650 MB of 46 MB rows, with as many workers as a large machine would have."""
    script = """
import json, os, sys
from seqbench.cli import main
os.sched_getaffinity, os.fsync = lambda _: range(64), lambda _: None
for words in ("generate shift/1m --out big --train 12 --validation 1 --test 1 --workers 64",
              "generate mqar --out a --train 9", "download mqar --out b --from a", "verify b"):
    try:
        main(words.split())
    except SystemExit as stop:
        assert stop.code == 0
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(json.dumps([peak, sorted({"torch", "datasets"} & set(sys.modules))]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    for shard in tmp_path.glob("big/*/*.arrow"):
        shard.unlink()
    peak, loaded = json.loads(done.stdout.splitlines()[-1])
    assert peak < 550 * 10**6
    assert not loaded
