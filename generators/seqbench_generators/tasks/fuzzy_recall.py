"""Fuzzy in-context recall, from MAD (Poli et al., 2024)."""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, bits
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Presets, TokenTask, mad_presets


class FuzzyRecall(TokenTask):
    """Recall, where keys and values are runs of several tokens."""

    name = "fuzzy-recall"
    first_defaults = ("longest",)
    next_token = True
    presets: ClassVar[Presets] = mad_presets(
        {"seq_len": 48, "vocab_size": 12, "longest": 2}, {"seq_len": 128, "vocab_size": 16}
    )

    seq_len: int = Field(ge=4, le=MAX_LENGTH)
    vocab_size: int = Field(ge=4, le=2**12)
    longest: int = Field(default=3, ge=1, le=5)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.seq_len < (least := 4 * self.longest):
            raise ValueError(f"seq_len={self.seq_len} must hold two of the longest pairs: use seq_len={least}")
        return self

    @property
    def tokens(self) -> int:
        return self.vocab_size + 1

    @property
    def demand(self) -> int:
        """About the pairs in a row."""
        return self.seq_len // (self.longest + 1)

    @property
    def log_distinct_rows(self) -> float:
        """A lower bound, from the keys of a row whose pairs are all of the longest kind."""
        return (self.seq_len // (2 * self.longest) - 1) * self.longest * math.log(self.vocab_size // 2)

    def word(self, token: int) -> str:
        return "·" if token == self.vocab_size else str(token)

    def floor(self) -> float:
        return 1 / (self.vocab_size - self.vocab_size // 2)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size, 1, self.longest)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size, self.longest, self.longest)


@kernel
def _draw_pair(rng: Array, mapping: np.uint64, vocab: int, shortest: int, longest: int, pair: Array) -> None:
    """Write the key's number, the sizes of the key and of the pair, and then the pair's tokens.

    The value comes from a generator that the key and the row's `mapping` fix, so no table is needed.
    """
    keys, number, size = vocab // 2, 1, shortest + below(rng, longest - shortest + 1)
    for i in range(size):
        pair[3 + i] = below(rng, keys)
        number = number * keys + pair[3 + i]
    own = np.array([mapping, np.uint64(number)])
    pair[0], pair[1], pair[2] = number, size, size + 1 + below(own, longest)
    for i in range(size, pair[2]):
        pair[3 + i] = keys + below(own, vocab - keys)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, vocab: int, shortest: int, longest: int) -> None:
    length = inputs.shape[1]
    pairs = np.empty((length // 2 + 1, 3 + 2 * longest), np.int64)
    inputs[:], targets[:] = vocab, IGNORE
    for b in range(len(rngs)):
        rng = rngs[b]
        mapping = bits(rng)
        _draw_pair(rng, mapping, vocab, shortest, longest, pairs[0])  # The probe, which comes twice.
        count, used = 1, 2 * pairs[0, 2]
        for index in range(1, len(pairs)):
            _draw_pair(rng, mapping, vocab, shortest, longest, pairs[index])
            if used + pairs[index, 2] > length:
                break
            count, used = index + 1, used + pairs[index, 2]
        at, planted, seen = length - used, below(rng, count), {0}
        for place in range(count + 1):
            pair = pairs[0 if place in (planted, count) else place + (place < planted)]
            for i in range(pair[2]):
                inputs[b, at + i] = pair[3 + i]
                if i >= pair[1] and pair[0] in seen:
                    targets[b, at + i - 1] = pair[3 + i]
            at += pair[2]
            seen.add(pair[0])
