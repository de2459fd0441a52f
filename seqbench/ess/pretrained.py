"""The operators of a pretrained language model on one text: attention matrices, or Mamba's recurrences."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench.core.errors import BadInput
from seqbench.ess.reading import Reading, close
from seqbench.ess.running import inputs_to
from seqbench_baselines.operators.dense import Dense
from seqbench_baselines.operators.selective import Selective

MAX_TOKENS = 1024


def _fetch(kind: str, name: str, **options: Any) -> Any:
    """No code or pickle that comes with a model is loaded."""
    try:
        import transformers
    except ImportError:
        raise BadInput("a pretrained model needs the `lm` extra: pip install transformers") from None
    try:
        return getattr(transformers, kind).from_pretrained(name, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0][:240]
        raise BadInput(f"cannot load {name!r} as a causal language model with safetensors weights: {reason}") from None


def load_tokenizer(name: str) -> tuple[Any, int]:
    """The tokenizer, and the most tokens that are measured at once."""
    config = _fetch("AutoConfig", name)
    limit = min(MAX_TOKENS, getattr(config, "max_position_embeddings", None) or MAX_TOKENS)
    return _fetch("AutoTokenizer", name), limit


def load_model(name: str) -> Any:
    options = {"use_safetensors": True, "dtype": torch.float32, "attn_implementation": "eager"}
    return _fetch("AutoModelForCausalLM", name, **options).eval()


def load_pretrained(name: str, text: str) -> tuple[Any, Tensor, list[str]]:
    """The model, the text's token ids and those tokens as text."""
    tokenizer, limit = load_tokenizer(name)
    ids = tokenizer(text)["input_ids"]
    if not 2 <= len(ids) <= limit:
        raise BadInput(f"the text has {len(ids):,} tokens, and must have from 2 to {limit:,}")
    return load_model(name), torch.tensor([ids]), [tokenizer.decode([i]) for i in ids]


@torch.no_grad()
def read_pretrained(model: Any, ids: Tensor) -> list[Reading]:
    """One operator for each layer."""
    config = model.config.get_text_config()
    if config.model_type == "mamba":
        return _mamba(model, ids)
    matrices = getattr(model(ids, output_attentions=True, use_cache=False), "attentions", None) or ()
    square = [m for m in matrices if m is not None and m.shape[2:] == (ids.shape[1],) * 2]
    if len(square) != config.num_hidden_layers:
        raise BadInput(
            f"a model of type {config.model_type!r} is not supported: every layer must be attention, or Mamba"
        )
    # With grouped queries too there is one T for each query head, and each mixes a head's worth of channels.
    size = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
    return [Reading(Dense(matrix), size or config.hidden_size // matrix.shape[1]) for matrix in square]


def _mamba(model: Any, ids: Tensor) -> list[Reading]:
    """Rebuilt from what goes into each mixer's projections, and checked against the mixer's own output."""
    mixers = [layer.mixer for layer in model.backbone.layers]
    projections = [each for mixer in mixers for each in (mixer.in_proj, mixer.x_proj, mixer.out_proj)]
    given = dict(inputs_to(projections, lambda: model(ids, use_cache=False)))
    readings = []
    for mixer in mixers:
        u = given[mixer.x_proj]
        step, b, c = mixer.x_proj(u).split([mixer.time_step_rank, mixer.ssm_state_size, mixer.ssm_state_size], -1)
        op = Selective(F.softplus(mixer.dt_proj(step)), mixer.A_log.exp(), b, c)
        gate = mixer.in_proj(given[mixer.in_proj]).chunk(2, -1)[1]
        y = op.apply(u.mT[..., None])[..., 0].mT + mixer.D * u
        if not close(y * F.silu(gate), given[mixer.out_proj]):
            raise BadInput("the recurrence read from this Mamba does not reproduce its output, so it is not measured")
        readings.append(Reading(op, 1))
    return readings
