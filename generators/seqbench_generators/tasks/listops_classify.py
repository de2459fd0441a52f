"""ListOps with one label a sequence, in the manner of Long Range Arena (Tay et al., 2021)."""

from typing import ClassVar

from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Preset, Presets, Rows
from seqbench_generators.tasks.listops import PAD, ListOps


class ListOpsClassify(ListOps):
    """Evaluate a whole nested list operation, at its last token."""

    name = "listops-classify"
    presets: ClassVar[Presets] = {
        "mini": Preset(ListOps.presets["mini"].params, Rows(20_000, 1024, 2048), "mini-small"),
        "paper": Preset(
            {"min_len": 500, "max_len": 2000, "max_depth": 10, "max_args": 10}, Rows(96_000, 2000, 2000), "lra-listops"
        ),
    }

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        super().fill(rngs, inputs, targets)
        targets[:, :-1][inputs[:, 1:] != PAD] = IGNORE
        alone = inputs[:, 1] == PAD  # A lone digit has no bracket, and is its own value.
        targets[alone, 0] = inputs[alone, 0]
