"""From what a cell holds to an array: of a row's inputs, or of its targets."""

import ast
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from seqbench.core.errors import BadInput
from seqbench.tasks.imported import Goal
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_VOCAB

KINDS = ("tokens", "numbers", "words", "bytes")
MAX_NAMES = 2**20
_FEW_WORDS, _FEW_LABELS, _OWN_IDS = 100, 10, 2**16
_FLOAT32 = float(np.finfo(np.float32).max)


class Fault(Exception):
    """What is wrong with a cell. Whoever catches it knows the place."""


def is_empty(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, list | np.ndarray) and not len(value))


def numbers(value: Any) -> Array:
    """Integers or floats, from a number, a list, or text such as `1 2` and `[1, 2]`."""
    given = value
    try:
        if isinstance(value, str) and (text := value.strip()).startswith("[") and text.endswith("]"):
            value = json.loads(text) if "[" in text[1:] else text[1:-1].replace(",", " ").split()
        elif isinstance(value, str):
            value = value.split()
        array = np.atleast_1d(np.asarray(float(value) if isinstance(value, Decimal) else value))
        if array.dtype.kind == "U":
            array = array.astype(np.float64 if re.search(r"[^\d\s+-]", " ".join(array.flat)) else np.int64)
        if array.dtype.kind in "iufb":
            return array
    except (ValueError, OverflowError, RecursionError):
        pass
    hint = ""
    if "..." in str(given):
        hint = ": it was shortened with ... when it was saved, so save the table as Parquet"
    elif isinstance(given, str) or "," in "".join(map(str, given if isinstance(given, list) else ())):
        hint = ": write decimals with a point, and lists as [1, 2] or 1 2. For text, pass --read words or bytes"
    raise Fault(f"is {given!r:.60}, which is not a number or an even list of them{hint}")


def _try_numbers(value: Any) -> Array | None:
    try:
        return numbers(value)
    except Fault:
        return None


def _reals(value: Any) -> Array:
    """As [steps, channels]."""
    array = numbers(value)
    if array.ndim > 2 or not array.size:
        raise Fault(f"has the shape {list(array.shape)}, and must be [steps] or [steps, channels]")
    if not (fits := np.abs(array, dtype=np.float64) <= _FLOAT32).all():
        raise Fault(f"has a missing or infinite value at step {np.argwhere(~fits)[0][0] + 1:,}")
    return array.astype(np.float32).reshape(len(array), -1)


def _listed(value: Any) -> Any:
    """The list in a cell such as ['a', 'b'], as pandas writes one. Any other value stays as it is."""
    if isinstance(value, str) and re.match(r"\s*\[\s*['\"]", value):
        with suppress(ValueError, SyntaxError, RecursionError):
            return ast.literal_eval(re.sub(r"(?<=['\"])\s+(?=['\"])", ", ", value.strip()))  # NumPy writes no commas.
    return value


def _words(value: Any) -> list[str]:
    value = _listed(value)
    items = value.split() if isinstance(value, str) else value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(items, list) and items and isinstance(items[0], float):
        items = [int(item) if isinstance(item, float) and item.is_integer() else item for item in items]
    if not isinstance(items, list) or not all(isinstance(item, str | int) for item in items):
        raise Fault(f"is {value!r:.60}, which is neither text nor a list of words or whole numbers")
    return list(map(str, items))


def _ids(names: Iterable[str], known: dict[str, int]) -> Array:
    ids = np.array([known.setdefault(name, len(known)) for name in names], np.int32)
    if len(known) > MAX_NAMES:
        raise Fault(f"brings the different words or labels past the limit of {MAX_NAMES:,}")
    return ids


def guess_kind(sample: Sequence[Any], for_next: bool) -> str:
    """What most of the first rows hold. Text is words only if it has very few different ones, as ListOps has."""
    arrays = [_try_numbers(value) for value in sample]
    lists = [a for v, a in zip(sample, arrays, strict=True) if a is not None and (a.size > 1 or not _is_bare(v))]
    if 2 * len(lists) >= len(sample):
        return "tokens" if all(a.dtype.kind != "f" and a.ndim == 1 and (a >= 0).all() for a in lists) else "numbers"
    texts = [value for value in sample if isinstance(value, str)]
    if 2 * sum(map(_looks_like_numbers, texts)) > len(sample):
        return "numbers"  # Reading them as numbers then fails, with a message that says why.
    if 2 * sum(isinstance(_listed(text), list) for text in texts) > len(sample):
        return "words"
    words = Counter(word for text in texts for word in text.split())
    few = len(words) <= _FEW_WORDS and words.total() >= max(5 * len(words), 2 * len(texts))
    return "words" if 2 * len(texts) < len(sample) or (few and not for_next) else "bytes"


def _looks_like_numbers(text: str) -> bool:
    bare = re.sub(r"\b(NA|nan|NaN|null|None|inf)\b|(?<=\d)[eE][-+]?", "0", text)
    return bool(re.fullmatch(r"[-\d\s.,\[\]()]+", bare) and re.search(r"\d[\s,]+\S*\d", bare))


def are_copies(inputs: Any, targets: Any) -> bool:
    """Whether the targets repeat the inputs, as in files for Hugging Face's trainer, whose models shift the labels."""
    x, y = _try_numbers(inputs), _try_numbers(targets)
    if x is None or y is None:
        return str(inputs) == str(targets)
    return x.shape == y.shape and bool(((x == y) | (y == IGNORE)).all())


def _is_bare(value: Any) -> bool:
    return isinstance(value, str) and "[" not in value


def load_tokenizer(name: str) -> Any:
    """From tokenizer.json alone, so that no code of the model's runs."""
    try:
        from tokenizers import Tokenizer
    except ImportError:
        raise BadInput("--tokenizer needs the `lm` extra: pip install transformers") from None
    from huggingface_hub import hf_hub_download

    try:
        file = Path(name, "tokenizer.json") if Path(name).is_dir() else Path(name)
        tokenizer = Tokenizer.from_file(str(file) if Path(name).exists() else hf_hub_download(name, "tokenizer.json"))
    except Exception as error:  # The library raises the base class.
        cause = str(error).strip().partition("\n")[0]
        raise BadInput(
            f"--tokenizer {name} must be a tokenizer.json, or a folder or Hub model with one: {cause}"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class Inputs:
    """Gives int32 [steps] or float32 [steps, channels], and learns the vocabulary or the channels as it goes."""

    def __init__(self, kind: str, tokenizer: Any = None, drop: Collection[str] = ()) -> None:
        self.kind, self.tokenizer, self.drop = kind, tokenizer, set(drop)
        self.words: dict[str, int] = {}
        self.vocab_size = tokenizer.get_vocab_size() if tokenizer else 256 if kind == "bytes" else 0
        self.channels = self.dropped = 0

    def __call__(self, value: Any) -> Array:
        if self.kind == "numbers":
            array = _reals(value)
            self.channels = self.channels or array.shape[1]
            if array.shape[1] != self.channels:
                raise Fault(f"has {array.shape[1]} numbers a step, and earlier rows have {self.channels}")
            return array
        ids = self._tokens(value)
        self.vocab_size = max(self.vocab_size, int(ids.max(initial=0)) + 1)
        return ids.astype(np.int32)

    def _tokens(self, value: Any) -> Array:
        if self.kind == "tokens":
            ids = numbers(value)
            if ids.ndim > 1 or not (valid := (ids >= 0) & (ids < MAX_VOCAB - 1) & (ids == np.round(ids))).all():
                found = "lists" if ids.ndim > 1 else ids[~valid][0]
                raise Fault(f"has {found}, and tokens are whole numbers below 2^24 - 1: try --read numbers")
            return ids
        if self.kind == "words":
            words = _words(value)
            kept = [word for word in words if word not in self.drop]
            self.dropped += len(words) - len(kept)
            return _ids(kept, self.words)
        if not isinstance(value, str):
            raise Fault(f"is {value!r:.60}, which is not text")
        try:
            raw = value.encode()
        except UnicodeEncodeError as error:
            raise Fault(f"has half of a surrogate pair at character {error.start + 1:,}") from None
        if self.tokenizer:
            return np.array(self.tokenizer.encode(value, add_special_tokens=False).ids, np.int32)
        return np.frombuffer(raw, np.uint8)


def guess_goal(sample: Sequence[tuple[Any, int]]) -> Goal:
    """`sample` holds, for each of the first rows, its targets and the length of its inputs."""
    real, by_step = 0, 0
    for value, length in sample:
        if (array := _try_numbers(value)) is None:
            by_step += isinstance(_listed(value), list) or (isinstance(value, str) and 1 < len(value.split()) == length)
        else:
            real += array.dtype.kind == "f" or array.ndim > 1
            is_list = array.size > 1 or (isinstance(value, list | np.ndarray) and length == 1)
            by_step += is_list and (len(array) == length or array.ndim > 1 or array.dtype.kind != "f")
    arrays = [array for value, _ in sample if (array := _try_numbers(value)) is not None]
    singles = {array.item() for array in arrays} if all(array.size == 1 for array in arrays) else {0.5}
    like_labels = all(float(x).is_integer() for x in singles) and len(singles) <= min(_FEW_LABELS, len(arrays) / 2)
    if real and 2 * len(arrays) >= len(sample) and not like_labels:
        return "step-numbers" if 2 * by_step > len(sample) else "row-numbers"
    return "step-labels" if 2 * by_step > len(sample) else "row-label"


class Targets:
    """Gives int32 [steps] or float32 [steps, outputs], with one step for a target of the whole row.

    A label's id is provisional until `classes` maps it.
    """

    def __init__(self, goal: Goal, guessed: bool) -> None:
        self.goal, self.guessed, self.size = goal, guessed, 0
        self.labels = {str(IGNORE): 0}

    def __call__(self, value: Any, length: int) -> Array:
        return self._numbers(value, length) if self.goal.endswith("numbers") else self._labels(value, length)

    def _numbers(self, value: Any, length: int) -> Array:
        array = _reals(value)
        if self.goal == "row-numbers":
            array = array.reshape(1, -1)
        elif len(array) > length:
            raise Fault(f"has {len(array):,} steps, and the inputs have {length:,}")
        elif len(array) < length and numbers(value).ndim == 1:
            raise Fault(
                f"has {len(array):,} numbers for {length:,} steps: if they are the row's, try --predict row-numbers"
            )
        else:
            array = np.pad(array, ((length - len(array), 0), (0, 0)), constant_values=np.nan)
        self.size = self.size or array.shape[1]
        if array.shape[1] != self.size:
            raise Fault(f"has {array.shape[1]} numbers, and earlier rows have {self.size}")
        return array

    def _labels(self, value: Any, length: int) -> Array:
        if self.goal == "row-label":
            names = [self._name(value)]
        else:
            value = _listed(value)
            names = _words(numbers(value) if isinstance(value, str) and value.lstrip().startswith("[") else value)
            if len(names) != length:
                advice = f"give each step one, with {IGNORE} for none, or try --predict row-numbers"
                raise Fault(f"has {len(names):,} labels for {length:,} steps: {advice}")
        if not (ids := _ids(names, self.labels)).any():
            raise Fault(f"has nothing to score, as {IGNORE} stands for no label")
        return ids

    def _name(self, value: Any) -> str:
        if isinstance(value, list | np.ndarray) and len(value) == 1:
            value = np.asarray(value).item()
        if not isinstance(value, str | int | float) or value != value:
            raise Fault(f"is {value!r:.60}, and a row's label is one word or number")
        name = re.sub(r"^(-?\d+)\.0+$", r"\1", str(value).strip())
        if self.guessed and re.fullmatch(r"-?\d*[.,]\d+(e[-+]\d+)?|-?\de-\d+", name):
            advice = "write decimals with a point" if "," in name else "pass --predict row-numbers, or row-label"
            raise Fault(f"is {name}, which does not look like a label: {advice}")
        return name

    def classes(self) -> tuple[list[str], Array]:
        """The name of each class, and the class of each provisional id. Small whole numbers stay themselves."""
        seen = list(self.labels)[1:]
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in seen)
        names = sorted(seen, key=int) if whole else sorted(seen)
        if whole and int(names[0]) >= 0 and int(names[-1]) < _OWN_IDS:
            names = [str(label) for label in range(int(names[-1]) + 1)]
        places = {name: place for place, name in enumerate(names)}
        return names, np.array([IGNORE, *(places[name] for name in seen)], np.int32)
