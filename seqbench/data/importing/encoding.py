"""From blocks of cells to rows of numbers."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from seqbench.core.errors import BadInput
from seqbench.data.importing.blocks import Block, Source
from seqbench.data.importing.cells import Column, Ragged, is_list, is_text, matches
from seqbench.data.importing.labels import MISSING, Labels, Words
from seqbench.data.importing.padding import SEEMS_PADDED, real_steps, seem_padded
from seqbench.data.importing.places import Findings, Place
from seqbench.data.importing.survey import survey
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB

_TEXT_LENGTH = 256


def _tokenizer(name: str) -> Any:
    """From tokenizer.json alone, so that no code of the model's runs."""
    try:
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        file = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
        tokenizer = Tokenizer.from_file(str(file) if Path(name).exists() else hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # The library raises the base class.
        rule = "needs the `lm` extra, and must be a tokenizer.json, or a folder or Hub model with one"
        raise BadInput(f"--tokenizer {name} {rule}: {str(error).strip().splitlines()[0]}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _number(text: str | None) -> float | None:
    try:
        return float(text or "")
    except ValueError:
        return None


class Encoder:
    """Gives int32 [steps] or float32 [steps, channels], with one step for a target of the whole row."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.options = options = source.options
        self.tokenizer = options.tokenizer and _tokenizer(options.tokenizer)
        padding = None if options.padding == "none" else options.padding
        self.padding = _number(padding)
        self.dropped = {*(options.drop or ()), padding}
        inputs, targets = survey(source, self.padding)
        self.kind = options.read or inputs.kind(source)
        self.goal = source.columns.goal or targets.goal()
        self.has_lists = inputs.most("quoted") or inputs.most("numeric")
        if source.is_next and self.kind == "numbers":
            raise BadInput("only tokens or text have a next token: name a column with --targets, or pass --read")
        if (options.cut or options.bidirectional) if source.is_next else options.ngram:
            raise BadInput("--ngram is only for --targets next, which takes neither --cut nor --bidirectional")
        if padding and source.first.is_document:
            raise BadInput("--padding is for rows, and the source is one stream")
        if padding and self.padding is None and self.kind != "words":
            raise BadInput(f"--padding must be a number, nan or none, as the inputs are {self.kind}")

        is_prose = source.is_next and (self.kind != "tokens" or source.first.is_document)
        self.window = options.length or (_TEXT_LENGTH if is_prose else MAX_LENGTH)
        self.vocab_size = 256 if self.kind == "bytes" else 0
        if self.tokenizer:
            self.vocab_size = self.tokenizer.get_vocab_size()
        self.words, self.labels = Words(), Labels()
        self.widths: dict[str, int] = {}
        self.doubts, self.rows = Findings(), 0
        self.longest: tuple[int, Place | None] = (0, None)

    def __call__(self, block: Block) -> tuple[Ragged, Ragged | None]:
        source, options, column = self.source, self.options, block.inputs
        given = self._inputs(column)
        keep = real_steps(source, block, given, self.kind, self.padding)
        if self.kind == "words":
            keep &= given.values >= 0
        inputs = given.where(keep)
        inputs = self._reals(column, inputs, "inputs") if self.kind == "numbers" else self._tokens(column, inputs)
        if not (options.padding or block.mask.name or self.kind == "bytes" or source.first.is_document):
            self.doubts.add(SEEMS_PADDED, seem_padded(inputs), column.place)
        self.rows += len(inputs.lengths)
        if inputs.lengths.max() > self.longest[0]:
            self.longest = inputs.lengths.max(), column.place(int(inputs.lengths.argmax()))
        if source.is_next:
            source.notes.add("an empty row is passed over", inputs.lengths == 0, column.place)
            return inputs, None

        column.refuse(inputs.lengths == 0, "has no step that is not padding or dropped")
        targets = self._targets(block.targets, given, keep)
        too_long = inputs.lengths > self.window
        if options.cut and options.length:
            source.notes.add(f"a row is cut to its first {self.window:,} steps", too_long, column.place)
            inputs, targets = (each.where(each.positions() < self.window) for each in (inputs, targets))
        else:
            advice = "give a larger --length, or add --cut to keep each row's start"
            source.faults.add(f"{column.name} has over {self.window:,} steps: {advice}", too_long, column.place)
        if "label" in self.goal:
            self.labels.count(block.targets, targets)
        scored = targets.per_row(targets.values if "label" in self.goal else ~np.isnan(targets.values[:, 0]))
        block.targets.refuse(scored == 0, f"leaves nothing to score but {IGNORE}, or steps that are cut")
        return inputs, targets

    def _inputs(self, column: Column) -> Ragged:
        if self.kind in ("tokens", "numbers"):
            return column.numbers()
        note = self.source.notes.add
        note(f"{column.name} seems to be missing, and is read as text", matches(column.cells, MISSING), column.place)
        if self.kind == "words":
            return self.words.ids(column, column.items() if self.has_lists else column.words(), self.dropped)
        column.refuse(not is_text(column.cells), "is not text")
        texts = column.cells.fill_null("")
        if not self.tokenizer:
            raw = texts.cast("binary").to_pylist()
            return Ragged(np.frombuffer(b"".join(raw), np.uint8), np.array(list(map(len, raw))))
        encoded = self.tokenizer.encode_batch(texts.to_pylist(), add_special_tokens=False)
        found = column._replace(cells=pa.array([each.ids for each in encoded], pa.list_(pa.int32()))).numbers()
        unknown = self.tokenizer.token_to_id(getattr(self.tokenizer.model, "unk_token", None) or "<unk>")
        note("a token is unknown", found.per_row(found.values == unknown), column.place)
        return found

    def _tokens(self, column: Column, found: Ragged) -> Ragged:
        if self.kind == "tokens":
            column.refuse(found.values.ndim > 1, "has lists for steps: pass --read numbers")
            odd = found.per_row(found.values != np.rint(found.values.clip(0, MAX_VOCAB - 2)))
            column.refuse(odd, "is not tokens, whole numbers from 0 to 2^24 - 2: pass --read numbers or --padding")
            if not self.options.read:
                text = f"{column.name} is among whole numbers that have a point: pass --read tokens or numbers"
                if not is_text(column.cells) and column.has_point().any():  # Such a column cannot tell in which row.
                    raise BadInput(f"{column.place(0).file}: {text}")
                self.source.faults.add(text, column.has_point(), column.place)
        self.vocab_size = max(self.vocab_size, int(found.values.max(initial=0)) + 1)
        return found._replace(values=found.values.astype(np.int32))

    def _reals(self, column: Column, found: Ragged, role: str) -> Ragged:
        values = found.values[:, None] if found.values.ndim == 1 else found.values
        missing = ~(np.abs(values) <= np.finfo(np.float32).max).all(1)
        advice = "fill it in or, for shorter rows, pass --padding nan" if role == "inputs" else "fill it in"
        text = f"{column.name} has a missing or infinite value: {advice}"
        self.source.faults.add(text, found.per_row(missing), column.place)
        if missing.any():  # The import stops, once all such rows are counted.
            values = np.zeros_like(values)
        widths, lengths = np.full_like(found.lengths, values.shape[1]), found.lengths
        if role == "targets" and self.goal == "row-numbers":
            widths, lengths = widths * lengths, np.ones_like(lengths)
        width = self.widths.setdefault(role, int(widths[0]))
        column.refuse(widths != width, f"does not have {width} numbers for a step or a row, as the first row has")
        return Ragged(values.astype(np.float32, copy=False).reshape(-1, width), lengths)

    def _targets(self, column: Column, given: Ragged, keep: Array) -> Ragged:
        """`given` are the inputs, of which only the steps to `keep` stay."""
        if self.goal == "row-label":
            items = column.items() if is_list(column.cells) else Ragged(column.cells, np.ones_like(given.lengths))
            column.refuse(items.lengths != 1, "is not one word or number, as a row's label is")
            return self.labels.ids(column, items)
        if self.goal == "row-numbers":
            return self._reals(column, column.numbers(), "targets")

        found = column.items() if self.goal == "step-labels" else column.numbers()
        lengths = given.per_row(keep)
        if not keep.all():  # Targets that are as long as the given inputs lose the same steps.
            is_as_long = found.lengths == given.lengths
            stays = np.ones(len(found.values), bool)
            stays[np.repeat(is_as_long, found.lengths)] = keep[np.repeat(is_as_long, given.lengths)]
            found = found.where(stays)
        may_be_shorter = self.goal == "step-numbers" and found.values.ndim > 1
        differs = found.lengths > lengths if may_be_shorter else found.lengths != lengths
        column.refuse(differs, "is not as long as the inputs: try --predict row-numbers")
        if self.goal == "step-labels":
            return self.labels.ids(column, found)
        found = self._reals(column, found, "targets")
        ignored = found.per_row(found.values[:, 0] == IGNORE)
        self.source.notes.add(f"a target of {IGNORE} is scored as a number", ignored, column.place)
        aligned = Ragged(np.full((lengths.sum(), found.values.shape[1]), np.nan, np.float32), lengths)
        aligned.values[aligned.positions() >= np.repeat(lengths - found.lengths, lengths)] = found.values
        return aligned
