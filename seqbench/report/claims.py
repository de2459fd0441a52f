"""Claims, of a study or about the board. A claim is a list of comparisons, each with the outcome that it predicts."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from seqbench.report.stats import Interval, Outcome
from seqbench.report.tables import Cell, Table

Status = Literal["failed", "undecided", "held"]


class Comparison(NamedTuple):
    """A figure against a bar."""

    text: str
    found: Interval
    predicted: Literal["ahead", "behind"] = "ahead"
    bar: float = 0.0
    tie: float = 0.0
    """`stats.TIE` where two scores are compared, and so can be tied."""
    to_decide: str = ""
    """The cheapest command that could decide it, if it is undecided."""

    @property
    def outcome(self) -> Outcome:
        return self.found.outcome(self.bar, self.tie)

    @property
    def status(self) -> Status:
        return "held" if self.outcome == self.predicted else "undecided" if self.outcome == "undecided" else "failed"


def _worst(comparisons: Iterable[Comparison]) -> Status:
    found = {comparison.status for comparison in comparisons}
    return "failed" if "failed" in found else "held" if found == {"held"} else "undecided"


class Claim(NamedTuple):
    text: str
    comparisons: Sequence[Comparison]
    """It holds if they all come out as predicted, and fails if one is decided otherwise."""
    premises: Sequence[Comparison] = ()
    """Unless these hold, the comparisons are no test of it."""
    note: str = ""

    @property
    def status(self) -> Status:
        return "undecided" if self.premises and _worst(self.premises) != "held" else _worst(self.comparisons)

    def table(self) -> Table:
        premises = [each._replace(text=f"premise: {each.text}") for each in self.premises]
        rows: list[list[Cell]] = [
            [each.text, str(each.found), f"{each.bar:g}", each.predicted, each.outcome]
            for each in (*premises, *self.comparisons)
        ]
        return Table(["figure", "found [95% interval]", "against", "predicted", "outcome"], rows)
