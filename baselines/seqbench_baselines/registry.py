"""Every baseline mixer, one line each. They are named, not imported, so that listing them loads no torch."""

from typing import NamedTuple


class Entry(NamedTuple):
    location: str
    """module:Class, within seqbench_baselines.mixers."""
    tss: str
    summary: str
    version: int = 1
    """Part of a run's id. Raise it when the mixer computes something else: its pinned loss curve will tell."""


MIXERS = {
    "attention": Entry("attention:SoftmaxAttention", "i", "Softmax attention with RoPE"),
    "local-attention": Entry("attention:LocalAttention", "min(i, window)", "Softmax attention within a window"),
    "dlr": Entry("dlr:DLR", "2N", "Diagonal linear RNN"),
    "dlr-prod": Entry("dlr:DLRProd", "N(N+1)", "DLR with the kernel Re(K)·Im(K)"),
    "dss": Entry("dlr:DSS", "2N", "Diagonal state space"),
    "la": Entry("gla:LA", "d/h", "Linear attention with RoPE"),
    "wla": Entry("gla:WLA", "d/h", "Linear attention with a learnt, fixed decay"),
    "gla": Entry("gla:GLA", "d/h", "Gated linear attention"),
    "s6": Entry("s6:S6", "n", "Mamba's selective state space"),
    "gla-s6": Entry("gla:GLAS6", "d/h", "GLA with S6's gate"),
    "mamba2": Entry("mamba2:Mamba2", "d/h", "Mamba-2's state space: one decay a head"),
    "deltanet": Entry("deltanet:DeltaNet", "d/h", "Linear attention with the delta rule"),
    "gated-deltanet": Entry("deltanet:GatedDeltaNet", "d/h", "The delta rule with Mamba-2's decay"),
    "conv": Entry("conv:Conv", "min(i, taps - 1)", "A learnt long kernel"),
    "gated-conv": Entry("conv:GatedConv", "min(i, taps - 1)", "A learnt long kernel between two gates"),
    "linear-elu": Entry("feature_maps:LinearELU", "d/h", "Linear attention with elu + 1"),
    "rfa": Entry("feature_maps:RFA", "2d/h", "Random Fourier features"),
    "performer": Entry("feature_maps:Performer", "2d/h", "Positive random features"),
    "cosformer": Entry("feature_maps:CosFormer", "2d/h", "ReLU features, reweighted by distance"),
    "transnormer": Entry("feature_maps:TransNormer", "d/h", "Linear attention with a norm for a denominator"),
    "lara": Entry("lara:LARA", "undefined", "Linear randomized attention; bidirectional tasks only"),
    "none": Entry("none:NoMixing", "0", "No mixing: the control"),
}
