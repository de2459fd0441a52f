"""Whether the optimizer sees all of a layer's weights, and a checkpoint holds all that shapes its output."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all
from seqbench.core.errors import CheckFailed
from seqbench.layers.leaks import ROUNDING
from seqbench.layers.marks import optimizer_marks
from seqbench.layers.subject import Subject
from seqbench.layers.weights import differing_values, held_values, note_as_built, repeatable, restore, snapshot
from seqbench_baselines.outputs import output_of

_MOST_NAMES = 4
_WALKED_STEPS = 256
"""torch frees a graph that Python has walked by recursion, so that of a long loop would overflow the stack."""


def require_trained_and_saved(subject: Subject) -> None:
    """A run in small: build, take some steps, save, and load into a new layer, which must give the same outputs."""
    for index in subject.layers:
        layer, loaded = _new_layer(subject, index), _new_layer(subject, index)
        _take_steps(subject, layer)
        restore(loaded, snapshot(layer))
        for training in (False, True):
            x = subject.draw(2)
            wanted, found = _output(layer.train(training), x), _output(loaded.train(training), x)
            if (wanted - found).abs().max() > ROUNDING * wanted.abs().max():
                raise not_saved(layer, loaded)


def _new_layer(subject: Subject, index: int) -> nn.Module:
    seed_all(0)
    layer = subject.build(index)
    note_as_built(layer, lambda module: module(subject.draw(2)))
    return layer


@torch.no_grad()
def _output(layer: nn.Module, x: Tensor) -> Tensor:
    with repeatable(layer):
        return output_of(layer(x.clone()))


def _take_steps(subject: Subject, layer: nn.Module) -> None:
    """Two calls' graphs show its weights. A plain tensor that each makes anew, as in test-time training, is none."""
    known = set(optimizer_marks(layer))
    seed_all(1)
    with torch.no_grad():
        layer.eval()(subject.draw(2))
    subject.jolt(layer.train())
    try:
        outputs = _outputs(subject, layer, min(subject.task.length, _WALKED_STEPS))
    except Exception:  # It may take only its task's length. Any other fault is raised again.
        outputs = _outputs(subject, layer, subject.task.length)
    first, second = map(_graph, outputs)
    with suppress(RuntimeError):  # A reentrant checkpoint hides its weights from the graph.
        outputs[-1].sum().backward()
    leaves = {n.variable for n in second if hasattr(n, "variable") and (n in first or type(n.variable) is nn.Parameter)}
    # What was computed from a weight once and kept does not follow that weight, unless it is a view of it.
    kept = {tensor for tensor in held_values(layer, Tensor).values() if tensor.grad_fn in first & second}
    kept -= {tensor for tensor in kept for weight in known if _share_memory(tensor, weight)}
    require_all_trained(layer, known, leaves | kept)


def _outputs(subject: Subject, layer: nn.Module, length: int) -> list[Tensor]:
    inputs = subject.draw(2, length), subject.draw(2, length)
    return [output_of(layer(x.requires_grad_(x.is_floating_point()).clone())) for x in inputs]


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.layout is b.layout is torch.strided and a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


def _graph(y: Tensor) -> set[Any]:
    """The steps of a backward pass from y."""
    seen: set[Any] = set()
    waiting = [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def require_all_trained(layer: nn.Module, known: set[nn.Parameter], used: Iterable[Tensor] = ()) -> None:
    """The optimizer has the `known` weights. A run asks too, as the check before it sees only the first steps."""
    held = held_values(layer, Tensor)
    reached = [value for value in held.values() if isinstance(value, nn.Parameter) and value.grad is not None]
    trainable = [p for p in layer.parameters() if p.requires_grad]
    if strays := {*used, *reached, *trainable} - known:
        names = [name for name, value in held.items() if value in strays]
        what = _listed(names) or f"a weight of shape {list(strays.pop().shape)} that the layer does not hold"
        raise CheckFailed(
            f"{what} would never be trained: make each weight in __init__, as an nn.Parameter or a module that is an "
            "attribute of the layer, or in an nn.ModuleList, nn.ModuleDict or nn.ParameterList"
        )


def not_saved(trained: nn.Module, loaded: nn.Module) -> CheckFailed:
    names = differing_values(trained, loaded)
    cause = f"{_listed(names)} is not saved" if names else "it reads something that it does not hold"
    return CheckFailed(
        f"{cause}, so a resumed or loaded model would give other outputs: keep it in a buffer, as in "
        "self.register_buffer(NAME, tensor), and draw random numbers from torch's generator"
    )


def _listed(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")
