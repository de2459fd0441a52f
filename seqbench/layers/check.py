"""Whether a mixer or a whole model keeps the rules that make its scores mean something."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from seqbench.core.devices import same_random_numbers_after
from seqbench.core.errors import BadInput, CheckFailed, Leak, explain_error, optional
from seqbench.ess.reading import Undeclared, Unreadable, close, read_operators
from seqbench.ess.state import Measurement, batch_first_hint, observing
from seqbench.layers.advice import NeedsGPU, saying_if_it_needs_a_gpu, warn_if_giant
from seqbench.layers.arguments import arguments_of
from seqbench.layers.build import build_mixer, build_model
from seqbench.layers.classes import load
from seqbench.layers.decoding import WrongStep, find_stepper
from seqbench.layers.leaks import ROUNDING, find_leak
from seqbench.layers.weights import repeatable
from seqbench.layers.whole import require_trained_and_saved
from seqbench.records.spec import Part, RunSpec, told_lengths
from seqbench_baselines.backbones import Backbone
from seqbench_baselines.outputs import output_of
from seqbench_baselines.stepping import NoSteps, checked_state
from seqbench_generators.task import Task

_BRIEF_TOKENS, _TRAINED_TOKENS, _QUICK_TOKENS, _FULL_TOKENS = 2**10, 2**12, 2**15, 2**19
_ODD_LENGTHS = (1, 2, 3, 7, 33, 67, 131)
_STATE_SECONDS, _DECODED_STEPS = 12.0, 128


class Finding(NamedTuple):
    subject: str
    check: str
    outcome: Literal["ok", "warning", "failed", "skipped"]
    detail: str


class Skipped(Exception):
    """The check does not apply."""


class Doubt(Exception):
    """Something to put right, which does not spoil the scores."""


class Subject:
    """A mixer under test, or without a `width` a whole model."""

    def __init__(
        self, name: str, module: nn.Module, task: Task, width: int | None, device: torch.device, told: int | None = None
    ) -> None:
        self.name, self.module, self.task, self.width, self.device = name, module.to(device), task, width, device
        self.builds: list[Callable[..., nn.Module]] = []
        """Each makes it anew, as one of the model's layers, and for another length if it is given one."""
        self.longest = told or (None if width else task.length)  # A layer need not take more than it was told of.
        self.random = torch.Generator().manual_seed(0)

    def jolt(self, module: nn.Module | None = None) -> None:
        """Move the weights as training would, because their start can hide a leak: a zero, or a causal pattern."""
        module = self.module if module is None else module
        weights = [p for p in module.parameters() if p.requires_grad]
        for p in weights:
            if not (p != p.flatten()[:1]).any():
                p.detach().add_(0.1 * torch.randn(p.shape, generator=self.random).to(p))
        with suppress(Exception), repeatable(module):  # The checks will say what is wrong.
            y = output_of(module(self.draw(2, self.task.length)))
            grads = torch.autograd.grad(y, weights, torch.randn_like(y), materialize_grads=True)
            for p, grad in zip(weights, grads, strict=True):
                p.detach().add_(1e-3 * grad.nan_to_num().sgn())

    def require_no_leak(self, length: int, tokens: int, mixed: bool = False, real: Tensor | None = None) -> None:
        if evidence := find_leak(self.module, self.draw, length, tokens, mixed, real):
            raise Leak(evidence)

    def draw(self, rows: int, length: int) -> Tensor:
        if self.width is None and self.task.tokens:
            return torch.randint(self.task.tokens, (rows, length), generator=self.random).to(self.device)
        return torch.randn(rows, length, self.width or self.task.channels, generator=self.random).to(self.device)

    def __call__(self, x: Tensor) -> Tensor:
        with repeatable(self.module), saying_if_it_needs_a_gpu(self.name, self.device.type == "cuda"):
            y = output_of(self.module(x.clone()))
        wanted = (*x.shape[:2], self.width or self.task.outputs)
        if not isinstance(y, Tensor) or y.shape != wanted or not y.is_floating_point():
            found = f"{y.dtype} {list(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
            raise CheckFailed(f"an input of shape {list(x.shape)} must give real numbers {list(wanted)}, not {found}")
        if not y.isfinite().all():
            raise CheckFailed(f"the output for an input of shape {list(x.shape)} is not finite")
        return y

    def modes(self) -> Iterable[str]:
        for mode in ("training", "evaluation"):
            self.module.train(mode == "training")
            yield mode


@torch.no_grad()
def shapes(subject: Subject) -> str:
    _require_width_last(subject)
    for _ in subject.modes():
        subject(subject.draw(1, subject.task.length))
    return f"at length {subject.task.length}"


def _require_width_last(subject: Subject) -> None:
    """Where the length equals the width, a layer that has them the other way round would run."""

    def takes(x: Tensor) -> bool:
        with suppress(Exception), same_random_numbers_after(), repeatable(module := subject.builds[0](length)):
            return output_of(module.eval()(x)).shape == x.shape
        return False

    length = subject.task.length if subject.task.length != subject.width else max(2, subject.task.length // 2)
    x = subject.draw(2, length)
    if subject.width and not takes(x) and takes(x.mT.contiguous()):
        raise CheckFailed(
            "it takes [batch, width, length], and a layer is given [batch, length, width]: transpose its input "
            "and output with x.mT, or set the option for that, such as S4's model.transposed=false"
        )


def weights(subject: Subject) -> str:
    for build in subject.builds:
        require_trained_and_saved(build, partial(subject.draw, 2, subject.task.length), subject.jolt)
    return "each is trained, and all that shapes the output is saved"


@torch.no_grad()
def odd_lengths(subject: Subject) -> str:
    lengths = _other_lengths(subject)
    for length in lengths:
        subject(subject.draw(3, length))
    return ", ".join(map(str, lengths))


def _other_lengths(subject: Subject) -> list[int]:
    return [length for length in _ODD_LENGTHS if length <= (subject.longest or length)]


def gradients(subject: Subject) -> str:
    subject.module.train()
    x = subject.draw(2, subject.task.length)
    sources: dict[str, Tensor] = {name: p for name, p in subject.module.named_parameters() if p.requires_grad}
    sources |= {"the input": x.requires_grad_()} if x.is_floating_point() else {}
    y = subject(x)
    if not y.requires_grad:
        raise CheckFailed("no gradient flows: the output is detached from the input and the parameters")
    found = torch.autograd.grad(y, list(sources.values()), torch.randn_like(y), allow_unused=True)
    grads = dict(zip(sources, found, strict=True))
    if broken := [name for name, grad in grads.items() if grad is not None and not grad.isfinite().all()]:
        raise CheckFailed(f"the gradient of {', '.join(broken)} is not finite")
    unused = [name for name, grad in grads.items() if grad is None]
    return f"finite, but none reaches {', '.join(unused)}" if unused else "finite"


@torch.no_grad()
def independent_rows(subject: Subject, modes: Sequence[str] = ("training", "evaluation")) -> str:
    for mode in (mode for mode in subject.modes() if mode in modes):
        x = subject.draw(3, subject.task.length)
        for row in range(3):
            others = subject.draw(3, subject.task.length)
            others[row] = x[row]
            y = subject(x)[row]
            if (subject(others)[row] - y).abs().max() > ROUNDING * y.abs().max():
                hint = batch_first_hint(subject.module)
                raise CheckFailed(f"in {mode} mode, row {row} of a batch changes when the other rows do{hint}")
    return "in training and evaluation mode"


def causality(subject: Subject) -> str:
    if not getattr(subject.module, "causal", True) or not subject.task.causal:
        raise Skipped("it may see the whole sequence, so it is for bidirectional tasks only")
    lengths = sorted({subject.task.length, *_other_lengths(subject)[-2:]})
    for length in lengths:
        subject.require_no_leak(length, _FULL_TOKENS)
    every = lengths[-1] - 1 <= _FULL_TOKENS // lengths[-1]
    return f"at {'every position' if every else 'sampled positions'} of lengths {', '.join(map(str, lengths))}"


@torch.no_grad()
def operator(subject: Subject) -> str:
    subject.module.eval()
    try:
        readings = read_operators(subject.module, subject.draw(2, min(subject.task.length, 256)))
    except Undeclared as error:
        raise Skipped(f"{error}, so it gets no ESS or TSS") from None
    except Unreadable as error:
        raise CheckFailed(str(error)) from None
    for op, channels in readings:
        matrix = op.matrix()
        values = torch.randn(2, op.heads, op.length, channels).to(matrix)
        plain = matrix @ values.reshape(2, op.heads, op.length * op.stride, -1)
        if not close(op.apply(values), plain.view(values.shape)):
            raise CheckFailed(f"{type(op).__name__}.apply(u) differs from its matrix() @ u")
    return ", ".join(f"{type(op).__name__} with {op.heads} heads" for op, _ in readings) + ": it has ESS and TSS"


def state(subject: Subject, budget: float) -> str:
    if not budget:
        raise Skipped("train.state_budget is 0")
    try:
        with observing(subject.module, subject.device):
            found = Measurement.of(subject.module, subject.draw(8, subject.task.length)).state(budget)
    except Exception as error:
        raise Skipped(str(error) if isinstance(error, BadInput) else f"measuring it raised {error!r:.200}") from None
    text = f"{found}{f' ({found.reason})' if found.reason else ''}"
    if found.above_declared:
        raise Doubt(text)
    return text


@torch.no_grad()
def decoding(subject: Subject) -> str:
    if not subject.task.causal or not getattr(subject.module, "causal", True):
        raise Skipped("it may see the whole sequence")
    x = subject.draw(2, subject.task.length)
    try:
        stepper = find_stepper(subject.module.eval(), x)
        checked_state(stepper.step, x[:, :_DECODED_STEPS], subject(x)[:, :_DECODED_STEPS])
    except WrongStep as fault:
        raise Doubt(str(fault)) from None
    except Exception as error:
        reason = str(error) if isinstance(error, NoSteps) else f"a step raised {error!r:.200}"
        raise Skipped(f"{reason}, so it gets no decoding speed") from None
    return f"by {stepper.method}, which matches the parallel form"


_CHECKS: dict[str, Callable[[Subject], str]] = {
    "shapes": shapes,
    "weights": weights,
    "odd lengths": odd_lengths,
    "gradients": gradients,
    "independent rows": independent_rows,
    "causality": causality,
    "operator": operator,
}


def _subjects(spec: RunSpec, task: Task, device: torch.device) -> Iterable[tuple[Subject, bool]]:
    """Each class of the model, newly built, and whether it is the user's."""
    torch.manual_seed(0)
    width, backbone, parts = spec.model.width, spec.model.backbone, spec.model.parts

    def build(part: Part, layer: int, length: int | None = None) -> nn.Module:
        told = {key: length for key in told_lengths(0, 0) if length and key in part.options}
        part = part.model_copy(update={"options": part.options | told})
        return (build_mixer(part, width, layer) if width else build_model(spec.model, task).get_submodule("model")).to(
            device
        )

    for part in {(part.name, part.location): part for part in parts}.values():
        places = [i for i in range(backbone.layers) if parts[i % len(parts)] == part] if backbone else [0]
        places = places if "layer" in arguments_of(load(part)).filled.values() else places[:1]
        subject = Subject(part.name, module := build(part, 0), task, width, device, part.told_length)
        subject.builds = [partial(build, part, place) for place in places]
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise BadInput(f"{part.name} has lazy parameters, which cannot be counted or saved: give them their sizes")
        if part.location and width:
            warn_if_giant(part.name, module, part.options, width, task.length)
        yield subject, bool(part.location)


def check_model(spec: RunSpec, task: Task, device: torch.device) -> list[Finding]:
    findings, budget = [], _STATE_SECONDS if spec.train.state_budget is None else spec.train.state_budget
    checks: dict[str, Callable[[Subject], str]] = {
        **_CHECKS,
        "state": partial(state, budget=budget),
        "decoding": decoding,
    }
    for subject, _ in _subjects(spec, task, device):
        subject.jolt()
        for name, check in checks.items():
            try:
                findings.append(Finding(subject.name, name, "ok", check(subject)))
            except Skipped as reason:
                findings.append(Finding(subject.name, name, "skipped", str(reason)))
            except Doubt as doubt:
                findings.append(Finding(subject.name, name, "warning", str(doubt)))
            except NeedsGPU:
                raise
            except CheckFailed as fault:
                findings.append(Finding(subject.name, name, "failed", str(fault)))
            except (Exception, SystemExit) as error:
                findings.append(Finding(subject.name, name, "failed", explain_error(error) or traceback.format_exc()))
            if name in ("shapes", "weights") and findings[-1].outcome == "failed":
                break  # The others would only say the same.
    return findings


def require_sound(spec: RunSpec, task: Task, device: torch.device, rungs: Sequence[int] = ()) -> None:
    """The quick part of the check, before training. `rungs` are a ladder's lengths.

    Baselines are only built, as the test suite runs the whole check on them.
    """
    for subject, from_user in _subjects(spec, task, device):
        if not from_user:
            continue
        try:
            subject.jolt()
            shapes(subject)
            weights(subject)
            # Otherwise a leak between rows would be named as one in time. A bidirectional task allows a batch norm.
            independent_rows(subject, ("training", "evaluation") if task.causal else ("evaluation",))
            if task.causal:
                subject.require_no_leak(task.length, _QUICK_TOKENS)
                for length in (*rungs, *(task.at_length(n).length for n in spec.train.eval_lengths)):
                    with optional(f"{subject.name} may not run at length {length}"):
                        subject.require_no_leak(length, _TRAINED_TOKENS)
        except CheckFailed as fault:
            raise CheckFailed(f"{subject.name} cannot run on {task.name}: {fault}") from None


def require_whole(spec: RunSpec, device: torch.device) -> None:
    """The check of weights alone, for a stored run that was never given it."""
    with same_random_numbers_after():
        for subject, from_user in _subjects(spec, spec.task.load(), device):
            if from_user:
                weights(subject)


def require_no_leak(spec: RunSpec, task: Task, model: nn.Module, inputs: Tensor, brief: bool = False) -> None:
    """Test each mixer of a trained model, a baseline too, at the length of `inputs`, which are rows of the task."""
    tokens = _BRIEF_TOKENS if brief else _TRAINED_TOKENS
    if not task.causal:
        return
    for index, (layer, real) in enumerate(_layer_inputs(model, inputs).items()):
        subject = Subject(type(layer).__name__, layer, task, spec.model.width, inputs.device)
        try:
            subject.require_no_leak(inputs.shape[1], tokens, spec.train.precision == "bf16", real)
        except Leak as leak:
            raise Leak(f"{subject.name} in layer {index}, once trained: {leak}") from None


@torch.no_grad()
def _layer_inputs(model: nn.Module, inputs: Tensor) -> dict[nn.Module, Tensor]:
    if not isinstance(model, Backbone):
        return {model.get_submodule("model"): inputs}
    found: dict[nn.Module, Tensor] = {}

    def note(mixer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        found[mixer] = arguments[0].float().clone()

    with ExitStack() as hooks:
        for block in model.blocks:
            hooks.enter_context(block.get_submodule("mixer").register_forward_pre_hook(note))
        model.eval()(inputs, inputs.new_zeros(1, dtype=torch.int64))
    return found
