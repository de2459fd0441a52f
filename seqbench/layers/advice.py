"""Plain words for the usual ways in which a layer from elsewhere does not suit a small run."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from seqbench.core.devices import is_out_of_memory
from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.limits import machine_memory, size_text
from seqbench.ess.reading import declared_size
from seqbench.fla.importing import why_it_needs_a_gpu
from seqbench.layers.arguments import Builder, arguments_of
from seqbench.records.spec import Part

_GPU_WORDS = re.compile(r"cuda|\bgpus?\b|nvidia|triton|flash.attn|mamba_ssm|active drivers", re.IGNORECASE)
_STATE_WORDS = re.compile(r"state|head_?([kv]_)?(dim|size)|d_head", re.IGNORECASE)
_LARGE = 128  # Numbers of state a channel. The baselines have 16 to 32 in the mini presets, and DLR has this.
_SMALLER = "Its defaults may be meant for a large model: give smaller sizes with --set model.NAME=VALUE"


class NeedsGPU(BadInput):
    """A layer whose kernels run only on a GPU."""


@contextmanager
def saying_if_it_needs_a_gpu(name: str, has_one: bool) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ImportError, ValueError) as error:
        said = str(error).strip().partition("\n")[0] or traceback.extract_tb(error.__traceback__)[-1].line or ""
        if has_one or isinstance(error, BadInput) or not _GPU_WORDS.search(said.partition(" (/")[0]):
            raise
        reason = why_it_needs_a_gpu(error) or f"{type(error).__name__}: {said:.120}"
        raise NeedsGPU(
            f"{name} needs a GPU ({reason}).\n"
            "Run it with --device cuda on a machine that has one, or use a form of it in plain torch"
        ) from None


@contextmanager
def explaining_a_failed_build(part: Part, builder: Builder) -> Iterator[None]:
    """It also stops a layer whose weights outgrow the memory: a parameter is registered before it is filled."""
    name, sizes, room = part.name, [], machine_memory()

    def count(module: nn.Module, key: str, parameter: nn.Parameter) -> None:
        sizes.append(0 if nn.parameter.is_lazy(parameter) else parameter.nbytes)
        if 2 * sum(sizes) > room:  # It needs a gradient at least.
            raise MemoryError

    try:
        with (
            saying_if_it_needs_a_gpu(name, torch.cuda.is_available()),
            register_module_parameter_registration_hook(count),
        ):
            yield
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise Forbidden(f"{name}'s weights or state do not fit in {size_text(room)}. {_SMALLER}") from None
    except (AttributeError, TypeError) as error:
        if arguments_of(builder).first.name in ("config", "cfg", "args"):
            example = f"def build(width, layer_idx): return {name}(Config(hidden_size=width, ...), layer_idx)"
            raise BadInput(f"{name} takes a config, so name a function that builds it:\n  {example}") from None
        for key in part.options:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise BadInput(f"{name} passes model.{key} on to code that has no such option: {error}") from None
            if re.search(f"multiple values.*{key!r}", str(error)):
                raise BadInput(f"{name} has its own value for {key}, so model.{key} cannot be set") from None
        raise


def warn_if_giant(name: str, layer: nn.Module, options: dict[str, Any], width: int, length: int) -> None:
    """Guess from the declared state and the options' names, since a very large state is too slow to measure."""
    sizes = {key: value for module in layer.modules() for key, value in vars(module).items()} | options
    signs = [
        f"{key}={value:,}"
        for key, value in sizes.items()
        if type(value) is int and _STATE_WORDS.search(key) and key != "state_size" and value >= max(_LARGE, width + 1)
    ]
    if (declared := declared_size(layer, width, length) or 0) > max(_LARGE, 2 * length) * width:
        signs.insert(0, f"it declares {declared:,} numbers")
    if (weights := sum(p.numel() for p in layer.parameters())) > 64 * width**2 + 2**16 + 4 * length * width:
        signs.append(f"{weights:,} parameters")
    if signs:
        warnings.warn(
            f"{name} seems to have a very large state for width {width}: {', '.join(signs[:4])}. GLA has "
            f"{width**2 // 2:,} numbers of state there. {_SMALLER}",
            stacklevel=2,
        )
