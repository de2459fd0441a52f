"""Sizes for FLA's layers, whose defaults are for models of a billion parameters."""

from math import isqrt
from typing import Any


def small_sizes(defaults: dict[str, Any], given: dict[str, Any], width: int) -> dict[str, Any]:
    """Options in FLA's names that give about the baselines' state: 2 heads, which share the width.

    `given` ones are left out, and the others follow them. So are those whose default the layer works out itself.
    """
    values = width * given.get("expand", defaults.get("expand", 1))
    head = given.get("head_dim") or given.get("expand_ratio")
    heads = given.get("num_heads") or max(1, values // head if head else max(2, values // 128))
    size, low_ranks = head or max(1, values // heads), [key for key in defaults if key.endswith("low_rank_dim")]
    sizes: dict[str, Any] = dict.fromkeys(["num_heads", "num_kv_heads", "num_key_value_heads"], heads)
    sizes |= dict.fromkeys(["head_dim", "expand_ratio", *low_ranks], size) | {"expand_k": 1, "expand_v": 1}
    sizes |= {"feature_dim": max(1, isqrt(2 * size) - 1), "topk": max(1, size // 4)}
    sizes |= {"state_size": max(1, width // 4), "intermediate_size": 2 * width}
    sizes = {key: value for key, value in sizes.items() if defaults.get(key) not in (None, 1)}
    sizes["num_slots"] = max(1, size // 2)
    if "v_low_rank_dim" in defaults:  # RWKV-7's later layers want the first one's values, which no backbone passes on.
        sizes |= {"layer_idx": 0, "num_hidden_layers": 2} | dict.fromkeys(low_ranks, max(1, size // 2))
    if defaults.get("chunk_size") == 256:  # Mamba-2's torch code pads every row to that.
        sizes["chunk_size"] = 16
    return {key: value for key, value in sizes.items() if key not in given and defaults.get(key, value) != value}
