"""In-context recall, plain and among noise, from MAD (Poli et al., 2024)."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from seqbench_generators.facts import Facts, of_sources, other_token
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, uniform
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Presets, TokenTask, mad_presets


class Recall(TokenTask):
    """Give a key's value wherever that key has come before."""

    name = "recall"
    next_token = True
    presets: ClassVar[Presets] = mad_presets({"seq_len": 32, "vocab_size": 32}, {"seq_len": 128, "vocab_size": 16})

    seq_len: int = Field(ge=4, le=MAX_LENGTH, multiple_of=2)
    vocab_size: int = Field(ge=4, le=2**20)

    @property
    def demand(self) -> int:
        return min(self.vocab_size // 2, self.seq_len // 2 - 1)

    @property
    def log_distinct_rows(self) -> float:
        """A lower bound, from the keys and one value."""
        return self.seq_len // 2 * math.log(self.vocab_size // 2)

    def floor(self) -> float:
        return 1 / (self.vocab_size - self.vocab_size // 2)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        sources, seen = np.zeros((2, self.seq_len), np.int64)
        latest: dict[int, int] = {}
        for at, key in zip(range(0, self.seq_len, 2), inputs[::2].tolist(), strict=True):
            if key in latest:
                sources[at], seen[at] = latest[key] + 1, seen[latest[key]] + 1
            latest[key] = at
        return of_sources(sources) | {"seen": seen}

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str:
        return "another key's value" if given in inputs[1:position:2] else other_token(inputs[: position + 1], given)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size, 1, 0.0)


class NoisyRecall(Recall):
    """Recall, with some of the pairs replaced by tokens that mean nothing."""

    name = "noisy-recall"
    first_defaults = ("noise_tokens", "noise")

    noise_tokens: int = Field(default=16, ge=1, le=2**20)
    noise: float = Field(default=0.2, ge=0, lt=1)

    @property
    def tokens(self) -> int:
        return self.vocab_size + self.noise_tokens

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size, self.noise_tokens, self.noise)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, vocab: int, noise_tokens: int, noise: float) -> None:
    keys, pairs = vocab // 2, inputs.shape[1] // 2
    values, seen = np.zeros(keys, np.int64), np.empty(pairs, np.int64)  # A value of 0: not drawn yet.
    targets[:] = IGNORE
    for b in range(len(rngs)):
        rng, x, count = rngs[b], inputs[b], 0
        spared = below(rng, pairs - 1)  # One pair is never noise, and the last key is an old one: every row is scored.
        for pair in range(pairs):
            last = pair == pairs - 1
            if noise > 0 and pair != spared and not last and uniform(rng) < noise:
                x[2 * pair], x[2 * pair + 1] = vocab + below(rng, noise_tokens), vocab + below(rng, noise_tokens)
                continue
            key = seen[below(rng, count)] if last else below(rng, keys)
            if values[key]:
                targets[b, 2 * pair] = values[key]
            else:
                values[key], seen[count] = keys + below(rng, vocab - keys), key
                count += 1
            x[2 * pair], x[2 * pair + 1] = key, values[key]
        for i in range(count):
            values[seen[i]] = 0
