"""The answers against FLA's real kernels, under Triton's interpreter. `make fla` runs a part, and `make oracles` all.

A layer is run by its answers, and each call that it makes is then repeated on FLA's kernel. So is the whole layer.
"""

import inspect
import os
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

from tests.gpu.triton_without_a_card import interpret

os.environ["TORCHDYNAMO_DISABLE"] = "1"
interpret()

from fla.ops.mesa_net import chunk_h_fwd  # noqa: E402

from seqbench import evaluate  # noqa: E402
from seqbench.fla import answers, layers  # noqa: E402
from seqbench.fla.answers import ANSWERS, Call, answering  # noqa: E402
from tests.baselines.references import randn  # noqa: E402
from tests.fla.cases import FUNCTIONS, LAYERS  # noqa: E402
from tests.fla.table import every_layer, subject_of  # noqa: E402
from tests.seqbench.conftest import _brief_timing, brief  # noqa: E402, F401

pytestmark = pytest.mark.filterwarnings("ignore")
# MesaNet keeps its states in bfloat16, which the interpreter lacks.
chunk_h_fwd.torch = SimpleNamespace(**vars(torch) | {"bfloat16": torch.float16})
LENGTH = 70  # More than a chunk. In evaluation, up to 64 steps take another kernel.
# These kernels refuse float32, or round to float16 inside.
IN_FLOAT16 = ("chunk_delta_rule", "chunk_gated_delta_product", "chunk_momentum_delta_rule", "chunk_mesa_net")
IN_FLOAT16 += ("parallel_parallax",)


def tolerance(name):
    return 1e-2 if name.endswith(IN_FLOAT16) else 2e-4


def tensors(found):
    return [x for x in (found if isinstance(found, tuple | list) else [found]) if isinstance(x, Tensor)]


def results(function, leaves, with_gradients):
    """The outputs, and the gradients of a fixed sum of them."""
    with torch.set_grad_enabled(with_gradients):
        outputs = tensors(function())
    if not with_gradients:
        return outputs
    total = sum((y * randn(*y.shape, seed=i)).sum() for i, y in enumerate(outputs) if y.requires_grad)
    return [*outputs, *torch.autograd.grad(total, leaves, materialize_grads=True)]


def assert_same(ours, theirs, names, tolerance):
    """A gradient that is far smaller than the others is held to their rounding."""
    least = 1e-3 * max(x.float().norm() for x in theirs)
    names = ["output"] * (len(ours) - len(names)) + names
    for name, x, y in zip(names, ours, theirs, strict=True):
        assert x.shape == y.shape, name
        assert (x.float() - y.float()).norm() < tolerance * y.float().norm().clamp_min(least), name


def narrowed(name, arguments):
    narrow = [key for key in ("q", "r", "k", "v", "p", "beta", "eta") if key in arguments]
    return arguments | {key: arguments[key].half() for key in narrow if name.endswith(IN_FLOAT16)}


def assert_answered(name, arguments, with_gradients):
    theirs = resolve_name(f"fla.{name}")
    leaves = {key: x.detach().clone().requires_grad_() for key, x in arguments.items() if isinstance(x, Tensor)}

    def call(arguments):
        arguments = {key: x.clone() if isinstance(x, Tensor) else x for key, x in arguments.items()}
        if not isinstance(theirs, type):
            return theirs(**arguments)
        bound = inspect.signature(theirs.forward).bind(None, **arguments)
        bound.apply_defaults()
        return theirs.apply(*bound.args[1:])

    def answer():
        with answering(Call(LENGTH, on_card=False, measuring=False, float32=True)):
            return call(arguments | leaves)

    def real():
        found = call(narrowed(name, arguments | leaves))
        return found[: len(tensors(answer()))] if isinstance(found, tuple) else found

    found = [results(way, list(leaves.values()), with_gradients) for way in (answer, real)]
    assert_same(*found, [f"{name} {key}" for key in leaves if with_gradients], tolerance(name))


@pytest.fixture
def made_calls(monkeypatch):
    """By its name and its flags, the arguments of each kind of call that is answered."""
    made, answered = {}, answers._Switch._arguments

    def note(switch, args, kwargs):
        name, given = f"{switch.module}:{switch.name}", dict(zip(switch.order, args, strict=False)) | kwargs
        if "self" not in given:
            made[name, repr([x.shape if isinstance(x, Tensor) else x for x in given.values()])] = given
        return answered(switch, args, kwargs)

    monkeypatch.setattr(answers._Switch, "_arguments", note)
    return made


@pytest.fixture
def as_on_a_card(monkeypatch):
    """FLA's kernels then serve, in the types that they want."""

    def start():
        call = answers._Switch.__call__

        def real(switch, *args, **kwargs):
            if switch.name == "LogLinearMamba2.forward":
                return switch.answered(*args, **kwargs)
            if not switch.name.endswith(IN_FLOAT16):
                return call(switch, *args, **kwargs)
            y = switch.real(**narrowed(switch.name, dict(zip(switch.order, args, strict=False)) | kwargs))
            return y.float() if isinstance(y, Tensor) else (y[0].float(), *y[1:])

        monkeypatch.setattr(layers, "_on_card", lambda _: True)
        monkeypatch.setattr(answers._Switch, "__call__", real)
        monkeypatch.setattr(answers, "WITHOUT_FLOAT32", ())

    return start


@pytest.mark.parametrize("mode", ["training", "evaluation"])
@pytest.mark.parametrize(("name", "options"), LAYERS, ids=lambda x: x if isinstance(x, str) else ",".join(x))
def test_a_layer_and_each_of_its_calls(name, options, mode, made_calls, as_on_a_card):
    subject, training = subject_of(every_layer()[name], **options), mode == "training"
    subject.jolt(layer := subject.module.train(training))
    x, weights = randn(1, LENGTH if training else 20, 32).requires_grad_(), dict(layer.named_parameters())

    def run():
        torch.manual_seed(0)
        return results(lambda: layer(x), [x, *weights.values()], training)

    made_calls.clear()
    ours, calls = run(), list(made_calls.items())
    assert calls
    for (function, _), arguments in calls:
        assert_answered(function, arguments, training)
    as_on_a_card()
    with layers.noting_paths(paths := []):
        theirs = run()
    assert "fla-0.6.2-operators" not in paths
    loosest = max(tolerance(function) for (function, _), _ in calls)
    # A weight's gradient sums terms that cancel. For PrecondKDA's dt_bias, the kernel is 5e-4 off the float64 value.
    assert_same(ours, theirs, ["x", *weights] if training else [], max(1e-3, 2 * loosest))


@pytest.mark.usefixtures("brief")
def test_on_a_card_fla_s_kernels_train_and_our_operators_measure(monkeypatch):
    rows = {"train.batch_size": 2, "train.validation_rows": 2, "train.test_rows": 2}
    settings = rows | {"train.steps": 2, "model.width": 16, "model.layers": 1, "task.seq_len": 4}
    on_the_cpu = evaluate("fla.layers:HGRNAttention", "cumsum", settings=settings)
    monkeypatch.setattr(layers, "_on_card", lambda _: True)
    result = evaluate("fla.layers:HGRNAttention", "cumsum", settings=settings)
    assert result.paths == ["fla-0.6.2-kernels"]
    assert result.score == pytest.approx(on_the_cpu.score, rel=1e-3)
    assert result.memory.ess == pytest.approx(on_the_cpu.memory.ess, rel=1e-3)
    assert result.memory.model_state == on_the_cpu.memory.model_state


@pytest.mark.parametrize(("name", "arguments", "with_gradients"), FUNCTIONS, ids=[case[0] for case in FUNCTIONS])
def test_a_call_that_no_layer_makes(name, arguments, with_gradients):
    (name,) = (each for each in ANSWERS if each.endswith(f":{name}"))
    assert_answered(name, arguments, with_gradients)
