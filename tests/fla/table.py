"""The table in docs/fla.md, from running each of FLA's layers. `python -m tests.fla.table` rewrites it."""

import importlib
import pkgutil
from pathlib import Path

import torch

from seqbench import get_task
from seqbench.ess.reading import Undeclared, read_operators
from seqbench.fla.importing import importable
from seqbench.fla.layers import noting_paths
from seqbench.layers.decoding import find_stepper, numbers_in
from seqbench.layers.resolve import resolve
from seqbench.layers.subject import Subject
from seqbench_baselines.stepping import NoSteps

PAGE = Path(__file__).parents[2] / "docs" / "fla.md"
WIDTH, LENGTH = 32, 64


def every_layer():
    """By its name, what --model takes."""
    with importable():
        import fla.layers

        modules = [importlib.import_module(f"fla.layers.{m.name}") for m in pkgutil.iter_modules(fla.layers.__path__)]
    found = {name: f"fla.layers:{name}" for name in fla.layers.__all__}
    for module in modules:
        for name, value in vars(module).items():
            if name.endswith("Attention") and getattr(value, "__module__", "") == module.__name__:
                found.setdefault(name, f"{module.__name__}:{name}")
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def subject_of(model, **options):
    task, cpu = get_task("mqar", seq_len=LENGTH), torch.device("cpu")
    settings = {"model.width": WIDTH} | {f"model.{key}": value for key, value in options.items()}
    torch.manual_seed(0)
    return Subject(resolve(model, task, settings, 0, cpu), 0, task, cpu)


@torch.no_grad()
def how_it_runs(model):
    """The way, the TSS, the numbers that decoding carries, and why it does not run."""
    try:
        subject, paths = subject_of(model), []
        with noting_paths(paths):
            subject(x := subject.draw(2))
    except Exception as error:
        return None, None, None, repr(error)[:230]
    layer, ways = subject.module.eval(), {path.rpartition("-")[2] for path in paths}
    try:
        readings = read_operators(layer, x)
    except Undeclared:
        return "plain form, slow" if "plain" in ways else "its own torch code, slow", None, None, None
    operators = " and ".join(dict.fromkeys(type(op.head(0, 0)).__name__ for op, _ in readings))
    tss = sum(op.state_size(LENGTH - 1) * op.heads * channels // op.stride for op, channels in readings)
    try:
        return operators, tss, numbers_in(find_stepper(layer, x).state_at(x[:1], LENGTH)), None
    except NoSteps as e:
        return operators, tss, None, str(e)


if __name__ == "__main__":
    for name, model in every_layer().items():
        print(name, how_it_runs(model), flush=True)
