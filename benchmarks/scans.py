"""Scans with backward on one CPU thread: beside the torch forms in fla-core and transformers, and by length.

Each of theirs gets inputs in its own layout and the best of three chunk sizes, and must agree with ours.
"""

from inspect import unwrap

import torch
import torch.nn.functional as F
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

from benchmarks.timing import in_new_process, in_turns, peak_gb, run_parts, show
from benchmarks.work import both_passes, milliseconds, product, share_of_the_rate, use_one_thread
from seqbench import DeltaRule, LowRankRecurrence, Recurrence
from tests.baselines.oracles import fla_naive

SHAPES = [(16, 2, 64, 16), (8, 4, 512, 32)]
"""Batch, heads, length and n."""
LENGTHS = [4096, 16_384, 65_536]
SCANS = {
    "gla": lambda q, k, v, g: Recurrence(q, k, g).apply(v),
    "mamba2": lambda q, k, v, g: Recurrence(q, k, g).apply(v),
    "gated-deltanet": lambda q, k, v, g, beta: DeltaRule(q, k, beta, g).apply(v),
    "kda": lambda q, k, v, g, a, b: LowRankRecurrence(q, k, g, a, b).apply(v),
}


def scan_inputs(kind, shape, gates):
    """q, k, values, log_decay and beta, or a and b in its place. Wiping gates reach -400."""
    q, k, v, g, a = torch.randn(5, *shape, generator=torch.Generator().manual_seed(0))
    k, beta, g = F.normalize(k, dim=-1), a[..., :1].sigmoid(), F.logsigmoid(g) * {"mild": 1 / 16, "wiping": 100}[gates]
    return {
        "gla": [q, k, v, g],
        "mamba2": [q, k, v, g[..., :1]],
        "gated-deltanet": [q, k, v, g[..., :1], beta],
        "kda": [q, k, v, g, k * g.exp(), -beta * k],
    }[kind]


def with_backward(function, inputs):
    return both_passes(function, [x.contiguous() for x in inputs])


def scan(kind, shape, gates):
    return with_backward(SCANS[kind], scan_inputs(kind, shape, gates))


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


def peer_rows(shape):
    for (name, ours, inputs), others in contests(shape):
        for peer, forms in others.items():
            for function, given, by_step in forms:
                y = function(*given)
                torch.testing.assert_close(y.transpose(1, 2) if by_step else y, ours(*inputs), rtol=1e-3, atol=1e-3)
            works = [with_backward(function, given) for function, given, _ in forms]
            mine, *theirs = milliseconds([with_backward(ours, inputs), *works], turns=3 if shape[2] > 64 else 9)
            yield [name, str(shape), peer, mine, min(theirs), min(theirs) / mine]


def peers():
    header = ["Scan of", "Shape", "Against", "Ours, ms", "Theirs, ms", "Ratio"]
    show("Scans beside other libraries", header, (row for shape in SHAPES for row in peer_rows(shape)))


def gates():
    """The share counts only writing to the state and reading it, at 4 FLOP a number, and twice that for backward."""

    def row(kind, shape):
        mild, wiping, product_seconds = in_turns(
            [scan(kind, shape, "mild"), scan(kind, shape, "wiping"), product()], 30
        )
        batch, heads, length, n = shape
        share = share_of_the_rate(12 * batch * heads * length * n * n, mild, product_seconds)
        return [kind, str(shape), 1000 * mild, wiping / mild, share]

    header = ["Scan of", "Shape", "Mild gates, ms", "Wiping gates, over that", "Share of the core's rate"]
    show("Scans by their gates", header, (row(kind, shape) for kind in SCANS for shape in SHAPES))


def cost_of_a_token(kind, length):
    use_one_thread()
    scan(kind, (1, 4, 16, 32), "mild")
    before = peak_gb()
    (seconds,) = in_turns([scan(kind, (1, 4, length, 32), "wiping")], 2)
    return f"{1e6 * seconds / length:.1f} µs, {1e6 * (peak_gb() - before) / length:.1f} kB"


def lengths():
    def row(kind):
        return [kind, *(in_new_process(cost_of_a_token, kind, length) for length in LENGTHS)]

    title = "Time and peak memory a token, for one row of 4 heads of 32"
    show(title, ["Scan of", *map(str, LENGTHS)], map(row, ["gla", "gated-deltanet", "kda"]))


if __name__ == "__main__":
    use_one_thread()
    run_parts(peers, gates, lengths)
