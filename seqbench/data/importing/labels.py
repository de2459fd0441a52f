"""The ids of words and labels, and the labels that are probably no class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from seqbench.data.importing.cells import Column, Ragged
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

MAX_NAMES, _OWN_IDS = 2**20, 2**16
_MISSING = ("NA", "N/A", "#N/A", "nan", "NaN", "null", "NULL")


def _bare(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


class Words(dict[str, int]):
    """Ids in the order in which the words first come."""

    def name(self, value: Any) -> str:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def ids(self, column: Column, items: Ragged, drop: Collection[str | None] = ()) -> Ragged:
        column.refuse(
            items.values.type.num_fields or items.per_row(items.values.is_null()), "has a gap or an inner list"
        )
        found = items.values.dictionary_encode()
        names = map(self.name, found.dictionary.to_pylist())
        ids = np.array([-1 if name in drop else self.setdefault(name, len(self)) for name in names], np.int32)
        column.refuse(len(self) > MAX_NAMES, f"is among rows that pass the limit of {MAX_NAMES:,} words or labels")
        return Ragged(ids := ids[np.asarray(found.indices)], items.lengths).where(ids >= 0)


class Labels(Words):
    """An id is provisional until `classes` maps it."""

    def __init__(self) -> None:
        self[str(IGNORE)], self.counts, self.places = 0, Counter[int](), dict[int, Callable[[], str]]()

    def name(self, value: Any) -> str:
        return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", str(value).strip()))

    def count(self, column: Column, found: Ragged) -> None:
        counts = np.bincount(found.values)
        self.counts.update({int(label): int(counts[label]) for label in counts.nonzero()[0]})
        if self.counts.keys() - self.places.keys():
            ids, firsts = np.unique(found.values, return_index=True)
            for label, row in zip(ids, np.searchsorted(found.lengths.cumsum(), firsts, "right"), strict=True):
                self.places.setdefault(int(label), partial(column.place, row))

    def odd(self, header: str) -> Iterator[tuple[Callable[[], str], str, bool]]:
        """A label's first place, what is odd about it, and whether it is then unlikely to be a class."""
        counts = {name: self.counts[label] for name, label in self.items() if label and self.counts[label]}
        whole = {name: count for name, count in counts.items() if re.fullmatch(r"-?\d+", name)}
        total, usual, numbers = sum(counts.values()), np.median([*counts.values()]), sum(whole.values())
        spellings = {_bare(name): name for name in sorted(counts, key=counts.__getitem__)}
        for name, count in counts.items():
            is_sign = name == "-1" and {"0", "1"} <= whole.keys() and ("2" in whole or 5 * count < total)
            signs = {
                "often stands for no label": name in _MISSING or (is_sign and "-2" not in whole),
                "looks like a quantity: write decimals with a point": re.fullmatch(r"-?\d+,\d+", name),
                "is no whole number, as the others are": 5 * numbers > 4 * total and name not in whole,
                "is also in the header: if that is a row, pass --header 0": name == header,
            }
            hints = {
                "differs from another only in how it is typed": spellings[_bare(name)] != name,
                "is rare": count == 1 and usual >= 5,
            }
            if why := next((why for why, holds in (signs | hints).items() if holds), None):
                yield self.places[self[name]], f"the label {name!r:.60} {why} ({count:,} in all)", why in signs

    def classes(self) -> tuple[list[str], Array]:
        """The name of each class, and the class of each provisional id. Small whole numbers stay themselves."""
        seen = list(self)[1:]
        whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in seen)
        names = sorted(seen, key=int) if whole else sorted(seen)
        if whole and seen and int(names[0]) >= 0 and int(names[-1]) < _OWN_IDS:
            names = [str(label) for label in range(int(names[-1]) + 1)]
        places = {name: place for place, name in enumerate(names)}
        return names, np.array([IGNORE, *(places[name] for name in seen)], np.int32)
