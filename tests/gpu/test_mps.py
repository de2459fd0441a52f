"""Apple's GPUs have no float64. The meta device, with values and refusing that type, stands in for one."""

import pytest
import torch

from seqbench import evaluate, get_mixer
from seqbench.core import devices
from seqbench.core.errors import BadInput
from seqbench.train.run import check_and_run
from seqbench_baselines.registry import MIXERS
from tests.baselines.references import assert_near, randn
from tests.gpu.published import spec_of
from tests.gpu.stand_ins import META, pretend_card


@pytest.mark.parametrize("name", MIXERS)
def test_each_mixer_gives_the_cpu_s_numbers_without_float64(name):
    def numbers(x):
        y = mixer(x.requires_grad_())
        grads = torch.autograd.grad(y.square().sum(), [x, *mixer.parameters()], materialize_grads=True)
        steps = [mixer.step(x[:, 1], mixer.step(x[:, 0])[1])[0]] if mixer.causal else []
        return [part.detach().cpu() for part in (y, torch.cat([grad.flatten() for grad in grads]), *steps)]

    torch.manual_seed(0)
    mixer = get_mixer(name, 8).eval()
    wanted = numbers(randn(1, 70, 8))
    with pretend_card(float64=False):
        mixer.to(META)
        found = numbers(randn(1, 70, 8).to(META))
    for pair in zip(found, wanted, strict=True):
        assert_near(*pair, 1e-3)


@pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")
def test_a_whole_run_gives_the_cpu_s_result():
    settings = {"model.width": 4, "task.seq_len": 8, "train.steps": 2, "train.evaluations": 1, "train.batch_size": 2}
    settings |= {"train.validation_rows": 2, "train.test_rows": 2, "train.ess_samples": 1, "train.decay_penalty": 0.1}
    wanted = evaluate("dss,gated-deltanet", "cumsum", settings, device="cpu")
    spec = spec_of("dss,gated-deltanet", wanted.task.load(), settings)
    with pretend_card(float64=False):
        found, _ = check_and_run(spec, None, META, overwrite=False)
    assert (found.status, found.hardware["device"], bool(found.throughput)) == ("ok", "meta", True)
    assert (found.score, found.memory.ess) == pytest.approx((wanted.score, wanted.memory.ess), rel=1e-3)


def test_the_stand_in_refuses_float64():
    with pretend_card(float64=False), pytest.raises(TypeError, match="float64"):
        torch.ones(1, device=META).double()


@pytest.mark.parametrize("there", [True, False])
def test_the_name_is_accepted_where_there_is_one(there, monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: there)
    if there:
        assert spec_of("gla", "mqar", device=devices.pick_device(" MPS")).device == "mps"
    else:
        with pytest.raises(BadInput, match="no Apple GPU"):
            devices.pick_device("mps")
