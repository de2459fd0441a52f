"""The surroundings in which mixers are compared: an encoder, a stack of blocks and a head."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.functional import causal_convolution, gelu, layer_norm
from seqbench_baselines.kernels.blocks import FEED_FORWARD, NORMED_CONVOLUTION
from seqbench_baselines.kernels.fused import fused, is_stock
from seqbench_baselines.mixers.attention import SoftmaxAttention
from seqbench_baselines.mixers.bidirectional import Bidirectional
from seqbench_baselines.outputs import output_of
from seqbench_baselines.stepping import Step

_ATTENTION_MATRICES, _SMALLEST_MLP = 4, 0.5

Mix = Callable[[Tensor], Tensor]
"""What takes the mixer's place during a step."""


class Interface(NamedTuple):
    """What goes into a model and what comes out."""

    tokens: int | None
    """The input vocabulary, or None for inputs of `channels` real numbers."""
    channels: int
    outputs: int
    bottleneck: bool = False
    pooled: bool = False
    padded: bool = False

    def lengths(self, inputs: Tensor) -> Tensor | None:
        """Each row's length without its padding, which is the last token, or steps whose last channel is 0."""
        if not self.padded:
            return None
        return (inputs != self.tokens - 1 if self.tokens else inputs[..., -1] != 0).sum(1).clamp(min=1)


def at(x: Tensor, scored: Tensor | None) -> Tensor:
    """The vectors of [batch, length, features] at the flat positions `scored`, or x if that is None."""
    return x if scored is None else x.flatten(0, 1).index_select(0, scored)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.weight, self.bias, eps=self.eps)


class ShortConv(nn.Module):
    """A causal depthwise convolution of a few taps. Its state, taps - 1 numbers a channel, is not part of TSS."""

    present: Tensor | None

    def __init__(self, width: int, taps: int, skip: bool = False) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(taps, width).uniform_(-(taps**-0.5), taps**-0.5))
        self.register_buffer("present", torch.eye(taps)[:, -1:] if skip else None, persistent=False)

    def kernel(self) -> Tensor:
        """x + conv(x) is a convolution whose tap for the present is 1 more."""
        return self.taps if self.present is None else self.taps + self.present

    def forward(self, x: Tensor) -> Tensor:
        return causal_convolution(x, self.kernel())


class Block(nn.Module):
    """All that follows a mixer acts on each position alone, so the last block does it at `scored` only."""

    def __init__(self, mixer: nn.Module, config: BackboneConfig) -> None:
        super().__init__()
        self.norm = LayerNorm(config.width)
        taps = config.short_conv
        self.short_conv = ShortConv(config.width, taps, config.conv_skip) if taps else nn.Identity()
        self.mixer, self.looks_back = mixer, max(0, taps - 1)

    def step(self, x: Tensor, earlier: Tensor, mixer_step: Step, state: Any) -> tuple[Tensor, Tensor, Any]:
        """One position: its output, the inputs that the short convolution will still need, and the mixer's state."""

        def mix(u: Tensor) -> Tensor:
            nonlocal state
            y, state = mixer_step(u[:, -1], state)
            return y[:, None].expand_as(u)

        recent = torch.cat([earlier, x[:, None]], 1)
        rows, steps, _ = recent.shape
        y = self(recent, torch.arange(steps - 1, rows * steps, steps, device=x.device), mix)
        return y, recent[:, max(0, steps - self.looks_back) :], state


class StandardBlock(Block):
    """x ← x + mixer(conv(norm(x))), then x ← x + MLP(norm(x))."""

    def __init__(self, mixer: nn.Module, config: BackboneConfig, hidden: int) -> None:
        super().__init__(mixer, config)
        width = config.width
        self.mlp = nn.Sequential(LayerNorm(width), _mlp(width, hidden, width)) if hidden else None

    def forward(self, x: Tensor, scored: Tensor | None = None, mix: Mix | None = None) -> Tensor:
        u = _before_mixer(x, self.norm, self.short_conv)
        x = at(x + (mix(u) if mix else output_of(self.mixer(u))), scored)
        return x if self.mlp is None else _after_mixer(x, self.mlp)


def _before_mixer(x: Tensor, norm: Any, conv: Any) -> Any:
    """conv(norm(x)), in one operation if it can be."""
    if is_stock(norm, LayerNorm) and is_stock(conv, ShortConv):
        return _normed_convolution(x, norm.weight, norm.bias, conv.kernel(), eps=norm.eps)
    return conv(norm(x))


def _after_mixer(x: Tensor, mlp: Any) -> Tensor:
    """x + mlp(x), in one operation if it can be."""
    norm, (up, activation, down) = _, inner = mlp
    kinds = (nn.Sequential, LayerNorm, nn.Sequential, nn.Linear, nn.GELU, nn.Linear)
    if all(map(is_stock, (mlp, norm, inner, up, activation, down), kinds)):
        return _feed_forward(x, norm.weight, norm.bias, up.weight, up.bias, down.weight, down.bias, eps=norm.eps)
    out: Tensor = x + mlp(x)
    return out


@fused(NORMED_CONVOLUTION)
def _normed_convolution(x: Tensor, gain: Tensor, shift: Tensor, taps: Tensor, *, eps: float) -> Tensor:
    return causal_convolution(layer_norm(x, gain, shift, eps=eps), taps)


@fused(FEED_FORWARD, under_autocast=False)
def _feed_forward(x: Tensor, *weights: Tensor, eps: float) -> Tensor:
    gain, shift, up, up_bias, down, down_bias = weights
    return x + F.linear(gelu(F.linear(layer_norm(x, gain, shift, eps=eps), up, up_bias)), down, down_bias)


class DLRBlock(Block):
    """x ← norm(x + Linear(GELU(mixer(x)))). For attention the branch is Linear(x + GELU(attention(x)))."""

    def __init__(self, mixer: nn.Module, config: BackboneConfig) -> None:
        super().__init__(mixer, config)
        width, self.prenorm = config.width, config.prenorm
        self.linear = nn.Sequential(nn.Linear(width, 2 * width), nn.GLU()) if config.glu else nn.Linear(width, width)
        self.inner_skip = isinstance(mixer.forwards if isinstance(mixer, Bidirectional) else mixer, SoftmaxAttention)

    def forward(self, x: Tensor, scored: Tensor | None = None, mix: Mix | None = None) -> Tensor:
        u = self.norm(x) if self.prenorm else x
        y = gelu(at(mix(self.short_conv(u)) if mix else output_of(self.mixer(self.short_conv(u))), scored))
        x = at(x, scored) + self.linear(at(u, scored) + y if self.inner_skip else y)
        out: Tensor = x if self.prenorm else self.norm(x)
        return out


class Backbone(nn.Module):
    """One block for each of `mixers`."""

    def __init__(self, mixers: Sequence[nn.Module], interface: Interface, config: BackboneConfig) -> None:
        super().__init__()
        width, standard = config.width, config.backbone == "standard"
        self.interface, self.bottleneck, self.pooled = interface, interface.bottleneck, interface.pooled
        self.encoder = (
            nn.Embedding(interface.tokens, width) if interface.tokens else nn.Linear(interface.channels, width)
        )
        hidden, self.excess = _mlp_size(mixers, config)
        """With `equal_parameters`, how many more parameters it has than a model with mixers of attention's size."""
        self.blocks = nn.ModuleList(
            StandardBlock(mixer, config, hidden) if standard else DLRBlock(mixer, config) for mixer in mixers
        )
        self.norm = LayerNorm(width) if standard or config.prenorm else nn.Identity()
        self.head: nn.Module | None = None  # None: the embedding serves as the head.
        if interface.bottleneck:
            self.head = _mlp(width, 4 * width, interface.outputs)
        elif config.tie_embeddings and interface.tokens == interface.outputs:
            nn.init.normal_(self.encoder.weight, std=width**-0.5)
        else:
            self.head = nn.Linear(width, interface.outputs)

    def forward(self, inputs: Tensor, scored: Tensor | None = None) -> Tensor:
        """Predictions [len(scored), outputs] at flat positions; without `scored`, [batch, length, outputs]."""
        x, lengths = self.encoder(inputs), self.interface.lengths(inputs)
        *early, last = self.blocks
        for block in early:
            x = block(x, None, _with_lengths(block.mixer, lengths))
        x = self.norm(last(x, None if self.bottleneck or self.pooled else scored, _with_lengths(last.mixer, lengths)))
        if self.bottleneck:  # Every position is decoded from the last one's vector.
            x = at(x[:, -1:] + _sinusoids(x), scored)
        elif self.pooled:
            x = at(_mean(x, lengths).expand_as(x), scored)
        return self.predict(x)

    def predict(self, x: Tensor) -> Tensor:
        return F.linear(x, self.encoder.weight) if self.head is None else self.head(x)


class WholeModel(nn.Module):
    """A user's whole model, from inputs to [batch, length, outputs], behind the backbone's interface."""

    def __init__(self, model: nn.Module, interface: Interface) -> None:
        super().__init__()
        self.model, self.interface = model, interface

    def forward(self, inputs: Tensor, scored: Tensor | None = None) -> Tensor:
        y = output_of(self.model(inputs))
        if self.interface.pooled and (lengths := self.interface.lengths(inputs)) is not None:
            y = y.take_along_dim(lengths[:, None, None] - 1, 1).expand_as(y)  # A row's answer is at its last real step.
        return at(y, scored)


def parameter_count(module: nn.Module) -> int:
    """In real numbers."""
    return sum(parameter.numel() * (1 + parameter.is_complex()) for parameter in module.parameters())


def parameter_budget(model: nn.Module) -> int | None:
    """What `equal_parameters` aims at, which is the same whatever the mixers."""
    return parameter_count(model) - model.excess if isinstance(model, Backbone) and model.excess is not None else None


def _mlp_size(mixers: Sequence[nn.Module], config: BackboneConfig) -> tuple[int, int | None]:
    """The hidden size of every block's MLP, and the parameters that this leaves over the budget."""
    width, hidden = config.width, config.mlp_ratio * config.width
    if not (config.equal_parameters and mixers):
        return hidden, None
    usual = _ATTENTION_MATRICES * width**2 * (1 + config.bidirectional) * len(mixers)
    extra, unit = parameter_count(nn.ModuleList(mixers)) - usual, (2 * width + 1) * len(mixers)
    fitting = max(hidden - round(extra / unit), math.ceil(_SMALLEST_MLP * width))
    return fitting, extra - (hidden - fitting) * unit


def _with_lengths(mixer: Any, lengths: Tensor | None) -> Mix | None:
    """A Bidirectional mixer that is told the rows' lengths, so that it reverses only their real steps."""
    return partial(mixer, lengths=lengths) if lengths is not None and isinstance(mixer, Bidirectional) else None


def _mean(x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return x.mean(1, keepdim=True)
    real = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
    return torch.where(real[..., None], x, 0).sum(1, keepdim=True) / lengths[:, None, None]


def _mlp(width: int, hidden: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, outputs))


def _sinusoids(like: Tensor) -> Tensor:
    """The fixed embedding of each position, as [length, width]."""
    positions, features = (torch.arange(size, device=like.device) for size in like.shape[1:])
    angles = positions[:, None] * 10_000.0 ** (features // 2 * -2 / len(features))
    return torch.where(features % 2 == 0, angles.sin(), angles.cos())
