"""FLA's layers with the options that change their calls, and the calls that none of them makes."""

import torch
import torch.nn.functional as F

from tests.baselines.references import randn

_GROUPS = {"num_v_heads": 4}
_SHARED = {"num_kv_heads": 1}
_VARIANTS = {
    "ABCAttention": [{"num_slots": 16}],
    "BasedLinearAttention": [{"feature_dim": 16}, {"mode": "chunk"}, {"mode": "fused_chunk"}],
    "Comba": [{}, _GROUPS | {"use_output_gate": False}],
    "DeltaNet": [{}, {"allow_neg_eigval": True, "qk_norm": "sum", "qk_activation": "elu", "use_gate": True}],
    "ForgettingAttention": [{}, _SHARED | {"qk_norm": True, "window_size": 9}],
    "GatedDeltaNet": [{}, _GROUPS | {"allow_neg_eigval": True, "conv_bias": True, "output_gate_activation": "sigmoid"}],
    "GatedDeltaNet2": [{}, _GROUPS | {"allow_neg_eigval": True}],
    "GatedDeltaProduct": [{}, {"use_forget_gate": False, "num_householder": 3}],
    "GatedLinearAttention": [{}, _SHARED | {"feature_map": "sigmoid", "gate_fn": "gelu", "use_short_conv": True}],
    "GatedSlotAttention": [{}, _SHARED],
    "HGRN2Attention": [{}],
    "HGRNAttention": [{}],
    "IsotropicKalmanDeltaNetwork": [{}, _GROUPS | {"info_scale": 4.0}],
    "KimiDeltaAttention": [{}, _GROUPS | {"allow_neg_eigval": True, "safe_gate": True, "lower_bound": -5.0}],
    "LightNetAttention": [{}],
    "LinearAttention": [{}, {"feature_map": "elu", "do_feature_map_norm": True}],
    "LogLinearMamba2": [{"state_size": 64}],
    "Mamba2": [{}, {"norm_before_gate": True}],
    "MesaNet": [{}],
    "MomentumDeltaNet": [{}, {"use_p_times_alpha": False}],
    "MultiScaleRetention": [{}],
    "Parallax": [{}, _SHARED | {"window_size": 9}],
    "PaTHAttention": [{}, {"use_forget_gate": True}],
    "PrecondGatedDeltaNet": [{}, _GROUPS],
    "PrecondKDA": [{}, {"safe_gate": True, "lower_bound": -5.0}],
    "Raven": [{}, {"use_rope": True, "use_output_gate": True}],
    "ReBasedLinearAttention": [{"feature_dim": 16}],
    "RodimusAttention": [{}],
    "RWKV6Attention": [{}],
    "RWKV7Attention": [{}, {"fuse_norm": True}],
    "SimpleGatedLinearAttention": [{}],
    "YOCOGatedRetention": [{}],
}
LAYERS = [(name, options) for name, variants in _VARIANTS.items() for options in variants]

q, k, v, a, noise = randn(5, 1, 70, 2, 16)
x, gate, residual = randn(3, 2, 9, 32)
weight, bias, matrix, g = randn(32), randn(32, seed=1), randn(5, 32), F.logsigmoid(noise + 2)
scan = {"q": q, "k": F.normalize(k, dim=-1), "v": v, "scale": 0.3}
low_rank = scan | {"a": -F.normalize(a, dim=-1), "b": F.normalize(a, dim=-1) / 2}
normed = {"x": x, "weight": weight, "bias": bias, "eps": 1e-3}
summed = {"residual": residual, "prenorm": True, "residual_in_fp32": True}
projected = {"x": x, "norm_weight": weight, "norm_bias": bias, "linear_weight": matrix, "linear_bias": bias[:5]}
convolved = {"weight": randn(32, 3), "bias": bias}
turned = {"x": q, "cos": randn(80, 4).cos(), "sin": randn(80, 4).sin()}
raw_gate = {"g": a, "use_gate_in_kernel": True, "A_log": bias[:2]}

grouped = scan | {"q": q[:, :, :1], "k": scan["k"][:, :, :1]}
gates = {"g": g[..., 0], "beta": a[..., 0].sigmoid()}
squares = {"g_atk": g[:, :, :1, 1], "beta_atk": a[:, :, :1, 1].sigmoid()}

FUNCTIONS = [
    ("chunk_gated_delta_rule", grouped | gates, True),
    ("chunk_kda", grouped | gates | {"g": g}, True),
    ("chunk_comba", grouped | gates | {"p": grouped["k"] / 2}, True),
    ("chunk_precond_gated_delta_rule", grouped | gates | squares, True),
    ("chunk_gsa", scan | {"k": k[:, :, :1], "v": v[:, :, :1], "s": a[:, :, :1], "g": g[:, :, :1]}, True),
    ("fused_recurrent_comba", scan | {"g": g[..., 0], "p": scan["k"] / 2}, False),
    ("fused_recurrent_momentum_delta_rule", scan | {"log_alpha": g[..., 0], "log_mu": g[..., 1] - 2}, False),
    ("fused_kda_gate", {"g": q[0], "A_log": bias[:2], "dt_bias": bias}, True),
    ("causal_conv1d", convolved | {"x": x, "residual": residual}, True),
    ("causal_conv1d_update", convolved | {"x": x[:, :1], "cache": randn(2, 32, 3), "activation": "silu"}, False),
    ("LayerNormFunction", normed | summed | {"num_groups": 2}, True),
    ("LayerNormFunction", normed | {"weight": None, "bias": None, "is_rms_norm": True}, True),
    ("LayerNormGatedFunction", normed | summed | {"g": gate, "activation": "sigmoid"}, True),
    ("LayerNormLinearFunction", projected | {"num_groups": 2}, True),
    ("LayerNormGatedLinearFunction", projected | {"g": gate, "activation": "sigmoid"}, True),
    ("LayerNormFn", normed | {"z": gate, "group_size": 16, "norm_before_gate": False}, True),
    ("RotaryEmbeddingFunction", turned | {"interleaved": True, "seqlen_offsets": 3}, True),
    ("LogSigmoidFunction", {"x": 5 * x, "temperature": 4.0}, True),
    ("fused_chunk_simple_gla", scan | {"g": g[..., 0]}, True),
    ("parallel_simple_gla", scan | {"g": g[..., 0]}, True),
    ("SquaredReLUFunction", {"input": x}, True),
    ("SwiGLULinearFunction", {"x": x, "y": gate, "weight": matrix, "bias": bias[:5]}, True),
    ("fused_kda_gate", {"g": q, "lower_bound": -3.0}, True),
    ("parallel_attn", scan, True),
    ("parallel_attn", scan | {"k": k[:, :, :1], "v": v[:, :, :1], "window_size": 9}, True),
    ("fused_chunk_based", scan | {"use_norm": False}, True),
    ("chunk_gsa", scan | {"s": noise}, True),
    ("chunk_simple_gla", scan | {"g_gamma": torch.tensor([-0.1, -0.5])}, True),
    ("chunk_gated_delta_rule", scan | {"g": g[..., 0], "beta": a[..., 0].sigmoid()}, True),
    ("chunk_kda", scan | {"g": g, "beta": a[..., 0].sigmoid()}, True),
    ("chunk_kda", scan | raw_gate | {"beta": a[..., 0].sigmoid(), "lower_bound": -2.0}, True),
    ("chunk_gdn2", scan | raw_gate | {"b": v.sigmoid(), "w": q.sigmoid(), "dt_bias": bias}, True),
    ("fused_recurrent_dplr_delta_rule", low_rank | {"gk": g}, False),
    ("chunk_iplr_delta_rule", low_rank, False),
    ("fused_recurrent_iplr_delta_rule", low_rank, False),
]
