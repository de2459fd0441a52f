"""What a layer shows: the operators that it applies, declares or answers a probe with, and its state_size."""

import inspect
import logging
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqbench.core.user_code import signature
from seqbench.ess.running import in_float64
from seqbench.records.result import NO_OPERATOR
from seqbench_baselines.mixers.base import Mixer
from seqbench_baselines.operators.base import Operator, doubled, listening
from seqbench_baselines.operators.dense import Dense
from seqbench_baselines.outputs import output_of

_MAX_PROBED = 2**26  # Entries of T over all samples and channels.
_NUMBERS_AT_ONCE = 2**19


class Unreadable(Exception):
    """The layer's operator cannot be had, or cannot be trusted. The message says why."""


class Undeclared(Unreadable):
    """The layer shows no operator at all."""


class FirstSamples(Dense):
    """T for the first samples of a batch that was too large to probe whole."""


class Reading(NamedTuple):
    operator: Operator
    channels: int
    """How many channels each of the operator's heads mixes."""


def close(found: Tensor, wanted: Tensor) -> bool:
    """Equal but for rounding, allowing for kernels that use TF32."""
    slack = 1e-2 if found.is_cuda else 1e-3
    return found.shape == wanted.shape and bool((found - wanted).norm() <= slack * wanted.norm() + 1e-12)


def has_method(layer: object, name: str, arguments: int) -> bool:
    """A submodule, or a helper with other arguments, only happens to share the name."""
    method = getattr(layer, name, None)
    if not inspect.ismethod(method):
        return False
    try:
        signature(method).bind(*range(arguments))
    except TypeError:
        return False
    return True


@torch.no_grad()
def read_operators(layer: Any, x: Tensor) -> list[Reading]:
    """The operators with which `layer` mixes x. Whatever it declares is checked against what it does."""
    try:
        return _read(layer, x)
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        raise Unreadable(f"reading its operator raised {error!r:.200}") from error


def _read(layer: Any, x: Tensor) -> list[Reading]:
    applied: list[tuple[Operator, Tensor]] = []
    with listening(lambda op, values: applied.append((op, values))):
        y = output_of(layer(x.clone()))
    declared = layer.operator(x) if has_method(layer, "operator", 1) else None
    if declared is not None and not isinstance(declared, Operator):
        raise Unreadable(f"operator(x) must return a seqbench operator, not a {type(declared).__name__}")
    if applied:
        # Mixer.forward applies what it declares, so only another forward needs comparing.
        own_forward = type(layer).forward is not Mixer.forward
        if declared and own_forward and not any(_same(declared, op, values) for op, values in applied):
            raise Unreadable("operator(x) differs from the operator that forward applies")
        if any(op.length > x.shape[1] for op, _ in applied) and _pads(layer, x, y):
            raise Undeclared("it applies its operator to padding that it then drops, which would dilute the average")
        return [Reading(op, values.shape[1] * values.shape[3] // op.heads) for op, values in applied]
    if declared is None and not has_method(layer, "mix", 2):
        raise Undeclared(NO_OPERATOR)
    if declared is None:
        return [probe(layer, *call) for call in _calls_of_mix(layer, x, y)]
    return [Reading(declared, channels // declared.heads) for channels in _checked_channels(layer, declared, x, y)]


def _pads(layer: Any, x: Tensor, y: Tensor) -> bool:
    """Whether its output ignores the values that its operators get past the length of x."""

    def spoil(_: Operator, values: Tensor) -> None:
        values[:, :, x.shape[1] :] += 1

    with suppress(RuntimeError), listening(spoil):
        return output_of(layer(x.clone())).equal(y)
    return False


def _same(first: Operator, second: Operator, values: Tensor) -> bool:
    with suppress(ValueError):
        noise = torch.randn_like(values)
        return close(first.apply(noise), second.apply(noise))
    return False


def _calls_of_mix(layer: Any, x: Tensor, y: Tensor) -> list[tuple[Tensor, int]]:
    """What forward gives `mix`: its x, and the channels of its values, which may be more than the layer's width."""
    real, calls = layer.mix, []

    def spoilt(*args: Any, **kwargs: Any) -> Any:
        return real(*args, **kwargs).flip(1) + 1

    def noted(*args: Any, **kwargs: Any) -> Any:
        calls.append(list(signature(real).bind(*args, **kwargs).arguments.values()))
        return real(*args, **kwargs)

    try:
        layer.mix = spoilt
        unmoved = close(output_of(layer(x.clone())), y)
        layer.mix = noted
        layer(x.clone())
    finally:
        del layer.mix
    if unmoved:  # A `mix` that forward does not go through says nothing about the layer.
        raise Unreadable("forward does not use mix(x, values)")
    for given, values, *_ in calls:
        if values.ndim != 3 or given.ndim != 3 or not values.shape[:2] == given.shape[:2] == x.shape[:2]:
            shapes = f"{list(given.shape)} and {list(values.shape)}"
            raise Unreadable(f"mix(x, values) must be given two of [batch, length, channels], not {shapes}")
    return [(given, values.shape[2]) for given, values, *_ in calls]


def _apply_to_channels(op: Operator, values: Tensor) -> Tensor:
    """`values` is [batch, length, channels], and its channels are split among the operator's heads."""
    heads = values.unflatten(-1, (op.heads, -1)).transpose(1, 2)
    return op.apply(heads).transpose(1, 2).flatten(2)


def _checked_channels(layer: Any, declared: Operator, x: Tensor, y: Tensor) -> list[int]:
    """For a layer that mixes with code of its own: the channels of each mixing, which `declared` must reproduce."""
    calls = _calls_of_mix(layer, x, y) if has_method(layer, "mix", 2) else []
    has_values_and_output = has_method(layer, "values", 1) and has_method(layer, "output", 2)
    width = layer.values(x)[0, :, 0].numel() if has_values_and_output else x.shape[-1]
    channels = [count for _, count in calls] or [width]
    if any(count % declared.heads for count in channels) or declared.length != x.shape[1]:
        raise Unreadable(
            f"operator(x) has {declared.heads} heads of length {declared.length}, and x is {list(x.shape)}"
        )
    for given, count in calls:
        noise = torch.randn(*x.shape[:2], count).to(given)
        if not close(_apply_to_channels(declared, noise), layer.mix(given, noise)):
            raise Unreadable("operator(x) does not reproduce mix(x, values)")
    if not calls and has_values_and_output:
        if not close(layer.output(declared.apply(layer.values(x)), x), y):
            raise Unreadable("output(operator(x).apply(values(x)), x) does not reproduce forward(x)")
    elif not calls and not close(_apply_to_channels(declared, x), y):
        raise Unreadable(
            "operator(x) applied to x does not reproduce forward(x). "
            "If forward does more than mix, put the mixing alone in a method mix(x, values)"
        )
    return channels


def probe(layer: Any, x: Tensor, width: int) -> Reading:
    """T from the answers of `layer.mix(x, values)` to impulses of `width` channels, in float64 if the layer can."""
    length = x.shape[1]
    try:
        precise: Any = in_float64(layer, x.device)
        precise.mix(doubled(x[:1]), doubled(x.new_ones(1, length, width)))
        mix, x = precise.mix, doubled(x)
    except (RuntimeError, TypeError):
        mix = layer.mix
    state_size = getattr(layer, "state_size", None)
    state_size = None if callable(state_size) else state_size  # A method gives the whole layer's, not a channel's.
    if state_size is not None and not isinstance(state_size, int):
        raise Unreadable(f"state_size must be a whole number, not a {type(state_size).__name__}")
    u, v = torch.randn(2, len(x), length, width, dtype=x.dtype, device=x.device)
    if (shape := mix(x, u).shape) != u.shape:
        raise Unreadable(f"mix(x, values) must return the shape of values, {list(u.shape)}, not {list(shape)}")
    if not all(close(mix(x, scale * (u - 3 * v)), scale * (mix(x, u) - 3 * mix(x, v))) for scale in (0.1, 10)):
        raise Unreadable("mix(x, values) is not linear in its values")

    only_even = torch.arange(width, device=x.device) % 2 == 0
    some = torch.rand(width, device=x.device) < 0.5
    if all(close(mix(x, u * mask), mix(x, u) * mask) for mask in (only_even, some)):  # Channels stay apart.
        matrices = _responses(mix, x, width, 1).permute(0, 3, 2, 1)  # [samples, channels, i, j]
        shared = next(size for size in range(width, 0, -1) if width % size == 0 and _alike(matrices, size))
        matrix, stride = matrices[:, ::shared], 1
    else:
        matrix, stride = _responses(mix, x, width, width).flatten(2).mT[:, None], width  # [samples, 1, i·d, j·d]
    op = (Dense if len(matrix) == len(x) else FirstSamples)(_without_noise(matrix, stride), stride, state_size)
    if not close(_apply_to_channels(op, u[: op.batch]), mix(x, u)[: op.batch]):
        raise Unreadable(f"no {length}×{length} matrix reproduces mix(x, values): it may mix the rows of a batch")
    return Reading(op, width // op.heads)


def _responses(mix: Callable[[Tensor, Tensor], Tensor], x: Tensor, width: int, impulses: int) -> Tensor:
    """[samples, length · impulses, length, width]: at each step, one impulse on all channels or one on each."""
    length = x.shape[1]
    entries = length * impulses * length * width
    if entries > _MAX_PROBED:
        raise Unreadable(
            f"probing would need {entries:,} numbers, and the limit is {_MAX_PROBED:,}: declare operator(x)"
        )
    answers, at_once = [], max(1, _NUMBERS_AT_ONCE // (length * width))
    for sample in x[: max(1, _MAX_PROBED // 32 // entries)]:
        for chosen in torch.arange(length * impulses, device=x.device).split(at_once):
            values = torch.nn.functional.one_hot(chosen, length * impulses).to(x.dtype).view(-1, length, impulses)
            values = values.expand(-1, -1, width).contiguous()
            answers.append(mix(sample.expand(len(values), -1, -1).contiguous(), values))
    return torch.cat(answers).view(-1, length * impulses, length, width)


def _alike(matrices: Tensor, size: int) -> bool:
    groups = matrices.unflatten(1, (-1, size))
    return bool((groups - groups[:, :, :1]).abs().max() <= 100 * torch.finfo(matrices.dtype).eps * matrices.abs().max())


def _without_noise(matrix: Tensor, stride: int) -> Tensor:
    """Zero what rounding left above the diagonal. Anything larger stays there, to be refused as a leak."""
    steps = torch.arange(matrix.shape[-1], device=matrix.device) // stride
    return matrix.masked_fill((steps > steps[:, None]) & (matrix.abs() <= 1e-5 * matrix.abs().max()), 0)


@cache
def _warn(text: str) -> None:
    logging.getLogger("seqbench").warning("warning: %s", text)


def mixed_channels(layer: Any, x: Tensor) -> int:
    """Those of the values that go through `mix`, which may be more than the layer's width."""
    if hasattr(layer, "state_size") and has_method(layer, "mix", 2):
        with suppress(Unreadable):
            return sum(channels for _, channels in _calls_of_mix(layer, x, output_of(layer(x.clone()))))
    return x.shape[2]


def declared_size(layer: Any, channels: int, length: int) -> int | None:
    """Numbers in all: from a method `state_size`, as Zoology's and FLA's layers have, or from such an attribute.

    Beside `mix(x, values)`, an attribute counts for each of its `channels`.
    """
    try:
        if (size := getattr(layer, "state_size", None)) is None:
            return None
        if not callable(size):
            return operator.index(size) * (channels if has_method(layer, "mix", 2) else 1)
        names = list(signature(size).parameters)
        for name in names:
            if "len" in name or name in ("L", "T"):
                return int(size(**{name: length}))
        with suppress(TypeError):
            return int(size(sequence_length=length))
        return int(size(length) if has_method(layer, "state_size", 1) else size())
    except Exception as error:
        _warn(f"{type(layer).__name__}'s state_size is not used, as it gave no whole number: {error!r:.120}")
    return None
