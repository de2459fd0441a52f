"""The state size that a layer claims for itself."""

import inspect
import operator
from contextlib import suppress
from typing import Any

from seqbench.ess.reading import has_method


def declared_size(layer: Any, width: int, length: int) -> int | None:
    """Numbers in all: from a method `state_size`, as Zoology's and FLA's layers have, or from such an attribute.

    Beside `mix(x, values)`, an attribute counts for each of `width` channels.
    """
    with suppress(Exception):  # A declaration that cannot be read is ignored.
        size = layer.state_size
        if not callable(size):
            return operator.index(size) * (width if has_method(layer, "mix", 2) else 1)
        names = list(inspect.signature(size).parameters)
        for name in names:
            if "len" in name or name in ("L", "T"):
                return int(size(**{name: length}))
        with suppress(TypeError):
            return int(size(sequence_length=length))
        return int(size(length) if has_method(layer, "state_size", 1) else size())
    return None
