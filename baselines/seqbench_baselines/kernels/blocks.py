"""The two halves of a backbone's block, each as one step of autograd, from the passes of its parts."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.kernels.activations import GELU
from seqbench_baselines.kernels.convolution import CONVOLUTION
from seqbench_baselines.kernels.fused import Gradients, Passes
from seqbench_baselines.kernels.norms import LAYER_NORM


def _normed_convolution(x: Tensor, gain: Tensor, shift: Tensor, taps: Tensor, *, eps: float) -> tuple[Tensor, ...]:
    normed, moments = LAYER_NORM.forward(x, gain, shift, eps=eps)
    return *CONVOLUTION.forward(normed, taps), normed, moments


def _normed_convolution_backward(dy: Tensor, *saved: Tensor, eps: float) -> Gradients:
    x, gain, shift, taps, normed, moments = saved
    d_normed, d_taps, _ = CONVOLUTION.backward(dy, normed, taps)
    return *LAYER_NORM.backward(d_normed, x, gain, shift, moments, eps=eps), d_taps


NORMED_CONVOLUTION = Passes(_normed_convolution, _normed_convolution_backward)


def _feed_forward(x: Tensor, *weights: Tensor, eps: float) -> tuple[Tensor, ...]:
    gain, shift, up, up_bias, down, down_bias = weights
    normed, moments = LAYER_NORM.forward(x, gain, shift, eps=eps)
    normed = normed.view(-1, x.shape[-1])
    hidden = F.linear(normed, up, up_bias)
    (active,) = GELU.forward(hidden)
    y = torch.add(x, down_bias, out=x.new_empty(x.shape))
    y.view(normed.shape).addmm_(active, down.T)
    return y, normed, moments, hidden, active


def _feed_forward_backward(dy: Tensor, *saved: Tensor, eps: float) -> Gradients:
    x, gain, shift, up, _, down, _, normed, moments, hidden, active = saved
    rows = dy.reshape(normed.shape)
    # With `out`, these two stay float32 even if the backward pass is called under autocast.
    (d_hidden,) = GELU.backward(torch.mm(rows, down, out=torch.empty_like(hidden)), hidden)
    d_normed = torch.mm(d_hidden, up, out=torch.empty_like(normed))
    dx, d_gain, d_shift = LAYER_NORM.backward(d_normed, x, gain, shift, moments, eps=eps)
    return dx.add_(dy), d_gain, d_shift, d_hidden.T @ normed, d_hidden, rows.T @ active, rows


FEED_FORWARD = Passes(_feed_forward, _feed_forward_backward)
