"""What one pass over a long row shows of a layer's memory, beyond the window in which its state is measured."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqbench_baselines.operators.attention import Attention
from seqbench_baselines.operators.base import Operator, listening
from seqbench_baselines.operators.dense import Dense
from seqbench_baselines.outputs import output_of

_FLAT = ("sign", "round", "floor", "ceil")


class Signs(NamedTuple):
    length: int
    operators: list[tuple[Operator, int]]
    """Each operator that the layer applied, with the number of channels that it mixed. A dense one shows no state."""
    attends: bool
    """Whether it took a softmax over positions by its own code."""
    caches_all: bool
    """Whether it asked for attention that has no window. A mask cannot show that, as a window may outlast the row."""
    convolves: bool
    """Whether it took an FFT, or a convolution with a long kernel, by its own code."""
    detaches: bool
    """Whether its own code cut a path off from the gradient."""
    reach: int
    """How many steps back the last output has a gradient."""
    gaps: bool
    """Whether a step within that reach has none."""
    remembers: bool
    """Whether the last output changes with the earlier inputs, with a gradient or without."""
    outputs: int

    @property
    def reaches_the_start(self) -> bool:
        return self.reach >= 0.75 * (self.length - 1)

    @property
    def has_long_kernel(self) -> bool:
        """Whether it applied a convolution operator whose kernel is as long as the row."""
        plain = [op for op, _ in self.operators if op.order is None and not isinstance(op, Attention)]
        return any(op.state_size(op.length - 1) >= op.length - 1 for op in plain)

    def operator_numbers(self, length: int) -> int:
        """What its operators carry after so many steps. Attention keeps its keys as well as its values."""
        total = 0
        for op, channels in self.operators:
            steps = op.order or min(length, length if op.reach is None or op.reach >= op.length - 1 else op.reach)
            total += steps * (channels + (op.heads * op.k.shape[-1] if isinstance(op, Attention) else 0))
        return total


class _Watch(TorchFunctionMode):
    def __init__(self, length: int) -> None:
        self.length = length
        self.attends = self.unmasked = self.convolves = self.detaches = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, shapes = getattr(func, "__name__", ""), [arg.shape for arg in args if isinstance(arg, Tensor)]
        square = bool(shapes) and shapes[0].count(self.length) > 1
        self.attends |= "attention" in name or ("softmax" in name and square)
        if name == "scaled_dot_product_attention" and (kwargs or {}).get("is_causal") and shapes:
            self.unmasked |= shapes[0][-2] == self.length
        self.convolves |= "fft" in name or (name == "conv1d" and len(shapes) > 1 and shapes[1][-1] > self.length // 2)
        out = func(*args, **kwargs or {})
        # Forward gradients are off inside an autograd.Function, which brings its own backward pass.
        if (
            isinstance(out, Tensor)
            and torch._C._is_fwd_grad_enabled()
            and args
            and getattr(args[0], "requires_grad", False)
        ):
            self.detaches |= name in _FLAT or not (out.requires_grad or "new_" in name or "_like" in name)
        return out


def read_signs(layer: nn.Module, row: Tensor) -> Signs:
    """`row` is [1, length, width]."""
    x, applied, watch = row.clone().requires_grad_(), [], _Watch(row.shape[1])
    with listening(lambda op, values: applied.append((op, values.shape[1] * values.shape[3]))), watch:
        y = output_of(layer(x.clone()))
    if y.shape[:2] != x.shape[:2] or y.ndim != 3:
        raise ValueError(f"an input of shape {list(x.shape)} gave an output of shape {list(y.shape)}")
    last = y[0, -1]
    (grad,) = (
        torch.autograd.grad(last, x, torch.randn_like(last), materialize_grads=True) if y.requires_grad else [0 * x]
    )
    reached = grad[0].ne(0).any(-1).cpu().nonzero()
    with torch.no_grad():
        other = output_of(layer(torch.cat([torch.randn_like(row[:, :-1]), row[:, -1:]], 1)))[0, -1]
    attention = [op for op, _ in applied if isinstance(op, Attention)]
    reach = row.shape[1] - 1 - int(reached[0]) if len(reached) else -1
    return Signs(
        length=row.shape[1],
        operators=[(op, channels // op.stride) for op, channels in applied if not isinstance(op, Dense)],
        attends=watch.attends and not attention,
        caches_all=any(op.reach is None for op in attention) if attention else watch.unmasked,
        convolves=watch.convolves and not applied,
        detaches=watch.detaches and not applied,
        reach=reach,
        gaps=len(reached) <= reach,
        remembers=bool((other - last).norm() > 1e-4 * last.norm()),
        outputs=y.shape[2],
    )
