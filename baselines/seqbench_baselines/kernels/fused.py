"""A kernel in the place of a plain torch function, wherever it can serve."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from seqbench_baselines.backends import chosen

P = ParamSpec("P")
_ORDINARY = (Tensor, nn.Parameter)
Gradients = Sequence[Tensor | None]


class Passes(NamedTuple):
    forward: Callable[..., Sequence[Tensor | None]]
    """From the arguments to the output, and whatever else the backward pass needs."""
    backward: Callable[..., Gradients]
    """From the output's gradient, the arguments and that rest, to the gradients of the leading arguments."""

    def apply(self, plain: Callable[..., Tensor], *arguments: object) -> Tensor:
        """`plain(*arguments)` by the kernels, which must serve them."""
        y: Tensor = _Fused.apply(plain, self, *arguments)
        return y


def is_transformed() -> bool:
    """Whether tensors may be more than their numbers: under torch.compile, tracing, `vmap`, `jvp` and their kin."""
    return (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()  # type: ignore[attr-defined]
    )


def serves(*arguments: object) -> bool:
    """Whether the back end allows kernels, and they can read these arguments."""
    return chosen() in ("auto", "fused") and _readable(arguments)


def _readable(arguments: Sequence[object]) -> bool:
    if is_transformed():
        return False
    for x in arguments:
        if isinstance(x, Tensor) and not (type(x) in _ORDINARY and x.is_cpu and x.dtype is torch.float32 and x.data_ptr()):
            return False
    return True


def fused(passes: Passes) -> Callable[[Callable[P, Tensor]], Callable[P, Tensor]]:
    """Decorate a function of positional arguments. It remains the definition, and serves where `passes` cannot."""

    def decorate(plain: Callable[P, Tensor]) -> Callable[P, Tensor]:
        @wraps(plain)
        def function(*arguments: P.args, **keywords: P.kwargs) -> Tensor:
            if keywords or not serves(*arguments):
                return plain(*arguments, **keywords)
            return passes.apply(plain, *arguments)

        return function

    return decorate


def like(x: Tensor) -> Tensor:
    """An empty tensor with x's shape and order of axes in memory, so that a split into heads is undone for free."""
    y = torch.empty_like(x)
    return y if y.stride(-1) == 1 else x.new_empty(x.shape)


def _unit_stride(x: Tensor) -> Tensor:
    return x if x.stride()[-1] == 1 or x.shape[-1] == 1 else x.contiguous()


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plain: Callable[..., Tensor], passes: Passes, *arguments: Any) -> Tensor | None:
        ctx.plain, ctx.passes, ctx.arguments = plain, passes, list(arguments)
        ctx.places, given = [i for i, x in enumerate(arguments) if isinstance(x, Tensor)], list(arguments)
        for i in ctx.places:
            ctx.arguments[i], given[i] = None, _unit_stride(given[i])
        y, *rest = passes.forward(*given)
        ctx.save_for_backward(*[arguments[i] for i in ctx.places], *rest)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (dy,), saved, arguments, needed = grads, ctx.saved_tensors, ctx.arguments.copy(), ctx.needs_input_grad[2:]
        plainly = torch.is_grad_enabled() or torch._C._functorch.is_legacy_batchedtensor(dy) or not _readable(grads)
        for i, x in zip(ctx.places, saved, strict=False):
            arguments[i] = x if plainly else _unit_stride(x)
        if plainly:
            return None, None, *_plain_gradients(ctx.plain, arguments, needed, dy)
        gradients = ctx.passes.backward(_unit_stride(dy), *arguments, *saved[len(ctx.places) :])
        return None, None, *[gradients[i] if need else None for i, need in enumerate(needed)]


def _plain_gradients(plain: Callable[..., Tensor], arguments: list[Any], needed: list[bool], dy: Tensor) -> Gradients:
    """For a second derivative, or a batch of first ones."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Each argument gets a node of its own, or one that was made from another would count twice.
        arguments = [x.view_as(x) if need else x for x, need in zip(arguments, needed, strict=True)]
        wanted = [x for x, need in zip(arguments, needed, strict=True) if need]
        found = iter(torch.autograd.grad(plain(*arguments), wanted, dy, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]
