"""Shift: the atomic task that one long kernel per output solves."""

from typing import ClassVar, Self

from pydantic import Field, model_validator

from seqbench_generators.atomic import AtomicTask, atomic_presets, noise
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array
from seqbench_generators.task import Preset, Presets, Rows


class Shift(AtomicTask):
    """Delay the input by several fixed amounts."""

    name = "shift"
    first_defaults = ("shifts",)
    presets: ClassVar[Presets] = atomic_presets({"seq_len": 32}) | {
        "16k": Preset({"seq_len": 2**14}, Rows(2048, 256, 256), "long-shift"),
        "64k": Preset({"seq_len": 2**16}, Rows(512, 64, 64), "long-shift"),
        "256k": Preset({"seq_len": 2**18}, Rows(128, 16, 16), "long-shift"),
        "1m": Preset({"seq_len": 2**20}, Rows(32, 8, 8), "long-shift"),
    }

    shifts: int = Field(default=8, ge=1, le=1024)

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.shifts > self.seq_len:
            raise ValueError(f"shifts={self.shifts} must be at most seq_len: use shifts={self.seq_len}")
        return self

    @property
    def target_shape(self) -> tuple[int, int]:
        return self.seq_len, self.shifts

    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array) -> None:
    rows, length, shifts = targets.shape
    delays = [j * length // shifts for j in range(shifts)]
    for b in range(rows):
        x = noise(rngs[b], length)
        for i in range(length):
            inputs[b, i, 0] = x[i]
            for j, delay in enumerate(delays):
                if delay > i:
                    break
                targets[b, i, j] = x[i - delay]
