"""The table in docs/fla.md, from running each of FLA's layers. `python -m tests.fla.table` rewrites it."""

import importlib
import pkgutil
import re
from pathlib import Path

import torch

from seqbench import get_task
from seqbench.core.errors import CheckFailed
from seqbench.ess.reading import Undeclared, read_operators
from seqbench.fla.importing import importable
from seqbench.fla.layers import noting_paths
from seqbench.layers.decoding import find_stepper, numbers_in
from seqbench.layers.resolve import resolve
from seqbench.layers.subject import Subject
from seqbench.report.tables import Table
from seqbench_baselines.stepping import NoSteps

PAGE = Path(__file__).parents[2] / "docs" / "fla.md"
WIDTH, LENGTH = 32, 64
NEEDED = {"GatedSlotAttention2": {"num_slots": 64}, "NativeSparseAttention": {"num_heads": 16, "num_kv_heads": 1}}
"""These refuse small sizes on any device, and say so."""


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


def _why_not(error):
    """What it raised, in a few words."""
    if found := re.search(r"FLA's (\S+) (has no form|cannot take \w+)", said := str(error)):
        return f"{found[1]} has no answer" if "form" in found[2] else f"it needs {found[2].split()[-1]}"
    if re.search("flash.attn", said):
        return "it needs flash-attn"
    if re.search("requires a CUDA", said):
        return "it refuses a CPU itself"
    if isinstance(error, CheckFailed | TypeError) and re.search("shared_k|must give", said):
        return "it is half of a cross-attention"
    raise error


def how_it_runs(model):
    """The way, its operators' TSS, the numbers that decoding carries, and why it does not run."""
    try:
        subject = subject_of(model, **NEEDED.get(model.partition(":")[2], {}))
        with noting_paths(paths := []):
            subject(x := subject.draw(2))
    except Exception as error:
        return f"not at all: {_why_not(error)}", None, None
    subject.jolt(subject.module)  # An output map that starts at zero would hide the state.
    layer, is_plain = subject.module.eval(), any(path.endswith("plain") for path in paths)
    try:
        readings = read_operators(layer, x)
    except Undeclared:
        return "slowly, by its plain form" if is_plain else "slowly, by its own torch code", None, None
    way = f"on {type(readings[0].operator.head(0, 0)).__name__}" + ", with a slow loop" * is_plain
    sizes = [op.state_size(LENGTH - 1) * op.heads * channels // op.stride for op, channels in readings]
    try:
        return way, sum(sizes), numbers_in(find_stepper(layer, x).state_at(x[:1], LENGTH))
    except NoSteps:
        return way, sum(sizes), None


def table():
    rows = [[f"{name}", *how_it_runs(model)] for name, model in every_layer().items()]
    rows.sort(key=lambda row: ["on", "slowly,", "not"].index(row[1].split()[0]))
    return (
        Table(["Layer", "Without a GPU, it runs", "TSS in all", "State in decoding"], rows).markdown().replace("\\", "")
    )


def written():
    return re.search(r"^\| Layer \|.*?(?=\n\n|\n?\Z)", PAGE.read_text(), re.DOTALL | re.MULTILINE)[0]


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().replace(written(), table()))
