import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import seqbench
from seqbench.core.errors import BadInput
from seqbench.runner.workers import pack
from seqbench.tasks.own import Described
from tests.gpu.published import spec_of
from tests.seqbench.conftest import TINY, sets

MAJORITY = """import pathlib
import numpy as np
import seqbench

pathlib.Path("executed").touch()

class Majority(seqbench.OwnTask):
    seq_len: int = 9
    vocab_size: int = 2

    def sample(self, rng):
        bits = rng.integers(2, size=self.seq_len)
        return bits, 2 * bits.cumsum() > np.arange(1, self.seq_len + 1)
"""


@pytest.fixture(autouse=True)
def _majority(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    monkeypatch.setattr(Described, "floor_rows", 256)
    (tmp_path / "votes.py").write_text(MAJORITY + f"FOLDER = {str(tmp_path)!r}")


class Double(seqbench.OwnTask):
    seq_len: int = 6
    fault: str = ""

    def sample(self, rng):
        size = rng.integers(3, 99) if self.fault == "ragged" else self.seq_len
        x = (np.random if self.fault == "global" else rng).normal(size=(size, 3))
        return {
            "flat": (x[:, 0], x[:, 0]),
            "nan": (x, x * np.nan),
            "one": x,
            "text": (["a"], x),
            "empty": (x[:0], x),
        }.get(self.fault, (x, 2 * x[-2:, :1]))


def test_a_field_that_is_listed_as_added_keeps_the_rows_at_its_default():
    def rows(kind, **params):
        return seqbench.get_task(kind, **params).batch("train", 0, 4)[0]

    later = type("Double", (Double,), {"__annotations__": {"gain": int}, "gain": 1, "added_fields": ("gain",)})
    assert np.array_equal(rows(later), rows(Double))
    assert not np.array_equal(rows(later, gain=2), rows(Double))


def test_a_class_that_type_made_counts_its_base_s_file(cli, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    hashes = set()
    for name, text in {"strict_votes": MAJORITY, "loose_votes": MAJORITY.replace(">", ">=")}.items():
        Path(f"{name}.py").write_text(text)
        importlib.invalidate_caches()
        base = importlib.import_module(name).Majority
        hashes |= {seqbench.get_task(kind).source_hash for kind in (base, type("Majority", (base,), {}))}
    assert len(hashes) == 4


def test_from_a_file_through_generate_and_eval(cli, tiny_eval):
    assert cli("generate", "votes.py:majority", "--out", "d", "--train", "24", "--set", "task.seq_len=11").code == 0
    assert "seq_len=11" in cli("verify", "d").out
    assert "target" in cli("show", "votes.py:Majority").out
    streamed = tiny_eval("gla", "votes.py:Majority", "task.seq_len=11", "train.eval_lengths=15")
    stored = tiny_eval("gla", None, out="stored", flags=["--data", "d"])
    assert streamed["metrics"] == stored["metrics"]
    assert streamed["metrics"]["floor"] == pytest.approx(0.58, abs=0.02)  # A tie counts as 0.
    assert streamed["lengths"]["15"]["accuracy"] > 0
    Path("votes.py").write_text(MAJORITY.replace(">", ">="))
    assert (
        tiny_eval("gla", "votes.py:Majority", "task.seq_len=11", "train.eval_lengths=15", out="b")["id"]
        != streamed["id"]
    )


def test_a_stored_task_runs_no_code_until_it_is_named(cli, tiny_eval, monkeypatch):
    assert cli("generate", "votes.py:Majority", "--out", "d", "--train", "4").code == 0
    tiny_eval("gla", "votes.py:Majority")
    Path("executed").unlink()
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    monkeypatch.setattr("seqbench.tasks.own._classes", {})  # As in a new process.
    assert cli("verify", "d").code == 0
    assert "set SEQBENCH_TASKS=FILE.py:Majority" in cli("ess", "run").err
    assert not Path("executed").exists()
    monkeypatch.setenv("SEQBENCH_TASKS", "votes.py:Majority")
    assert cli("verify", "d").code == 0
    assert Path("executed").exists()


def test_a_sweep_s_workers_find_it(cli):
    Path("grid.toml").write_text('models = "none"\ntasks = "votes.py:Majority"\ntask.seq_len = [5, 7]')
    code, out, err = cli("sweep", "grid.toml", "--out", "s", "--workers", "1", *sets(*TINY))
    assert (code, out.count("own-Majority/mini")) == (0, 2), err


def test_a_worker_is_not_sent_another_class_of_the_same_name(cli, monkeypatch, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/earlier_votes.py").write_text(MAJORITY)
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path / "elsewhere")
        earlier = seqbench.get_task(importlib.import_module("earlier_votes").Majority)
    later = seqbench.get_task("votes.py:Majority")
    assert pack(spec_of("none", earlier))
    assert pack(spec_of("none", later)) is None


def test_a_task_that_reads_a_file_beside_it_gives_the_rows_and_the_floor_of_that_file(tmp_path):
    source = MAJORITY.replace("2 * bits.cumsum()", "int(open(__file__ + '.txt').read()) * bits.cumsum()")
    found = []
    for folder, factor in (("a", 2), ("b", 0), ("a", 2), ("a", 0)):
        (path := tmp_path / folder / "beside.py").parent.mkdir(exist_ok=True)
        path.write_text(source)
        Path(f"{path}.txt").write_text(str(factor))
        task = seqbench.get_task(f"{path}:Majority")
        found.append((bool(task.batch("test", 0, 8)[1].any()), task.floor() == 1))
    assert found == [(True, False), (False, True), (True, False), (False, True)]


def test_real_numbers_from_python():
    task = seqbench.get_task(Double, seq_len=4)
    inputs, targets = task.batch("test", 3, 2)
    assert (inputs.shape, task.metric, task.floor() < 0.01) == ((2, 4, 3), "r2", True)
    np.testing.assert_array_equal(targets, 2 * inputs[:, -2:, :1])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(task)).batch("test", 4)[0], inputs[1:])
    assert seqbench.evaluate("none", task, {"train.steps": 80, "train.evaluations": 1, "task.seq_len": 3}).score > 0.9


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("ragged", "inputs must always be"),
        ("global", "two different rows from the same rng"),
        ("flat", "with a field vocab_size"),
        ("nan", "targets must be finite"),
        ("text", "two arrays of numbers"),
        ("empty", "a row has 1 to"),
        ("one", r"must return \(inputs, targets\)"),
    ],
)
def test_a_faulty_task_is_refused(fault, message):
    with pytest.raises(BadInput, match=message):
        seqbench.get_task(Double, fault=fault)


def test_a_token_past_the_vocabulary_is_refused(cli):
    assert "whole numbers in 0..0" in cli("show", "votes.py:Majority", "--set", "task.vocab_size=1").err


def test_a_huge_vocabulary_still_gets_a_floor_and_nothing_scored_is_refused(cli):
    assert "floor: accuracy 0.5" in cli("show", "votes.py:Majority", "--set", f"task.vocab_size={2**20}").out
    Path("votes.py").write_text(MAJORITY.replace("return bits,", "return bits, 0 * bits - 100  #"))
    assert "no scored target" in cli("show", "votes.py:Majority").err


class Memorized(seqbench.OwnTask):
    """Picks its rows from a table of random labels, so a score above chance can only come from having seen them."""

    table_rows: int = 300
    vocab_size: int = 10

    def sample(self, rng):
        return tuple(np.random.default_rng(rng.integers(self.table_rows)).integers(10, size=(2, 16)))


@pytest.mark.parametrize("table_rows", [300, 20_000])
def test_the_rows_of_a_table_are_counted_from_their_repeats(table_rows, monkeypatch):
    monkeypatch.setattr(Described, "floor_rows", 2048)
    task = seqbench.get_task(Memorized, table_rows=table_rows)
    assert np.exp(task.log_distinct_rows) == pytest.approx(table_rows, rel=0.25)


def test_a_task_that_picks_rows_from_a_table_warns_that_its_splits_overlap(recwarn):
    short = {"train.steps": 4, "train.evaluations": 1, "model.width": 8}
    seqbench.evaluate("none", Double, short)
    assert not [each for each in recwarn if "overlap" in str(each.message)]
    with pytest.warns(UserWarning, match="will overlap the validation and test rows.*seqbench import"):
        seqbench.evaluate("none", Memorized, short)
