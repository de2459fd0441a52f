"""AdamW and its schedule."""

import math

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from seqbench.runs.spec import TrainConfig


def learning_rate(config: TrainConfig, step: int) -> float:
    """A linear warm-up, then constant or a cosine down to 0."""
    warmup = round(config.warmup * config.steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / max(1, config.steps - warmup))) / 2


class AdamW:
    """torch's functional AdamW, with its state as named tensors that safetensors can hold.

    The torch.optim class would do, but making one imports the compiler, which takes longer than a mini run's checks,
    data and checkpoints together.

    Vectors, and the parameters that a module lists in `no_weight_decay`, are not decayed.
    """

    def __init__(self, model: nn.Module, config: TrainConfig) -> None:
        self.config = config
        self.parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        exempt = {
            id(parameter)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.ndim < 2 or name in getattr(module, "no_weight_decay", ())
        }
        self.decays = {name: 0.0 if id(p) in exempt else config.weight_decay for name, p in self.parameters.items()}
        self.fused = all(p.is_floating_point() and p.device.type != "meta" for p in self.parameters.values())
        self.state: dict[str, Tensor] = {}
        for name, p in self.parameters.items():
            self.state |= {f"mean.{name}": torch.zeros_like(p), f"square.{name}": torch.zeros_like(p)}
            self.state[f"count.{name}"] = torch.zeros((), device=p.device if self.fused else "cpu")

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Clip the gradients, take a step and clear them."""
        grads = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        if self.config.clip and grads:
            nn.utils.clip_grad_norm_(self.parameters.values(), self.config.clip, foreach=self.fused or None)
        for decay in set(self.decays.values()):
            names = [name for name in grads if self.decays[name] == decay]
            means, squares, counts = (
                [self.state[f"{k}.{name}"] for name in names] for k in ("mean", "square", "count")
            )
            parameters: list[Tensor] = [self.parameters[name] for name in names]
            adamw(
                parameters, [grads[name] for name in names], means, squares, [], counts,
                fused=self.fused, has_complex=not self.fused, amsgrad=False, maximize=False,
                lr=lr, beta1=0.9, beta2=0.999, eps=1e-8, weight_decay=decay,
            )  # fmt: skip
        for parameter in self.parameters.values():
            parameter.grad = None
