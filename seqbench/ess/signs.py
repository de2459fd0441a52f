"""What one pass over a long row shows of a layer's memory, beyond the window in which its state is measured."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqbench.ess.running import gradient
from seqbench_baselines.operators.attention import Attention
from seqbench_baselines.operators.base import Operator, listening
from seqbench_baselines.operators.dense import Dense
from seqbench_baselines.outputs import output_of

_FLAT = ("sign", "round", "floor", "ceil")


class _Watch(TorchFunctionMode):
    """Notes which of torch's functions a layer calls."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.attends = self.unmasked = self.convolves = self.detaches = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        shapes = [arg.shape for arg in args if isinstance(arg, Tensor)]
        square = bool(shapes) and shapes[0].count(self.length) > 1
        self.attends |= "attention" in name or ("softmax" in name and square)
        if name == "scaled_dot_product_attention" and kwargs.get("is_causal") and shapes:
            self.unmasked |= shapes[0][-2] == self.length
        self.convolves |= "fft" in name or (name == "conv1d" and len(shapes) > 1 and shapes[1][-1] > self.length // 2)

        out = func(*args, **kwargs)
        had_gradient = args and getattr(args[0], "requires_grad", False)
        # Forward gradients are off inside an autograd.Function, which brings its own backward pass.
        if had_gradient and isinstance(out, Tensor) and torch._C._is_fwd_grad_enabled():
            self.detaches |= name in _FLAT or not (out.requires_grad or "new_" in name or "_like" in name)
        return out


class Signs:
    """Of a layer on one row, [1, length, width]."""

    def __init__(self, layer: nn.Module, row: Tensor) -> None:
        x, watch = row.clone().requires_grad_(), _Watch(row.shape[1])
        applied: list[tuple[Operator, int]] = []
        with listening(lambda op, values: applied.append((op, values.shape[1] * values.shape[3]))), watch:
            y = output_of(layer(x.clone()))
        if y.shape[:2] != x.shape[:2] or y.ndim != 3:
            raise ValueError(f"an input of shape {list(x.shape)} gave an output of shape {list(y.shape)}")
        _, self.length, self.outputs = y.shape

        attention = [op for op, _ in applied if isinstance(op, Attention)]
        self.operators = [(op, channels // op.stride) for op, channels in applied if not isinstance(op, Dense)]
        """Each operator that it applied, with the number of channels that it mixed. A dense one shows no state."""
        self.attends = watch.attends and not attention
        """Whether it took a softmax over positions by its own code."""
        self.caches_all = any(op.reach is None for op in attention) if attention else watch.unmasked
        """Whether it asked for attention with no window. A mask cannot show that, as a window may outlast the row."""
        self.caches_all |= any(op.grows for op, _ in applied)
        self.convolves = watch.convolves and not applied
        """Whether it took an FFT, or a convolution with a long kernel, by its own code."""
        self.detaches = watch.detaches and not applied
        """Whether its own code cut a path off from the gradient."""

        last = y[0, -1]
        reached = gradient(last, x, torch.randn_like(last))[0].ne(0).any(-1).cpu().nonzero()
        self.reach = self.length - 1 - int(reached[0]) if len(reached) else -1
        """How many steps back the last output has a gradient."""
        self.reaches_the_start = self.reach >= 0.75 * (self.length - 1)
        self.gaps = len(reached) <= self.reach
        """Whether a step within that reach has none."""
        with torch.no_grad():
            other = output_of(layer(torch.cat([torch.randn_like(row[:, :-1]), row[:, -1:]], 1)))[0, -1]
        self.remembers = bool((other - last).norm() > 1e-4 * last.norm())
        """Whether the last output changes with the earlier inputs, with a gradient or without."""

    @property
    def has_long_kernel(self) -> bool:
        """Whether it applied a convolution operator whose kernel is as long as the row."""
        plain = [op for op, _ in self.operators if op.order is None and not isinstance(op, Attention)]
        return any(op.state_size(op.length - 1) >= op.length - 1 for op in plain)

    def operator_numbers(self, length: int) -> int:
        """What its operators carry after so many steps. Attention keeps its keys as well as its values."""
        total = 0
        for op, channels in self.operators:
            reach = length if op.reach is None or op.reach >= op.length - 1 else op.reach
            keys = op.heads * op.k.shape[-1] if isinstance(op, Attention) else 0
            total += (op.order or min(length, reach)) * (channels + keys)
        return total
