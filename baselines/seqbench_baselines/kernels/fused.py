"""A kernel in the place of a plain torch function, wherever it can serve.

A small step spends more time in calls like these than in its arithmetic, so they are kept short.
"""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec

import numba
import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from seqbench_baselines.backends import chosen

P = ParamSpec("P")
Gradients = Sequence[Any]

_ORDINARY = (Tensor, nn.Parameter)
_NO_COMPILER = bool(numba.config.DISABLE_JIT)


class Passes(NamedTuple):
    """Both take the plain function's tensors by position, any of which may be None, and its constants by keyword."""

    forward: Callable[..., Sequence[Any]]
    """Returns the output, and whatever else the backward pass needs."""
    backward: Callable[..., Gradients]
    """Takes the output's gradient before the tensors, and that rest after them. Returns each tensor's gradient.
    One may have extra leading axes, over which autograd sums."""

    def apply(self, plain: Callable[..., Tensor], *tensors: Any, **constants: Any) -> Tensor:
        """`plain` by the kernels, which must serve these tensors."""
        y: Tensor = _apply((plain, self, constants), *tensors)
        return y


def is_functional() -> bool:
    """Whether this is inside `vmap`, `jvp` or their kin, which forbid activation checkpointing."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether tensors may be more than their numbers: under torch.compile, tracing, `vmap`, `jvp` and their kin."""
    return (
        torch.compiler.is_compiling()
        or is_functional()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
    )


def serves(*tensors: Any) -> bool:
    """Whether the back end allows kernels, and they can read these tensors. Any may be None."""
    if chosen() not in ("auto", "fused") or is_transformed() or _NO_COMPILER:
        return False
    for x in tensors:
        if x is not None and not (type(x) in _ORDINARY and x.dtype is torch.float32 and x.is_cpu and x.data_ptr()):
            return False
    return True


def fused(passes: Passes, under_autocast: bool = True) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """The decorated function remains the definition, and serves where `passes` cannot."""

    def decorate(plain: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @wraps(plain)
        def function(*tensors: P.args, **constants: P.kwargs) -> Tensor:
            if serves(*tensors) and (under_autocast or not torch.is_autocast_enabled("cpu")):
                return _apply((plain, passes, constants), *tensors)
            return plain(*tensors, **constants)

        return function

    return decorate


def is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module's weights may be used without calling it: nobody has replaced it or given it a hook."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return type(module) is kind and not hooks


def require_channels(channels: int, **weights: Tensor | None) -> None:
    """A kernel reads zeros past the end of a short row, and leaves the gradient of a long one unwritten."""
    for name, x in weights.items():
        if x is not None and x.shape[-1] != channels:
            raise ValueError(f"the {name} is for {x.shape[-1]} channels, and the input has {channels}")


def like(x: Tensor) -> Tensor:
    """An empty tensor with x's shape and order of axes in memory, so that a split into heads is undone for free."""
    y = torch.empty_like(x)
    return y if y.stride()[-1] == 1 else x.new_empty(x.shape)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, Passes, dict[str, Any]], *tensors: Any) -> Any:
        ctx.call = _, passes, constants = call
        y, *rest = passes.forward(*tensors, **constants)
        ctx.save_for_backward(*tensors, *rest)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), (plain, passes, constants) = grads, ctx.call
        if torch.is_grad_enabled() or not _is_ordinary(dy):
            return None, *_plain_gradients(partial(plain, **constants), ctx.saved_tensors, ctx.needs_input_grad[1:], dy)
        return None, *passes.backward(dy, *ctx.saved_tensors, **constants)


# Function.apply only adds what `vmap` needs, and takes time.
_apply: Callable[..., Tensor] = super(torch.autograd.Function, _Fused).apply


def _is_ordinary(dy: Tensor) -> bool:
    try:
        return type(dy) is Tensor and not is_transformed() and dy.data_ptr() != 0
    except RuntimeError:  # It stands for a batch of gradients, and has no memory of its own.
        return False


def _plain_gradients(
    plain: Callable[..., Tensor], saved: Sequence[Any], needed: Sequence[bool], dy: Tensor
) -> Gradients:
    """For a second derivative, or a batch of first ones."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each tensor gets a node of its own, or one that was made from another would count twice.
        tensors = [x.view_as(x) if need else x for x, need in zip(saved, needed, strict=False)]
        wanted = [x for x, need in zip(tensors, needed, strict=True) if need]
        found = iter(torch.autograd.grad(plain(*tensors), wanted, dy, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]
