"""The state size that a layer claims for itself."""

import inspect
import logging
import operator
from contextlib import suppress
from functools import cache
from typing import Any

from torch import Tensor

from seqbench.ess.reading import Unreadable, calls_of_mix, has_method
from seqbench_baselines.outputs import output_of


@cache
def _warn(text: str) -> None:
    logging.getLogger("seqbench").warning("warning: %s", text)


def mixed_channels(layer: Any, x: Tensor) -> int:
    """Those of the values that go through `mix`, which may be more than the layer's width."""
    if hasattr(layer, "state_size") and has_method(layer, "mix", 2):
        with suppress(Unreadable):
            return sum(channels for _, channels in calls_of_mix(layer, x, output_of(layer(x.clone()))))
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
        names = list(inspect.signature(size).parameters)
        for name in names:
            if "len" in name or name in ("L", "T"):
                return int(size(**{name: length}))
        with suppress(TypeError):
            return int(size(sequence_length=length))
        return int(size(length) if has_method(layer, "state_size", 1) else size())
    except Exception as error:
        _warn(f"{type(layer).__name__}'s state_size is not used, as it gave no whole number: {error!r:.120}")
    return None
