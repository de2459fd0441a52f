"""From a spec to a model, if it can fit."""

import math
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from seqbench.core.devices import total_memory
from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.limits import require_memory
from seqbench.ess.running import run_model
from seqbench.fla.layers import adapt, building
from seqbench.layers.advice import explaining_a_failed_build
from seqbench.layers.arguments import call_of, checked_options, unwrapped
from seqbench.layers.classes import load, locate
from seqbench.layers.weights import note_as_built
from seqbench.records.spec import ModelSpec, Part, RunSpec
from seqbench_baselines.backbones import Backbone, Interface, WholeModel
from seqbench_baselines.mixers.bidirectional import Bidirectional
from seqbench_baselines.registry import MIXERS
from seqbench_generators.task import Task

_KEPT_PER_LAYER = 16  # About how many [batch, length, width] tensors a block keeps for its backward pass.
_built: WeakSet[nn.Module] = WeakSet()


def _construct(part: Part, first: int | Task, layer: int = 0) -> nn.Module:
    builder = load(part)
    positional, named = call_of(builder, first, layer, part.options)
    if part.location is None:
        try:
            module = builder(*positional, **named | dict(MIXERS[part.name].earlier.get(part.version, {})))
        except ValueError as error:
            raise Forbidden(f"{part.name}: {error}") from None
        assert isinstance(module, nn.Module)
        return module
    with explaining_a_failed_build(part, builder), building(part.libraries):
        module = builder(*positional, **named)
    if not isinstance(module, nn.Module):
        raise BadInput(f"{part.name} must return an nn.Module, not {module!r:.60}")
    if module in _built:
        raise BadInput(f"{part.name} returns the same module each time: have it build a new one")
    _built.add(module)
    adapt(module, part.libraries)
    return module


def build_mixer(part: Part, width: int, layer: int = 0, bidirectional: bool = False) -> nn.Module:
    """`causal` is read from the class or, if a function builds the layer, from the module that it returns."""
    mixer, builder = _construct(part, width, layer), unwrapped(load(part))
    causal = getattr(builder if isinstance(builder, type) else mixer, "causal", True)
    return Bidirectional(mixer, _construct(part, width, layer)) if bidirectional and causal else mixer


def get_mixer(name: str, /, width: int, bidirectional: bool = False, **options: Any) -> nn.Module:
    """A baseline mixer, from [batch, length, width] to the same."""
    if not isinstance(width, int) or width < 1:
        raise BadInput(f"width={width!r} must be a whole number, at least 1")
    part = locate(name)
    part = part.model_copy(update={"options": checked_options(load(part), options)})
    return build_mixer(part, width, bidirectional=bidirectional)


def _call(task: Task, model: nn.Module) -> None:
    x = torch.zeros(2, task.length, dtype=torch.int64) if task.tokens else torch.ones(2, task.length, task.channels)
    device = next((parameter.device for parameter in model.parameters()), None)
    run_model(model, x.to(device))


def build_model(spec: ModelSpec, task: Task) -> Backbone | WholeModel:
    config, parts = spec.backbone, spec.parts
    interface = Interface(task.tokens, task.channels, task.outputs, task.bottleneck, task.pooled, task.padded)
    model: Backbone | WholeModel
    if config is None:
        model = WholeModel(_construct(parts[0], task), interface)
    else:
        mixers = [
            build_mixer(parts[i % len(parts)], config.width, i, config.bidirectional) for i in range(config.layers)
        ]
        model = Backbone(mixers, interface, config)
    if spec.is_users:
        note_as_built(model, partial(_call, task))
    return model


def training_bytes(spec: RunSpec, task: Task, least: bool = False) -> int:
    """An estimate that errs low, made without building anything. The `least` is for one row and one block at a time."""
    train, config = spec.train, spec.model.backbone
    rows = 1 if least else math.ceil(train.batch_size / train.accumulation)
    weights, kept = 0, 1
    if config:
        layers = config.layers * (1 + config.bidirectional)
        state = max(0 if part.location else part.options.get("state") or 0 for part in spec.model.parts)
        weights = config.width * (layers * (4 * config.width + 2 * state) + (task.tokens or 0))
        kept = _KEPT_PER_LAYER * config.width * (1 if least else layers)
    logits = 3 * task.outputs * (task.demand or 1)
    # float32 weights come with gradients, two moments and the best checkpoint's copy.
    return 20 * weights + 4 * rows * (task.length * kept + logits) + train.batch_size * task.row_bytes


def require_fit(spec: RunSpec, task: Task, device: torch.device) -> None:
    """Refuse a run that cannot fit even one row at a time. The memory of any other is measured when it starts."""
    train, config, available = spec.train, spec.model.backbone, total_memory(device)
    advice = "lower train.batch_size, task.seq_len or the model's size, or use a larger device"
    what = f"training {spec.model.name} on {task.label}, even one row at a time,"
    require_memory(training_bytes(spec, task, least=True), what, advice, available)
    if train.eval_batch_size:
        rows = min(train.eval_batch_size, max(train.validation_rows or 1, train.test_rows or 1))
        needed = rows * (task.row_bytes + 16 * task.length * (config.width if config else 1))
        require_memory(needed, f"train.eval_batch_size={train.eval_batch_size}", "lower it", available)
