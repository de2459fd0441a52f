"""Whether the optimizer sees all of a layer's weights, and a checkpoint holds all that shapes its output."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all
from seqbench.core.errors import CheckFailed
from seqbench.layers.leaks import ROUNDING
from seqbench.layers.marks import optimizer_marks
from seqbench.layers.weights import differing_values, held_values, note_as_built, repeatable, restore, snapshot
from seqbench_baselines.outputs import output_of

_MOST_NAMES = 4


def require_trained_and_saved(
    build: Callable[[], nn.Module], draw: Callable[[], Tensor], jolt: Callable[[nn.Module], None]
) -> None:
    """A run in small: build, take some steps, save, and load into a new layer, which must give the same outputs."""
    layers = []
    for _ in range(2):
        seed_all(0)
        layers.append(build())
        note_as_built(layers[-1], lambda layer: layer(draw()))
    layer, loaded = layers
    known = set(optimizer_marks(layer))
    seed_all(1)
    with torch.no_grad():
        layer.eval()(draw())
    jolt(layer.train())
    outputs = [output_of(layer(x.requires_grad_(x.is_floating_point()).clone())) for x in (draw(), draw())]
    graphs = [*map(_graph, outputs)]
    with suppress(RuntimeError):  # A reentrant checkpoint hides its weights from the graph.
        outputs[-1].sum().backward()
    _require_trained(layer, known, *graphs)
    restore(loaded, snapshot(layer))
    for training in (False, True):
        x, outputs = draw(), []
        for each in layers:
            with repeatable(each.train(training)), torch.no_grad():
                outputs.append(output_of(each(x.clone())))
        if (outputs[0] - outputs[1]).abs().max() > ROUNDING * outputs[0].abs().max():
            raise not_saved(layer, loaded)


def not_saved(trained: nn.Module, loaded: nn.Module) -> CheckFailed:
    names = differing_values(trained, loaded)
    cause = f"{_listed(names)} is not saved" if names else "it reads something that it does not hold"
    return CheckFailed(
        f"{cause}, so a resumed or loaded model would give other outputs: keep it in a buffer, as in "
        "self.register_buffer(NAME, tensor), and draw random numbers from torch's generator"
    )


def require_all_trained(model: nn.Module, known: set[nn.Parameter]) -> None:
    """During a run, as the check before it sees only the first steps."""
    _require_trained(model, known, set(), set())


def _graph(y: Tensor) -> set[Any]:
    """The steps of a backward pass from y."""
    seen: set[Any] = set()
    waiting = [y.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return seen


def _require_trained(layer: nn.Module, known: set[nn.Parameter], first: set[Any], second: set[Any]) -> None:
    """From the graphs of two calls. A plain tensor that each makes anew is no weight: test-time training has those."""
    held = {name: value for name, value in held_values(layer).items() if isinstance(value, Tensor)}
    leaves = {n.variable for n in second if hasattr(n, "variable") and (n in first or type(n.variable) is nn.Parameter)}
    reached = {value for value in held.values() if isinstance(value, nn.Parameter) and value.grad is not None}
    strays = (leaves | {p for p in layer.parameters() if p.requires_grad} | reached) - known
    # What was computed from a weight once and kept does not follow that weight, unless it is a view of it.
    strays |= {value for value in held.values() if value.grad_fn in first & second and value._base is None}
    if strays:
        names = [name for name, value in held.items() if value in strays]
        what = _listed(names) or f"a weight of shape {list(strays.pop().shape)} that the layer does not hold"
        raise CheckFailed(
            f"{what} would never be trained: make each weight in __init__, as an nn.Parameter or a module that is an "
            "attribute of the layer, or in an nn.ModuleList, nn.ModuleDict or nn.ParameterList"
        )


def _listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")
