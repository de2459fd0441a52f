"""Selective copying, from Mamba (Gu and Dao, 2023) and MAD (Poli et al., 2024)."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.facts import Facts, neighbour, of_sources
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, distinct
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB, Preset, Presets, Rows, TokenTask


class SelectiveCopy(TokenTask):
    """Repeat the tokens that were scattered among blanks, in order."""

    name = "selective-copy"
    first_defaults = ("placement",)
    presets: ClassVar[Presets] = {
        "mini": Preset({"seq_len": 32, "vocab_size": 16, "copy_tokens": 6}, recipe="mini-small"),
        "mad": Preset(
            {"seq_len": 256, "vocab_size": 16, "copy_tokens": 16, "placement": "mad"},
            Rows(12_800, 1280, 1280),
            "mad",
        ),
        "paper": Preset({"seq_len": 4096, "vocab_size": 16, "copy_tokens": 16}, Rows(100_000, 1280, 1280), "mamba"),
    }

    seq_len: int = Field(ge=4, le=MAX_LENGTH)
    vocab_size: int = Field(ge=3, le=MAX_VOCAB)
    copy_tokens: int = Field(ge=1)
    placement: Literal["uniform", "mad"] = "uniform"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if 2 * self.copy_tokens + 1 >= self.seq_len:
            raise ValueError(
                f"copy_tokens={self.copy_tokens} needs 2·copy_tokens + 1 < seq_len={self.seq_len}: "
                f"use copy_tokens={self.seq_len // 2 - 1} or seq_len={2 * self.copy_tokens + 2}"
            )
        return self

    @property
    def demand(self) -> int:
        return self.copy_tokens

    @property
    def log_distinct_rows(self) -> float:
        pinned = self.placement == "mad"  # Its last data token always stands just before the cue.
        places, free = self.seq_len - self.copy_tokens - 1 - pinned, self.copy_tokens - pinned
        layouts = math.lgamma(places + 1) - math.lgamma(free + 1) - math.lgamma(places - free + 1)
        return layouts + self.copy_tokens * math.log(self.vocab_size - 2)

    def word(self, token: int) -> str:
        return {self.vocab_size - 2: "·", self.vocab_size - 1: "→"}.get(token, str(token))

    def floor(self) -> float:
        return 1 / (self.vocab_size - 2)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        places = np.flatnonzero(inputs < self.vocab_size - 2)
        return of_sources(np.pad(places, (self.seq_len - len(places), 0)))

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str:
        return neighbour(inputs, targets, position, given)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        inputs.fill(self.vocab_size - 2)
        targets.fill(IGNORE)
        _fill(rngs, inputs, targets, self.vocab_size, self.copy_tokens, self.placement == "mad")


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, vocab: int, count: int, mad: bool) -> None:
    cue = inputs.shape[1] - count - 1
    taken, places = np.zeros(cue, np.bool_), np.empty(count, np.int64)
    for b in range(len(rngs)):
        rng = rngs[b]
        if mad:  # Every blank goes before a uniformly chosen data token.
            places[:] = 1
            for _ in range(cue - count):
                places[np.uint64(below(rng, count))] += 1
            places[0] -= 1
            for i in range(1, count):
                places[i] += places[i - 1]
        else:
            distinct(rng, 0, cue, taken, places)
            places.sort()
        for i in range(count):
            inputs[b, places[i]] = targets[b, cue + 1 + i] = below(rng, vocab - 2)
            taken[places[i]] = False
        inputs[b, cue] = vocab - 1
