"""Fuzzy in-context recall with the vocabulary and the runs that MAD (Poli et al., 2024) has."""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, bits, distinct
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Presets, TokenTask, mad_presets

_PRESETS = mad_presets({"seq_len": 48, "vocab_size": 12, "longest": 2}, {"seq_len": 128, "vocab_size": 16})


class FuzzyRecallV2(TokenTask):
    """Recall, where keys and values are runs of several tokens."""

    name = "fuzzy-recall"
    version = 2
    next_token = True
    presets: ClassVar[Presets] = {**_PRESETS, "mad": _PRESETS["paper"]}

    seq_len: int = Field(ge=4, le=MAX_LENGTH)
    vocab_size: int = Field(ge=4, le=2**12)
    """With the pad, which is the last token."""
    longest: int = Field(default=3, ge=1, le=5)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.seq_len < (least := 6 * self.longest):
            raise ValueError(f"seq_len={self.seq_len} must hold three of the longest pairs: use seq_len={least}")
        if self._keys < self.longest:
            least = 2 * self.longest + 1
            raise ValueError(f"a key of longest={self.longest} different tokens needs vocab_size={least} or more")
        return self

    @property
    def _keys(self) -> int:
        return (self.vocab_size - 1) // 2

    @property
    def demand(self) -> int:
        """About the pairs in a row."""
        return self.seq_len // (self.longest + 1)

    @property
    def log_distinct_rows(self) -> float:
        """A lower bound, from the keys of a row whose pairs are all of the longest kind."""
        return (self.seq_len // (2 * self.longest) - 2) * math.log(math.perm(self._keys, self.longest))

    def word(self, token: int) -> str:
        return "·" if token == self.vocab_size - 1 else str(token)

    def floor(self) -> float:
        return 1 / (self.vocab_size - 1 - self._keys)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size - 1, 1, self.longest)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size - 1, self.longest, self.longest)


@kernel
def _draw_pair(rng: Array, mapping: np.uint64, taken: Array, shortest: int, longest: int, pair: Array) -> None:
    """Write the key's number, the sizes of the key and of the pair, and then the pair's tokens.

    The value comes from a generator that the key and the row's `mapping` fix, so no table is needed.
    """
    keys, number, size = len(taken) // 2, 1, shortest + below(rng, longest - shortest + 1)
    distinct(rng, 0, keys, taken, pair[3 : 3 + size])
    for i in range(size):
        number = number * keys + pair[3 + i]
    own = np.array([mapping, np.uint64(number)])
    pair[0], pair[1], pair[2] = number, size, size + 1 + below(own, longest)
    distinct(own, keys, len(taken), taken, pair[3 + size : 3 + pair[2]])
    for i in range(pair[2]):
        taken[pair[3 + i]] = False


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, pad: int, shortest: int, longest: int) -> None:
    length, taken = inputs.shape[1], np.zeros(pad, np.bool_)
    pairs, order = np.empty((length // 2 + 1, 3 + 2 * longest), np.int64), np.empty(length // 2 + 1, np.int64)
    inputs[:], targets[:] = pad, IGNORE
    for b in range(len(rngs)):
        rng = rngs[b]
        mapping = bits(rng)
        _draw_pair(rng, mapping, taken, shortest, longest, pairs[0])  # The probe, which also ends the row.
        room = length - pairs[0, 2] - 2 * longest
        due, planted, count, used = below(rng, room - 2 * longest + 1), False, 0, 0
        while used < room:
            order[count] = 0 if used >= due and not planted else count + 1
            if order[count]:
                _draw_pair(rng, mapping, taken, shortest, longest, pairs[count + 1])
            planted = planted or pairs[order[count], 0] == pairs[0, 0]
            count, used = count + 1, used + pairs[order[count], 2]
        order[count] = 0
        at, seen = length - used - pairs[0, 2], {0}
        for index in order[: count + 1]:
            pair = pairs[index]
            for i in range(pair[2]):
                inputs[b, at + i] = pair[3 + i]
                if i >= pair[1] and pair[0] in seen:
                    targets[b, at + i - 1] = pair[3 + i]
            at += pair[2]
            seen.add(pair[0])
