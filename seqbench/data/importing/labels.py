"""The ids of words and labels, and the labels that are probably no class."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from seqbench.data.importing.cells import Column, Ragged
from seqbench.data.importing.places import Place
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

MISSING = r"^(NA|N/A|n/a|<NA>|nan|NaN|null|NULL|#N/A|#[A-Z/0]+[!?])$"
"""The last are Excel's, such as #VALUE!."""
_MOST_NAMES = 2**20
_OWN_IDS = 2**16
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_POINTED = re.compile(r"-?\d+\.\d+(e\+0\d)?")


def _bare(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".")


class Words(dict[str, int]):
    """Ids in the order in which the words first come."""

    def name(self, value: Any) -> str:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    def ids(self, column: Column, items: Ragged, drop: Collection[str | None] = ()) -> Ragged:
        """A word to drop has -1."""
        column.refuse(items.values.type.num_fields, "has an inner list")
        column.refuse(items.per_row(items.values.is_null()), "has a gap, or is not a whole list")
        if pa.types.is_floating(items.values.type):
            column.refuse(items.per_row(np.abs(items.values) > 2**53), "is too large to be exact: write it as text")
        found = items.values.dictionary_encode()
        names = map(self.name, found.dictionary.to_pylist())
        ids = np.array([-1 if name in drop else self.setdefault(name, len(self)) for name in names], np.int32)
        column.refuse(len(self) > _MOST_NAMES, f"is among rows that pass the limit of {_MOST_NAMES:,} words or labels")
        return Ragged(ids[np.asarray(found.indices)], items.lengths)


class Labels(Words):
    """An id is provisional until `classes` maps it, and 0 stands for no label."""

    def __init__(self) -> None:
        self[str(IGNORE)] = 0
        self.counts = Counter[int]()
        self.firsts: dict[int, Place] = {}

    def name(self, value: Any) -> str:
        name = unicodedata.normalize("NFC", str(value).strip() or value)
        return str(int(Decimal(name))) if _POINTED.fullmatch(name) and float(name).is_integer() else name

    def count(self, column: Column, found: Ragged) -> None:
        counts = np.bincount(found.values)
        self.counts.update({int(label): int(counts[label]) for label in counts.nonzero()[0]})
        if len(self.counts) > len(self.firsts):
            ids, steps = np.unique(found.values, return_index=True)
            for label, row in zip(ids.tolist(), np.searchsorted(found.lengths.cumsum(), steps, "right"), strict=True):
                self.firsts.setdefault(label, column.place(row))

    def odd(self, header: str | None) -> Iterator[tuple[Place, str, bool]]:
        """A label's first place, what is odd about it, and whether it is then unlikely to be a class."""
        counts = {name: self.counts[label] for name, label in self.items() if label and self.counts[label]}
        whole = {name: count for name, count in counts.items() if re.fullmatch(r"-?\d+", name)}
        total = sum(counts.values())
        mostly_whole = 5 * sum(whole.values()) > 4 * total
        counts_from_0 = {"0", "1"} <= whole.keys() and "-2" not in whole
        median = np.median([*counts.values()])
        commonest = {_bare(name): name for name in sorted(counts, key=counts.__getitem__)}
        for name, count in counts.items():
            is_stray_sign = name == "-1" and counts_from_0 and ("2" in whole or 5 * count < total)
            grave = {
                "often stands for no label": is_stray_sign or re.match(MISSING, name),
                "looks like a quantity: write decimals with a point": re.fullmatch(r"-?\d+,\d+", name),
                "is no whole number, as the others are": mostly_whole and name not in whole,
                "is also in the header: if that is a row, pass --header 0": name == header,
            }
            slight = {
                "differs from another only in how it is typed": commonest[_bare(name)] != name,
                "is rare": count == 1 and median >= 5,
            }
            if why := next((why for why, holds in (grave | slight).items() if holds), None):
                yield self.firsts[self[name]], f"the label {name!r:.60} {why} ({count:,} in all)", why in grave

    def classes(self) -> tuple[list[str], Array]:
        """The name of each class, and the class of each provisional id. Small whole numbers stay themselves."""
        seen = list(self)[1:]
        are_whole = all(map(_WHOLE.fullmatch, seen))
        names = sorted(seen, key=int) if are_whole else sorted(seen)
        if are_whole and seen and int(names[0]) >= 0 and int(names[-1]) < _OWN_IDS:
            names = [str(label) for label in range(int(names[-1]) + 1)]
        classes = {name: number for number, name in enumerate(names)}
        return names, np.array([IGNORE, *(classes[name] for name in seen)], np.int32)
