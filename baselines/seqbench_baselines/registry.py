"""Every baseline mixer, one line each. They are named, not imported, so that listing them loads no torch."""

from collections.abc import Mapping
from typing import NamedTuple


class Entry(NamedTuple):
    location: str
    """module:Class, within seqbench_baselines.mixers."""
    tss: str
    summary: str
    version: int = 1
    """Part of a run's id. Raise it when the mixer computes something else: its pinned loss curve will tell."""
    earlier: Mapping[int, Mapping[str, object]] = {}
    """For each earlier version, the options that rebuild its forward pass."""


MIXERS = {
    "attention": Entry("attention:SoftmaxAttention", "i", "Softmax attention with RoPE"),
    "local-attention": Entry("attention:LocalAttention", "min(i, window)", "Softmax attention within a window"),
    "dlr": Entry("dlr:DLR", "2N", "Diagonal linear RNN"),
    "dlr-prod": Entry("dlr:DLRProd", "N(N+1)", "DLR with the kernel Re(K)·Im(K)"),
    "dss": Entry("dlr:DSS", "2N", "Diagonal state space"),
    "la": Entry("gla:LA", "d/h", "Linear attention with RoPE"),
    "wla": Entry("gla:WLA", "d/h", "Linear attention with a learnt, fixed decay"),
    "gla": Entry("gla:GLA", "d/h", "Gated linear attention as in the ESS paper: RoPE, no output gate"),
    "s6": Entry("s6:S6", "n", "Mamba's scan, without its block"),
    "gla-s6": Entry("gla:GLAS6", "d/h", "The ESS paper's deliberately broken ablation: GLA with S6's gate"),
    "mamba2": Entry("mamba2:Mamba2", "d/h", "Mamba-2's scan, without its block"),
    "deltanet": Entry("deltanet:DeltaNet", "d/h", "DeltaNet's scan, without its convolutions"),
    "gated-deltanet": Entry("deltanet:GatedDeltaNet", "d/h", "Gated DeltaNet's scan, without its block"),
    "conv": Entry("conv:Conv", "min(i, taps - 1)", "A learnt long kernel"),
    "gated-conv": Entry("conv:GatedConv", "min(i, taps - 1)", "A learnt long kernel between two gates"),
    "linear-elu": Entry("feature_maps:LinearELU", "d/h", "Linear attention with elu + 1"),
    "rfa": Entry("feature_maps:RFA", "2d/h", "Random Fourier features"),
    "performer": Entry("feature_maps:Performer", "2d/h", "Positive random features"),
    "cosformer": Entry("feature_maps:CosFormer", "2d/h", "ReLU features, reweighted by distance"),
    "transnormer": Entry("feature_maps:TransNormer", "d/h", "Linear attention with a norm for a denominator"),
    "lara": Entry("lara:LARA", "undefined", "Linear randomized attention; bidirectional tasks only"),
    "mamba-block": Entry("mamba_block:MambaBlock", "n", "Mamba, as published"),
    "mamba-no-conv": Entry("mamba_block:MambaNoConv", "n", "The ESS paper's Mamba: the block without its convolution"),
    "mamba2-block": Entry("mamba2_block:Mamba2Block", "d/4", "Mamba-2, as published"),
    "mamba3": Entry(
        "mamba3:Mamba3",
        "d/4",
        "Mamba-3: a trapezoid rule, and turns that the input sets",
        version=2,
        earlier={1: {"activation": "softplus"}},
    ),
    "gla-block": Entry("gla_block:GLABlock", "d/2h", "Gated linear attention, as published"),
    "gated-deltanet-block": Entry("gated_deltanet_block:GatedDeltaNetBlock", "d/h", "Gated DeltaNet, as published"),
    "kda": Entry("kda:KDA", "d/h", "Kimi Delta Attention: the delta rule with a decay for each key"),
    "deltaproduct": Entry("deltaproduct:DeltaProduct", "d/2h", "Gated DeltaProduct: two delta steps a token"),
    "rwkv7": Entry("rwkv7:RWKV7", "d/h", "RWKV-7's time mixing"),
    "mlstm": Entry("mlstm:MLSTM", "d/h", "xLSTM's matrix memory"),
    "retnet": Entry("retnet:RetNet", "d/h", "Multi-scale retention"),
    "based": Entry("based:Based", "(n+1)(n+2)/2", "Based's linear attention, with Taylor features"),
    "mingru": Entry("mingru:MinGRU", "1", "A GRU whose gate sees the input alone"),
    "lstm": Entry("lstm:LSTM", "undefined", "torch's LSTM"),
    "none": Entry("none:NoMixing", "0", "No mixing: the control"),
}
