"""FLA's layers without Triton. interpreted.py compares their numbers with those of FLA's kernels."""

import copy
import inspect
import json
import os
import pickle
import shutil
import subprocess
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from seqbench import evaluate, get_task, load_model, measure_ess
from seqbench.core.errors import BadInput
from seqbench.ess.reading import Undeclared, read_operators
from seqbench.fla import answers, layers
from seqbench.layers.resolve import resolve
from tests.baselines.references import assert_near, randn
from tests.fla import table
from tests.fla.cases import FUNCTIONS, LAYERS
from tests.fla.table import every_layer, subject_of
from tests.seqbench.conftest import ONCE, TINY, _brief_timing, sets  # noqa: F401

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning:fla"),
    pytest.mark.skipif(torch.cuda.is_available(), reason="FLA's kernels would serve: see tests/gpu/test_fla.py"),
]

HEAD = """
import torch
import seqbench
from fla.modules import ShortConvolution
from fla.modules.activations import swish
from fla.ops import chunk_delta_rule, chunk_gated_delta_rule, chunk_gla, chunk_kda
from fla.ops.ttt import chunk_ttt_linear
from torch.utils.checkpoint import checkpoint


class Mine(seqbench.Mixer):
    def __init__(self, width):
        super().__init__(width, heads=2)
        self.conv = ShortConvolution(width, 3)
        self.start = torch.nn.Parameter(swish(torch.ones(width)))

    def operator(self, x):
        q = self.split(swish(self.conv(x)[0]))
        return seqbench.Recurrence(q, q, -q.abs())
"""
FORWARD = """
    operator = None

    def forward(self, x):
        q = self.conv(x)[0].unflatten(2, (2, -1))
        g = -q.abs()
        return ({}).flatten(2)
"""


@pytest.fixture
def mine(tmp_path):
    """A user's layer whose output is that expression."""

    def write(expression=None):
        (tmp_path / "mine.py").write_text(HEAD + (FORWARD.format(expression) if expression else ""))
        return f"{tmp_path / 'mine.py'}:Mine"

    return write


def test_the_table_is_current():
    assert table.table() == table.written()


def test_every_answer_is_among_those_compared_with_a_kernel(monkeypatch):
    used, answered = {name for name, _, _ in FUNCTIONS}, answers._Switch._arguments

    def note(switch, *arguments):
        used.add(switch.name)
        return answered(switch, *arguments)

    monkeypatch.setattr(answers._Switch, "_arguments", note)
    for name, options in LAYERS:
        layer = subject_of(every_layer()[name], **options).module
        layer(randn(1, 70, 32))
        with torch.no_grad():
            layer.eval()(randn(1, 20, 32))
    assert {name.partition(":")[2] for name in answers.ANSWERS} == used


def test_a_result_says_how_the_layer_ran_and_its_model_loads(tmp_path, recwarn):
    settings = {key: json.loads(value) for key, value in (each.split("=") for each in [*TINY, ONCE])}
    settings["train.state_budget"] = 0.05
    result = evaluate("fla.layers:GatedDeltaNet", "mqar", settings, out=tmp_path)
    assert result.paths == ["fused-delta-rule", "fla-0.6.2-operators", "fla-0.6.2-parts"]
    assert result.versions["fla-core"] == "0.6.2"
    assert 1 <= result.memory.ess <= result.memory.tss == 4
    assert [layer.numbers for layer in result.memory.state.layers] == [4 * 8 + 3 * 8] * 2
    assert result.throughput.decode_tokens_per_s
    assert not [each for each in recwarn if "changes nothing" in str(each.message)]
    model, tokens = load_model(tmp_path, model="fla.layers:GatedDeltaNet"), torch.arange(12)[None]
    assert_near(copy.deepcopy(model).double()(tokens), model(tokens))
    assert pickle.loads(pickle.dumps(model))(tokens).equal(model(tokens))


def options_of(model, width=32, **given):
    settings = {"model.width": width} | {f"model.{key}": value for key, value in given.items()}
    options = resolve(model, get_task("mqar"), settings, 0, torch.device("cpu")).model.parts[0].options
    return options["num_heads"], options["head_dim"], options["expand_v"]


def test_the_heads_fit_the_width_and_follow_what_is_given():
    model = every_layer()["GatedDeltaNet"]
    assert options_of(model) == (2, 16, 1)
    assert options_of(model, 512) == (4, 128, 1)
    assert options_of(model, 2048) == (6, 256, 2)
    assert options_of(model, num_heads="4") == (4, 8, 1)
    assert options_of(model, head_dim=8, expand_v=2) == (4, 8, 2)
    with pytest.raises(BadInput, match=r"model\.num_heads"):
        options_of(model, num_heads="many")
    kind = sys.modules["fla.layers"].GatedDeltaNet
    assert subject_of(partial(kind, num_heads=1)).module.head_dim == 32


def test_a_mixer_may_use_fla_s_parts_in_any_method(cli, mine):
    code, out, _ = cli("check", "--model", mine(), "--task", "cumsum", *sets("task.seq_len=16", "model.width=8"))
    assert code == 0, out
    assert "it has ESS and TSS" in out
    assert "from its last 3 inputs" in out


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        ("chunk_gla(q, q, q, g, initial_state=q[:, 0, :, :, None])[0]", "chunk_gla cannot take initial_state without"),
        ("chunk_gla(q, q, q, g, flag_of_next_year=False)[0]", "cannot take flag_of_next_year"),
        ("chunk_kda(q, q, q, g, g[..., 0], flag_of_next_year=None)[0]", "chunk_kda cannot take flag_of_next_year"),
        ("chunk_kda(q, q, q, g, g[..., 0], cu_seqlens=torch.tensor([0, 9]))[0]", "cannot take cu_seqlens"),
        ("chunk_delta_rule(q, q, q, g[..., 0], g=g[..., 0])[0]", "chunk_delta_rule cannot take g "),
        ("chunk_gated_delta_rule(q, q, q, g, g[..., 0])[0]", r"the g of .* must be \[batch, length, heads\]"),
        ("chunk_gla(q[:, :, :1], q[:, :, :1], q, g)[0]", "as many heads"),
        ("chunk_kda(q, q, q, g, g[..., 0], use_gate_in_kernel=True, dt_bias=q[0, 0, 0])[0]", "dt_bias is for 16"),
        ("chunk_kda(q, q, q, g)[0]", "chunk_kda needs beta"),
        ("self.conv(x[..., :8])[0]", "the convolution is for 32 channels"),
        ("q + chunk_gla(q, q, q, g, output_final_state=True)[1].sum()", "no final state"),
        ("torch.add(q, chunk_gla(q, q, q, g, output_final_state=True)[1])", "no final state"),
        ("chunk_ttt_linear(q, q, q, q[0, 0], q[0, 0], 0.1)[0]", "FLA's chunk_ttt_linear has no form"),
    ],
)
def test_what_has_no_answer_is_refused_by_name(mine, expression, said):
    subject = subject_of(mine(expression))
    with pytest.raises((ValueError, TypeError), match=said):
        subject(subject.draw(2))


def test_a_final_state_that_is_dropped_and_a_checkpoint_change_nothing(mine):
    def gradient(expression):
        x = randn(2, 9, 32).requires_grad_()
        return torch.autograd.grad(subject_of(mine(expression)).module(x).square().sum(), x)[0]

    wanted = gradient("chunk_gla(q, q, q, g)[0]")
    assert gradient("chunk_gla(q, q, q, g, output_final_state=True)[0]").equal(wanted)
    assert gradient("chunk_gla(q, q, q, g)[1] or chunk_gla(q, q, q, g)[0]").equal(wanted)
    assert gradient("checkpoint(chunk_gla, q, q, q, g=g, use_reentrant=False)[0]").equal(wanted)


def test_more_steps_than_positions_are_read_for_what_they_are(mine):
    def operator(padding, kept):
        padded = f"(torch.nn.functional.pad(t, (0, 0, 0, 0, {padding}), value=0.1) for t in (q, q, q, g))"
        scan = "lambda q, k, v, g: chunk_gated_delta_rule(q, k / 9, v, g[..., 0], g[..., 0].exp())"
        return read_operators(subject_of(mine(f"({scan})(*{padded})[0][:, {kept}]")).module, randn(2, 8, 32))[0][0]

    with pytest.raises(Undeclared, match="padding"):
        operator("0, 8", ":8")
    with_a_prefix = operator("8, 0", "8:")
    assert (with_a_prefix.length, with_a_prefix.stride) == (16, 1)


@pytest.mark.parametrize("ending", [None, ValueError, KeyboardInterrupt])
def test_fla_and_torch_are_as_they_were_when_the_layer_returns(ending):
    layer, x = subject_of(every_layer()["GatedDeltaNet"]).module, randn(1, 5, 32)
    before, q = [function.__code__ for function, _, _ in answers.swaps()], randn(1, 5, 2, 16)

    def end(*_):
        assert all(frame.frame.f_locals is not None for frame in inspect.stack(0))  # As a debugger reads them.
        if ending:
            raise ending

    with layer.o_proj.register_forward_hook(end), pytest.raises(ending or StopIteration):  # noqa: PT012
        layer(x)
        raise StopIteration
    assert before == [function.__code__ for function, _, _ in answers.swaps()]
    assert all(code.co_filename != f"<{answers.__name__}>" for code in before)
    ops = sys.modules["fla.ops"]
    for call in (lambda: ops.chunk_gla(q, q, q, q), lambda: ops.chunk_gated_delta_rule(q, q, q, q[..., 0], q[..., 0])):
        with pytest.raises(RuntimeError, match=r"Triton is not installed|active drivers"):
            call()
    assert ("triton" in sys.modules) == bool(find_spec("triton"))


def test_on_a_card_only_measuring_and_a_lack_of_float32_bring_the_answers(monkeypatch):
    """Here FLA's kernels cannot start, which shows where they are called."""
    layer, x = subject_of(every_layer()["GatedDeltaNet"]).module, randn(1, 5, 32)
    wanted = layer(x)[0]
    monkeypatch.setattr(layers, "_on_card", lambda _: True)
    with pytest.raises(RuntimeError, match=r"Triton is not installed|active drivers"):
        layer(x)
    assert len(read_operators(layer, x)) == 1
    assert_near(layer.eval()(x)[0], wanted)
    q = randn(1, 5, 2, 16)
    with answers.answering(answers.Call(5, on_card=True, measuring=False, float32=True)):
        assert sys.modules["fla.ops"].chunk_delta_rule(q, q, q, q[..., 0])[0].isfinite().all()


def test_torch_compile_gives_the_same_outputs():
    layer, x = subject_of(every_layer()["GatedDeltaNet"]).module, randn(1, 5, 32)
    assert_near(torch.compile(layer, backend="eager")(x)[0], layer(x)[0])


def test_log_linear_attention_has_a_memory_for_each_bit_of_its_position():
    subject = subject_of(every_layer()["LogLinearMamba2"], state_size=1)
    ((op, _),) = read_operators(subject.module.eval(), subject.draw(1, 32))
    ranks = [int(torch.linalg.matrix_rank(op.head(0, 0).block(i))) for i in range(1, 32)]
    assert measure_ess(op).tss.tolist() == [i.bit_count() for i in range(1, 32)]
    assert all(rank <= i.bit_count() for i, rank in enumerate(ranks, 1))
    assert ranks[0b10101 - 1] == 3
    assert subject.module.state_size(32) == 5 * 64 + 3 * 32


@pytest.mark.parametrize("name", ["GatedDeltaNet", "Comba", "GatedSlotAttention", "MesaNet", "BasedLinearAttention"])
def test_what_training_keeps_is_linear_in_the_length(name):
    def kept(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x.detach(), lambda x: x):
            layer(randn(1, length, 32))
        return sum(sizes)

    layer = subject_of(every_layer()[name]).module
    assert kept(2048) <= 4 * kept(512)


def said_by_check(folder, before=""):
    script = f"import sys\n{before}\nfrom seqbench.cli import main\nmain(['check', '--model', 'fla.layers:Comba'])"
    env = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run([sys.executable, "-c", script], cwd=folder, env=env, capture_output=True, text=True)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    return done.stderr


@pytest.mark.parametrize("version", ["0.6.2", "0.7.0"])
def test_an_edited_kernel_and_another_version_are_refused(tmp_path, version):
    shutil.copytree(Path(find_spec("fla").origin).parent, tmp_path / "fla")
    with (tmp_path / "fla/ops/comba/chunk.py").open("a") as file:
        file.write("SCALE = 2\n")
    (tmp_path / "fla_core-9.dist-info").mkdir()
    (tmp_path / "fla_core-9.dist-info/METADATA").write_text(f"Name: fla-core\nVersion: {version}\n")
    said = said_by_check(tmp_path)
    assert ("this is FLA 0.7.0" if version == "0.7.0" else f"those in {tmp_path / 'fla'} differ") in said
    assert "pip install flash-linear-attention==0.6.2" in said


def test_without_fla_the_extra_is_named(tmp_path):
    assert "`fla` extra" in said_by_check(tmp_path, "sys.modules['fla'] = None")
