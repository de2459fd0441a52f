"""Which of FLA's kernels is used when, with FLA's plain torch recurrence in their place. On a card, the real ones."""

import sys
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu
from seqbench import evaluate, use_backend
from seqbench_baselines.operators import fla
from tests.baselines import oracles
from tests.gpu.recurrences import FORMS, assert_matches, features


def naive(q, k, v, g, scale):
    return oracles.fla_naive_gla()(q * scale * q.shape[-1] ** 0.5, k, v, g)


@pytest.fixture
def ops(monkeypatch, tmp_path):
    """In the place of fla.ops, on the CPU."""
    ops = SimpleNamespace(chunk_gla=naive)
    monkeypatch.setitem(sys.modules, "fla.ops", ops)
    monkeypatch.setattr(fla, "_on_card", lambda _: True)
    monkeypatch.setattr(fla, "_SMALL", 0)
    monkeypatch.setattr(fla, "_tuning_lock", lambda *_: fla.FileLock(tmp_path / "lock"))
    fla.works.cache_clear()
    yield ops
    fla.works.cache_clear()


def path(form="key decay", dtype=torch.bfloat16, length=10, **sizes):
    return assert_matches(form, dtype, "cpu", 3e-2, length, **sizes)


@pytest.mark.parametrize(
    ("backend", "dtype", "used"),
    [
        ("auto", torch.bfloat16, True),
        ("auto", torch.float32, False),
        ("fused", torch.float32, True),
        ("fused", torch.float64, False),
        ("chunked", torch.bfloat16, False),
    ],
)
def test_the_back_end_and_the_type_decide(ops, backend, dtype, used):
    with use_backend(backend):
        assert (path(dtype=dtype) == "fla.chunk_gla") == used


def test_a_small_step_does_not_wait_for_triton(ops, monkeypatch, caplog):
    monkeypatch.setattr(fla, "_SMALL", 2**18)
    assert not path().startswith("fla")
    assert "FLA" not in caplog.text


@pytest.mark.parametrize(("n", "channels"), [(16, 8), (8, 16), (17, 16), (258, 16)])
def test_a_size_that_it_refuses_gets_our_scan_without_a_trial(ops, n, channels, caplog):
    assert not path(n=n, channels=channels).startswith("fla")
    assert "FLA" not in caplog.text


def test_one_trial_is_announced_and_is_in_the_type_and_the_sizes_of_the_call(ops, caplog):
    calls = []

    def noting(q, k, v, g, scale):
        calls.append((v.dtype, q.shape[2:], v.shape[2:]))
        return naive(q, k, v, g, scale)

    ops.chunk_gla = noting
    assert path(gate="wiping") == path(batch=3) == "fla.chunk_gla"
    assert calls == [(torch.bfloat16, (2, 16), (2, 32))] * 3
    assert caplog.text.count("Triton tunes it") == 1


def wrong_gradient(q, k, v, g, scale):
    return naive(q, k, v, 2 * g.detach() - g, scale)


@pytest.mark.parametrize("broken", [None, lambda q, k, v, g, scale: naive(q, k, v, g, 1.1), wrong_gradient])
def test_a_kernel_that_fails_its_trial_is_not_used(ops, broken, caplog):
    ops.chunk_gla = broken
    assert not path().startswith("fla")
    assert "not using FLA's chunk_gla" in caplog.text


def test_a_trial_may_fall_inside_activation_checkpointing(ops):
    given = fla.example(fla.GLA, 1, (1, 16, 16, 16), torch.bfloat16, "cpu")
    op = FORMS["key decay"].operator(*given[:2], given[3], None)
    torch.utils.checkpoint.checkpoint(op.apply, given[2], use_reentrant=False).sum().backward()
    assert (op.path, given[2].grad.shape) == ("fla.chunk_gla", given[2].shape)


def test_the_benchmark_s_direct_call_does_the_operator_s_work(ops):
    *given, u = features(10)
    path, (operator, direct, *_) = gpu.ways("key decay", [*given, u.bfloat16()])
    assert path == "fla.chunk_gla"
    assert torch.equal(operator()[0], direct()[2].transpose(1, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_the_real_kernels_on_a_card(form):
    pytest.importorskip("fla.ops")
    with use_backend("fused"):
        assert assert_matches(form, torch.bfloat16, "cuda", 5e-2, 300, n=32, channels=32).startswith("fla.")


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["gla", "gated-deltanet"])
def test_on_a_card_a_graph_holds_the_real_kernels(model):
    pytest.importorskip("fla.ops")
    settings = {"train.steps": 40, "train.evaluations": 5, "train.ess_budget": 0, "train.backend": "fused"}
    eager, captured = (evaluate(model, "mqar", settings | {"train.graph": on}, device="cuda") for on in (False, True))
    assert captured.paths == [*eager.paths, "cuda-graph"]
    assert any(path.startswith("fla.") for path in captured.paths)
    assert [p.loss for p in captured.curves[1:]] == pytest.approx([p.loss for p in eager.curves[1:]], rel=2e-3)


@pytest.mark.gpu
def test_on_a_card_fla_s_own_layer_trains_by_its_kernels_and_has_ess():
    pytest.importorskip("fla.layers")
    result = evaluate("fla.layers:GatedDeltaNet", "mqar", {"train.steps": 40, "model.width": 64}, device="cuda")
    assert result.paths == ["fla-0.6.2-kernels", "cuda-graph"]
    assert 1 <= result.memory.ess <= result.memory.tss == 32
