"""Many layers return more than their output: a state, a cache, attention weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def output_of(returned: Any) -> Tensor:
    """The first item of a tuple, a list or one of transformers' outputs, and anything else as it is."""
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    y: Tensor = returned[0] if isinstance(returned, tuple | list) and returned else returned
    return y
