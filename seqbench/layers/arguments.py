"""How a class or a function that builds a layer is called: where the width goes, and which options it has."""

import ast
import inspect
import re
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from inspect import Parameter
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, create_model
from torch import nn

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, fold, validate
from seqbench.core.sources import OURS
from seqbench.core.user_code import signature
from seqbench_baselines.config import BackboneConfig

Builder = Callable[..., Any]

_SURELY_WIDTH = ("d_model", "embed_dim", "n_embd", "model_dim")
_WIDTH = ("width", *_SURELY_WIDTH, "hidden_size", "dim", "input_size", "input_dim", "hidden_dim", "channels")
_LAYER = ("layer_idx", "layer_id", "layer_index")
_NO_WIDTH = re.compile(r"(^|_)(n?heads?|layer|len|length|max|state|expand|window|kernel|mode|chunk|rank|conv)($|_)")
_NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Arguments(NamedTuple):
    first: Parameter
    """The parameter that takes the width, or for a whole model the task."""
    options: dict[str, tuple[Any, Any]]
    """(annotation, default) by name. The default is ... where there is none."""
    filled: dict[str, str]
    """The options that get the "width" or the "layer" unless they are set, and those that are "left" to the builder."""
    open: bool
    """Whether other names can be set too, through **kwargs."""

    @property
    def whole_model(self) -> bool:
        return self.first.name == "task"

    def declares(self, name: str) -> bool:
        return fold(name) in map(fold, self.options)


def unwrapped(builder: Builder) -> Builder:
    return unwrapped(builder.func) if isinstance(builder, partial) else builder


def name_of(builder: Builder) -> str:
    inner = unwrapped(builder)
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")


def _is_torch_rnn(builder: Builder) -> bool:
    return getattr(unwrapped(builder), "__init__", None) in (nn.RNN.__init__, nn.GRU.__init__, nn.LSTM.__init__)


def _functions(builder: Builder) -> list[Callable[..., Any]]:
    """The constructors of a class and of its parents, to which **kwargs may lead; or the function itself."""
    inner = unwrapped(builder)
    if not isinstance(inner, type):
        return [inner]
    return [vars(c)["__init__"] for c in inner.__mro__ if "__init__" in vars(c) and c not in (nn.Module, object)]


def _parameters(builder: Builder) -> list[Parameter]:
    """The builder's parameters, without `self` and those that a partial has bound by position."""
    inner, functions = unwrapped(builder), _functions(builder)
    bound = isinstance(inner, type) + (len(builder.args) if isinstance(builder, partial) else 0)
    return list(signature(functions[0]).parameters.values())[bound:] if functions else []


def _width_parameter(parameters: list[Parameter]) -> Parameter:
    """The first parameter, unless it is plainly something else and another has one of the width's usual names."""
    first, by_name = parameters[0], {p.name: p for p in parameters}
    other = isinstance(first.default, str | bool | float) or first.annotation in (str, "str")
    if first.name in ("task", *_WIDTH) or not (other or _NO_WIDTH.search(first.name)):
        return first
    return next((by_name[name] for name in _WIDTH if name in by_name), first)


def _fields(function: Callable[..., Any], parameters: list[Parameter]) -> dict[str, tuple[Any, Any]]:
    hints = {}
    with suppress(NameError, TypeError):  # An annotation may name what only a type checker imports.
        hints = get_type_hints(function, include_extras=True)
    return {
        p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
        for p in parameters
        if p.kind in _NAMED
    }


def _passed_up(constructor: Callable[..., Any], parent: list[Parameter]) -> set[str]:
    """The parent's arguments for which a constructor has values of its own."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(constructor)))))
    except (OSError, TypeError, SyntaxError):
        return set()
    passed, defaulted = set(), set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        method, values = ast.unparse(call.func), [arg for arg in call.args if ast.unparse(arg) != "self"]
        if method.endswith(".__init__"):
            passed |= {p.name for p in parent[: len(values)]} | {str(keyword.arg) for keyword in call.keywords}
        elif method.endswith((".setdefault", ".get", ".pop")) and len(values) == 2:
            defaulted.add(ast.unparse(values[0]).strip("'"))
    looked_up = {node.value for node in nodes if isinstance(node, ast.Constant)}  # As in kwargs["heads"].
    return {name for name in passed if name not in looked_up} | defaulted


def _is_ours(function: Callable[..., Any]) -> bool:
    return function.__module__.partition(".")[0] in OURS


def arguments_of(builder: Builder) -> Arguments:
    """A baseline's are read once. A user's builder can change, and need not be hashable."""
    return _read_once(builder) if isinstance(builder, type) and _is_ours(builder) else _read(builder)


def _read(builder: Builder) -> Arguments:
    if _is_torch_rnn(builder):
        return Arguments(Parameter("width", Parameter.POSITIONAL_ONLY), {}, {}, open=True)
    bound, functions = builder.keywords if isinstance(builder, partial) else {}, _functions(builder)
    parameters = _parameters(builder)
    free = [p for p in parameters if p.name not in bound]
    example = "def __init__(self, width)" if isinstance(builder, type) else f"def {name_of(builder)}(width)"
    no_width = BadInput(f"{name_of(builder)} must take the width: write {example}")
    if not free:
        raise no_width
    first = _width_parameter(free)
    options = _fields(functions[0], [p for p in parameters if p is not first])
    left = set(bound)
    takes_more = parameters[-1].kind is Parameter.VAR_KEYWORD
    child, reaches = functions[0], takes_more
    for constructor in functions[1:]:
        inherited = list(signature(constructor).parameters.values())[1:]
        if not reaches or not inherited or inherited[0].kind is Parameter.VAR_POSITIONAL:
            break
        its_width = _width_parameter(inherited)
        first = first if first.kind in (first.POSITIONAL_ONLY, *_NAMED) else its_width
        new = {
            k: v for k, v in _fields(constructor, inherited).items() if k not in (*options, first.name, its_width.name)
        }
        if not _is_ours(child):
            left |= new.keys() & _passed_up(child, inherited)
        options, child, reaches = options | new, constructor, inherited[-1].kind is Parameter.VAR_KEYWORD
    if first.kind is Parameter.VAR_KEYWORD:
        raise no_width

    twins = (*_SURELY_WIDTH, *(["hidden_size"] if first.name.startswith("input_") else []))
    filled = {name: "width" for name in twins if name in options and options[name][1] is ...}
    filled |= dict.fromkeys(options.keys() & _LAYER, "layer")
    filled = ({} if first.name == "task" else filled) | dict.fromkeys(left, "left")
    return Arguments(first, options, filled, takes_more and not _is_ours(functions[0]))


_read_once = cache(_read)


def checked_values(builder: Builder, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, under the builder's own names and checked against its annotations."""
    arguments, name = arguments_of(builder), name_of(builder)
    if arguments.first.name in given:
        raise BadInput(f"{name}'s {arguments.first.name} is filled in by seqbench: for the width, set model.width")
    config, values = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False), {}
    for key, value in given.items():
        if key in arguments.options or not arguments.open:
            key = choose(key, arguments.options, f"{name} option")
            schema = create_model("Option", __config__=config, value=(arguments.options[key][0], ...))
            try:
                value = dict(validate(schema, {"value": value}, "model"))["value"]
            except BadInput as error:
                raise BadInput(str(error).replace("model.value", f"model.{key}")) from None
        values[key] = value
    return values


def checked_options(builder: Builder, given: dict[str, Any]) -> dict[str, Any]:
    """`checked_values`, plus the defaults that are plain values."""
    arguments, name, given, options = arguments_of(builder), name_of(builder), checked_values(builder, given), {}
    for key, (_, default) in arguments.options.items():
        if key in given:
            options[key] = given[key]
        elif key in arguments.filled:
            continue
        elif default is ... and key in BackboneConfig.model_fields:
            raise BadInput(f"{name} needs a value for {key}, and model.{key} is the backbone's: set model.{name}.{key}")
        elif default is ...:
            raise BadInput(f"{name} needs a value for {key}: pass --set model.{key}=VALUE")
        elif default is None or type(default) in (bool, int, str) or (type(default) is float and abs(default) < 1e300):
            options[key] = default
    return options | given


def call_of(builder: Builder, first: Any, layer: int, options: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The arguments by position and by name. `first` is the width, or a whole model's task."""
    if _is_torch_rnn(builder):
        return [first, first], {"batch_first": True} | options
    arguments, values = arguments_of(builder), {"width": first, "layer": layer}
    named = {name: values[role] for name, role in arguments.filled.items() if role in values} | options
    if arguments.first == _parameters(builder)[0] and arguments.first.kind is not Parameter.KEYWORD_ONLY:
        return [first], named
    return [], {arguments.first.name: first} | named
