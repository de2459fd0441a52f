"""The table of answers, and how one takes the place of FLA's function while a layer runs."""

import inspect
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pkgutil import resolve_name
from types import BuiltinMethodType, CodeType, FunctionType
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import torch
from torch.utils.checkpoint import checkpoint

from seqbench.core.errors import BadInput
from seqbench.core.user_code import signature
from seqbench_baselines.backends import chosen, use_backend

Answer = TypeVar("Answer", bound=Callable[..., Any])
Way = Literal["operators", "parts", "plain", "kernels"]

ANSWERS: dict[str, tuple[Callable[..., Any] | str, Way]] = {}
"""By the `module:name` of FLA's function, method or autograd Function. An answer may be the name of another."""
DECLARED: dict[str, Callable[..., int]] = {}
"""By the module of one of FLA's layers, a method `state_size` for a state that cannot be counted."""

# These choose how FLA's kernels work, or shape a state that is refused. They change no output.
_HINTS = {"backend", "chunk_size", "checkpoint_level", "disable_recompute", "safe_gate", "state_v_first"}
_STATE = "output_final_state"
_GATE = {"A_log": None, "dt_bias": None}
_IN_KWARGS: dict[str, dict[str, Any]] = dict.fromkeys(["chunk_kda", "chunk_gdn2", "chunk_precond_kda"], _GATE)
_IN_KWARGS |= {"chunk_gated_delta_rule": _GATE | {"use_gate_in_kernel": False}, "causal_conv1d": {"seq_idx": None}}
"""The arguments that a function reads from its **kwargs, with their defaults. FLA ignores any others in silence."""
WITHOUT_FLOAT32 = {
    "chunk_delta_rule",
    "chunk_gated_delta_product",
    "chunk_dplr_delta_rule",
    "parallel_parallax",
    "chunk_momentum_delta_rule",
}


class Call(NamedTuple):
    """One call of a layer."""

    length: int
    on_card: bool
    measuring: bool
    """On a card, FLA's kernels serve unless this is set, or they lack float32."""
    float32: bool


calls: list[Call] = []
noted: list[set[Way]] = []
"""Each set gains the ways in which FLA's functions are computed."""


def answers(way: Way, *names: str) -> Callable[[Answer], Answer]:
    """The answer gets FLA's arguments by their names, with FLA's defaults, and with n^(-1/2) for a `scale` of None.

    An argument named `real` gets FLA's own function.
    """

    def add(answer: Answer) -> Answer:
        ANSWERS.update(dict.fromkeys(names, (answer, way)))
        return answer

    return add


class _NoState:
    """In the place of a final state, which many layers ask for and then drop."""

    def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise BadInput("without a GPU, FLA's scans give no final state: leave out output_final_state or use_cache")

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = _refuse
    __torch_function__: Any = classmethod(_refuse)

    def __getattr__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name.startswith("_") else self._refuse()


def _is_default(value: Any, default: Any) -> bool:
    return value is default or (type(value) in (int, float, str) and value == default)


class _Switch:
    """Between one function of FLA's and its answer."""

    def __init__(self, name: str, real: Callable[..., Any], parameters: list[inspect.Parameter]) -> None:
        answer, self.way = ANSWERS[name]
        self.answer = resolve_name(f"fla.{answer}") if isinstance(answer, str) else answer
        (self.module, self.name), self.real = name.split(":"), real
        self.order = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.defaults |= _IN_KWARGS.get(self.name, {})
        self.known = {*self.order, *self.defaults, "real"}
        self.taken = [name for name in signature(self.answer).parameters if name in self.known]
        if self.name == "chunk_precond_kda":  # Its layer passes this, and it always normalizes.
            self.defaults["use_qk_l2norm_in_kernel"] = True

    def _arguments(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], list[str]]:
        """Those that the answer takes, and the names of the others that ask for something."""
        given = self.defaults | dict(zip(self.order[: len(args)], args, strict=True)) | kwargs | {"real": self.real}
        if given.get("scale", 0) is None and (q := given.get("q", given.get("r"))) is not None:
            given["scale"] = q.shape[-1] ** -0.5
        if missing := self.known - given.keys():
            raise TypeError(f"FLA's {self.name} needs {', '.join(sorted(missing))}")
        taken = {name: given.pop(name) for name in self.taken}
        asked = [name for name, value in given.items() if not _is_default(value, self.defaults.get(name, ...))]
        return taken, [name for name in asked if name not in _HINTS and name != "real"]

    def is_answered(self, *args: Any, **kwargs: Any) -> bool:
        if not calls or not (call := calls[-1]).on_card:
            return bool(calls)
        is_needed = call.measuring or (call.float32 and self.name in WITHOUT_FLOAT32)
        if is_needed and set(self._arguments(args, kwargs)[1]) <= {_STATE}:
            return True
        for ways in noted:
            ways.add("kernels")
        return False

    def answered(self, *args: Any, **kwargs: Any) -> Any:
        taken, unknown = self._arguments(args, kwargs)
        if refused := ", ".join(name for name in unknown if name != _STATE):
            raise BadInput(f"FLA's {self.name} cannot take {refused} without a GPU: leave that out")
        for ways in noted:
            ways.add(self.way)
        if self.way == "plain" and not calls[-1].on_card:
            _warn_of_slowness(self.module.split(".")[1])
        # On a card, our operators would call FLA.
        with use_backend("chunked") if calls[-1].on_card and chosen() != "reference" else nullcontext():
            found = self.answer(**taken)
        return (found[0], *[_NoState()] * (len(found) - 1)) if _STATE in unknown else found

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return (self.answered if self.is_answered(*args, **kwargs) else self.real)(*args, **kwargs)


@cache
def _warn_of_slowness(folder: str) -> None:
    message = "warning: without a GPU, FLA's scan %s runs by its plain form, which is slow"
    logging.getLogger("seqbench").warning(message, folder)


def _copy(function: Any) -> Any:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _swap(function: Any, target: Callable[..., Any]) -> tuple[Any, CodeType, CodeType]:
    """The function, its code, and code that calls `target`. New code reaches all who have imported the function."""
    cells = ", ".join(f"_{i}" for i in range(len(function.__code__.co_freevars)))  # It must fit the closure.
    source = f"lambda {cells}: lambda *args, **kwargs: ('target'.__call__(*args, **kwargs), {cells})[0]"
    code = eval(compile(source, f"<{__name__}>", "eval"))(*function.__code__.co_freevars).__code__
    constants = tuple(target if each == "target" else each for each in code.co_consts)
    return function, function.__code__, code.replace(co_consts=constants)


def _run_now(function: Any, *args: Any, **kwargs: Any) -> Any:
    """For `checkpoint`, which would run the function again after the layer has returned."""
    if calls[-1].on_card and not (calls[-1].measuring or calls[-1].float32):
        return _checkpoint(function, *args, **kwargs)
    own = {*_checkpoint.__kwdefaults__, "preserve_rng_state"}
    return function(*args, **{name: value for name, value in kwargs.items() if name not in own})


_checkpoint = _copy(inspect.unwrap(checkpoint))


@cache
def swaps() -> list[tuple[Any, CodeType, CodeType]]:
    """Registers the answers that FLA's registry of back ends reaches, where they lie idle, and returns the others."""
    from fla import backends

    ours = type("Seqbench", (backends.BaseBackend,), {"backend_type": "seqbench", "priority": -1})
    own = vars(torch.autograd.Function)["apply"]  # From torch 2.14 it is in C, and so has no code to swap.
    apply = _copy(every_apply := getattr(own, "__func__", lambda cls, *a, **k: own(cls, *a, **k)))
    by_class: dict[type, _Switch] = {}
    found = [
        _swap(every_apply, lambda cls, *a, **k: by_class[cls](*a, **k) if cls in by_class else apply(cls, *a, **k)),
        _swap(inspect.unwrap(checkpoint), _run_now),
    ]
    for name in ANSWERS:
        try:
            theirs = resolve_name(f"fla.{name}")
        except ModuleNotFoundError:  # fla-core has no layers.
            continue
        parameters = list(signature(getattr(theirs, "forward", theirs)).parameters.values())
        if isinstance(theirs, type):
            by_class[theirs] = _Switch(name, partial(apply, theirs), parameters[1:])
            theirs.apply = classmethod(every_apply)  # type: ignore[attr-defined]
        elif inspect.unwrap(theirs) in backends._function_registries:
            switch = _Switch(name, theirs, parameters)
            verifier = partial(lambda switch, *a, **k: (switch.is_answered(*a, **k), "not in seqbench"), switch)
            backends.register(theirs, backend=ours, verifier=verifier)(switch.answered)
        else:
            found.append(_swap(theirs, _Switch(name, _copy(theirs), parameters)))
    spaces = [getattr(module, "__dict__", {}) for module in list(sys.modules.values())]
    for space in (resolve_name("fla.modules.activations:ACT2FN"), *spaces):  # As after `swish = SwishFunction.apply`.
        for key, value in list(space.items()):
            if type(value) is BuiltinMethodType and value.__name__ == "apply" and value.__self__ in list(by_class):
                space[key] = value.__self__.apply  # type: ignore[attr-defined]
    return found


@contextmanager
def answering(call: Call) -> Iterator[None]:
    changed = [] if calls else swaps()
    try:
        calls.append(call)
        for function, _, code in changed:
            function.__code__ = code
        yield
    finally:
        for function, code, _ in changed:
            function.__code__ = code
        calls.pop()
