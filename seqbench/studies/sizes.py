"""Settings that the ESS studies share. docs/evidence.md gives the reasons."""

from seqbench.core.files import json_hash, write_text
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
    return ladder_up_to(lab, "mqar", "kv_pairs", pairs, length, vocabulary=128)


def ladder_up_to(lab: Lab, task: str, key: str, demand: int, length: int, vocabulary: int) -> Settings:
    """The full size's training, on rungs that double in length from 8. `key` is a quarter of it, up to `demand`."""
    lengths = [8 * 2**k for k in range((length // 8).bit_length())]
    rungs = ", ".join(f"{{ {key} = {min(demand, steps // 4)}, seq_len = {steps} }}" for steps in lengths)
    text = f'task = "{task}"\nlevel = "seq_len"\nparams = {{ vocab_size = {vocabulary} }}\nrungs = [{rungs}]\n'
    path = lab.out.absolute() / "ladders" / f"{task}-{json_hash(text)[:8]}.toml"
    write_text(path, text)
    return FULL | {"ladders": str(path)}
