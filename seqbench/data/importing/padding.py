"""The padding that rows came with: where it is marked, and where it only seems to be."""

import numpy as np

from seqbench.data.importing.cells import Column, Ragged, is_list, matches
from seqbench.data.importing.columns import Block, Findings
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

SEEMS_PADDED = "a row begins or ends with a run of a value that it has nowhere else: pass --padding VALUE, or none"


def _until_last(flags: Array, lengths: Array) -> Array:
    """Whether each step is its row's last flagged one, or comes before that."""
    return np.asarray(flags.cumsum() - flags < np.repeat(Ragged(flags, lengths).per_row(flags).cumsum(), lengths))


def _ignored(labels: Column, rows: Ragged) -> Array | None:
    """Where the labels are -100, if they repeat the inputs elsewhere, as for Hugging Face's trainer."""
    is_numbers = is_list(labels.cells) and "string" not in str(labels.cells.type)
    if is_numbers or matches(labels.cells, r"^(\[(\s*-?\d+,?)*\s*\]|(\s*-?\d+)+)$").all():
        given, lengths = labels.numbers()
        if given.shape == rows.values.shape and np.array_equal(lengths, rows.lengths):
            return given == IGNORE if ((given == rows.values) | (given == IGNORE)).all() else None
    return None


def real_steps(block: Block, rows: Ragged, kind: str, value: float | None, is_next: bool, notes: Findings) -> Array:
    """Those that are not padding by the mask, by `value` or, for the next token, by a label of -100 at the end."""
    keep, (_, _, inputs, labels, mask) = np.ones(len(rows.values), bool), block
    if mask.name and kind != "bytes":
        mask.refuse((found := mask.numbers()).lengths != rows.lengths, "is not as long as the inputs")
        keep = found.values != 0
    if value is not None and len(keep):
        real = ~np.isclose(rows.values, value, 0, 0, equal_nan=True).reshape(len(keep), -1).all(1)
        keep &= _until_last(real, rows.lengths)
        keep &= kind == "numbers" or _until_last(real[::-1], rows.lengths[::-1])[::-1]
    if kind == "tokens" and (ignored := _ignored(labels, rows)) is not None:
        if is_next:
            keep &= _until_last(~ignored, rows.lengths)
            notes.add(
                f"a token before the end is scored despite its {IGNORE}", rows.per_row(keep & ignored), inputs.place
            )
        else:
            text = f"{labels.name} is the same as the inputs: for the next token, pass --targets next"
            notes.add(text, rows.lengths > 0, inputs.place)
    notes.add("a step of padding is left out", rows.per_row(~keep), inputs.place)
    return keep


def seem_padded(rows: Ragged) -> Array:
    """Whether each row begins or ends with a run of a value that it has nowhere else."""
    marks, ends = rows.values.sum(1) if rows.values.ndim > 1 else rows.values, rows.lengths.cumsum()
    starts, found = ends - rows.lengths, np.zeros(len(ends), bool)
    for outer, inner in ((starts, starts + 1), (ends - 1, ends - 2)) if len(marks) else ():
        if (doubled := (value := marks.take(outer, mode="clip")) == marks.take(inner, mode="clip")).any():
            changes = np.diff(marks == np.repeat(value, rows.lengths), prepend=False)
            found |= doubled & (rows.per_row(changes) - changes.take(starts, mode="clip") == 1)
    return found
