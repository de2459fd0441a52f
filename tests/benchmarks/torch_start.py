"""GLA as a user's layer would start, for the fifth rule in docs/calibration.md."""

from seqbench_baselines.mixers.gla import GLA


def torch_start(width):
    layer = GLA(width)
    layer.to_output.reset_parameters()  # The baselines' starts as the transpose of the values' map.
    return layer
