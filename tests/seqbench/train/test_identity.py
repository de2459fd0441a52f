"""What makes a new run, what is measured again on a finished one, and what is only provenance."""

import importlib
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import seqbench
from seqbench.core import sources
from seqbench.core.errors import BadInput
from seqbench.core.settings import gather
from seqbench.layers.resolve import resolve
from seqbench.records import provenance
from seqbench.records.folder import write_spec
from seqbench.records.spec import ModelSpec
from seqbench.train.identity import require_same_run
from seqbench.train.learner import Learner
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS
from tests.seqbench.conftest import ONCE, TINY, repeatable, sets
from tests.seqbench.layers.test_sources import SCALED, write

SETTINGS = gather(None, [*TINY, ONCE])


def spec_of(model="gla", device="cpu", **train):
    settings = {f"train.{key}": value for key, value in train.items()}
    return resolve(model, seqbench.get_task("mqar"), settings, 0, torch.device(device))


@pytest.fixture
def importable(cli, monkeypatch):
    """The current folder is on the path, and what a test imports from it is forgotten afterwards."""
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in ("edited", "gains", "kit"):
        sys.modules.pop(name, None)


def forbid_training(monkeypatch):
    monkeypatch.setattr("seqbench.train.run.train", lambda *_, **__: pytest.fail("trained again"))


def test_an_id_never_changes():
    """If it did, every stored run would be trained again, and no submission would validate."""
    before = resolve("gla", seqbench.get_task("mqar"), {"model.conv_skip": False}, 0, torch.device("cpu"))
    assert (before.id, spec_of().id) == ("cf0383e25c50c297", "c7ba298d0aa6c6b7")


def test_the_id_has_the_declared_versions_and_the_device_but_no_measurement(monkeypatch):
    first = spec_of().id
    measured = {"ess_budget": 9, "ess_samples": 1, "ess_tolerances": 0.5, "eval_lengths": 96, "speed_lengths": 32}
    assert spec_of(**measured, eval_batch_size=3, tensorboard=True).id == first
    ids = [first, spec_of(lr=0.1).id, spec_of(device="cuda", precision="fp32").id]
    monkeypatch.setitem(MIXERS, "gla", MIXERS["gla"]._replace(version=2))
    ids.append(spec_of().id)
    monkeypatch.setattr("seqbench.layers.resolve.TRAINER_VERSION", 2)
    assert len({*ids, spec_of().id}) == 5


def test_a_cpu_s_result_is_not_a_gpu_s(tmp_path):
    write_spec(tmp_path, spec_of())
    with pytest.raises(BadInput, match="the device was cpu"):
        require_same_run(tmp_path, spec_of(device="cuda", precision="fp32"), torch.device("cpu"))


@pytest.mark.parametrize("name", TASKS)
def test_a_task_can_gain_a_parameter(name):
    task = seqbench.get_task(name)

    class Later(type(task)):
        added: int = 3

    params = dict(iter(task))
    later = Later(**params)
    assert later.fingerprint == task.fingerprint != Later(**params, added=4).fingerprint
    for found, wanted in zip(later.batch("train", 0, 2), task.batch("train", 0, 2), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_a_backbone_can_gain_an_option():
    class Later(BackboneConfig):
        added: bool = False

    class LaterModel(ModelSpec):
        backbone: Later

    spec = spec_of()

    def with_option(**option):
        model = LaterModel(**dict(spec.model) | {"backbone": Later(**dict(spec.model.backbone), **option)})
        return spec.model_copy(update={"model": model}).id

    assert with_option() == spec.id != with_option(added=True)


def test_what_is_measured_later_is_what_would_have_been_measured_at_once(tiny_eval, layer_file, thorough, monkeypatch):
    methods = "def forward(self, x): return self.mix(x, x @ self.unsaved)\ndef mix(self, x, u): return u.cumsum(1)"
    model = layer_file(methods, "self.unsaved = torch.randn(width, width)")
    more = ["train.ess_budget=5", "train.ess_tolerances=0.1", "train.speed_lengths=8", "train.tensorboard=true"]
    at_once = tiny_eval(model, "cumsum", *more, "train.eval_lengths=16,40", out="at-once")
    first = tiny_eval(model, "cumsum", "train.ess_budget=0", "train.eval_lengths=16")
    assert first["memory"]["ess"] is None
    forbid_training(monkeypatch)
    later = tiny_eval(model, "cumsum", *more, "train.eval_lengths=40")
    assert repeatable(later) == repeatable(at_once) | {"curves": first["curves"]}
    assert [at["length"] for at in later["throughput"]["by_length"]] == [8]
    assert Path("run/tensorboard-events").is_dir()
    assert tiny_eval(model, "cumsum", "train.ess_budget=0") == later


def test_a_suite_is_measured_further_and_submitted_as_it_is_frozen(cli, tiny_suite, inline, monkeypatch):
    command = ["eval", "--model", "gla", "--suite", "tiny-v1", "--out", "s"]
    assert cli(*command).code == 0
    forbid_training(monkeypatch)
    code, out, err = cli(*command, *sets("train.eval_lengths=4,48", "train.speed_lengths=48", "train.ess_samples=2"))
    assert (code, out.count("at length 48"), out.count("at length 4,")) == (0, 2, 1), err  # 4 is too short to copy in.
    results = [json.loads(path.read_text()) for path in Path("s").rglob("result.json")]
    assert [result["memory"]["layers"][0]["samples"] for result in results] == [2] * 10
    assert sum(bool(result["throughput"] and result["throughput"]["by_length"]) for result in results) == 2
    submit = ["leaderboard", "submit", "s", "--name", "gla", "--author", "a"]
    assert "without your train.ess_* settings" in cli(*submit).err
    assert (cli(*command).code, cli(*submit).code) == (0, 0)


def test_other_kernels_make_the_speed_out_of_date_and_nothing_else(cli, tiny_eval, monkeypatch):
    first = tiny_eval()
    assert "out of date" not in cli("report", "run").out
    monkeypatch.setitem(provenance.versions(), "kernels", "edited")
    assert "speed out of date" in cli("report", "run").out
    forbid_training(monkeypatch)
    again = tiny_eval()
    assert (repeatable(again), again["throughput"]["versions"]["kernels"]) == (repeatable(first), "edited")


def test_running_out_of_memory_keeps_the_checkpoint_and_is_tried_again(cli, tiny_eval, monkeypatch):
    wanted, step, taken = tiny_eval(out="calm"), Learner.train_step, []

    def failing(self, pieces, lr):
        taken.append(lr)
        if len(taken) == 3:
            raise MemoryError
        return step(self, pieces, lr)

    monkeypatch.setattr(Learner, "train_step", failing)
    assert "out-of-memory" in cli("eval", "--model", "gla", "--task", "mqar", "--out", "run", *sets(*TINY)).err
    assert repeatable(tiny_eval()) == repeatable(wanted)
    assert sum(lr > 0 for lr in taken) == 7


def test_a_measurement_that_failed_is_tried_again(tiny_eval, layer_file):
    methods = """
    def forward(self, x):
        if x.shape[1] == 40 and __import__("os").path.exists("trouble"): raise MemoryError
        return self.mix(x, x)
    def mix(self, x, values):
        if x.shape[1] > 9 and (values == 1).any() and __import__("os").path.exists("trouble"): raise MemoryError
        return values.cumsum(1)
    """
    Path("trouble").touch()
    first = tiny_eval(layer_file(methods), "cumsum", "train.eval_lengths=40")
    assert (first["lengths"]["40"], first["memory"]["ess"]) == (None, None)
    Path("trouble").unlink()
    again = tiny_eval(layer_file(methods), "cumsum", "train.eval_lengths=40")
    assert (again["lengths"]["40"]["mse"] > 0, again["memory"]["ess"]) == (True, pytest.approx(1))


@pytest.mark.parametrize("edit", [{"edited.py": SCALED.format("GAIN = 9")}, {"gains.py": "GAIN = 9"}])
def test_a_class_is_known_by_the_text_that_it_was_imported_from(importable, tiny_eval, edit):
    write({"edited.py": SCALED.format("from gains import GAIN"), "gains.py": "GAIN = 1"})
    kind = importlib.import_module("edited").Mine
    before = seqbench.evaluate(kind, "cumsum", SETTINGS)
    write(edit)
    assert seqbench.evaluate(kind, "cumsum", SETTINGS).id == before.id
    after = tiny_eval("edited.py:Mine", "cumsum", ONCE)
    assert (after["id"] == before.id, after["metrics"] == before.metrics) == (False, False)
    write({"edited.py": SCALED.format("from gains import GAIN"), "gains.py": "GAIN = 1"})
    assert tiny_eval("edited.py:Mine", "cumsum", ONCE, out="again")["id"] == before.id


def test_a_class_from_before_a_reload_is_not_the_new_one(importable):
    write({"edited.py": SCALED.format("GAIN = 1")})
    module = importlib.import_module("edited")
    old = module.Mine
    write({"edited.py": SCALED.format("GAIN = 20")})  # Python itself misses a quick edit that keeps the size.
    assert spec_of(importlib.reload(module).Mine).id == spec_of("edited.py:Mine").id != spec_of(old).id


def test_a_module_that_was_imported_before_seqbench_is_trusted_only_if_it_is_unchanged(cli):
    write({"same.py": SCALED.format("GAIN = 1"), "edited.py": SCALED.format("GAIN = 1")})
    script = """import same, edited, pathlib
pathlib.Path("edited.py").write_text(pathlib.Path("edited.py").read_text().replace("= 1", "= 2"))
from seqbench.layers.classes import loaded_hash, locate
print(*(loaded_hash([locate(m.Mine)]) == loaded_hash([locate(m.__file__ + ":Mine")]) for m in (same, edited)))"""
    env = {key: value for key, value in os.environ.items() if key != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=env)
    assert (done.stdout, "edited.py has changed" in done.stderr) == ("True False\n", True), done.stderr


def test_classes_that_one_function_made_differ_by_its_variables():
    def make(gain):
        class Mine(torch.nn.Module):
            def __init__(self, width):
                super().__init__()

            def forward(self, x):
                return gain * x

        return Mine

    assert spec_of(make(1)).id == spec_of(make(1)).id != spec_of(make(2)).id


def test_a_class_that_is_made_at_run_time_counts_what_it_was_made_from(importable, monkeypatch):
    script = """import sys, torch, seqbench, edited
from seqbench.layers.classes import loaded_hash, locate

def around(part):
    class Around(torch.nn.Module):
        def forward(self, x):
            return part(x)
    return Around

class Script(torch.nn.Module):
    def forward(self, x):
        print(x, file=LOG)
        return GAIN * x

LOG, GAIN = sys.__stderr__, int(sys.argv[1])
kinds = [Script, around(edited.Mine), type("Sub", (edited.Mine,), {}), around(lambda x: x), around(lambda x: -x)]
kinds += [type("Sub", (Script,), {"size": size}) for size in (1, 2)]
hashes = [loaded_hash([locate(kind)]) for kind in kinds]
print(*hashes)"""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    found = {}
    for gain in (2, 1):
        write({"script.py": script, "edited.py": SCALED.format(f"GAIN = {gain}")})
        monkeypatch.setattr(sys, "argv", ["script.py", str(gain)])
        sys.modules.pop("edited", None)
        found[gain] = runpy.run_path(str(Path("script.py").resolve()), run_name="__main__")["hashes"]
    assert subprocess.check_output([sys.executable, "script.py", "1"], text=True).split() == found[1]
    assert len({*found[1], *found[2][:3]}) == 10


def test_naming_a_file_leaves_the_user_s_imports_of_it_alone(importable):
    write({"edited.py": SCALED.format("from gains import GAIN"), "gains.py": "GAIN = 1"})
    modules = [importlib.import_module(name) for name in ("edited", "gains")]
    assert spec_of(modules[0].Mine).id == spec_of("edited.py:Mine").id == spec_of(modules[0].Mine).id
    assert [sys.modules[module.__name__] for module in modules] == modules


def test_source_that_an_entry_cannot_hold_is_refused(cli, importable, tiny_suite, inline):
    write({"mine/layer.py": SCALED.format("from gains import GAIN"), "gains.py": "GAIN = 1"})
    assert (
        cli("eval", "--model", "mine/layer.py:Mine", "--suite", "tiny-v1", "--only", "cumsum", "--out", "s").code == 0
    )
    code, _, err = cli("leaderboard", "submit", "s", "--name", "part", "--author", "a")
    assert (code, "files from another folder" in err) == (2, True)


def test_a_helper_counts_however_it_is_reached(cli):
    by_name = "GAIN = __import__('importlib').import_module('gains').GAIN"
    by_path = "import sys; sys.path.append('lib'); from factors import GAIN"
    write({"one/first.py": SCALED.format(by_name), "two/second.py": SCALED.format(by_path)})
    script = """from seqbench.core.user_code import find_class
for file in ("one/first.py", "two/second.py"):
    print(find_class(f"{file}:Mine", object)[2].libraries)"""
    found = []
    for gain in (1, 2):
        write(dict.fromkeys(("one/gains.py", "lib/factors.py"), f"GAIN = {gain}"))
        found.append(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines())
    assert [before != after for before, after in zip(*found, strict=True)] == [True, True]


def test_an_installed_library_counts_by_its_version_and_is_never_read(importable, cli, monkeypatch, tiny_suite, inline):
    def install(version, comment=""):
        about = "site-packages/kit-1.dist-info"
        write({f"{about}/METADATA": f"Name: kit\nVersion: {version}", f"{about}/top_level.txt": "kit"})
        write({"site-packages/kit/__init__.py": SCALED.format(f"GAIN = 1  # {comment}")})
        sys.modules.pop("kit", None)
        for function in (sources._distributions, sources._versions):
            function.cache_clear()
        monkeypatch.syspath_prepend(Path("site-packages").resolve())
        return spec_of("kit:Mine"), spec_of("front.py:Mine")

    write({"front.py": "from kit import Mine"})
    first, same, newer = install("1.0"), install("1.0", "another build"), install("1.1")
    assert [spec.versions for spec in first] == [{"trainer": "1", "kit": "1.0"}] * 2
    assert [spec.id for spec in first] == [spec.id for spec in same]
    assert len({spec.id for spec in (*first, *newer)}) == 4
    for model, code in (("kit:Mine", 2), ("front.py:Mine", 0)):
        assert cli("eval", "--model", model, "--suite", "tiny-v1", "--only", "cumsum", "--out", code).code == 0
        submitted = cli("leaderboard", "submit", code, "--name", "kit", "--author", "a")
        assert (submitted.code, "from kit import Mine" in submitted.err) == (code, code == 2), submitted.err


def test_loading_a_file_leaves_its_folder_as_it_was(cli, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    write({"layer.py": SCALED.format("from gains import GAIN"), "gains.py": "GAIN = 1"})
    write({f"__pycache__/gains.{sys.implementation.cache_tag}.pyc": "theirs"})
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert cli("check", "--model", "layer.py:Mine", "--task", "cumsum").code == 0
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
