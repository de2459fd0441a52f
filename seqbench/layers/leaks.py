"""Whether a layer sees the future: change its inputs from a cut on, and watch its outputs before the cut.

Rounding moves those too, as in an FFT, so a move is held against the layer's own rounding. A leak too small for
float32 shows in float64, and one of any size shows in the gradient, where nothing is added to it.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqbench.core.errors import Leak
from seqbench.ess.running import in_float64
from seqbench.layers.weights import repeatable
from seqbench_baselines.operators.base import doubled, float64_device, full_precision
from seqbench_baselines.outputs import output_of

Draw = Callable[[int, int], Tensor]
"""Random inputs of so many rows and steps."""

ROUNDING = 3e-5
"""As a share of the largest output. In float32, an FFT's rounding reaches the past at about a hundredth of this."""

_COARSEST_ROUNDING = 0.05  # A few steps of bfloat16.
_MARGIN = 30
_LEAST_TOKENS, _TOKENS_AT_ONCE = 2**9, 2**12


class _Precision(NamedTuple):
    name: str
    least: float
    """A smaller move, as a share of the largest output, is always rounding."""
    nudge: float
    """A relative change that makes the layer round differently, and whose square is lost in that rounding."""


_SINGLE = _Precision("float32", ROUNDING, 1e-6)
_DOUBLE = _Precision("float64", 1e-13, 1e-7)
_MIXED = _Precision("bfloat16", _COARSEST_ROUNDING, 1e-6)


class _Rerounded(TorchFunctionMode):
    """Moves each float32 operand by about its rounding, and the `buffers`, which were made in float32.

    The rounding of a constant, such as a kernel's spectrum, is otherwise the same in every call and passes for a leak.
    """

    def __init__(self, buffers: Iterable[Tensor]) -> None:
        self.buffers, self.random = set(buffers), torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kept = int(func.__name__.endswith("_"))  # It may change its first operand in place.
        return func(*args[:kept], *map(self.moved, args[kept:]), **kwargs or {})

    def moved(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or not (value.is_floating_point() or value.is_complex()):
            return value
        if value.dtype in (torch.float64, torch.complex128) and value not in self.buffers:
            return value
        return value * (1 + 2e-7 * torch.randn(value.shape, generator=self.random)).to(value)


class _Trial:
    """The layer in one precision and mode."""

    def __init__(self, layer: nn.Module, precision: _Precision, training: bool, gradients: bool) -> None:
        self.layer, self.precision, self.training, self.gradients = layer, precision, training, gradients

    def __str__(self) -> str:
        mode, gradients = "training" if self.training else "evaluation", "on" if self.gradients else "off"
        return f"in {mode} mode, in {self.precision.name} with gradients {gradients}"

    def forward(self, x: Tensor, weights: dict[str, Tensor] | None = None, rerounded: bool = False) -> Tensor:
        self.layer.train(self.training)
        mixed = self.precision is _MIXED
        autocast = torch.autocast(x.device.type, torch.bfloat16) if mixed else full_precision(x.device)
        rounding = _Rerounded(self.layer.buffers()) if rerounded else nullcontext()
        with repeatable(self.layer), torch.set_grad_enabled(self.gradients), autocast, rounding:
            y = torch.func.functional_call(self.layer, weights, x.clone()) if weights else self.layer(x.clone())
        return output_of(y)

    def output(self, x: Tensor, weights: dict[str, Tensor] | None = None) -> Tensor:
        return self.forward(x.detach().requires_grad_(self.gradients and x.is_floating_point()), weights).detach()

    def leak(self, x: Tensor, changed: Tensor, past: Tensor) -> str | None:
        """`changed` is x in the `past`, which is a mask [rows, length]."""
        if self.precision is _DOUBLE:
            device = float64_device(x.device)
            x, changed, past = (doubled(t) if t.is_floating_point() else t.to(device) for t in (x, changed, past))
        y = self.output(x)
        change = (self.output(changed) - y).nan_to_num(0, 0, 0) * past[..., None]
        moved, scale = change.abs().amax(-1), _largest(y)
        size = self.steady_size(x, changed, moved) if self.precision is _MIXED else _largest(moved)
        if size > self.precision.least * scale and size > self.rounding(x, changed, past, change, scale):
            row, position = divmod(int(moved.argmax()), x.shape[1])
            cut = int(past[row].sum())
            return f"output {position} moves by {_largest(moved):.2g} when only the inputs from {cut} on change"
        if self.precision is _SINGLE and self.training and self.gradients and x.is_floating_point():
            return self.gradient_leak(x, past)
        return None

    def steady_size(self, x: Tensor, changed: Tensor, moved: Tensor) -> float:
        """A norm can blow bfloat16's rounding up to any size. So this is the move that most rows have, and keep when
        they share a batch with their changed copies, where a kernel that picks its way by the batch treats both alike.
        """
        first, second = self.output(torch.cat([x, changed])).chunk(2)
        return float(moved.minimum((first - second).nan_to_num(0, 0, 0).abs().amax(-1)).amax(1).median())

    def rounding(self, x: Tensor, changed: Tensor, past: Tensor, change: Tensor, scale: float) -> float:
        """The largest `change` that the layer's rounding can explain."""
        own = max(_largest(self.roughness(inputs, self.precision.nudge)) for inputs in (x, changed))
        # A layer that first cuts its inputs to a few bits feels no such nudge, so the future also gets a larger one.
        coarse = _largest(self.roughness(x, 1e-3 * ~past[..., None])[past]) if x.is_floating_point() else 0.0
        if self.precision is _DOUBLE:
            before, after = (self.forward(inputs, rerounded=True).detach() for inputs in (x, changed))
            coarse = max(coarse, _largest((after - before - change)[past]))
        return max(min(_MARGIN * own, _COARSEST_ROUNDING * scale), min(_MARGIN * coarse, ROUNDING * scale))

    def roughness(self, x: Tensor, nudge: float | Tensor) -> Tensor:
        """A second difference, in which all that is smooth cancels. Tokens cannot be nudged, so the weights are."""
        tensors = {"": x} if x.is_floating_point() else dict(self.layer.named_parameters())
        steps = {name: nudge * torch.randn_like(tensor) * tensor.detach() for name, tensor in tensors.items()}
        sides = [{name: tensors[name].detach() + sign * step for name, step in steps.items()} for sign in (1, -1)]
        above, below = (self.output(side.pop("", x), side) for side in sides)
        return above + below - 2 * self.output(x)

    def gradient_leak(self, x: Tensor, past: Tensor) -> str | None:
        """Look for a gradient from later inputs. Unlike rounding, it stays the same when the layer rounds otherwise."""
        x = x.detach().requires_grad_()
        y = self.forward(x)
        cotangent = torch.randn_like(y) * past[..., None]
        first = torch.autograd.grad(y, x, cotangent)[0][~past]
        if not _largest(first):
            return None
        y = self.forward(x, rerounded=True)
        again = torch.autograd.grad(y, x, 1.2345 * cotangent)[0][~past] / 1.2345
        if _largest(first) > 1000 * _largest(first - again):
            return f"earlier outputs have a gradient of {_largest(first):.2g} with respect to later inputs"
        return None


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max())


def _trials(layer: nn.Module, device: torch.device, mixed: bool) -> Iterator[_Trial]:
    """The layer in each precision and mode. The first trial is the one in which a model is scored."""
    forms = [(layer, _SINGLE), *([(layer, _MIXED)] if mixed else [])]
    with suppress(Exception):
        forms.append((in_float64(layer, device), _DOUBLE))
    for (form, precision), training, gradients in itertools.product(forms, (False, True), (False, True)):
        yield _Trial(form, precision, training, gradients)


def refuse_leak(
    layer: nn.Module, draw: Draw, length: int, tokens: int, mixed: bool = False, real: Tensor | None = None
) -> None:
    """Raise Leak with the evidence. Each trial takes a row for each of as many cuts as fit in `tokens`.

    With `mixed`, it is also tried under autocast. Every other row starts from the `real` inputs, as a leak may open
    only on those.
    """
    if length < 2:
        return
    random, device = torch.Generator().manual_seed(0), draw(0, length).device
    for index, trial in enumerate(_trials(layer, device, mixed)):
        cuts = 1 + torch.randperm(length - 1, generator=random)[: max(2, tokens // length)].sort().values
        cuts = cuts.repeat(max(1, _LEAST_TOKENS // (length * len(cuts))))  # Too few would misjudge the rounding.
        evidence = None
        with suppress(Exception) if index else nullcontext():  # A layer need not run in the other ways.
            for some in cuts.split(max(1, _TOKENS_AT_ONCE // length)):
                x, changed = draw(len(some), length), draw(len(some), length)
                if real is not None:
                    x[::2] = real[torch.randint(len(real), [len(x[::2])], generator=random)].to(x)
                past = (torch.arange(length) < some[:, None]).to(device)
                changed[past] = x[past]
                if evidence := trial.leak(x, changed, past):
                    break
        if evidence:
            raise Leak(f"it sees the future: at length {length}, {trial}, {evidence}")
