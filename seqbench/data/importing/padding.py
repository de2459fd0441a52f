"""The padding that rows came with: where it is marked, and where it only seems to be."""

import numpy as np

from seqbench.data.importing.blocks import Block, Source
from seqbench.data.importing.cells import Column, Ragged, floats
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

SEEMS_PADDED = "a row begins or ends with a run of a value that it has nowhere else: pass --padding VALUE, or none"


def _until_last(flags: Array, lengths: Array) -> Array:
    """Whether each step is its row's last flagged one, or comes before that."""
    flags_by_row_end = Ragged(flags, lengths).per_row(flags).cumsum()
    return np.asarray(flags.cumsum() - flags < np.repeat(flags_by_row_end, lengths))


def _ignored(labels: Column, rows: Ragged) -> Array | None:
    """Where the labels are -100, if they repeat the inputs elsewhere, as for Hugging Face's trainer."""
    items, lengths = labels.items()
    if items.type.num_fields or rows.values.ndim > 1 or not np.array_equal(lengths, rows.lengths):
        return None
    values = floats(items)
    return values == IGNORE if ((values == rows.values) | (values == IGNORE)).all() else None


def real_steps(source: Source, block: Block, rows: Ragged, kind: str, padding: float | None) -> Array:
    """Those that are not padding by the mask, by their value or, for the next token, by a label of -100 at the end."""
    keep, place = np.ones(len(rows.values), bool), block.inputs.place
    if block.mask.name and kind != "bytes":
        mask = block.mask.numbers()
        block.mask.refuse(mask.lengths != rows.lengths, "is not as long as the inputs")
        block.mask.refuse(mask.values.ndim > 1 or mask.per_row(~(mask.values >= 0)), "is not a list of 0 and 1")
        keep = mask.values != 0
    if padding is not None and kind != "words" and len(keep):
        is_padding = np.isnan(rows.values) if np.isnan(padding) else rows.values == padding
        is_real = ~is_padding.reshape(len(keep), -1).all(1)
        keep &= _until_last(is_real, rows.lengths)
        has_begun = _until_last(is_real[::-1], rows.lengths[::-1])[::-1]
        if kind == "numbers":  # A signal may well begin with zeros.
            source.notes.add("padding at a row's start is kept", rows.per_row(keep & ~has_begun), place)
        else:
            keep &= has_begun
    ignored = _ignored(block.targets, rows) if kind == "tokens" and block.targets.name else None
    if ignored is not None and source.is_next:
        keep &= _until_last(~ignored, rows.lengths)
        source.notes.add(f"a token before the end is scored despite its {IGNORE}", rows.per_row(keep & ignored), place)
    elif ignored is not None:
        text = f"{block.targets.name} is the same as the inputs: for the next token, pass --targets next"
        source.notes.add(text, rows.lengths > 0, place)
    source.notes.add("a step of padding is left out", rows.per_row(~keep), place)
    return keep


def seem_padded(rows: Ragged) -> Array:
    """Whether each row begins or ends with a run of a value that it has nowhere else."""
    found = np.zeros(len(rows.lengths), bool)
    if not len(rows.values):
        return found
    marks = rows.values.sum(1) if rows.values.ndim > 1 else rows.values
    ends = rows.lengths.cumsum()
    starts = ends - rows.lengths
    for outer, inner in ((starts, starts + 1), (ends - 1, ends - 2)):
        value = marks.take(outer, mode="clip")
        is_run = value == marks.take(inner, mode="clip")
        if is_run.any():
            changes = np.diff(marks == np.repeat(value, rows.lengths), prepend=False)
            found |= is_run & (rows.per_row(changes) - changes.take(starts, mode="clip") == 1)
    return found
