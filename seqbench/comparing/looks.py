"""Looking at a difference again and again as seeds are added, without raising the risk of a false outcome."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from seqbench.report.stats import CONFIDENCE, Interval
from seqbench.report.table import Score

Question = TypeVar("Question", bound=Hashable)
Pair = tuple[Score, Score]

LOOKS = (3, 6, 12, 24)
"""The seeds of each side at each look. The looks share the risk equally, so all their intervals hold together."""
_AT_EACH = 1 - (1 - CONFIDENCE) / len(LOOKS)


def interval(pair: Pair) -> Interval:
    return (pair[0].estimate - pair[1].estimate).within(_AT_EACH)


def look(questions: Sequence[Question], scores: Callable[[Question, int], Pair | None]) -> dict[Question, Pair]:
    """Each question's scores at the first look that decides it, or else at the last that `scores` could give."""
    found: dict[Question, Pair] = {}
    for seeds in LOOKS:
        new = {question: pair for question in questions if (pair := scores(question, seeds))}
        found |= new
        questions = [question for question, pair in new.items() if interval(pair).outcome() == "undecided"]
    return found
