import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import seqbench
from seqbench.layers.resolve import resolve
from seqbench.records.spec import TrainConfig
from seqbench.train.batches import make_batches, prefetched, training_rows
from seqbench.train.learner import Learner
from seqbench.train.optimizer import learning_rate, make_optimizer, take_step
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS
from tests.generators.pinned import pin_of
from tests.seqbench.conftest import ONCE, TINY, repeatable, sets, stopped_at_write

CPU = torch.device("cpu")
ONE_OF_EACH_RECIPE = {
    (preset.recipe, str(preset.settings), task.causal): f"{task.name}/{name}"
    for task in TASKS.values()
    for name, preset in task.presets.items()
}


def spec_of(model, label, **settings):
    return resolve(model, seqbench.get_task(label), {f"train.{k}": v for k, v in settings.items()}, 0, CPU)


@pytest.mark.parametrize(
    ("model", "task", "settings", "least"),
    [
        ("dlr", "shift", {"train.steps": 300, "task.seq_len": 16, "task.shifts": 2}, 0.98),
        (
            "attention",
            "mqar",
            {"train.steps": 250, "task.seq_len": 16, "task.kv_pairs": 4, "task.vocab_size": 64},
            0.95,
        ),
    ],
)
def test_a_model_learns(model, task, settings, least, device):
    result = seqbench.evaluate(model, task, settings | {"train.evaluations": 2}, device=device)
    assert result.score > least
    assert result.memory.diagnosis.startswith("solved")


@pytest.mark.parametrize("name", TASKS)
def test_every_task_trains(tiny_eval, name):
    result = tiny_eval("gla", name, ONCE, "train.steps=2")
    assert result["status"] == "ok"
    assert result["metrics"][TASKS[name].scoring.metric] <= 1
    assert result["metrics"]["floor"] == seqbench.get_task(name).floor()
    directions = [layer["direction"] for layer in result["memory"]["layers"]]
    assert directions == (["forward"] if TASKS[name].causal else ["forward", "backward"]) * 2


@pytest.mark.parametrize("name", MIXERS)
def test_every_mixer_trains_and_takes_every_recipe(tiny_eval, name):
    memory = tiny_eval(name, "pathfinder" if name == "lara" else "selective-copy", ONCE, "train.steps=1")["memory"]
    if name == "lara":
        assert (memory["ess"], memory["tss"]) == (None, None)
        assert "whole sequence" in memory["reason"]
        return
    assert memory["tss"] is None if name == "lstm" else 0 <= memory["ess"] <= memory["max_ess"] <= memory["tss"]
    for label in ONE_OF_EACH_RECIPE.values():
        assert spec_of(name, label).train.steps > 0


@pytest.mark.parametrize(
    ("model", "label", "changed"),
    [
        ("attention", "mips/paper", {"lr": 1e-4}),
        ("dss", "listops/paper", {"dt_min": 1e-4, "dt_max": 1e-2}),
        ("dss", "pathfinder/128", {"dt_min": 1e-4, "dt_max": 1e-2}),
        ("dss", "pathfinder/paper", {"dt_min": 1e-4, "dt_max": 1e-2, "lr": 5e-4}),
        ("dss", "pathfinder/512", {"dt_min": 1e-4, "dt_max": 1e-2, "lr": 5e-4}),
        ("dlr", "pathfinder/512", {}),
    ],
)
def test_a_corrected_recipe_has_the_same_rows_and_differs_only_where_its_authors_do(model, label, changed):
    first, second = (spec_of(model, name) for name in (label, f"{label}-v2"))
    before, after = (spec.model.params | spec.train.model_dump() for spec in (first, second))
    assert {key: value for key, value in after.items() if before[key] != value} == changed
    assert pin_of(first.task.load()) == pin_of(second.task.load()) is not None


def test_the_published_recipes():
    dlr, attention, listops = (
        spec_of("dlr", "reverse/paper"),
        spec_of("attention", "mips/paper"),
        spec_of("dlr", "listops/paper"),
    )
    wanted = {
        "backbone": "dlr",
        "layers": 1,
        "width": 128,
        "short_conv": 0,
        "state": 4096,
        "dt_min": 1e-5,
        "dt_max": 1e-5,
    }
    assert wanted.items() <= dlr.model.params.items()
    assert (dlr.train.lr, dlr.train.batch_size, dlr.train.steps, dlr.train.schedule, dlr.train.rows) == (
        1e-4,
        16,
        43_000,
        "constant",
        None,
    )
    assert (attention.train.lr, attention.train.batch_size, attention.model.params["heads"]) == (1e-3, 4, 4)
    assert (listops.train.steps, listops.train.rows, listops.train.lr) == (300_000, 96_000, 8e-4)
    wanted = {"layers": 12, "width": 64, "state": 2048, "kernel_length": 32_768, "bidirectional": True, "prenorm": True}
    assert wanted.items() <= spec_of("dlr", "pathfinder/512").model.params.items()


def test_the_result_has_what_scripts_rely_on(tiny_eval, thorough):
    result = tiny_eval(
        "gla,attention",
        "mqar",
        "model.gla.state=3",
        "train.ess_tolerances=1e-3,0.1",
        "train.eval_lengths=96",
        "train.speed_lengths=32",
    )
    memory, speed = result["memory"], result["throughput"]
    assert (result["format"], result["seed"], result["paths"]) == (2, 0, ["fused-scan", "sdpa"])
    assert set(result["task"]) == {"name", "preset", "version", "params", "fingerprint"}
    assert result["model"]["parameter_count"] == sum(t.numel() for t in load_file("run/model.safetensors").values())
    assert [layer["tss"] for layer in memory["layers"]] == [3, 32]
    assert (memory["tss"], memory["total_tss"], memory["short_conv_state"]) == (17.5, 8 * 35, 2 * 2 * 8)
    assert memory["total_ess"] == pytest.approx(8 * sum(layer["ess"] for layer in memory["layers"]))
    assert (memory["utilization"], memory["task_adjusted_ess"]) == pytest.approx(
        (memory["ess"] / 17.5, memory["ess"] / 8)
    )
    assert memory["tolerance_ess"] == memory["by_tolerance"]["0.001"] > memory["by_tolerance"]["0.1"]
    assert [(point["step"], point["ess"] > 0) for point in result["curves"]] == [
        (0, True),
        (2, True),
        (4, True),
        (6, True),
    ]
    assert 0 <= result["lengths"]["96"]["accuracy"] <= 1
    assert min(speed["train_tokens_per_s"], speed["eval_tokens_per_s"], speed["peak_memory_bytes"]) > 0
    assert [(at["length"], at["batch_size"]) for at in speed["by_length"]] == [(32, 8)]


def test_the_seed_decides_and_the_evaluation_batch_does_not(tiny_eval):
    first = tiny_eval("dlr", "shift", ONCE, out="a")
    assert repeatable(tiny_eval("dlr", "shift", ONCE, out="b")) == repeatable(first)
    assert tiny_eval("dlr", "shift", ONCE, out="c", flags=["--seed", 1])["metrics"] != first["metrics"]
    assert tiny_eval("dlr", "shift", ONCE, "train.eval_batch_size=7", out="d")["metrics"] == pytest.approx(
        first["metrics"], abs=1e-6
    )


def test_a_folder_gives_what_its_stream_gives(cli, tiny_eval):
    cli("generate", "shift", "--out", "data", "--train", 10, "--validation", 8, "--test", 8)
    stored = tiny_eval("dlr", None, flags=["--data", "data"])
    assert stored["metrics"] == tiny_eval("dlr", "shift", "train.rows=10", out="stream")["metrics"]
    assert "cannot be set" in cli("eval", "--model", "dlr", "--data", "data", "--set", "task.seq_len=8").err
    assert "has 8 test rows" in cli("eval", "--model", "dlr", "--data", "data", "--set", "train.test_rows=9").err
    shard = next(Path("data/test").glob("*.arrow"))
    shard.write_bytes(shard.read_bytes()[:-99] + b"x" * 99)
    assert cli("eval", "--model", "dlr", "--data", "data").code == 1


def test_the_checkpoint_is_picked_on_validation_and_test_is_scored_once(tiny_eval, monkeypatch):
    scores, seen = iter([0.9, 0.2, 0.7, 0.5, 0.123]), []

    def score(self, task, source, split, rows, size):
        seen.append((split, self.model.encoder.weight.sum().item()))
        return {"accuracy": next(scores)}

    monkeypatch.setattr(Learner, "score", score)
    result = tiny_eval()
    assert (result["best_step"], result["validation"], result["metrics"]["accuracy"]) == (4, 0.7, 0.123)
    assert [split for split, _ in seen] == ["validation"] * 4 + ["test"]
    assert result["checkpoint"] == {
        "step": 4,
        "chosen_on": "validation",
        "rule": "the highest accuracy, and the latest of equals",
        "among_steps": [2, 4, 6],
        "stopped_early": False,
    }
    assert seen[4][1] == seen[2][1] != seen[3][1]


def test_it_can_stop_at_a_validation_score(tiny_eval):
    result = tiny_eval("dlr", "shift", "train.stop_at=-99")
    assert ([point["step"] for point in result["curves"]], result["checkpoint"]["stopped_early"]) == ([0, 2], True)


def test_a_stop_at_any_write_resumes_to_the_same_result(tiny_eval, layer_file):
    methods = "def forward(self, x): return self.drop(self.norm(x.cumsum(1)))"
    model = layer_file(methods, "self.drop, self.norm = torch.nn.Dropout(0.3), torch.nn.LayerNorm(width)")
    settings = ["task.seq_len=8", "model.layers=1", "train.rows=9", "train.evaluations=2"]
    wanted = repeatable(tiny_eval(model, "cumsum", *settings, out="whole"))
    for stop in range(7):  # run.json, two checkpoints of two files each, the weights and the result
        with stopped_at_write(stop):
            tiny_eval(model, "cumsum", *settings, out=f"cut{stop}")
        assert repeatable(tiny_eval(model, "cumsum", *settings, out=f"cut{stop}")) == wanted
        assert {path.name for path in Path(f"cut{stop}").glob("[!.]*")} == {
            "run.json",
            "result.json",
            "model.safetensors",
        }


def test_a_finished_run_is_not_repeated_and_another_is_not_overwritten(cli, tiny_eval):
    first = tiny_eval()
    assert tiny_eval() == first  # The clocks too.
    Path("run/notes.txt").write_text("mine")
    code, _, err = cli("eval", "--model", "gla", "--task", "mqar", "--out", "run", *sets(*TINY, "train.steps=7"))
    assert (code, "train.steps was 6" in err) == (2, True)
    assert tiny_eval("gla", "mqar", "train.steps=7", flags=["--overwrite"])["train"]["steps"] == 7
    assert Path("run/notes.txt").read_text() == "mine"
    Path("run/run.json").unlink()
    assert "result.json exists" in cli("eval", "--model", "gla", "--task", "mqar", "--out", "run").err


@pytest.mark.parametrize(
    ("status", "trouble"), [("diverged", "x = x * torch.nan"), ("out-of-memory", "torch.empty(2**50)")]
)
def test_a_failure_is_recorded(cli, layer_file, status, trouble):
    model = layer_file(f"def forward(self, x):\n    if x.requires_grad and len(x) == 4: {trouble}\n    return x")
    assert cli("eval", "--model", model, "--task", "mqar", "--out", "run", *sets(*TINY)).code == 1
    result = json.loads(Path("run/result.json").read_text(), parse_constant=pytest.fail)
    assert (result["status"], result["metrics"]["accuracy"]) == (status, None)


def test_ess_past_its_budget_is_null_and_the_rest_is_kept(tiny_eval):
    result = tiny_eval("attention", "mqar", "train.ess_budget=1e-9")
    assert (result["status"], result["memory"]["ess"], result["memory"]["tss"]) == ("ok", None, 32)
    assert "budget" in result["memory"]["reason"]


def test_bf16_and_tensorboard(tiny_eval):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    result = tiny_eval("dlr,gla,s6,attention", "shift", "train.precision=BF16", "train.tensorboard=true")
    logged = EventAccumulator("run/tensorboard-events").Reload().Scalars("validation")
    assert [event.value for event in logged] == pytest.approx([point["validation"] for point in result["curves"]])


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["gla", "s6", "dlr", "attention"])
def test_a_compiled_run_on_cuda(tiny_eval, model):
    result = tiny_eval(model, "listops", "model.width=64", "train.compile=true", flags=["--device", "cuda"])
    assert (result["status"], result["hardware"]["device"], result["paths"][-1]) == ("ok", "cuda", "torch.compile")


def test_each_epoch_holds_every_row_once():
    spec = spec_of("gla", "mqar", rows=50, batch_size=15)
    epochs = np.concatenate([training_rows(spec, step) for step in range(10)]).reshape(3, 50)
    assert (np.sort(epochs) == np.arange(50)).all()
    assert len(np.unique(epochs, axis=0)) == 3
    assert list(prefetched(str, range(3))) == ["0", "1", "2"]


def test_pathfinder_weighs_its_classes_equally():
    task = seqbench.get_task("pathfinder")
    pieces = make_batches(task, *task.batch("train", 0, 9), pieces=2)
    totals = sum(np.bincount(piece.targets, piece.weights, 3) for piece in pieces)
    assert totals == pytest.approx([1 / 3] * 3)


def test_the_optimizer_is_adamw_without_decay_on_the_exempt():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Sequential(torch.nn.Linear(4, 4), seqbench.get_mixer("dlr", 4)) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    config, (decayed, *exempt) = (
        TrainConfig(steps=4, lr=0.1, weight_decay=0.5, schedule="cosine", warmup=0.5),
        theirs.parameters(),
    )
    optimizer, oracle = (
        make_optimizer(ours, config),
        torch.optim.AdamW([{"params": [decayed], "weight_decay": 0.5}, {"params": exempt, "weight_decay": 0}]),
    )
    for step, lr in enumerate([0.05, 0.1, 0.1, 0.05]):
        x = torch.randn(2, 5, 4)
        (ours(x).square().sum() + theirs(x).square().sum()).backward()
        take_step(ours, optimizer, learning_rate(config, step), clip=0)
        for group in oracle.param_groups:
            group["lr"] = lr
        oracle.step()
        oracle.zero_grad()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=0)
