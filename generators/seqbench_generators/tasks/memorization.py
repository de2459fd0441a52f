"""Memorization, from MAD (Poli et al., 2024)."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, shuffled
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB, Preset, Presets, Rows, TokenTask

_PARAMS = {"seq_len": 32, "vocab_size": 256}


class Memorization(TokenTask):
    """Give each key's value, which is the same in every row and never shown."""

    name = "memorization"
    presets: ClassVar[Presets] = {
        "mini": Preset(_PARAMS, Rows(256, 256, 1024), "mini-small", {"train.rows": 256, "train.steps": 300}),
        "paper": Preset(_PARAMS, Rows(256, 1280, 1280), "mad"),
    }

    seq_len: int = Field(ge=2, le=MAX_LENGTH, multiple_of=2)
    vocab_size: int = Field(ge=5, le=MAX_VOCAB)

    @property
    def _keys(self) -> int:
        return (self.vocab_size - 1) // 2

    @property
    def log_distinct_rows(self) -> float:
        return self.seq_len // 2 * math.log(self._keys)

    def word(self, token: int) -> str:
        return "?" if token == self.vocab_size - 1 else str(token)

    def floor(self) -> float:
        return 1 / self._keys

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        inputs.fill(self.vocab_size - 1)
        targets.fill(IGNORE)
        _draw_keys(rngs, inputs, self._keys)
        # The length has no part in the mapping, so that a model can be tested at another.
        identity, values = [self.name, self.version, self.vocab_size], self.vocab_size - 1 - self._keys
        found = shuffled(identity, inputs[:, ::2].ravel().astype(np.int64), values)
        targets[:, 1::2] = self._keys + found.reshape(-1, self.seq_len // 2)


@kernel
def _draw_keys(rngs: Array, inputs: Array, keys: int) -> None:
    for b in range(len(rngs)):
        for i in range(0, inputs.shape[1], 2):
            inputs[b, i] = below(rngs[b], keys)
