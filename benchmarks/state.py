"""What measuring the state and ESS adds to a run, and decoding by context length."""

import tempfile
import time

import torch

import seqbench
from benchmarks.timing import run_parts, show
from benchmarks.work import use_one_thread

MINI = [
    ("gla", "mqar"),
    ("gla", "pathfinder"),
    *((name, "sort") for name in ("gla", "attention", "dlr", "s6", "gru", "mamba2")),
]
PAPER = [("gla", "mqar"), ("s6", "selective-copy"), ("dlr", "shift"), ("attention", "reverse"), ("gru", "listops")]
CONTEXTS = (64, 1024, 16_384)
UNTRAINED = {"train.steps": 0, "train.batch_size": 1, "train.validation_rows": 8, "train.test_rows": 1}


def gru(width):
    return torch.nn.GRU(width, width, batch_first=True)


def mamba2(width, layer_idx):
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Config, Mamba2Mixer

    sizes = {"num_heads": 4, "head_dim": width // 2, "state_size": 8, "n_groups": 1, "chunk_size": 16}
    return Mamba2Mixer(Mamba2Config(hidden_size=width, **sizes), layer_idx)


def model(name):
    return {"gru": gru, "mamba2": mamba2}.get(name, name)


def sizes(result):
    state, whole = result.memory.state, result.memory.model_state
    return [
        f"{'≥ ' if found.lower_bound else ''}{size:,}" for found, size in ((state, state.size), (whole, whole.numbers))
    ]


def mini_row(name, task):
    result = seqbench.evaluate(model(name), task, {"train.threads": 1}, device="cpu")
    state, total = result.seconds["state"], result.seconds["total"]
    return [name, task, *sizes(result), state, f"{state / (total - state):.1%}"]


def mini():
    header = ["Model", "Task", "Measured", "Whole model", "Seconds", "Adds"]
    show("Measuring the state of mini runs (target: 5%)", header, (mini_row(*run) for run in MINI))


def paper_row(name, label, budget=60):
    """On new weights. A run that is repeated with a budget adds only that measurement."""
    with tempfile.TemporaryDirectory() as out:

        def run(state_budget, ess_budget):
            settings = UNTRAINED | {"train.state_budget": state_budget, "train.ess_budget": ess_budget}
            return seqbench.evaluate(model(name), label, settings, device="cpu", out=out)

        with_state, started = run(budget, 0), time.perf_counter()
        layer = run(budget, budget).memory.layers[0]
        ess_seconds = time.perf_counter() - started
    heads, positions = ("all" if part == "all" else len(part) for part in (layer.heads, layer.positions))
    coverage = None if layer.ess is None else f"{layer.samples}, {heads}, {positions}"
    return [name, label, *sizes(with_state), with_state.seconds["state"], ess_seconds, layer.method, coverage]


def paper():
    header = ["Model", "Task", "Measured", "Whole model", "State, s", "ESS, s", "Method", "Samples, heads, positions"]
    show("At the published sizes, with budgets of 60 s", header, (paper_row(m, f"{task}/paper") for m, task in PAPER))


def decoding_row(name):
    settings = {"train.steps": 0, "train.speed_lengths": CONTEXTS, "train.threads": 1, "train.state_budget": 0}
    speeds = seqbench.evaluate(model(name), "cumsum", settings, device="cpu").throughput.by_length
    return [name, *(f"{at.decode_tokens_per_s:,.0f} ({at.decode_state_bytes / 1000:,.1f} kB)" for at in speeds)]


def decoding():
    show("Decoding: tokens/s and state", ["Model", *map(str, CONTEXTS)], map(decoding_row, ("attention", "gla", "gru")))


if __name__ == "__main__":
    use_one_thread()
    run_parts(decoding, mini, paper)
