"""Pathfinder with one label a picture, in the manner of Long Range Arena (Tay et al., 2021)."""

from typing import ClassVar

import numpy as np

from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE, Accuracy
from seqbench_generators.task import Column, Preset, Presets, Rows, integers
from seqbench_generators.tasks.pathfinder import CONNECTED, Pathfinder

_SMALL, _LARGE = (Pathfinder.presets[preset].params for preset in ("mini", "128"))
_ROWS = Rows(160_000, 20_000, 20_000)


class PathfinderClassify(Pathfinder):
    """Tell whether the only two discs are the ends of one path."""

    name = "pathfinder-classify"
    scoring = Accuracy
    pooled = True
    distractor_discs = False
    presets: ClassVar[Presets] = {
        "mini": Preset(_SMALL, Rows(20_000, 128, 512), "mini-pathfinder"),
        "paper": Preset(_SMALL, _ROWS, "lra-pathfinder"),
        "128": Preset(_LARGE, _ROWS, "lra-path-x"),
    }

    @property
    def target_column(self) -> Column:
        return integers(self.size**2, IGNORE, 1)

    @property
    def outputs(self) -> int:
        return 2

    def floor(self) -> float:
        return 0.5

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        labels = np.zeros_like(inputs)
        super().fill(rngs, inputs, labels)
        targets.fill(IGNORE)
        targets[:, -1] = labels.max(1) == CONNECTED
