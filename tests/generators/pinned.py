"""What seqbench has pinned for a task's preset."""

from seqbench.core.files import read_json
from seqbench.data import pins


def pin_of(task):
    """Its fingerprint, rows, sample_hash and content_hash, or None."""
    return read_json(pins.PATH).get(f"{task.label} v{task.version}")
