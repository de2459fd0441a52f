"""A study's data: a row for each run or measurement, as in its data.csv."""

from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import Any

from pyarrow import csv

from seqbench.report.stats import Interval, bootstrap, difference, over_seeds, spearman
from seqbench.report.tables import Table

Row = dict[str, Any]


class Rows(list[Row]):
    @classmethod
    def read(cls, path: Path) -> "Rows":
        options = csv.ConvertOptions(null_values=[""], strings_can_be_null=True)
        return cls(csv.read_csv(path, None, csv.ParseOptions(newlines_in_values=True), options).to_pylist())

    def where(self, test: Callable[[Row], bool] = lambda _: True, **wanted: Any) -> "Rows":
        return Rows(row for row in self if all(row.get(key) == value for key, value in wanted.items()) and test(row))

    def by(self, *keys: str) -> dict[Any, "Rows"]:
        """The rows of each value of one key, or of each tuple of values of several. Any other has no rows."""
        groups: dict[Any, Rows] = defaultdict(Rows)
        for row in self:
            groups[itemgetter(*keys)(row)].append(row)
        return groups

    def column(self, key: str) -> list[Any]:
        """Without the rows that lack a value."""
        return [row[key] for row in self if row.get(key) is not None]

    def mean(self, key: str) -> Interval:
        return over_seeds(self.column(key))

    def minus(self, other: "Rows", key: str) -> Interval:
        return difference(self.column(key), other.column(key))

    def correlation(self, x: str, y: str) -> Interval:
        return bootstrap([(row[x], row[y]) for row in self], lambda data: spearman(*data))

    def advantage(self, x: str, rival: str, y: str) -> Interval:
        """By how much x's rank correlation with y exceeds its rival's."""
        units = [(row[x], row[rival], row[y]) for row in self]
        return bootstrap(units, lambda data: spearman(data[0], data[2]) - spearman(data[1], data[2]))

    def summary(self, keys: list[str], columns: dict[str, str], figure: Callable[["Rows", str], Interval]) -> Table:
        """A line for each group of rows with equal `keys`, with a figure for each of `columns`, under its heading."""
        lines = [
            [*(str(own[0][key]) for key in keys), *(str(figure(own, column)) for column in columns)]
            for own in self.by(*keys).values()
        ]
        return Table([*keys, *columns.values()], lines)
