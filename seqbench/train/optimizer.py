"""AdamW and its schedule."""

import math
from typing import Any

import torch
from torch import nn

from seqbench.layers.marks import optimizer_marks
from seqbench.records.spec import TrainConfig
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


def make_optimizer(model: nn.Module, config: TrainConfig) -> torch.optim.AdamW:
    """A group for each kind of mark. A frozen weight is among them, as the layer may thaw it later."""
    groups: dict[str, dict[str, Any]] = {}
    for parameter, mark in [(None, {}), (None, {"weight_decay": 0.0}), *optimizer_marks(model).items()]:
        group = groups.setdefault(str(mark), mark | {"params": [], "share": mark.get("lr", config.lr) / config.lr})
        group["params"] += [] if parameter is None else [parameter]
    fused = not any(p.is_complex() for p in model.parameters())
    return torch.optim.AdamW(groups.values(), betas=(0.9, config.beta2), weight_decay=config.weight_decay, fused=fused)


def take_step(model: nn.Module, optimizer: torch.optim.Optimizer, lr: float | torch.Tensor, clip: float) -> None:
    """Clip the gradients, take a step and clear them. A marked rate follows the schedule, as in S4."""
    for group in optimizer.param_groups:
        group["lr"] = lr if group["share"] == 1 else lr * group["share"]
    if fused_step(optimizer, clip):
        return
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
