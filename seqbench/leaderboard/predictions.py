"""Eight predictions from published results, judged on the board. docs/evidence.md has their rules and sources."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product

from seqbench.leaderboard.board import Board
from seqbench.records.ladder import SOLVED
from seqbench.report.deciding import command
from seqbench.report.stats import TIE, Claim, Comparison, Interval, rank_correlation
from seqbench.report.table import Score, average, fullest, gap
from seqbench.report.tables import Cell, Table

_MORE = "runs/more"
_EXTRA, _FRONTIER = "ladder-extra-v1", "frontier-v1"
_DELTA_RULES = ("deltanet", "deltanet-negative", "gated-deltanet-block", "kda", "deltaproduct", "rwkv7")
_GLA_AND_MAMBA2 = ("gla", "gla-block", "mamba2-block")
_GATED = (*_GLA_AND_MAMBA2, "mamba3", "mlstm", "s6", "mamba-block")
_FIXED_KERNELS = ("dlr", "dss")
_RECURRENCES = (*_DELTA_RULES, *_GATED, *_FIXED_KERNELS, "la", "wla", "retnet", "based", "mingru", "lstm")
_PUBLISHED_RECALL = {  # At 1.3B parameters, in the Gated DeltaNet paper (arXiv 2412.06464).
    "attention": 37.0,
    "gated-deltanet-block": 30.6,
    "mamba2-block": 29.8,
    "deltanet": 26.2,
    "retnet": 22.9,
    "mamba-block": 21.0,
}


class _Evidence:
    """The scores of the boards' ranked entries. None is for an entry that is not there."""

    def __init__(self, boards: Sequence[Board], more: Sequence[Score]) -> None:
        self._scores = {
            (board.suite.name, row.name): {key: fullest(score, more) for key, score in row.scores.items()}
            for board in boards
            for row in board.rows
            if row.overall
        }

    def area(self, name: str, *ladders: str, suite: str = "ladder-v1") -> Score | None:
        """The mean over those ladders."""
        scores = self._scores.get((suite, name))
        return average("", [scores[key] for key in ladders]) if scores else None

    def rung(self, name: str, ladder: str, level: int, suite: str = "ladder-v1") -> Score | None:
        if not (scores := self._scores.get((suite, name))):
            return None
        return scores[ladder].with_scores(next(rung.counted for rung in scores[ladder].rungs if rung.level == level))


def _with_command(comparison: Comparison, sides: Sequence[Score]) -> Comparison:
    if comparison.outcome != "undecided":
        return comparison
    return comparison._replace(
        to_decide=command(sides, _MORE, ["leaderboard", "predictions", _MORE], comparison.bar, comparison.tie)
    )


def _leads(text: str, first: Score | None, second: Score | None, by: float = 0.0) -> Comparison:
    if not (first and second):
        return Comparison(text, Interval(), bar=by)
    return _with_command(Comparison(text, gap(first, second), bar=by, tie=0 if by else TIE), [first, second])


def _solves(text: str, score: Score | None, predicted: bool = True) -> Comparison:
    interval = score.estimate.interval if score else Interval()
    found = Comparison(text, interval, "ahead" if predicted else "behind", SOLVED)
    return _with_command(found, [score]) if score else found


def _attention_recalls_most(board: _Evidence) -> Iterator[Comparison]:
    for name in _RECURRENCES:
        yield _leads(f"attention − {name}", board.area("attention", "recall"), board.area(name, "recall"))


def _order_at_equal_state(board: _Evidence) -> Iterator[Comparison]:
    for first, second in (*product(_DELTA_RULES, _GLA_AND_MAMBA2), *product(_GLA_AND_MAMBA2, _FIXED_KERNELS)):
        yield _leads(f"{first} − {second}", board.area(first, "recall"), board.area(second, "recall"))


def _recall_rises(board: _Evidence) -> Iterator[Comparison]:
    for name in ("dlr", "gla", "gla-block", "mamba2-block", "gated-deltanet-block", "based"):
        for narrow, wide in pairwise((16, 32, 64)):
            areas = (board.area(name, f"recall-w{width}", suite=_FRONTIER) for width in (wide, narrow))
            yield _leads(f"{name}, width {wide} − width {narrow}", next(areas), next(areas))


def _gates_forget(board: _Evidence) -> Iterator[Comparison]:
    for name in (*_GATED, *_DELTA_RULES, "la"):
        yield _solves(f"{name} at 64 writes", board.rung(name, "overwrite", 64), name != "la")


def _parity_past_training(board: _Evidence) -> Iterator[Comparison]:
    keep = ("lstm", "deltanet-negative", "deltaproduct", "mamba3")
    for name in (*keep, "attention", "mlstm", "mamba2-block", "deltanet"):
        yield _solves(f"{name} at 128 steps", board.rung(name, "parity", 128), name in keep)


def _groups_are_tracked(board: _Evidence) -> Iterator[Comparison]:
    yield _solves("deltanet-negative at 64 swaps", board.rung("deltanet-negative", "swaps", 64))
    yield _solves("deltaproduct at 64 steps in S3", board.rung("deltaproduct", "s3", 64, _EXTRA))


def _dlr(board: _Evidence) -> Iterator[Comparison]:
    atomic = ("shift", "reverse", "select", "mips")
    yield _leads("dlr − dss, on four ladders", board.area("dlr", *atomic), board.area("dss", *atomic), -0.02)
    yield _solves("dlr on shift at 256 steps", board.rung("dlr", "shift", 256))
    for ladder, suite in (("select", "ladder-v1"), ("mips", "ladder-v1"), ("context-shift", _EXTRA)):
        attention, dlr = (board.area(name, ladder, suite=suite) for name in ("attention", "dlr"))
        yield _leads(f"attention − dlr, on {ladder}", attention, dlr, 0.2)


def _ranking_is_real(board: _Evidence) -> Iterator[Comparison]:
    scores = [board.area(name, "recall", "distance") for name in _PUBLISHED_RECALL]
    means = [score.estimate for score in scores if score]
    found = rank_correlation(means, list(_PUBLISHED_RECALL.values())) if all(scores) else Interval()
    yield Comparison("Spearman's correlation", found, bar=0.8)


_PREDICTIONS: dict[str, Callable[[_Evidence], Iterator[Comparison]]] = {
    "Attention recalls more than every recurrence": _attention_recalls_most,
    "Delta rules recall more than GLA and Mamba-2, and those more than fixed kernels": _order_at_equal_state,
    "Recall rises with the state": _recall_rises,
    "Gates and delta rules forget, and plain linear attention does not": _gates_forget,
    "Only layers that can flip their state keep parity past the training length": _parity_past_training,
    "Negative DeltaNet tracks swaps, and DeltaProduct tracks S3": _groups_are_tracked,
    "DLR matches DSS, solves shift, and is far behind attention at routing": _dlr,
    "The recall ability ranks layers as real recall does at 1.3B parameters": _ranking_is_real,
}


def judge(boards: Sequence[Board], more: Sequence[Score] = ()) -> list[Claim]:
    """`more` has further seeds of the entries."""
    evidence = _Evidence(boards, more)
    return [Claim(text, list(comparisons(evidence))) for text, comparisons in _PREDICTIONS.items()]


def tally(claims: Sequence[Claim]) -> str:
    counts = Counter(claim.status for claim in claims)
    return (
        f"Of {len(claims)} predictions from published results, {counts['held']} held, {counts['failed']} failed "
        f"and {counts['undecided']} are undecided."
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
