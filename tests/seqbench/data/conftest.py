import hashlib
import json
from pathlib import Path

import pytest

from seqbench.data import manifest, pins, stream
from seqbench.data.generate import generate as generate_ladder
from seqbench.tasks import ladders
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Rows


def generate(task, out, rows, seed=0, **options):
    return generate_ladder(ladders.Ladder.of(task), Path(out), rows._asdict(), seed, **options)[Path(out)]


@pytest.fixture(autouse=True)
def _small(monkeypatch, tmp_path_factory):
    """Shards of 40 rows in batches of 16 for the `task` fixture, and only the pins and ladders that a test makes."""
    monkeypatch.setattr(stream, "BATCH_BYTES", 16 * 192)
    monkeypatch.setattr(manifest, "SHARD_BYTES", 40 * 192)
    monkeypatch.setattr(pins, "PATH", tmp_path_factory.mktemp("pins") / "pins.json")
    pins.PATH.write_text("{}")
    monkeypatch.setattr(ladders, "_FOLDER", pins.PATH.parent)


@pytest.fixture
def task(monkeypatch):
    """mqar/mini, held at 192 bytes a row and 100 + 7 + 50 rows whatever its real preset becomes."""
    kind = type(get_task("mqar"))
    params = {"seq_len": 64, "vocab_size": 256, "kv_pairs": 8}
    monkeypatch.setitem(kind.presets, "mini", type(kind.presets["mini"])(params, Rows(100, 7, 50)))
    return get_task("mqar")


@pytest.fixture
def made(task, tmp_path):
    """The folder of the official `task`, with 3 + 1 + 2 shards."""
    generate(task, tmp_path / "made", task.rows)
    return tmp_path / "made"


@pytest.fixture
def contents():
    def read(folder):
        files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".seqbench.lock")
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}

    return read


@pytest.fixture
def edit_manifest():
    def edit(folder, change):
        manifest = json.loads((folder / "manifest.json").read_text())
        change(manifest)
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return edit


@pytest.fixture
def forge(task, edit_manifest):
    """Change one training row of `made` in place, and give the manifest the shard's new SHA-256."""

    def change(folder, row=0):
        path = folder / "train/data-00000-of-00003.arrow"
        inputs = task.batch("train", row)[0].tobytes()
        path.write_bytes(path.read_bytes().replace(inputs, inputs[::-1]))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        edit_manifest(folder, lambda manifest: manifest["splits"]["train"]["shards"][0].update(sha256=digest))

    return change
