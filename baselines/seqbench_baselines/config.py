"""The `model.*` keys that belong to the backbone. It sits apart from backbones.py so that it loads no torch."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class BackboneConfig(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    backbone: Literal["standard", "dlr"] = "standard"
    layers: int = Field(default=2, ge=1, le=256)
    width: int = Field(default=64, ge=1, le=2**15)
    bidirectional: bool = False
    short_conv: int = Field(default=0, ge=0, le=64)
    """Taps of the causal depthwise convolution before each mixer; 0 for none."""
    conv_skip: bool = False
    """Whether the mixer gets x + conv(x). A new run has it unless it says otherwise; a stored one may not."""
    mlp_ratio: int = Field(default=4, ge=0, le=64)
    """Standard backbone: the MLP's hidden size over the width; 0 for no MLP."""
    equal_parameters: bool = False
    """Standard backbone: `mlp_ratio` is for a mixer of attention's size, and the MLPs make up for any other."""
    tie_embeddings: bool = True
    """Whether the head shares the embedding's weights, where inputs and targets share a vocabulary."""
    glu: bool = False
    """DLR backbone: a GLU in place of the linear map."""
    prenorm: bool = False
    """DLR backbone: normalize before the mixer, not after the sum."""
