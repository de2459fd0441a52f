"""The loss term λ‖A - I‖_F of the ESS paper, which keeps a layer's decay A from wiping its state."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from seqbench.core.errors import Forbidden
from seqbench.records.spec import TrainConfig
from seqbench_baselines.backbones import Backbone
from seqbench_baselines.operators.base import Operator, listening
from seqbench_baselines.operators.recurrence import Recurrence


@contextmanager
def decay_terms(model: nn.Module, config: TrainConfig) -> Iterator[list[Tensor]]:
    """Yield a list that gains a term for each recurrence that the chosen layers apply inside the block.

    The norm is that of one head at one step, averaged over samples, heads and steps.
    """
    terms: list[Tensor] = []
    if not config.decay_penalty:
        yield terms
        return

    def add(op: Operator, _: Tensor) -> None:
        has_decay = type(op) is not Recurrence or op.log_decay is not None
        if (distances := op.distance_from_identity()) is not None and has_decay:
            terms.append(config.decay_penalty * distances.mean().float())

    with ExitStack() as hooks, ExitStack() as inside:

        def enter(*_: object) -> None:
            inside.enter_context(listening(add))

        for module in _chosen(model, config):
            hooks.enter_context(module.register_forward_pre_hook(enter))
            hooks.enter_context(module.register_forward_hook(lambda *_: inside.close()))
        yield terms


def _chosen(model: nn.Module, config: TrainConfig) -> list[nn.Module]:
    layers = list(model.blocks) if isinstance(model, Backbone) else [model]
    if wrong := [index for index in config.decay_penalty_layers if index >= len(layers)]:
        raise Forbidden(f"train.decay_penalty_layers has {wrong[0]}, and layers count from 0 to {len(layers) - 1}")
    return [layer for index, layer in enumerate(layers) if index in (config.decay_penalty_layers or [index])]


@torch.no_grad()
def require_decays(model: nn.Module, config: TrainConfig, inputs: Tensor) -> None:
    """Refuse a penalty that would silently do nothing."""
    for layers in [[index] for index in config.decay_penalty_layers] or [[]]:
        with decay_terms(model, config.model_copy(update={"decay_penalty_layers": layers})) as terms:
            model(inputs, inputs.new_zeros(1, dtype=torch.long))
        if not terms:
            where = f"layer {layers[0]} applies none" if layers else "no layer applies one"
            raise Forbidden(f"train.decay_penalty acts on the decay of a recurrence, and {where}")
