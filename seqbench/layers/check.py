"""Whether a mixer or a whole model keeps the rules that make its scores mean something.

A check returns an outcome and its detail, or raises CheckFailed. A warning is for what does not spoil the scores.
"""

import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from seqbench.core.devices import same_random_numbers_after
from seqbench.core.errors import BadInput, CheckFailed, Leak, explain_error, optional
from seqbench.ess.reading import Undeclared, Unreadable, close, read_operators
from seqbench.ess.running import mixer_inputs
from seqbench.ess.state import Measurement, batch_first_hint, observing
from seqbench.layers.advice import NeedsGPU
from seqbench.layers.decoding import WrongStep, find_stepper
from seqbench.layers.leaks import ROUNDING, refuse_leak
from seqbench.layers.subject import RandomInputs, Subject, subjects_of
from seqbench.layers.whole import require_trained_and_saved
from seqbench.records.spec import RunSpec
from seqbench_baselines.outputs import output_of
from seqbench_baselines.stepping import NoSteps, checked_state
from seqbench_generators.task import Task

_BRIEF_TOKENS, _TRAINED_TOKENS, _QUICK_TOKENS, _FULL_TOKENS = 2**10, 2**12, 2**15, 2**19
_ODD_LENGTHS = (1, 2, 3, 7, 33, 67, 131)
_STATE_SECONDS, _DECODED_STEPS = 12.0, 128
_MODES = ("training", "evaluation")

Outcome = Literal["ok", "warning", "failed", "skipped"]
Answer = tuple[Outcome, str]


class Finding(NamedTuple):
    subject: str
    check: str
    outcome: Outcome
    detail: str


@torch.no_grad()
def shapes(subject: Subject) -> Answer:
    if subject.width and _takes_width_first(subject):
        raise CheckFailed(
            "it takes [batch, width, length], and a layer is given [batch, length, width]: transpose its input "
            "and output with x.mT, or set the option for that, such as S4's model.transposed=false"
        )
    for mode in _MODES:
        subject.module.train(mode == "training")
        subject(subject.draw(1))
    return "ok", f"at length {subject.task.length}"


def _takes_width_first(subject: Subject) -> bool:
    """Such a layer would run at a length that equals the width, so another is tried."""
    length = subject.task.length if subject.task.length != subject.width else max(2, subject.task.length // 2)

    def takes(x: Tensor) -> bool:
        with suppress(Exception), same_random_numbers_after():
            return output_of(subject.build(length=length).eval()(x.clone())).shape == x.shape
        return False

    x = subject.draw(2, length)
    return not takes(x) and takes(x.mT.contiguous())


def weights(subject: Subject) -> Answer:
    require_trained_and_saved(subject)
    return "ok", "each is trained, and all that shapes the output is saved"


@torch.no_grad()
def odd_lengths(subject: Subject) -> Answer:
    lengths = _other_lengths(subject)
    for length in lengths:
        subject(subject.draw(3, length))
    return "ok", ", ".join(map(str, lengths))


def _other_lengths(subject: Subject) -> list[int]:
    """A layer need not take more steps than it was told of. A whole model is told of the task's."""
    longest = subject.part.told_length or (max(_ODD_LENGTHS) if subject.width else subject.task.length)
    return [length for length in _ODD_LENGTHS if length <= longest]


def gradients(subject: Subject) -> Answer:
    subject.module.train()
    x = subject.draw(2)
    sources: dict[str, Tensor] = {name: p for name, p in subject.module.named_parameters() if p.requires_grad}
    if x.is_floating_point():
        sources["the input"] = x.requires_grad_()
    y = subject(x)
    if not y.requires_grad:
        raise CheckFailed("no gradient flows: the output is detached from the input and the parameters")
    found = torch.autograd.grad(y, list(sources.values()), torch.randn_like(y), allow_unused=True)
    grads = dict(zip(sources, found, strict=True))
    if broken := [name for name, grad in grads.items() if grad is not None and not grad.isfinite().all()]:
        raise CheckFailed(f"the gradient of {', '.join(broken)} is not finite")
    unused = [name for name, grad in grads.items() if grad is None]
    return "ok", f"finite, but none reaches {', '.join(unused)}" if unused else "finite"


@torch.no_grad()
def independent_rows(subject: Subject, modes: Sequence[str] = _MODES) -> Answer:
    for mode in modes:
        subject.module.train(mode == "training")
        x = subject.draw(3)
        y = subject(x)
        for row in range(3):
            others = subject.draw(3)
            others[row] = x[row]
            if (subject(others)[row] - y[row]).abs().max() > ROUNDING * y[row].abs().max():
                hint = batch_first_hint(subject.module)
                raise CheckFailed(f"in {mode} mode, row {row} of a batch changes when the other rows do{hint}")
    return "ok", "in training and evaluation mode"


def causality(subject: Subject) -> Answer:
    if not subject.is_causal:
        return "skipped", "it may see the whole sequence, so it is for bidirectional tasks only"
    lengths = sorted({subject.task.length, *_other_lengths(subject)[-2:]})
    for length in lengths:
        refuse_leak(subject.module, subject.draw, length, _FULL_TOKENS)
    every = lengths[-1] - 1 <= _FULL_TOKENS // lengths[-1]
    return "ok", f"at {'every position' if every else 'sampled positions'} of lengths {', '.join(map(str, lengths))}"


@torch.no_grad()
def operator(subject: Subject) -> Answer:
    try:
        readings = read_operators(subject.module.eval(), subject.draw(2, min(subject.task.length, 256)))
    except Undeclared as error:
        return "skipped", f"{error}, so it gets no ESS or TSS"
    except Unreadable as error:
        raise CheckFailed(str(error)) from None
    for op, channels in readings:
        matrix = op.matrix()
        values = torch.randn(2, op.heads, op.length, channels).to(matrix)
        plain = matrix @ values.reshape(2, op.heads, op.length * op.stride, -1)
        if not close(op.apply(values), plain.view(values.shape)):
            raise CheckFailed(f"{type(op).__name__}.apply(u) differs from its matrix() @ u")
    kinds = (f"{type(op.head(0, 0)).__name__} with {op.heads} heads" for op, _ in readings)
    return "ok", ", ".join(kinds) + ": it has ESS and TSS"


def state(subject: Subject) -> Answer:
    budget = subject.spec.train.state_budget
    if budget == 0:
        return "skipped", "train.state_budget is 0"
    try:
        with observing(subject.module, subject.device):
            found = Measurement.of(subject.module, subject.draw(8)).state(budget or _STATE_SECONDS)
    except Exception as error:
        return "skipped", str(error) if isinstance(error, BadInput) else f"measuring it raised {error!r:.200}"
    text = f"{found} ({found.reason})" if found.reason else str(found)
    return "warning" if found.above_declared else "ok", text


@torch.no_grad()
def decoding(subject: Subject) -> Answer:
    if not subject.is_causal:
        return "skipped", "it may see the whole sequence"
    x = subject.draw(2)
    try:
        stepper = find_stepper(subject.module.eval(), x)
        checked_state(stepper.step, x[:, :_DECODED_STEPS], subject(x)[:, :_DECODED_STEPS])
    except WrongStep as fault:
        return "warning", str(fault)
    except Exception as error:
        reason = str(error) if isinstance(error, NoSteps) else f"a step raised {error!r:.200}"
        return "skipped", f"{reason}, so it gets no decoding speed"
    return "ok", f"by {stepper.method}, which matches the parallel form"


_CHECKS = (shapes, weights, odd_lengths, gradients, independent_rows, causality, operator, state, decoding)
"""Each is shown under the name of its function."""


def _answer(check: Callable[[Subject], Answer], subject: Subject) -> Answer:
    try:
        return check(subject)
    except CheckFailed as fault:
        return "failed", str(fault)
    except NeedsGPU:
        raise
    except (Exception, SystemExit) as error:
        return "failed", explain_error(error) or traceback.format_exc()


def check_model(spec: RunSpec, task: Task, device: torch.device) -> list[Finding]:
    findings = []
    with same_random_numbers_after():
        for subject in subjects_of(spec, task, device):
            subject.jolt(subject.module)
            for check in _CHECKS:
                outcome, detail = _answer(check, subject)
                findings.append(Finding(subject.part.name, check.__name__.replace("_", " "), outcome, detail))
                if outcome == "failed" and check in (shapes, weights):
                    break  # The others would only say the same.
    return findings


def require_sound(spec: RunSpec, task: Task, device: torch.device, rungs: Sequence[int] = ()) -> None:
    """The quick part of the check, before training. `rungs` are a ladder's lengths.

    Baselines are only built, as the test suite runs the whole check on them.
    """
    for subject in subjects_of(spec, task, device):
        if not subject.part.location:
            continue
        try:
            subject.jolt(subject.module)
            shapes(subject)
            require_trained_and_saved(subject)
            # Otherwise a leak between rows would be named as one in time. A bidirectional task allows a batch norm.
            independent_rows(subject, _MODES if task.causal else ["evaluation"])
            if task.causal:
                refuse_leak(subject.module, subject.draw, task.length, _QUICK_TOKENS)
                others = {*rungs, *(task.at_length(n).length for n in spec.train.eval_lengths)} - {task.length}
                for length in sorted(others):
                    with optional(f"{subject.part.name} may not run at length {length}"):
                        refuse_leak(subject.module, subject.draw, length, _TRAINED_TOKENS)
        except CheckFailed as fault:
            raise CheckFailed(f"{subject.part.name} cannot run on {task.name}: {fault}") from None


def require_whole(spec: RunSpec, device: torch.device) -> None:
    """The check of weights alone, for a stored run that was never given it."""
    with same_random_numbers_after():
        for subject in subjects_of(spec, spec.task.load(), device):
            if subject.part.location:
                require_trained_and_saved(subject)


def require_no_leak(spec: RunSpec, task: Task, model: nn.Module, inputs: Tensor, brief: bool = False) -> None:
    """Test each mixer of a trained model, a baseline too, at the length of `inputs`, which are rows of the task."""
    if not task.causal:
        return
    tokens = _BRIEF_TOKENS if brief else _TRAINED_TOKENS
    for index, _, mixer, real in mixer_inputs(model.eval(), inputs):
        draw = RandomInputs(task, spec.model.width, inputs.device)
        try:
            refuse_leak(mixer, draw, inputs.shape[1], tokens, spec.train.precision == "bf16", real)
        except Leak as leak:
            raise Leak(f"{type(mixer).__name__} in layer {index}, once trained: {leak}") from None
