"""The log-decay -A·softplus(x + b) of Mamba's kin. x is [batch, length, channels], and b and log A are [channels]."""

from functools import partial
from typing import Any

from torch import Tensor

from seqbench_baselines.kernels.fused import Gradients, Passes, require_channels
from seqbench_baselines.kernels.lanes import LANES, full, if_less, magnitude
from seqbench_baselines.kernels.launch import STEPS_TO_A_JOB, launch, sums_of
from seqbench_baselines.kernels.memory import Array, load, store
from seqbench_baselines.kernels.special import exp, log1p


def _decay(
    first: int, last: int, x: Array, bias: Array, log_rates: Array, dy: Array, out: Array, d_bias: Array, d_rates: Array
) -> None:
    """Fills `out` with the output; or, given dy, with x's gradient."""
    for job in range(first, last):
        for c in range(0, x.shape[1], LANES):
            shift, rate = full(0) if bias is None else load(bias, (c,)), 0.0 - exp(load(log_rates, (c,)))
            to_bias = to_rate = full(0)
            for t in range(job * STEPS_TO_A_JOB, min(len(x), (job + 1) * STEPS_TO_A_JOB)):
                z = load(x, (t, c)) + shift
                small = exp(0.0 - magnitude(z))
                y = rate * (if_less(z, 0.0, 0.0, z) + log1p(small))
                if dy is not None:
                    to_rate += y * load(dy, (t, c))
                    y = rate * if_less(z, 0.0, small, 1.0) / (1.0 + small) * load(dy, (t, c))
                    to_bias += y
                store(out, (t, c), y)
            if dy is not None:
                store(d_bias, (job, c), to_bias)
                store(d_rates, (job, c), to_rate)


def _run(dy: Any, x: Tensor, bias: Any, log_rates: Tensor) -> Gradients:
    steps, channels = shape = x.numel() // x.shape[-1], x.shape[-1]
    jobs, out = -(-steps // STEPS_TO_A_JOB), x.new_empty(x.shape)
    arguments = _decay, jobs, 32 * x.numel(), (x.contiguous(), shape), bias, log_rates
    if dy is None:
        require_channels(channels, bias=bias, rate=log_rates)
        launch(*arguments, None, (out, shape), None, None)
        return (out,)
    d_bias, d_rates = sums_of(jobs, channels), sums_of(jobs, channels)
    launch(*arguments, (dy.contiguous(), shape), (out, shape), d_bias, d_rates)
    return out, None if bias is None else d_bias[0], d_rates[0]


DECAY = Passes(partial(_run, None), _run)
