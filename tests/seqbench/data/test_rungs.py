import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from seqbench.data import pins
from seqbench.data.card import card
from seqbench.data.folder import Folder
from seqbench.data.manifest import read_manifest
from seqbench.tasks import ladders


@pytest.fixture(autouse=True)
def _one_small_ladder(task):
    pins.PATH.with_name("pairs.toml").write_text('task = "mqar"\nlevel = "kv_pairs"\nrungs = [2, 8]\nuntrained = [16]')
    pins.add_missing(["mqar/mini"])


def test_each_rung_is_a_dataset_with_the_rows_that_a_run_sees(cli):
    assert cli("generate", "--ladder", "pairs", "--out", "d", "--train", "9").code == 0
    for rung in ladders.load_ladder("pairs").rungs:
        folder = Folder(f"d/rung-{rung.level}")
        assert folder.rows == (9 * rung.trained, 7, 50)
        np.testing.assert_array_equal(folder.take("test", np.arange(50))[0], rung.task.batch("test", 0, 50)[0])
    assert cli("verify", "d").out.count("is sound") == 3
    assert "--data d/rung-2" in cli("eval", "--model", "gla", "--data", "d").err
    shutil.rmtree("d/rung-16")
    assert cli("verify", "d").code != 0


def test_a_copy_is_the_official_ladder(cli, contents):
    assert cli("download", "pairs", "--out", "built").code == 0
    assert cli("download", "--ladder", "pairs", "--from", Path("built").resolve(), "--out", "copy").code == 0
    assert contents("copy") == contents("built")


def test_rows_that_are_not_the_pinned_ones_are_left_unfinished(cli):
    assert cli("generate", "pairs", "--out", "earlier").code == 0
    stored = json.loads(pins.PATH.read_text())
    stored["pairs ladder, rung 0"]["content_hash"] = "0" * 64
    pins.PATH.write_text(json.dumps(stored))
    assert "pinned" in cli("verify", "earlier").err
    code, _, err = cli("download", "pairs", "--out", "d")
    assert (code, "rung-2 is left unfinished" in err, cli("verify", "d").code != 0) == (1, True, True)


def test_what_is_not_official_or_is_in_the_way_is_refused(cli, made):
    assert "no official dataset" in cli("download", "pairs", "--out", "d", "--set", "task.vocab_size=64").err
    assert "a folder of its own" in cli("generate", "pairs", "--out", made).err
    assert "no file rung-2/manifest.json" in cli("download", "pairs", "--out", "d", "--from", made).err
    assert not Path("d").exists()


def test_the_card_of_a_dataset_from_before_a_parameter_is_not_an_edit(made, edit_manifest):
    then = (made / "README.md").read_text().replace(', "gap": 0', "").replace(" --set task.gap=0", "")
    edit_manifest(made, lambda manifest: manifest["task"]["params"].pop("gap"))
    assert card(read_manifest(made)) == then
