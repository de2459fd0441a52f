"""AdamW and its schedule."""

import math
from collections.abc import Collection

import torch
from torch import nn

from seqbench.runs.spec import TrainConfig
from seqbench_baselines.kernels.adamw import fused_step


def learning_rate(config: TrainConfig, step: int) -> float:
    """A linear warm-up, then constant; a cosine down to 0; or constant until a straight fall over the last 30%."""
    warmup = round(config.warmup * config.steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "constant":
        return config.lr
    if config.schedule == "trapezoid":
        return config.lr * min(1.0, (config.steps - step) / (0.3 * config.steps))
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / max(1, config.steps - warmup))) / 2


def _exempt_names(module: nn.Module) -> Collection[str]:
    """`no_weight_decay` holds names, or returns them as in timm."""
    names = getattr(module, "no_weight_decay", ())
    return names() if callable(names) else names


def make_optimizer(model: nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    """Vectors are not decayed, nor parameters that a module lists or that are marked `_no_weight_decay`."""
    exempt = {p for p in model.parameters() if p.ndim < 2 or getattr(p, "_no_weight_decay", False)}
    for module in filter(_exempt_names, model.modules()):
        exempt |= {parameter for name, parameter in module.named_parameters() if name in _exempt_names(module)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p not in exempt], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p in exempt], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, betas=(0.9, config.beta2), fused=all(p.is_floating_point() for p in trained))


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, lr: float | torch.Tensor, clip: float) -> None:
    """Clip the gradients, take a step and clear them."""
    for group in optimizer.param_groups:
        group["lr"] = lr
    if fused_step(optimizer, clip):
        return
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
