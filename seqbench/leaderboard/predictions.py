"""What published results predict, judged on the board. docs/evidence.md has the rules and their sources."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from seqbench.leaderboard.board import Board
from seqbench.records.ladder import SOLVED
from seqbench.report.deciding import command
from seqbench.report.stats import TIE, Claim, Comparison, Interval
from seqbench.report.table import Score, fullest, gap
from seqbench.report.tables import Cell, Table

_MORE = "runs/more"
_GATED_DELTANET, _HYBRID = "gated-deltanet-block", "gated-deltanet-block+local-attention"
_RECALLS_MORE = {
    "attention": (
        *(_GATED_DELTANET, "deltanet", "mamba-block", "mamba2-block", "mamba3"),
        *("gla-block", "retnet", "fla-hgrn2"),
    ),
    _GATED_DELTANET: ("retnet", "fla-hgrn2"),
    "deltanet": ("mamba-block", "retnet"),
    "gla-block": ("retnet",),
    _HYBRID: (_GATED_DELTANET, "mamba2-block"),
}
_DELTA_RULES = ("deltanet", "deltanet-negative", _GATED_DELTANET, "kda", "deltaproduct", "rwkv7")
_GATED = ("gla", "gla-block", "mamba2-block", "mamba3", "mlstm", "s6", "mamba-block")
_CANNOT_FLIP = ("attention", "mlstm", "mamba2-block", "deltanet")


class _Evidence:
    """The scores of the boards' ranked entries. None is for an entry that is not there."""

    def __init__(self, boards: Sequence[Board], more: Sequence[Score]) -> None:
        self._scores = {
            (board.suite.name, row.name): {key: fullest(score, more) for key, score in row.scores.items()}
            for board in boards
            for row in board.rows
            if row.overall
        }

    def area(self, name: str, ladder: str, suite: str = "ladder-v2") -> Score | None:
        return self._scores.get((suite, name), {}).get(ladder)

    def rung(self, name: str, ladder: str, level: int) -> Score | None:
        score = self.area(name, ladder)
        return score and score.with_scores(next(rung.counted for rung in score.rungs if rung.level == level))


def _with_command(comparison: Comparison, sides: Sequence[Score]) -> Comparison:
    if comparison.outcome != "undecided":
        return comparison
    return comparison._replace(
        to_decide=command(sides, _MORE, ["leaderboard", "predictions", _MORE], comparison.bar, comparison.tie)
    )


def _leads(text: str, first: Score | None, second: Score | None) -> Comparison:
    if not (first and second):
        return Comparison(text, Interval())
    return _with_command(Comparison(text, gap(first, second), tie=TIE), [first, second])


def _solves(text: str, score: Score | None, predicted: bool) -> Comparison:
    interval = score.estimate.interval if score else Interval()
    found = Comparison(text, interval, "ahead" if predicted else "behind", SOLVED)
    return _with_command(found, [score]) if score else found


def _published_orders(board: _Evidence) -> Iterator[Comparison]:
    for first, others in _RECALLS_MORE.items():
        for second in others:
            yield _leads(f"{first} − {second}", board.area(first, "recall"), board.area(second, "recall"))


def _recall_rises(board: _Evidence) -> Iterator[Comparison]:
    for name in ("dlr", "gla", "gla-block", "mamba2-block", _GATED_DELTANET, "based"):
        for narrow, wide in pairwise((16, 32, 64)):
            areas = (board.area(name, f"recall-w{width}", "frontier-v2") for width in (wide, narrow))
            yield _leads(f"{name}, width {wide} − width {narrow}", next(areas), next(areas))


def _gates_forget(board: _Evidence) -> Iterator[Comparison]:
    for name in (*_GATED, *_DELTA_RULES):
        yield _leads(f"{name} − la", board.area(name, "overwrite"), board.area("la", "overwrite"))


def _parity(board: _Evidence) -> Iterator[Comparison]:
    for name in ("lstm", "deltanet-negative", "deltaproduct", "mamba3", *_CANNOT_FLIP):
        yield _solves(f"{name} at 128 steps", board.rung(name, "parity", 128), name not in _CANNOT_FLIP)


def _swaps(board: _Evidence) -> Iterator[Comparison]:
    for name in ("deltanet-negative", "deltaproduct", *_CANNOT_FLIP):
        yield _solves(f"{name} at 64 swaps", board.rung(name, "swaps-longer", 64), name not in _CANNOT_FLIP)


_PREDICTIONS: dict[str, Callable[[_Evidence], Iterator[Comparison]]] = {
    "Recall puts layers in the orders that published language models agree on": _published_orders,
    "Recall rises with the state": _recall_rises,
    "Gates and delta rules forget better than plain linear attention": _gates_forget,
    "Only layers that can flip their state keep parity": _parity,
    "Only layers that can reflect their state follow swaps past the training length": _swaps,
}


def judge(boards: Sequence[Board], more: Sequence[Score] = ()) -> list[Claim]:
    """`more` has further seeds of the entries."""
    evidence = _Evidence(boards, more)
    return [Claim(text, list(comparisons(evidence))) for text, comparisons in _PREDICTIONS.items()]


def tally(claims: Sequence[Claim]) -> str:
    counts = Counter(order.status for order in claims[0].comparisons)
    return (
        f"Published language models agree on {counts.total()} orders of two layers at recall. The board reproduces "
        f"{counts['held']} of them, contradicts {counts['failed']} and leaves {counts['undecided']} undecided."
    )


def _summary(claims: Sequence[Claim]) -> Table:
    rows: list[list[Cell]] = []
    for place, claim in enumerate(claims, 1):
        counts = Counter(comparison.status for comparison in claim.comparisons)
        rows.append([place, claim.text, claim.status, counts["held"], counts["failed"], counts["undecided"]])
    return Table(["", "prediction", "result", "comparisons that held", "failed", "undecided"], rows)


def predictions_text(claims: Sequence[Claim]) -> str:
    parts = []
    for place, claim in enumerate(claims, 1):
        commands = [f"# To decide {each.text}:\n{each.to_decide}" for each in claim.comparisons if each.to_decide]
        parts.append("\n".join([f"{place}. {claim.text}: {claim.status}", claim.table().text(), *commands]))
    return "\n\n".join([*parts, _summary(claims).text(), tally(claims)])


def predictions_markdown(claims: Sequence[Claim]) -> str:
    parts = [f"## {place}. {claim.text}\n\n{claim.table().markdown()}" for place, claim in enumerate(claims, 1)]
    return "\n\n".join([tally(claims), _summary(claims).markdown(), *parts])
