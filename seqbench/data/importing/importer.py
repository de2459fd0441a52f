"""From the spool to a dataset folder: the splits, the task that describes the rows, its floor, and the padding."""

import re
import warnings
from collections.abc import Callable, Generator, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash, write_json
from seqbench.data import output
from seqbench.data.card import VOCABULARY
from seqbench.data.generate import require_fit, write_shards
from seqbench.data.importing.reading import find_files, open_reader
from seqbench.data.importing.rows import START, Encoder, Options
from seqbench.data.importing.spool import Spool, open_spool
from seqbench.data.manifest import Manifest
from seqbench.data.stream import Batch, Span, cut
from seqbench.tasks.imported import Imported, check_name, imported
from seqbench.tasks.ladders import Ladder
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.1, 10_000
_FEW_CLASSES = 32
_BYTES_NGRAM, _TOKENS_NGRAM = 8, 2
_MOST_CELLS = 2**22

Batches = Callable[[str], Iterable[Batch]]


def import_dataset(
    path: Path, out: Path, options: Options, overwrite: bool = False
) -> tuple[Manifest, list[tuple[str, str]]]:
    """The manifest, and how the source was understood. Nothing is written to `out` until every row has been read."""
    name = options.name or re.sub(r"[^\w.-]+", "-", out.resolve().name).strip(".-")[:80] or "data"
    check_name(name)
    output.refuse_early(out, overwrite)
    source = find_files(path, options.format, out, options.one_split)
    with open_spool() as spool:
        with open_reader(source.format, options.encoding, not options.no_quoting) as reader:
            encoder = Encoder(source, reader, options)
            encoder.fill(spool)
        held_out = _held_out(spool.counts, options)
        rows = spool.divide(held_out, options.seed)
        for (first, second), count in spool.shared().items():
            shared = f"{count:,} of the {getattr(rows, first):,} {first} rows have the same inputs as a {second} row"
            warnings.warn(f"{shared}, so a model may score by having seen them", stacklevel=2)

        labels, classes = encoder.targets.classes() if "label" in encoder.goal else ([], np.empty(0))
        if labels:
            _check_labels(str(encoder.target_column), labels, len(classes) - 1, sum(rows), encoder.targets.guessed)
        vocabulary = {
            "format": 1,
            "words": list(encoder.inputs.words),
            "labels": labels,
            "tokenizer": options.tokenizer,
        }
        params = _params(encoder, spool, len(labels)) | {"vocabulary_hash": json_hash(vocabulary)}
        task = imported(name, params)
        require_fit(task, rows)
        output.prepare(out, Ladder.of(task), {"": sum(rows) * task.row_bytes}, overwrite)

        def batches(spans: Iterable[Span]) -> Generator[Batch, None, None]:
            return (_padded(task, spool, classes, span) for span in spans)

        def write(folder: Path, manifest: Manifest) -> None:
            write_shards(batches, folder, manifest)
            write_json(folder / VOCABULARY, vocabulary)

        floor = _floor(task, lambda split: batches(cut(task, split, 0, getattr(rows, split))), labels)
        task = imported(name, params | {"stated_floor": floor})
        plan = Manifest.plan(task, options.seed if held_out else 0, rows)
        return output.write_folder(out, plan, write, overwrite), _understood(encoder, spool, task, held_out)


def _check_labels(column: str, labels: list[str], seen: int, rows: int, guessed: bool) -> None:
    if seen < 2:
        raise BadInput(f"every label in {column} is {labels[-1]!r}, so there is nothing to learn")
    if twins := len(labels) - len({label.casefold() for label in labels}):
        warnings.warn(f"{twins:,} labels differ from another only in case", stacklevel=2)
    if guessed and len(labels) > max(_FEW_CLASSES, min(4 * seen, rows / 2)):
        advice = "If they are quantities, pass --predict row-numbers or step-numbers"
        warnings.warn(f"{column} gives {len(labels):,} classes for {rows:,} rows. {advice}", stacklevel=2)


def _held_out(counts: dict[str, int], options: Options) -> dict[str, int]:
    """How many training rows go to each split that the source lacks."""
    usual, wanted = min(_MOST_HELD_OUT, max(1, round(_HELD_OUT_SHARE * counts["train"]))), {}
    for split, asked in {"validation": options.validation, "test": options.test}.items():
        if counts[split] and asked:
            raise BadInput(f"the source has its own {split} split, which is kept: leave out --{split}")
        if not counts[split]:
            wanted[split] = asked or usual
    if sum(wanted.values()) >= counts["train"]:
        needed = " and ".join(f"{count:,} for {split}" for split, count in wanted.items())
        advice = "give more data, fewer rows to hold out or, for text, a shorter --length"
        raise BadInput(
            f"there are {counts['train']:,} rows to train on, which is too few for {needed or 'it'}: {advice}"
        )
    return wanted


def _params(encoder: Encoder, spool: Spool, classes: int) -> dict[str, Any]:
    inputs, options, is_next = encoder.inputs, encoder.options, encoder.goal == "next"
    steps = options.length or spool.longest
    ragged = spool.shortest < steps
    vocab_size = inputs.vocab_size + (ragged or is_next) if inputs.vocab_size else None
    by_bytes = inputs.kind == "bytes" and not inputs.tokenizer
    return {
        "goal": encoder.goal,
        "bidirectional": options.bidirectional or encoder.goal.startswith("row"),
        "steps": steps,
        "ragged": ragged,
        "vocab_size": vocab_size,
        "input_size": 1 if vocab_size else inputs.channels + ragged,
        "output_size": vocab_size if is_next else classes or encoder.targets.size,
        "ngram": options.ngram or (_BYTES_NGRAM if by_bytes else _TOKENS_NGRAM) if is_next else None,
        "stated_floor": 0.0,
        "source_hash": spool.digest.hexdigest(),
    }


def _padded(task: Imported, spool: Spool, classes: Array, span: Span) -> Batch:
    real, padding = task.goal.endswith("numbers"), task.vocab_size - 1 if task.vocab_size else 0
    inputs = np.full((span[2], *task.input_column.shape), padding, task.input_column.dtype)
    targets = np.full((span[2], *task.target_column.shape), np.nan if real else IGNORE, task.target_column.dtype)
    for row, (steps, given, wanted) in enumerate(spool.rows(*span)):
        if task.goal == "next":
            tokens = np.frombuffer(given, np.int32)
            inputs[row, :steps], targets[row, :steps] = np.where(tokens == START, padding, tokens)[:-1], tokens[1:]
            continue
        if task.vocab_size:
            inputs[row, :steps] = np.frombuffer(given, np.int32)
        else:
            inputs[row, :steps] = 1  # This stays only in the channel that tells a step from padding.
            inputs[row, :steps, : task.input_size - task.ragged] = np.frombuffer(given, np.float32).reshape(steps, -1)
        if real:
            targets[row, :steps] = np.frombuffer(wanted, np.float32).reshape(-1, task.outputs)
        else:
            targets[row, :steps] = classes[np.frombuffer(wanted, np.int32)]
    return inputs, targets


def _understood(encoder: Encoder, spool: Spool, task: Imported, held_out: dict[str, int]) -> list[tuple[str, str]]:
    inputs, options = encoder.inputs, encoder.options
    kind = f"tokens of {options.tokenizer}" if inputs.tokenizer else inputs.kind
    size = f"{inputs.vocab_size:,} in the vocabulary" if inputs.vocab_size else f"{inputs.channels:,} a step"
    dropped = f"; {inputs.dropped:,} were dropped" if options.drop else ""
    lengths = f"{spool.shortest:,} to {spool.longest:,}, padded to " if task.ragged else ""
    outputs = f"{task.outputs:,} {'classes' if 'label' in task.goal else 'each'}"
    targets = f"{encoder.target_column}, as {task.goal}: {outputs}" if encoder.target_column else "the next token"
    made = f"{' and '.join(held_out)} rows were drawn from the training rows with seed {options.seed}"
    files = [
        (f"{split} files", f"{', '.join(map(str, paths[:3]))}{f' and {len(paths) - 3:,} more' if paths[3:] else ''}")
        for split, paths in encoder.source.files.items()
    ]
    return [
        *files,
        ("inputs", f"{encoder.title}, as {kind}: {size}{dropped}"),
        ("targets", targets),
        ("steps", f"{lengths}{task.length:,}"),
        ("splits", made if held_out else "the source's own"),
        ("floor", f"{task.metric} {task.floor():.4g}"),
    ]


def _floor(task: Imported, batches: Batches, labels: Sequence[str]) -> float:
    """The test score of a predictor that ignores the input, and is fitted to the training rows.

    That is the unigram perplexity, with one added to each count; or the best of chance and of constants.
    """
    if task.goal.endswith("numbers"):
        return max(0.0, *(_score(task, batches, guess) for guess in _means(task, batches)))
    steps = task.target_column.shape[0]
    places = steps if task.goal != "next" and steps * task.outputs <= _MOST_CELLS else 1
    counts = _counts(task, batches("train"), places)
    if task.goal == "next":
        known = counts[0, :-1] + 1  # The last token is the padding.
        return _score(task, batches, lambda targets: np.log(known[np.maximum(targets, 0)] / known.sum()))
    tested = _counts(task, batches("test"), 1)[0]
    if (unseen := tested * (counts.sum(0) == 0)).any():
        commonest = labels[unseen.argmax()]
        text = f"{unseen.sum():,} of {tested.sum():,} test labels are in no training row, such as {commonest!r}"
        if unseen.sum() == tested.sum() and commonest == "-1":
            raise BadInput(f"{text}, which stands for no label: move the test files out of the source")
        warnings.warn(text, stacklevel=2)
    chance = round(float(1 - unseen.sum() / tested.sum()) / int(np.count_nonzero(counts.sum(0))), 4)
    return max(chance, *(_score(task, batches, _always(guess)) for guess in (counts.argmax(1), counts.sum(0).argmax())))


def _always(guess: Array) -> Callable[[Array], Array]:
    return lambda targets: np.broadcast_to(guess, targets.shape)


def _counts(task: Imported, batches: Iterable[Batch], places: int) -> Array:
    """How often each label occurs, as [position, label]."""
    counts = np.zeros(places * task.outputs, np.int64)
    for _, targets in batches:
        np.add.at(counts, (np.arange(places) * task.outputs + targets)[targets != IGNORE], 1)
    return counts.reshape(places, task.outputs)


def _means(task: Imported, batches: Batches) -> list[Callable[[Array], Array]]:
    sums, counts = np.zeros((2, *task.target_column.shape))
    for _, targets in batches("train"):
        sums += np.nansum(targets, 0, np.float64)
        counts += (~np.isnan(targets)).sum(0)
    overall = sums.sum(0) / counts.sum(0)
    return [_always(overall), _always(np.where(counts > 0, sums / np.maximum(counts, 1), overall))]


def _score(task: Imported, batches: Batches, predict: Callable[[Array], Array]) -> float:
    scoring = task.scoring(task)
    for inputs, targets in batches("test"):
        scoring.add(inputs, targets, predict(targets))
    return round(float(scoring.metrics()[task.metric]), 4)
