"""What several tasks' `facts` and `mistake` share."""

import numpy as np

from seqbench_generators.rng import Array

Facts = dict[str, Array]


def of_sources(sources: Array) -> Facts:
    """For targets that repeat the inputs at these positions."""
    return {"distance": np.arange(len(sources)) - sources, "written": sources}


def last_places(inputs: Array, places: range) -> Array:
    """For each step, the last of `places` at which its token stands."""
    tokens = inputs.tolist()
    last = {tokens[place]: place for place in places}
    return np.array([last.get(token, 0) for token in tokens])


def other_token(inputs: Array, given: int) -> str:
    return "another token of the row" if given in inputs else "a token not in the row"


def neighbour(inputs: Array, targets: Array, position: int, given: int) -> str:
    """For a task that repeats tokens in order."""
    return "the token before or after" if given in targets[position - 1 : position + 2] else other_token(inputs, given)
