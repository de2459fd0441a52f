"""From a source to a dataset folder: the splits, the task that describes the rows, and their padding."""

import re
import tempfile
import warnings
from collections.abc import Generator, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash, write_json
from seqbench.core.progress import progress
from seqbench.data import output
from seqbench.data.card import VOCABULARY
from seqbench.data.generate import require_fit, write_shards
from seqbench.data.importing.blocks import Source
from seqbench.data.importing.encoding import Encoder
from seqbench.data.importing.floor import floor_of
from seqbench.data.importing.sources import Options
from seqbench.data.importing.spool import START, Row, Spool, windows
from seqbench.data.importing.tables import explaining
from seqbench.data.manifest import Manifest
from seqbench.data.stream import Batch, Span, cut
from seqbench.tasks.imported import Imported, check_name, imported
from seqbench.tasks.ladders import Ladder
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000
_BYTES_NGRAM, _TOKENS_NGRAM = 8, 2
_FEW_CLASSES = 32
_MOST_PADDING = 32
_MOST_WARNINGS = 10


def import_dataset(path: Path, out: Path, options: Options, overwrite: bool = False) -> tuple[Manifest, dict[str, str]]:
    """The manifest, and how the source was understood. Nothing is written to `out` until every row has been read."""
    name = options.name or re.sub(r"[^\w.-]+", "-", out.resolve().name).strip(".-")[:80] or "data"
    check_name(name)
    output.refuse_early(out, overwrite)
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        source = Source(path, out, options.checked(), scratch)
        spool = Spool(lambda: stack.enter_context(tempfile.TemporaryFile()))
        with explaining(path, source.form):
            encoder = Encoder(source)
            _fill(spool, encoder)
        labels, classes = encoder.labels.classes()
        _check_rows(encoder, spool)
        notes = source.notes.lines() + (_label_notes(encoder, labels) if labels else [])
        held_out = _held_out(spool.counts, options)
        rows = spool.divide(held_out, options.seed)
        for note in (*notes, *spool.shared()):
            warnings.warn(note, stacklevel=2)
        vocabulary = {"format": 1, "words": list(encoder.words), "labels": labels, "tokenizer": options.tokenizer}
        params = _params(encoder, spool, len(labels)) | {"vocabulary_hash": json_hash(vocabulary)}
        task = imported(name, params)
        require_fit(task, rows)
        output.prepare(out, Ladder.of(task), {"": sum(rows) * task.row_bytes}, overwrite)

        def batches(spans: Iterable[Span]) -> Generator[Batch, None, None]:
            return (_padded(task, *spool.rows(*span), classes) for span in spans)

        def write(folder: Path, manifest: Manifest) -> None:
            write_shards(batches, folder, manifest)
            write_json(folder / VOCABULARY, vocabulary)

        floor = floor_of(task, lambda split: batches(cut(task, split, 0, getattr(rows, split))), labels)
        task = imported(name, params | {"stated_floor": floor})
        plan = Manifest.plan(task, options.seed if held_out else 0, rows)
        return output.write_folder(out, plan, write, overwrite), _understood(encoder, spool, task, held_out)


def _fill(spool: Spool, encoder: Encoder) -> None:
    split, last = "", list[Row]()
    with progress(0, "reading", "row") as bar:
        for block in encoder.source.blocks():
            inputs, targets = encoder(block)
            if targets:
                rows = list(zip(inputs.lengths.tolist(), inputs.as_bytes(), targets.as_bytes(), strict=True))
            else:  # The last row waits, as the next piece of a text goes on in it.
                before = last.pop()[1] if block.continues and last else b""
                rows = list(windows(inputs.as_bytes(), encoder.window, before))
            spool.add(split, last)
            spool.add(block.split, rows[:-1])
            split, last = block.split, rows[-1:]
            bar.update(len(rows))
    spool.add(split, last)


def _check_rows(encoder: Encoder, spool: Spool) -> None:
    if not spool.lengths:
        raise BadInput(f"{encoder.source.first.file} has no rows")
    if 3 * encoder.doubts.counts.total() > encoder.rows:
        raise BadInput(encoder.doubts.lines()[0])
    longest = max(spool.lengths)
    mean = sum(steps * rows for steps, rows in spool.lengths.items()) / spool.lengths.total()
    if not encoder.options.length and longest > _MOST_PADDING * mean:
        cost = f"all would be padded to its {longest:,} steps, though the mean is {mean:,.0f}"
        raise BadInput(f"{encoder.longest[1]} is so long that {cost}: pass --length, with --cut if rows have targets")


def _label_notes(encoder: Encoder, labels: list[str]) -> list[str]:
    """What the user should know. This raises for what only the user can decide."""
    source, options, notes = encoder.source, encoder.options, list[str]()
    column = source.columns.target[0]
    may_be_row = options.targets not in (None, column) and options.header is None and not source.first.first_row
    for place, text, is_grave in encoder.labels.odd(column if may_be_row and source.first.separator else None):
        if is_grave and not options.predict:
            raise BadInput(f"{place}: {text}. Mend such rows, or pass --predict {encoder.goal} if it is a class")
        if len(notes) < _MOST_WARNINGS:
            notes.append(f"{place}: {text}")
    if len(encoder.labels) < 3:
        raise BadInput(f"every label in {column} is {labels[-1]!r}, so there is nothing to learn")
    if not options.predict and len(labels) > max(_FEW_CLASSES, min(4 * len(encoder.labels), encoder.rows / 2)):
        advice = "If they are quantities, pass --predict row-numbers or step-numbers"
        notes.append(f"{column} gives {len(labels):,} classes for {encoder.rows:,} rows. {advice}")
    return notes


def _held_out(counts: dict[str, int], options: Options) -> dict[str, int]:
    """How many training rows go to each split that the source lacks."""
    usual = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * counts["train"])))
    wanted = {}
    for split, asked in {"validation": options.validation, "test": options.test}.items():
        if counts[split] and asked:
            raise BadInput(f"the source has its own {split} split, which is kept: leave out --{split}")
        if not counts[split]:
            wanted[split] = asked or usual
    if sum(wanted.values()) >= counts["train"]:
        needed = " and ".join(f"{count:,} for {split}" for split, count in wanted.items()) or "it"
        advice = "give more data, fewer rows to hold out or, for text, a shorter --length"
        raise BadInput(f"there are {counts['train']:,} rows to train on, which is too few for {needed}: {advice}")
    return wanted


def _params(encoder: Encoder, spool: Spool, classes: int) -> dict[str, Any]:
    options, is_next = encoder.options, encoder.source.is_next
    steps = options.length or max(spool.lengths)
    ragged = min(spool.lengths) < steps
    extra = 1 if ragged or is_next else 0  # A token, or a channel, that tells padding.
    vocab_size = encoder.vocab_size + extra if encoder.vocab_size else None
    usual_ngram = _BYTES_NGRAM if encoder.kind == "bytes" and not encoder.tokenizer else _TOKENS_NGRAM
    return {
        "goal": encoder.goal,
        "bidirectional": options.bidirectional or encoder.goal.startswith("row"),
        "steps": steps,
        "ragged": ragged,
        "vocab_size": vocab_size,
        "input_size": 1 if vocab_size else encoder.widths["inputs"] + extra,
        "output_size": vocab_size if is_next else classes or encoder.widths["targets"],
        "ngram": (options.ngram or usual_ngram) if is_next else None,
        "stated_floor": 0.0,
        "source_hash": spool.digest.hexdigest(),
    }


def _padded(task: Imported, steps: Array, given: bytes, wanted: bytes, classes: Array) -> Batch:
    """`given` and `wanted` are the rows' inputs and targets, end to end."""
    padding = task.vocab_size - 1 if task.vocab_size else 0
    is_real = task.goal.endswith("numbers")
    inputs = np.full((len(steps), *task.input_column.shape), padding, task.input_column.dtype)
    targets = np.full((len(steps), *task.target_column.shape), np.nan if is_real else IGNORE, task.target_column.dtype)
    filled = np.arange(task.length) < steps[:, None]
    x = np.frombuffer(given, np.int32 if task.vocab_size else np.float32)
    if task.goal == "next":
        x = np.where(x == START, padding, x)
        ends = (steps + 1).cumsum()
        inputs[filled], targets[filled] = np.delete(x, ends - 1), np.delete(x, ends - steps - 1)
        return inputs, targets
    if task.vocab_size or not task.ragged:
        inputs.reshape(-1)[filled.repeat(task.input_size)] = x
    else:
        inputs[filled, :-1] = x.reshape(-1, task.input_size - 1)
        inputs[..., -1] = filled
    y: Array = np.frombuffer(wanted, np.float32 if is_real else np.int32)
    targets[filled[:, : targets.shape[1]]] = y.reshape(-1, task.outputs) if is_real else classes[y]
    return inputs, targets


def _understood(encoder: Encoder, spool: Spool, task: Imported, held_out: dict[str, int]) -> dict[str, str]:
    source, options = encoder.source, encoder.options
    first, columns = source.first, source.columns
    files = [f"{table.file} ({split})" for split, table in source.tables]
    files = files if len(files) < 4 else [*files[:3], f"and {len(files) - 3:,} more"]
    layout = f", with {first.separator!r} between cells and {'no' if first.first_row else 'a'} header"
    kind = f"tokens of {options.tokenizer}" if encoder.tokenizer else encoder.kind
    size = f"{encoder.vocab_size:,} in the vocabulary" if encoder.vocab_size else f"{encoder.widths['inputs']:,} a step"
    outputs = f"{len(encoder.labels) - 1:,} classes" if "label" in task.goal else f"{task.outputs:,} each"
    made = f"{' and '.join(held_out)} rows were drawn from the training rows with seed {options.seed}"
    inputs = columns.inputs[0] if len(columns.inputs) == 1 else f"{columns.inputs[0]} to {columns.inputs[-1]}"
    lengths = f"{min(spool.lengths):,} to {max(spool.lengths):,}, padded to " if task.ragged else ""
    return {
        "files": ", ".join(files) + (layout if first.separator else ""),
        "inputs": f"{inputs}, as {kind}: {size}",
        "targets": "the next token" if source.is_next else f"{columns.target[0]}, as {task.goal}: {outputs}",
        "steps": f"{lengths}{task.length:,}",
        "splits": made if held_out else "the source's own",
        "floor": f"{task.metric} {task.floor():.4g}",
    }
