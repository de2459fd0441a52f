"""Running a model or a layer in order to look inside it."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Literal

import torch
from torch import Tensor, nn

from seqbench.core.devices import using
from seqbench.core.errors import BadInput
from seqbench_baselines.backbones import Backbone
from seqbench_baselines.mixers.bidirectional import Bidirectional, reversed_rows
from seqbench_baselines.operators.base import float64_device, full_precision
from seqbench_baselines.outputs import output_of

Direction = Literal["forward", "backward"]


@contextmanager
def undisturbed(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Free of the caller's autocast and inference mode. The random state and the module's modes are put back.

    cuDNN is off, as its RNNs have no backward pass in evaluation mode.
    """
    modes = {part: part.training for part in module.modules()}
    without_cudnn = torch.backends.cudnn.flags(enabled=False) if device.type == "cuda" else nullcontext()
    try:
        with using(device, None), torch.inference_mode(False), full_precision(device), without_cudnn:
            yield
    finally:
        for part, training in modes.items():
            part.training = training


def in_float64(layer: nn.Module, device: torch.device) -> nn.Module:
    return copy.deepcopy(layer).to(float64_device(device)).double()


def gradient(y: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    """Zero where there is none."""
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y, x, cotangent, retain_graph=True, materialize_grads=True)[0]


def run_model(model: nn.Module, inputs: Tensor) -> None:
    """All of its layers, with a prediction at one position only."""
    model(inputs, torch.zeros(1, dtype=torch.int64, device=inputs.device))


@torch.no_grad()
def inputs_to(modules: Iterable[nn.Module], run: Callable[[], object]) -> list[tuple[nn.Module, Tensor]]:
    """Each call that `run` makes to one of the modules, with a copy of its first argument."""
    calls = []

    def note(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        if arguments:
            calls.append((module, arguments[0].clone()))

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(note))
        run()
    return calls


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """A user's whole model counts as one mixer."""
    if isinstance(model, Backbone):
        return [block.get_submodule("mixer") for block in model.blocks]
    return [model.get_submodule("model")]


def mixer_inputs(model: nn.Module, inputs: Tensor) -> Iterator[tuple[int, Direction, nn.Module, Tensor]]:
    """Each mixer with its layer, its direction and its input."""
    if not isinstance(model, Backbone):
        yield 0, "forward", mixers_of(model)[0], inputs
        return
    for index, (mixer, x) in enumerate(inputs_to(mixers_of(model), lambda: run_model(model, inputs))):
        if isinstance(mixer, Bidirectional):
            yield index, "forward", mixer.forwards, x
            yield index, "backward", mixer.backwards, reversed_rows(x, model.interface.lengths(inputs))
        else:
            yield index, "forward", mixer, x


class FromEmbedding(nn.Module):
    """A whole model from the output of the embedding that reads `tokens`, as those have no gradient."""

    def __init__(self, model: nn.Module, tokens: Tensor) -> None:
        super().__init__()
        embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        readers = [module for module, given in inputs_to(embeddings, lambda: model(tokens)) if given.equal(tokens)]
        if not readers:
            raise BadInput("its tokens go through no nn.Embedding, so there is nothing to take a gradient for")
        self.model, self.embedding = model, readers[0]
        self.state_size = getattr(model, "state_size", None)

    def forward(self, x: Tensor) -> Tensor:
        with self.embedding.register_forward_hook(lambda *_: x):
            return output_of(self.model(x.new_zeros(x.shape[:2], dtype=torch.int64)))
