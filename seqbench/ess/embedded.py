"""Tokens have no gradient, so a whole model is measured from its embedding on."""

from contextlib import ExitStack

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput
from seqbench_baselines.outputs import output_of


class FromEmbedding(nn.Module):
    def __init__(self, model: nn.Module, embedding: nn.Module) -> None:
        super().__init__()
        self.model, self.embedding, self.state_size = model, embedding, getattr(model, "state_size", None)

    def forward(self, x: Tensor) -> Tensor:
        with self.embedding.register_forward_hook(lambda *_: x):
            return output_of(self.model(x.new_zeros(x.shape[:2], dtype=torch.int64)))


@torch.no_grad()
def from_embedding(model: nn.Module, tokens: Tensor) -> tuple[nn.Module, Tensor]:
    """The model from its embedding on, and the embedding's vectors for these tokens."""
    found: list[tuple[nn.Module, Tensor]] = []

    def note(embedding: nn.Module, given: tuple[Tensor, ...], vectors: Tensor) -> None:
        if given and torch.equal(given[0], tokens):
            found.append((embedding, vectors.clone()))

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, nn.Embedding):
                hooks.enter_context(module.register_forward_hook(note))
        model(tokens)
    if not found:
        raise BadInput("its tokens go through no nn.Embedding, so there is nothing to take a gradient for")
    return FromEmbedding(model, found[0][0]), found[0][1]
