"""Where a row is in its file, and what was found in which rows."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from seqbench_generators.rng import Array

Lines = Callable[[], Iterator[int]]
"""Gives the line on which each row begins. That takes a pass over the file, so it waits until a place is shown."""


class Place(NamedTuple):
    file: Path
    row: int | None
    lines: Lines | None

    def __str__(self) -> str:
        if self.row is None:
            return str(self.file)
        line = self.lines and next(islice(self.lines(), self.row, None), None)
        return f"{self.file}, line {line:,}" if line else f"{self.file}, row {self.row + 1:,}"


class Findings:
    def __init__(self) -> None:
        self.counts = Counter[str]()
        self.firsts: dict[str, Place] = {}

    def add(self, text: str, counts: Array, place: Callable[[int], Place]) -> None:
        if counts.any():
            self.firsts.setdefault(text, place(int((counts > 0).argmax())))
            self.counts[text] += int(counts.sum())

    def lines(self) -> list[str]:
        return [f"{place}: {text} ({self.counts[text]:,} in all)" for text, place in self.firsts.items()]
