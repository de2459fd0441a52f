"""Settings that the ESS studies share. The paper's exact grid is not public, so the published sizes are our own."""

from seqbench.core.settings import Settings

SMALL: Settings = {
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
PUBLISHED: Settings = {"model.width": 128, "train.lr": [1e-4, 4.64e-4, 2.15e-3, 1e-2]}


def mqar(pairs: int, published: bool) -> Settings:
    """As short as the pairs allow at the small size, and Zoology's vocabulary and recipe at the published one."""
    if published:
        return PUBLISHED | {"tasks": "mqar/paper", "task.kv_pairs": pairs, "task.seq_len": 8 * pairs}
    return SMALL | {"tasks": "mqar", "task.kv_pairs": pairs, "task.seq_len": 4 * pairs, "task.vocab_size": 64}
