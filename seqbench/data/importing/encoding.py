"""From blocks of cells to rows of numbers."""

from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.importing.cells import Column, Ragged, is_list, is_text
from seqbench.data.importing.columns import Block, Findings, Source
from seqbench.data.importing.labels import Labels, Words
from seqbench.data.importing.padding import SEEMS_PADDED, real_steps, seem_padded
from seqbench.data.importing.survey import survey
from seqbench.tasks.imported import GOALS, Goal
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


class Encoder:
    """Gives int32 [steps] or float32 [steps, channels], with one step for a target of the whole row."""

    def __init__(self, source: Source) -> None:
        self.source, self.options = source, (options := source.options)
        self.tokenizer = options.tokenizer and _tokenizer(options.tokenizer)
        kind = options.read and choose(options.read, ("tokens", "numbers", "words", "bytes"), "--read")
        goal = options.predict and choose(options.predict, GOALS, "--predict")
        inputs, targets = survey(source)
        self.kind = kind or ("words" if options.drop else inputs.kind(source))
        self.goal = cast(Goal, goal or ("next" if source.is_next else targets.goal()))
        if source.is_next and (self.goal != "next" or self.kind == "numbers"):
            raise BadInput("there is no column of targets, and only tokens or text have a next token: pass --targets")
        self.is_pointed = self.kind == "tokens" and not options.read and inputs["pointed"] > 0
        is_prose = self.kind != "tokens" or source.first.is_document
        self.window = options.length or (_TEXT_LENGTH if source.is_next and is_prose else MAX_LENGTH)
        self.vocab_size = self.tokenizer.get_vocab_size() if self.tokenizer else 256 * (self.kind == "bytes")
        self.words, self.labels, self.widths, self.doubts = Words(), Labels(), dict[str, int](), Findings()
        self.longest, self.rows, named = (0, partial(str)), 0, None if options.padding == "none" else options.padding
        self.dropped = {*(options.drop or ()), named}
        try:
            self.padding = float(named) if named and self.kind != "words" else None
        except ValueError:
            raise BadInput(f"--padding must be a number, nan or none, as the inputs are {self.kind}") from None

    def __call__(self, block: Block) -> tuple[Ragged, Ragged | None]:
        source, options, column = self.source, self.options, block.inputs
        keep = real_steps(block, given := self._inputs(column), self.kind, self.padding, source.is_next, source.notes)
        inputs = given.where(keep)
        inputs = self._reals(column, inputs, "inputs") if self.kind == "numbers" else self._tokens(column, inputs)
        if not (options.padding or block.mask.name or self.kind == "bytes" or source.first.is_document):
            self.doubts.add(SEEMS_PADDED, seem_padded(inputs), column.place)
        self.rows += len(inputs.lengths)
        if (steps := min(self.window, inputs.lengths.max())) > self.longest[0]:
            self.longest = steps, partial(column.place, int(inputs.lengths.argmax()))
        if source.is_next:
            source.notes.add("an empty row is passed over", inputs.lengths == 0, column.place)
            return inputs, None

        column.refuse(inputs.lengths == 0, "has no step that is not padding or dropped")
        targets, long = self._targets(block.targets, given, keep), inputs.lengths > self.window
        if options.cut and options.length:
            source.notes.add(f"a row is cut to its first {self.window:,} steps", long, column.place)
            inputs, targets = (each.where(each.steps < self.window) for each in (inputs, targets))
        else:
            advice = "give a larger --length, or add --cut to keep each row's start"
            source.faults.add(f"{column.name} has over {self.window:,} steps: {advice}", long, column.place)
        if "label" in self.goal:
            self.labels.count(block.targets, targets)
        scored = targets.per_row(targets.values if "label" in self.goal else ~np.isnan(targets.values[:, 0]))
        block.targets.refuse(scored == 0, f"leaves nothing to score, as {IGNORE} stands for no label")
        return inputs, targets

    def _inputs(self, column: Column) -> Ragged:
        if self.kind in ("tokens", "numbers"):
            return column.numbers()
        if self.kind == "words":
            return self.words.ids(column, column.items(brackets=False), self.dropped)
        column.refuse(not is_text(column.cells), "is not text")
        if not self.tokenizer:
            raw = column.cells.fill_null("").cast("binary").to_pylist()
            return Ragged(np.frombuffer(b"".join(raw), np.uint8), np.array(list(map(len, raw))))
        encoded = self.tokenizer.encode_batch(column.cells.fill_null("").to_pylist(), add_special_tokens=False)
        found = column._replace(cells=pa.array([each.ids for each in encoded], pa.list_(pa.int32()))).numbers()
        unknown = self.tokenizer.token_to_id(getattr(self.tokenizer.model, "unk_token", None) or "<unk>")
        self.source.notes.add("a token is unknown", found.per_row(found.values == unknown), column.place)
        return found

    def _tokens(self, column: Column, found: Ragged) -> Ragged:
        if self.kind == "tokens":
            column.refuse(found.values.ndim > 1, "has lists for steps: pass --read numbers")
            odd = found.per_row(found.values != np.rint(found.values.clip(0, MAX_VOCAB - 2)))
            column.refuse(odd, "is not tokens, whole numbers from 0 to 2^24 - 2: pass --read numbers or --padding")
            column.refuse(self.is_pointed, "is among whole numbers that have a point: pass --read tokens or numbers")
        self.vocab_size = max(self.vocab_size, int(found.values.max(initial=0)) + 1)
        return found._replace(values=found.values.astype(np.int32))

    def _reals(self, column: Column, found: Ragged, role: str) -> Ragged:
        values = found.values[:, None] if found.values.ndim == 1 else found.values
        missing = ~(np.abs(values) <= np.finfo(np.float32).max).all(1)
        text = f"{column.name} has a missing or infinite value: fill it in or, for shorter rows, pass --padding nan"
        self.source.faults.add(text, found.per_row(missing), column.place)
        is_whole_row = role == "targets" and self.goal == "row-numbers"
        widths = values.shape[1] * (found.lengths if is_whole_row else np.ones_like(found.lengths))
        width = self.widths.setdefault(role, int(widths[0]))
        column.refuse(widths != width, f"does not have {width} numbers for a step or a row, as the first row has")
        values = (np.zeros_like(values) if missing.any() else values).astype(np.float32, copy=False).reshape(-1, width)
        return Ragged(values, np.ones_like(widths) if is_whole_row else found.lengths)

    def _targets(self, column: Column, given: Ragged, keep: Array) -> Ragged:
        if self.goal == "row-label":
            items = column.items() if is_list(column.cells) else Ragged(column.cells, np.ones_like(given.lengths))
            column.refuse(items.lengths != 1, "is not one word or number, as a row's label is")
            return self.labels.ids(column, items)
        if self.goal == "row-numbers":
            return self._reals(column, column.numbers(), "targets")
        found, lengths = column.items() if self.goal == "step-labels" else column.numbers(), given.per_row(keep)
        is_short = (found.lengths <= lengths) & (self.goal == "step-numbers" and found.values.ndim > 1)
        if (differs := found.lengths != given.lengths).any():
            column.refuse(differs & ~is_short, "is not as long as the inputs: try --predict row-numbers")
            keep = np.ones(len(found.values), bool)
        if self.goal == "step-labels":
            return self.labels.ids(column, Ragged(found.values.filter(keep), lengths))
        found = self._reals(column, found.where(keep), "targets")
        aligned = Ragged(np.full((lengths.sum(), found.values.shape[1]), np.nan, np.float32), lengths)
        aligned.values[aligned.steps >= np.repeat(lengths - found.lengths, lengths)] = found.values
        return aligned
