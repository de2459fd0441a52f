"""Whether a mixer or a whole model keeps the rules that make its scores mean something."""

import inspect
import traceback
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all
from seqbench.core.errors import BadInput, CheckFailed, user_traceback
from seqbench.ess.reading import Undeclared, Unreadable, close, read_operators
from seqbench.models.build import build_mixer, build_model
from seqbench.runs.spec import RunSpec
from seqbench_generators.task import Task

_LEAK = 3e-5  # Of the largest output. An FFT's rounding reaches the past at about a hundredth of this.
_QUICK_TOKENS, _FULL_TOKENS, _TOKENS_AT_ONCE = 2**15, 2**19, 2**12
_ODD_LENGTHS = (1, 2, 3, 7, 33, 67, 131)


class Finding(NamedTuple):
    subject: str
    check: str
    outcome: Literal["ok", "failed", "skipped"]
    detail: str


class Skipped(Exception):
    """The check does not apply."""


class Subject:
    """A layer under test. Its weights are jolted, because a weight that starts at 0 can hide a leak."""

    def __init__(self, name: str, module: nn.Module, task: Task, width: int | None, device: torch.device) -> None:
        self.name, self.module, self.task, self.width, self.device = name, module.to(device), task, width, device
        self.random = torch.Generator().manual_seed(0)
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise BadInput(f"{name} has lazy parameters, which cannot be counted or saved: give them their sizes")
        with torch.no_grad():
            for p in module.parameters():
                if p.requires_grad and not (p != p.flatten()[:1]).any():
                    p.add_(0.1 * torch.randn(p.shape, generator=self.random).to(p))

    def draw(self, rows: int, length: int) -> Tensor:
        if self.width is None and self.task.tokens:
            return torch.randint(self.task.tokens, (rows, length), generator=self.random).to(self.device)
        return torch.randn(rows, length, self.width or self.task.channels, generator=self.random).to(self.device)

    def __call__(self, x: Tensor) -> Tensor:
        seed_all(0)  # The same dropout in every call.
        y = self.module(x.clone())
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
    for _ in subject.modes():
        subject(subject.draw(1, subject.task.length))
    return f"at length {subject.task.length}"


@torch.no_grad()
def odd_lengths(subject: Subject) -> str:
    lengths = _other_lengths(subject)
    for length in lengths:
        subject(subject.draw(3, length))
    return ", ".join(map(str, lengths))


def _other_lengths(subject: Subject) -> list[int]:
    """A layer that is told the sequence length need not take longer ones."""
    told = "seq_len" in inspect.signature(type(subject.module).__init__).parameters or subject.width is None
    return [length for length in _ODD_LENGTHS if not told or length <= subject.task.length]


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
def independent_rows(subject: Subject) -> str:
    for mode in subject.modes():
        x = subject.draw(3, subject.task.length)
        for row in range(3):
            others = subject.draw(3, subject.task.length)
            others[row] = x[row]
            y = subject(x)[row]
            if (subject(others)[row] - y).abs().max() > _LEAK * y.abs().max():
                raise CheckFailed(f"in {mode} mode, row {row} of a batch changes when the other rows do")
    return "in training and evaluation mode"


def causality(subject: Subject) -> str:
    if not getattr(subject.module, "causal", True) or not subject.task.causal:
        raise Skipped("it may see the whole sequence, so it is for bidirectional tasks only")
    lengths = sorted({subject.task.length, *_other_lengths(subject)[-2:]})
    every = all([_no_leak(subject, length, _FULL_TOKENS) for length in lengths])  # noqa: C419
    return f"at {'every position' if every else 'sampled positions'} of lengths {', '.join(map(str, lengths))}"


@torch.no_grad()
def _no_leak(subject: Subject, length: int, tokens: int) -> bool:
    """Change everything from a cut on, and see that nothing before it moves. True if every cut was tried."""
    count = max(1, tokens // length)
    cuts = (1 + torch.randperm(length - 1, generator=subject.random)[:count]).sort().values.to(subject.device)
    for mode in subject.modes():
        for some in cuts.split(max(1, _TOKENS_AT_ONCE // length)) if length > 1 else ():
            past = torch.arange(length, device=subject.device) < some[:, None]  # one row for each cut
            x, changed = subject.draw(len(some), length), subject.draw(len(some), length)
            changed[past] = x[past]
            y = subject(x)
            moved = (subject(changed) - y).abs().amax(-1) * past
            if moved.max() > _LEAK * y.abs().max():
                row, position = divmod(int(moved.argmax()), length)
                raise CheckFailed(
                    f"it sees the future: in {mode} mode at length {length}, output {position} "
                    f"moves by {moved.max():.2g} when only the inputs from {int(some[row])} on change"
                )
    return count >= length - 1


@torch.no_grad()
def operator(subject: Subject) -> str:
    subject.module.eval()
    try:
        readings = read_operators(subject.module, subject.draw(2, min(subject.task.length, 256)))
    except Undeclared as error:
        raise Skipped(f"{error}, so it gets scores and throughput but no ESS") from None
    except Unreadable as error:
        raise CheckFailed(str(error)) from None
    for op, channels in readings:
        matrix = op.matrix()
        values = torch.randn(2, op.heads, op.length, channels).to(matrix)
        plain = matrix @ (values if op.stride == 1 else values.flatten(2)[..., None])
        if not close(op.apply(values), plain.view(values.shape)):
            raise CheckFailed(f"{type(op).__name__}.apply(u) differs from its matrix() @ u")
    return ", ".join(f"{type(op).__name__} with {op.heads} heads" for op, _ in readings) + ": it has ESS and TSS"


_CHECKS: dict[str, Callable[[Subject], str]] = {
    "shapes": shapes,
    "odd lengths": odd_lengths,
    "gradients": gradients,
    "independent rows": independent_rows,
    "causality": causality,
    "operator": operator,
}


def _subjects(spec: RunSpec, task: Task, device: torch.device) -> Iterable[tuple[Subject, bool]]:
    """Each class of the model, and whether it is the user's."""
    torch.manual_seed(0)
    if (backbone := spec.model.backbone) is None:
        yield Subject(spec.model.name, build_model(spec.model, task).get_submodule("model"), task, None, device), True
        return
    for part in {(part.name, part.location): part for part in spec.model.parts}.values():
        yield Subject(part.name, build_mixer(part, backbone.width), task, backbone.width, device), bool(part.location)


def check_model(spec: RunSpec, task: Task, device: torch.device) -> list[Finding]:
    findings = []
    for subject, _ in _subjects(spec, task, device):
        for name, check in _CHECKS.items():
            try:
                findings.append(Finding(subject.name, name, "ok", check(subject)))
            except Skipped as reason:
                findings.append(Finding(subject.name, name, "skipped", str(reason)))
            except CheckFailed as fault:
                findings.append(Finding(subject.name, name, "failed", str(fault)))
            except Exception as error:
                findings.append(Finding(subject.name, name, "failed", user_traceback(error) or traceback.format_exc()))
            if name == "shapes" and findings[-1].outcome == "failed":
                break  # The others would only say the same.
    return findings


def require_sound(spec: RunSpec, task: Task, device: torch.device) -> None:
    """The quick part of the check. Baselines are only built: the test suite holds them to all of it."""
    for subject, from_user in _subjects(spec, task, device):
        try:
            if from_user:
                shapes(subject)
                if task.causal:
                    independent_rows(subject)  # Otherwise a leak between rows would be named as one in time.
                    _no_leak(subject, task.length, _QUICK_TOKENS)
        except CheckFailed as fault:
            raise CheckFailed(f"{subject.name} cannot run on {task.name}: {fault}") from None
