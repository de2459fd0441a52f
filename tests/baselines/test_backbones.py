import shutil

import pytest
import torch
import torch.nn.functional as F

from seqbench import get_mixer
from seqbench_baselines.backbones import Backbone, DLRBlock, Interface, ShortConv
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
