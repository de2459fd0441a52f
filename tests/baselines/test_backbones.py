import shutil

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from seqbench import get_mixer
from seqbench.records.verdict import Size
from seqbench_baselines.backbones import Backbone, DLRBlock, Interface, ShortConv, parameter_budget, parameter_count
from seqbench_baselines.config import BackboneConfig
from tests.baselines.references import assert_near, randn

TOKENS = torch.arange(30).view(3, 10) * 7 % 11


def build(mixer="gla", bottleneck=False, layers=2, **config):
    torch.manual_seed(0)
    mixers = [get_mixer(mixer, 8) for _ in range(layers)]
    return Backbone(mixers, Interface(11, 1, 11, bottleneck), BackboneConfig(width=8, **config))


@pytest.mark.parametrize("bottleneck", [False, True])
@pytest.mark.parametrize(
    "config",
    [
        {"short_conv": 3},
        {"mlp_ratio": 0, "tie_embeddings": False},
        {"backbone": "dlr"},
        {"backbone": "dlr", "glu": True, "prenorm": True, "mixer": "attention"},
    ],
)
def test_the_head_at_scored_positions_equals_the_head_everywhere(config, bottleneck):
    model, scored = build(bottleneck=bottleneck, **config), torch.tensor([0, 9, 10, 17, 29])
    assert_near(model(TOKENS, scored), model(TOKENS).flatten(0, 1)[scored])


@pytest.mark.parametrize("backbone", ["standard", "dlr"])
def test_the_mixer_gets_its_input_plus_the_convolution_of_it(backbone):
    model, seen = build(backbone=backbone, short_conv=3, conv_skip=True), []
    block, x = model.blocks[0], randn(2, 5, 8).float()
    block.mixer.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    block(x)
    u = F.layer_norm(x, (8,)) if backbone == "standard" else x
    convolved = F.conv1d(F.pad(u.mT, (2, 0)), block.short_conv.taps.T[:, None], groups=8).mT
    torch.testing.assert_close(seen[0], u + convolved)
    assert model.state_dict().keys() == build(backbone=backbone, short_conv=3).state_dict().keys()


class Sized(torch.nn.Module):
    def __init__(self, numbers, dtype=torch.float32):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(numbers, dtype=dtype))


def held_to_the_budget(mixers, width=32):
    config = BackboneConfig(width=width, mlp_ratio=3, equal_parameters=True)
    model = Backbone(mixers, Interface(None, 3, 1), config)
    return Size(parameters=parameter_count(model), budget=parameter_budget(model))


@given(st.sampled_from([16, 32, 64]), st.lists(st.floats(0, 8.5), min_size=1, max_size=4))
def test_the_mlps_make_up_for_the_mixers_to_within_two_percent(width, sizes):
    found = held_to_the_budget([Sized(int(size * width**2)) for size in sizes], width)
    attention = [get_mixer("attention", width) for _ in sizes]
    usual = parameter_count(Backbone(attention, Interface(None, 3, 1), BackboneConfig(width=width, mlp_ratio=3)))
    assert (found.budget, found.parameters, found.is_over_budget) == (usual, pytest.approx(usual, rel=0.02), False)


def test_a_complex_weight_counts_twice_a_shared_one_once_and_too_many_are_over_the_budget():
    shared = Sized(4000)
    assert held_to_the_budget([Sized(2000, torch.complex64)]) == held_to_the_budget([shared])
    assert held_to_the_budget([shared, shared]) == held_to_the_budget([shared, Sized(0)])
    assert [held_to_the_budget([Sized(size * 1024)]).is_over_budget for size in (9, 10)] == [False, True]


def test_the_bottleneck_passes_only_the_last_position():
    changed = TOKENS.clone()
    changed[:, :-1] = 0
    assert torch.equal(build("none", True)(changed), build("none", True)(TOKENS))
    outputs = build("gla", True)(TOKENS)
    assert not torch.allclose(build("gla", True)(changed)[:, 0], outputs[:, 0])
    assert not torch.allclose(outputs[:, 0], outputs[:, 1])


@pytest.mark.parametrize("name", ["dlr", "attention"])
def test_the_dlr_block_follows_its_equation(name):
    block, x = DLRBlock(get_mixer(name, 8), BackboneConfig(width=8)), randn(2, 5, 8)
    branch = F.gelu(block.mixer(x)) + (x if name == "attention" else 0)
    assert_near(block(x), F.layer_norm(x + block.linear(branch), (8,)))


@pytest.mark.parametrize(("taps", "length"), [(1, 4), (3, 1), (4, 9)])
def test_the_short_convolution_is_causal_and_depthwise(taps, length):
    conv, x = ShortConv(6, taps), randn(2, length, 6)
    assert_near(conv(x), F.conv1d(F.pad(x.mT, (taps - 1, 0)), conv.taps.T[:, None], groups=6).mT)


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
def test_generated_code_gives_the_same_outputs(device):
    model, tokens = build(layers=1, short_conv=3).to(device), TOKENS[:, :4].to(device)
    options = {"cpp.vec_isa_ok": False}  # This spares torch's trials of the CPU's vector instructions, which are slow.
    with torch.no_grad():
        assert_near(torch.compile(model, options=options)(tokens), model(tokens), 1e-4 if device == "cpu" else 2e-2)
