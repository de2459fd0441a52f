"""Which code a run is made of, and what a run survives."""

import json
import logging
from pathlib import Path

import pytest

from seqbench.core.sources import own_texts
from tests.seqbench.conftest import sets
from tests.seqbench.layers.conftest import SHORT

pytestmark = pytest.mark.usefixtures("brief")

SCALED = """import torch
{}

class Mine(torch.nn.Module):
    gain = GAIN

    def __init__(self, width):
        super().__init__()

    def forward(self, x):
        return self.gain * x.cumsum(1)
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_seqbench_beside_a_user_s_file_is_not_their_source(cli):
    write(
        {
            "layer.py": "import seqbench.tasks, helper",
            "helper.py": "",
            "seqbench/__init__.py": "",
            "seqbench/tasks.py": "",
        }
    )
    assert [file.name for file in own_texts(Path("layer.py").resolve())] == ["layer.py", "helper.py"]


def test_two_mixers_with_helpers_of_one_name_keep_their_own(tiny_eval):
    for folder, gain in (("v1", 0), ("v2", 5), ("alone", 5)):
        helper = "lonely" if folder == "alone" else "gains"
        write(
            {
                f"{folder}/layer.py": SCALED.format(f"from {helper} import GAIN"),
                f"{folder}/{helper}.py": f"GAIN = {gain}",
            }
        )
    first, second, alone = (tiny_eval(f"{v}/layer.py:Mine", "cumsum", out=v)["metrics"] for v in ("v1", "v2", "alone"))
    assert first != second == alone


def test_the_file_that_is_named_counts_though_it_only_passes_the_class_on(tiny_eval):
    write({"impl.py": SCALED.format("GAIN = 1"), "front.py": "from impl import Mine\nMine.gain = 0"})
    before = tiny_eval("front.py:Mine", "cumsum", out="a")
    write({"front.py": "from impl import Mine\nMine.gain = 50"})
    after = tiny_eval("front.py:Mine", "cumsum", out="b")
    assert (before["id"] == after["id"], before["metrics"] == after["metrics"]) == (False, False)


@pytest.mark.parametrize("package", ["kit.layer", "exported"])
def test_a_package_can_be_submitted_and_reproduced(cli, tiny_suite, inline, package):
    top = package.partition(".")[0]
    write({f"{top}/layer.py": SCALED.format("from .ops import GAIN"), f"{top}/ops.py": "GAIN = 0.1"})
    write({f"{top}/__init__.py": "" if "." in package else "from .layer import Mine"})
    assert cli("eval", "--model", f"{package}:Mine", "--suite", "tiny-v1", "--only", "cumsum", "--out", "r").code == 0
    assert cli("leaderboard", "submit", "r", "--name", "kit", "--author", "a").code == 0
    Path(top).rename("gone")
    code, out, err = cli("leaderboard", "reproduce", "kit", "--by", "b")
    assert (code, "agrees" in out) == (0, True), err


def test_each_class_of_a_hybrid_is_checked_whatever_its_name(cli, layer_file, thorough):
    leak, sound = (layer_file(f"def forward(self, x): return {y}", path=f"{y[-2]}.py") for y in ("x.flip(1)", "x + 20"))
    assert "sees the future" in cli("eval", "--model", f"{leak},{sound}", "--task", "cumsum", *sets(*SHORT)).err


def test_a_mixer_that_draws_from_numpy_is_repeatable(tiny_eval, layer_file):
    setup = "import numpy, random; self.gain = numpy.random.randn() + random.random()"
    model = layer_file("def forward(self, x): return self.gain * x", setup)
    assert tiny_eval(model, "cumsum", out="a")["metrics"] == tiny_eval(model, "cumsum", out="b")["metrics"]


@pytest.mark.parametrize("failure", ["MemoryError", "IndexError", "SystemExit"])
def test_a_length_that_the_model_cannot_take_costs_nothing_else(tiny_eval, layer_file, caplog, thorough, failure):
    model = layer_file(f"def forward(self, x):\n    if x.shape[1] > 99: raise {failure}\n    return x")
    with caplog.at_level(logging.WARNING):
        result = tiny_eval(model, "cumsum", "train.eval_lengths=8,100", "train.speed_lengths=8,100")
    assert (result["status"], result["lengths"]["100"], bool(result["lengths"]["8"])) == ("ok", None, True)
    assert [speed["length"] for speed in result["throughput"]["by_length"]] == [8]
    assert "no score at length 100" in caplog.text


def test_a_user_s_own_checkpoint_stays(tiny_eval):
    tiny_eval("none", "cumsum")
    Path("run/checkpoint-keep.safetensors").touch()
    tiny_eval("none", "cumsum", flags=["--overwrite"])
    assert Path("run/checkpoint-keep.safetensors").exists()


def test_awkward_constructors(cli, tiny_eval, layer_file):
    forward = "def forward(self, x): return x"
    model = layer_file(forward, signature="width, order: __import__('typing').Literal[1, 2] = 1")
    assert tiny_eval(model, "cumsum", "model.order=2")["model"]["params"]["order"] == 2
    assert "set model.Mine.layers" in cli("check", "--model", layer_file(forward, signature="width, layers")).err
    assert "lazy parameters" in cli("check", "--model", layer_file(forward, "self.f = torch.nn.LazyLinear(2)")).err


def test_an_option_is_submitted_as_it_was_understood(cli, tiny_suite, inline):
    flags = ["--suite", "tiny-v1", "--only", "cumsum", "--set", "model.Norm=off", "--out", "r"]
    assert cli("eval", "--model", "la", *flags).code == 0
    assert cli("leaderboard", "submit", "r", "--name", "la", "--author", "a").code == 0
    path = Path("leaderboard/submissions/tiny-v1/la/submission.json")
    submission = json.loads(path.read_text())
    assert submission["model"].pop("options") == {"norm": False}
    submission["model"]["options"] = {}
    path.write_text(json.dumps(submission))
    assert "options.0.norm is False, and the entry's command would give True" in cli("leaderboard", "validate").err


@pytest.mark.parametrize(
    ("methods", "setup"),
    [
        ("def forward(self, x): return self.mix(x)", "self.mix = torch.nn.Linear(width, width)"),
        ("def forward(self, x): return self.mix(x, x, x)\ndef mix(self, q, k, v): return q * k * v", "pass"),
        ("def forward(self, x): return self.mix(x, 2)[0]\ndef mix(self, x, n): return [x] * n", "pass"),
    ],
)
def test_a_name_that_only_looks_like_the_protocol_costs_the_ess_alone(tiny_eval, layer_file, thorough, methods, setup):
    result = tiny_eval(layer_file(methods, setup), "cumsum", "train.ess_budget=1")
    assert (result["status"], result["memory"]["ess"], bool(result["memory"]["reason"])) == ("ok", None, True)
