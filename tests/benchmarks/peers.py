"""The scans with backward on one CPU thread, beside the torch forms in fla-core and transformers.

Each of theirs gets inputs in its own layout and the best of three chunk sizes, and must agree with ours.
"""

from inspect import unwrap

import torch
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from seqbench import DeltaRule, Recurrence
from seqbench.core.devices import keep_freed_memory
from tests.baselines.oracles import fla_naive
from tests.benchmarks.contestant import SCANS, scan_inputs, with_backward
from tests.benchmarks.kernels import SHAPES
from tests.benchmarks.layers import timed
from tests.benchmarks.timing import show


def chunked(function, *tensors, by_step=True):
    """For each chunk size: the function, its inputs, and whether they have the length before the heads."""

    def at(size):
        return lambda *inputs: y[0] if isinstance(y := function(*inputs, chunk_size=size), tuple) else y

    return [(at(size), [x.transpose(1, 2) if by_step else x for x in tensors], by_step) for size in (16, 32, 64)]


def whole(function, *tensors):
    def first(*inputs):
        return y[0] if isinstance(y := function(*inputs), tuple) else y

    return [(first, [x.transpose(1, 2) for x in tensors], True)]


def mamba2(q, k, v, g, chunk_size):
    """Its A is fixed and its Δ scales the values too, so the decay goes in as Δ and is divided out of them."""
    return unwrap(mamba2_chunk_scan)(v / -g[..., None], -g, -torch.ones(q.shape[2]), k, q, chunk_size)


def contests(shape):
    """Ours with its inputs, and then theirs by name. All but Mamba-2's scale q by n^(-1/2)."""
    q, k, v, g, beta = scan_inputs("gated-deltanet", shape, "mild")
    *_, by_key, a, b = scan_inputs("kda", shape, "mild")
    scaled, dplr = q * shape[3] ** -0.5, fla_naive("generalized_delta_rule/dplr", "dplr_chunkwise")
    g1, beta1 = g[..., 0], beta[..., 0]
    yield (
        ("Linear attention", lambda q, k, v: Recurrence(q, k).apply(v), [scaled, k, v]),
        {"fla-core": whole(fla_naive("linear_attn", "naive_chunk_linear_attn"), q, k, v)},
    )
    yield (
        ("Mamba-2", SCANS["mamba2"], [scaled, k, v, g]),
        {
            "fla-core": chunked(fla_naive("simple_gla", "naive_chunk_simple_gla"), q, k, v, g1),
            "transformers": chunked(mamba2, scaled, k, v, g1),
        },
    )
    yield (
        ("GLA", SCANS["gla"], [scaled, k, v, by_key]),
        {"fla-core, which has only a step loop": whole(fla_naive("gla", "naive_recurrent_gla"), q, k, v, by_key)},
    )
    yield (
        ("DeltaNet", lambda q, k, v, beta: DeltaRule(q, k, beta).apply(v), [scaled, k, v, beta]),
        {"fla-core": chunked(fla_naive("delta_rule", "delta_rule_chunkwise"), q, k, v, beta1, by_step=False)},
    )
    yield (
        ("Gated DeltaNet", SCANS["gated-deltanet"], [scaled, k, v, g, beta]),
        {
            "fla-core": chunked(fla_naive("gated_delta_rule", "naive_chunk_gated_delta_rule"), q, k, v, g1, beta1),
            "transformers": chunked(unwrap(torch_chunk_gated_delta_rule), q, k, v, g1, beta1),
        },
    )
    yield (
        ("KDA, as a low-rank recurrence", SCANS["kda"], [scaled, beta * k, v, by_key, a, b]),
        {
            "fla-core, general": chunked(dplr, q, beta * k, v, a, b, by_key, by_step=False),
            "fla-core": chunked(fla_naive("kda", "naive_chunk_kda"), q, k, v, by_key, beta1),
            "transformers": chunked(unwrap(chunk_kimi_delta_attention), q, k, v, by_key, beta1),
        },
    )


def rows(shape):
    for (name, ours, inputs), peers in contests(shape):
        for peer, forms in peers.items():
            for function, given, by_step in forms:
                y = function(*given)
                torch.testing.assert_close(y.transpose(1, 2) if by_step else y, ours(*inputs), rtol=1e-3, atol=1e-3)
            works = [with_backward(function, given) for function, given, _ in forms]
            mine, *theirs = timed([with_backward(ours, inputs), *works], "cpu", rounds=3 if shape[2] > 64 else 9)
            yield [name, str(shape), peer, mine, min(theirs), min(theirs) / mine]


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    header = ["Scan of", "Shape", "Against", "Ours, ms", "Theirs, ms", "Ratio"]
    show("Scans beside other libraries (target: above 1)", header, (row for shape in SHAPES for row in rows(shape)))
