"""Settings that the ESS studies share. docs/evidence.md gives the reasons."""

from seqbench.core.settings import Settings
from seqbench.studies.lab import Lab

QUICK: Settings = {
    "model.width": 32,
    "train.steps": 600,
    "train.batch_size": 32,
    "train.lr": 1e-2,
    "train.weight_decay": 0.1,
    "train.evaluations": 6,
    "train.validation_rows": 128,
    "train.test_rows": 512,
    "train.ess_budget": 0.3,
}
FULL: Settings = {
    "model.width": 64,
    "model.short_conv": 0,
    "model.tie_embeddings": False,
    "train.steps": 1000,
    "train.lr": 3e-3,
    "train.schedule": "trapezoid",
    "train.beta2": 0.95,
    "train.weight_decay": 0.1,
}
PUBLISHED: Settings = {"model.width": 128, "train.lr": [1e-4, 4.64e-4, 2.15e-3, 1e-2]}

_MQAR_VOCABULARY = 128


def mqar(lab: Lab, pairs: int, length: int | None = None) -> Settings:
    """By default as short as the pairs allow.

    At the full size it is a ladder, which doubles the pairs and then the length, as a model without a short
    convolution would otherwise spend most of its steps on a plateau.
    """
    length = length or 4 * pairs
    task = {"task.kv_pairs": pairs, "task.seq_len": length}
    if lab.size == "quick":
        return QUICK | task | {"tasks": "mqar", "task.vocab_size": 64}
    if lab.size == "published":
        return PUBLISHED | task | {"tasks": "mqar/paper"}
    rungs = [{"kv_pairs": min(pairs, steps // 4), "seq_len": steps} for steps in doubling(8, length)]
    return FULL | lab.ladder("mqar", rungs, vocab_size=_MQAR_VOCABULARY)


def doubling(first: int, last: int) -> list[int]:
    return [first * 2**k for k in range((last // first).bit_length())]
