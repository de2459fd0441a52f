"""Taking a model's probe. Outputs show what source text cannot: an environment variable, a file, a patched constant.

Each answer is taken twice, the second time on weights and inputs that round differently. That shows how far another
processor may move it.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seqbench.core import devices
from seqbench.core.files import json_hash
from seqbench.ess.running import mixers_of, undisturbed
from seqbench.layers.build import build_model
from seqbench.layers.marks import optimizer_marks
from seqbench.layers.weights import repeatable
from seqbench.records.probe import Probe, Signature
from seqbench.records.spec import RunSpec
from seqbench.tasks.own import Described
from seqbench_baselines.backbones import Backbone, WholeModel
from seqbench_baselines.backends import use_backend
from seqbench_baselines.outputs import output_of

Model = Backbone | WholeModel

QUICK_LENGTH = 2048
"""A longer row is probed only on the kind of device that trains on it."""

_SHORT_LENGTH, _PROJECTIONS, _POSITIONS, _OWN_ROWS = 8, 6, 64, 8
_NUDGE, _MARGIN = 3e-7, 30
_ON_CPUS, _ON_GPUS = 1e-4, 3e-2  # The least tolerance, as a share of the outputs. A GPU's kernels may use bfloat16.
_CPU = torch.device("cpu")


def _noise(shape: Iterable[int], seed: int = 0) -> Tensor:
    """NumPy's first generator is frozen, so these are the same in every release and on every machine."""
    return torch.from_numpy(np.random.RandomState(seed).uniform(-1, 1, tuple(shape)).astype(np.float32) * 2)


class _WithoutMasks(TorchFunctionMode):
    """Dropout as a plain factor, since torch draws its masks differently on different processors."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (F.dropout, F.dropout1d, F.dropout2d) and kwargs["training"]:
            return args[0] * (1 - kwargs["p"])
        if func is Tensor.bernoulli_:
            return args[0].fill_(0.5) if len(args) < 2 else args[0].copy_(torch.as_tensor(args[1]))
        rate = kwargs.pop("dropout_p", 0) if func is F.scaled_dot_product_attention else 0
        return func(*args, **kwargs) * (1 - rate) if rate else func(*args, **kwargs)


@contextmanager
def _changed(model: Model, change: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
    """`change` gets each weight of the mixers, and noise of its shape."""
    own = nn.ModuleList(mixers_of(model)).parameters()
    weights = {p: p.detach().clone() for p in own if p.is_floating_point() or p.is_complex()}
    noise = _noise([sum(p.numel() for p in weights)], seed=1).split([p.numel() for p in weights])
    try:
        for (p, was), some in zip(weights.items(), noise, strict=True):
            p.detach().copy_(change(was, some.view(p.shape).to(p.device)))
        yield
    finally:
        for p, was in weights.items():
            p.detach().copy_(was)


def _nudged(value: Tensor, noise: Tensor) -> Tensor:
    return value * (1 + _NUDGE * noise)


def _disturbed(weight: Tensor, noise: Tensor) -> Tensor:
    """A zero opens, and the rest shrink a little, which keeps a decay below 1 and a step size above 0."""
    return torch.where(weight.abs() < 1e-6, 0.05 * noise, weight * (1 - 0.05 * noise.abs()))


def _inputs(model: Any, whole: bool, length: int, nudged: bool) -> Tensor:
    """For the whole model, or for its mixers."""
    rows = 2 if length <= QUICK_LENGTH else 1
    tokens: int | None = model.interface.tokens
    if whole and tokens:
        return ((_noise([rows, length]).double() + 2) / 4 * tokens).long().clamp(max=tokens - 1)
    shape = rows, length, model.interface.channels if whole else model.blocks[0].norm.weight.numel()
    return _nudged(_noise(shape), nudged * _noise(shape, seed=2))


def _answer(model: Model, device: torch.device, key: str, seed: int, nudged: bool) -> list[Tensor]:
    """The outputs of each mixer by itself, as the backbone would dilute them; or for "model", of the whole.

    "disturbed" has the gradients in training mode, and "gradients" those in evaluation mode, as either may fail.
    """
    kind, length = key.split()[0], int(key.split()[-1])
    whole, has_gradients = kind == "model" or isinstance(model, WholeModel), kind in ("disturbed", "gradients")
    layers, x = [model] if whole else mixers_of(model), _inputs(model, whole, length, nudged).to(device)
    tokens = len(x) * length
    scored = [torch.arange(0, tokens, max(1, length // _POSITIONS), device=device)] if whole else []
    model.train(kind in ("training", "disturbed"))
    disturbance = _changed(model, _disturbed) if has_gradients else nullcontext()
    with disturbance, repeatable(model, seed), torch.set_grad_enabled(has_gradients), _WithoutMasks():
        x.requires_grad_(has_gradients and x.is_floating_point())
        outputs = [output_of(layer(x.clone(), *scored)) for layer in layers]
        if not has_gradients:
            return outputs
        model.zero_grad()
        torch.autograd.backward([(y * _noise(y.shape).to(y)).sum() for y in outputs if y.requires_grad])
    sources = [x, *nn.ModuleList(layers).parameters()]
    return outputs + [torch.zeros_like(p) if p.grad is None else p.grad / tokens**0.5 for p in sources]


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().to_dense().cpu().resolve_conj()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).flatten().double().nan_to_num(0, 0, 0)


def _signature(answers: list[list[Tensor]], least: float) -> Signature:
    if not all(answers):
        return ()
    values = torch.cat(answers[0])
    rounding = float((values - torch.cat(answers[-1])).norm())
    weighted = F.pad(values * _noise(values.shape, seed=3), (0, -len(values) % _PROJECTIONS))
    sums = weighted.view(-1, _PROJECTIONS).sum(0).tolist()
    return tuple(float(f"{number:.7g}") for number in (max(least * float(values.norm()), _MARGIN * rounding), *sums))


def take_probe(model: Model, device: torch.device, keys: Iterable[str], seeds: Iterable[int] = (0,)) -> Probe:
    """The model's answer to each key, but for those that it fails on. It is left as it was.

    A second seed, which is for the pass that rounds differently, widens the tolerance by any noise that it draws.
    """
    answers: dict[str, list[list[Tensor]]] = {key: [] for key in keys}
    with undisturbed(model, device), use_backend("chunked"):
        for nudged, seed in enumerate(seeds):
            with _changed(model, _nudged) if nudged else nullcontext():
                for key, found in answers.items():
                    try:
                        found.append([_flat(part) for part in _answer(model, device, key, seed, bool(nudged))])
                    except (Exception, SystemExit) as error:
                        if devices.is_out_of_memory(error):
                            found.append([])
    least = _ON_CPUS if device.type == "cpu" else _ON_GPUS
    return {key: _signature(found, least) for key, found in answers.items() if found}


def trained_probe(model: Any, device: torch.device, length: int, others: Iterable[int] = ()) -> Probe:
    """`length` is the one that it was trained at, and `others` are those that it is tested at."""
    lengths, quick = dict.fromkeys([length, max([length, *others])]), min(length, QUICK_LENGTH)
    keys = [f"model {quick}", f"training {quick}", *(f"evaluation {each}" for each in (quick, *lengths))]
    return take_probe(model, device, keys, seeds=(0, 1))


def steady_model(spec: RunSpec) -> Model:
    """Built from a fixed seed. What it draws from a generator of its own, and saves, gets fixed values instead."""
    models, task = [], spec.task.load()
    for _ in range(1 + spec.model.is_users):
        devices.seed_all(0)
        models.append(build_model(spec.model, task))
    for first, second in zip(models[0].state_dict().values(), models[-1].state_dict().values(), strict=True):
        if first is not second and not torch.allclose(first, second, equal_nan=True):
            first.copy_(0.1 * _noise(first.shape).abs())
    return models[0]


def built_probe(spec: RunSpec, model: Model, device: torch.device) -> Probe:
    """Of `steady_model`: on the CPU, unless it runs only on `device` or only at its full length. Empty if it fails."""
    task, longest = spec.task.load(), max(rung.task.load().length for rung in spec.rungs)
    for place, limit in dict.fromkeys([(_CPU, QUICK_LENGTH), (device, QUICK_LENGTH), (device, task.length)]):
        length, other = min(task.length, limit), min(max(task.length, longest), limit)
        keys = [f"evaluation {n}" for n in (length, _SHORT_LENGTH, other)]
        keys += [f"{kind} {length}" for kind in ("training", "disturbed", "gradients")]
        with devices.using(place, 1):
            probe = take_probe(model.to(place), place, keys, seeds=(0, 0))
        if probe.get(keys[0]):
            break
    else:
        return {}
    marks = [mark for layer in mixers_of(model) for mark in optimizer_marks(layer).values()]
    probe["marks"] = (0.0, float(int(json_hash(str(marks))[:8], 16)))
    return probe | rows_probe(spec)


def rows_probe(spec: RunSpec) -> Probe:
    """Of the rows that a user's task makes."""
    if not isinstance(task := spec.task.load(), Described) or spec.data:
        return {}
    rows = [_flat(torch.tensor(part)) for part in task.batch("train", 0, _OWN_ROWS)]
    return {f"rows {json_hash(spec.task.without_code)[:8]}": _signature([rows], _ON_CPUS)}
