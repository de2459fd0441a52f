"""A layer under test: how it is built, what it is given and how it is run."""

from contextlib import suppress

import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.layers.advice import saying_if_it_needs_a_gpu, warn_if_giant
from seqbench.layers.arguments import arguments_of
from seqbench.layers.build import build_mixer, build_model
from seqbench.layers.classes import load
from seqbench.layers.weights import repeatable
from seqbench.records.spec import RunSpec
from seqbench_baselines.outputs import output_of
from seqbench_generators.task import Task


class RandomInputs:
    """For a mixer of that width, or without a width for a whole model. They are the same on every device."""

    def __init__(self, task: Task, width: int | None, device: torch.device) -> None:
        self.task, self.width, self.device = task, width, device
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows: int, length: int | None = None) -> Tensor:
        shape = rows, length or self.task.length
        if self.width is None and self.task.tokens:
            return torch.randint(self.task.tokens, shape, generator=self.generator).to(self.device)
        return torch.randn(*shape, self.width or self.task.channels, generator=self.generator).to(self.device)


class Subject:
    """The model's part of that index, newly built: a mixer, or a whole model."""

    def __init__(self, spec: RunSpec, index: int, task: Task, device: torch.device) -> None:
        self.spec, self.index, self.task, self.device = spec, index, task, device
        self.part, self.width = spec.model.parts[index], spec.model.width
        self.draw = RandomInputs(task, self.width, device)
        self.module = self.build()
        if any(map(nn.parameter.is_lazy, self.module.parameters())):
            raise BadInput(
                f"{self.part.name} has lazy parameters, which cannot be counted or saved: give them their sizes"
            )
        if self.part.location and self.width:
            warn_if_giant(self.part.name, self.module, self.part.options, self.width, task.length)

    def build(self, layer: int = 0, length: int | None = None) -> nn.Module:
        """Anew, as that layer of the model, and for another length if one is given."""
        model = self.spec.at_length(length).model if length else self.spec.model
        if self.width is None:
            return build_model(model, self.task).get_submodule("model").to(self.device)
        return build_mixer(model.parts[self.index], self.width, layer).to(self.device)

    @property
    def layers(self) -> list[int]:
        """The layers that the part takes. If it is not told which it is, the first stands for them all."""
        parts, backbone = self.spec.model.parts, self.spec.model.backbone
        layers = [i for i in range(backbone.layers) if parts[i % len(parts)] == self.part] if backbone else [0]
        return layers if "layer" in arguments_of(load(self.part)).filled.values() else layers[:1]

    @property
    def is_causal(self) -> bool:
        return self.task.causal and getattr(self.module, "causal", True)

    def jolt(self, module: nn.Module) -> None:
        """Move the weights as training would, because their start can hide a leak: a zero, or a causal pattern."""
        weights = [p for p in module.parameters() if p.requires_grad]
        for p in weights:
            if not (p != p.flatten()[:1]).any():
                p.detach().add_(0.1 * torch.randn(p.shape, generator=self.draw.generator).to(p))
        with suppress(Exception), repeatable(module):  # The checks will say what is wrong.
            y = output_of(module(self.draw(2)))
            grads = torch.autograd.grad(y, weights, torch.randn_like(y), materialize_grads=True)
            for p, grad in zip(weights, grads, strict=True):
                p.detach().add_(1e-3 * grad.nan_to_num().sgn())

    def __call__(self, x: Tensor) -> Tensor:
        """The output, which must be finite and of the right shape."""
        with repeatable(self.module), saying_if_it_needs_a_gpu(self.part.name, self.device.type == "cuda"):
            y = output_of(self.module(x.clone()))
        wanted = (*x.shape[:2], self.width or self.task.outputs)
        if not isinstance(y, Tensor) or y.shape != wanted or not y.is_floating_point():
            found = f"{y.dtype} {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise CheckFailed(f"an input of shape {list(x.shape)} must give real numbers {list(wanted)}, not {found}")
        if not y.isfinite().all():
            raise CheckFailed(f"the output for an input of shape {list(x.shape)} is not finite")
        return y


def subjects_of(spec: RunSpec, task: Task, device: torch.device) -> list[Subject]:
    """One for each class of the model."""
    seed_all(0)
    classes = {(part.name, part.location): index for index, part in enumerate(spec.model.parts)}
    return [Subject(spec, index, task, device) for index in classes.values()]
