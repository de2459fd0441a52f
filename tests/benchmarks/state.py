"""What measuring the state adds to a run, and decoding by context length."""

import time

import torch

import seqbench
from seqbench.core.devices import keep_freed_memory
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.train.memory import ess_inputs
from seqbench.train.state import measure_states
from tests.benchmarks.timing import show

MINI = [
    ("gla", "mqar"),
    ("gla", "pathfinder"),
    *((name, "sort") for name in ("gla", "attention", "dlr", "s6", "gru", "mamba2")),
]
PAPER = [("gla", "mqar"), ("s6", "selective-copy"), ("dlr", "shift"), ("attention", "reverse"), ("gru", "listops")]
CONTEXTS = (64, 1024, 16_384)


def gru(width):
    return torch.nn.GRU(width, width, batch_first=True)


def mamba2(width, layer_idx):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"num_heads": 4, "head_dim": width // 2, "state_size": 8, "n_groups": 1, "chunk_size": 16}
    return Mamba2Mixer(Mamba2Config(hidden_size=width, **sizes), layer_idx)


def model(name):
    return {"gru": gru, "mamba2": mamba2}.get(name, name)


def sizes(state, whole):
    return [
        f"{'≥ ' if found.lower_bound else ''}{size:,}" for found, size in ((state, state.size), (whole, whole.numbers))
    ]


def mini(name, task):
    result = seqbench.evaluate(model(name), task, {"train.threads": 1}, device="cpu")
    state, total = result.seconds["state"], result.seconds["total"]
    return [name, task, *sizes(result.memory.state, result.memory.model_state), state, f"{state / (total - state):.1%}"]


def paper(name, task):
    """On new weights, with the budget that the whole run would have."""
    task = seqbench.get_task(f"{task}/paper")
    spec = resolve(model(name), task, {}, 0, torch.device("cpu"))
    built, started = build_model(spec.model, task), time.perf_counter()
    found = measure_states(spec, built, ess_inputs(spec, task, task.take, 2))
    return [name, task.label, spec.model.backbone.layers, *sizes(*found), time.perf_counter() - started]


def decoding(name):
    settings = {"train.steps": 0, "train.speed_lengths": CONTEXTS, "train.threads": 1, "train.state_budget": 0}
    speeds = seqbench.evaluate(model(name), "cumsum", settings, device="cpu").throughput.by_length
    return [name, *(f"{at.decode_tokens_per_s:,.0f} ({at.decode_state_bytes / 1000:,.1f} kB)" for at in speeds)]


if __name__ == "__main__":
    keep_freed_memory()
    torch.set_num_threads(1)
    show("Decoding: tokens/s and state", ["Model", *map(str, CONTEXTS)], map(decoding, ("attention", "gla", "gru")))
    show("Mini runs", ["Model", "Task", "Measured", "Whole model", "Seconds", "Adds"], (mini(*run) for run in MINI))
    show(
        "Published sizes", ["Model", "Task", "Layers", "Measured", "Whole model", "Seconds"], (paper(*r) for r in PAPER)
    )
