"""A verdict in words: three sentences on what the layer is good and bad at, and then the figures for each ability."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from seqbench.records.ladder import SOLVED
from seqbench.records.verdict import mean
from seqbench.report.baselines import CONTROL, HEADLINE
from seqbench.report.deciding import for_verdict, new_runs
from seqbench.report.stats import TIE, Interval, Outcome
from seqbench.report.table import OVERALL, Score, abilities, gap, grouped, overall
from seqbench.report.tables import Table, listed, number

ByName = Mapping[str, Sequence[Score]]

_COLUMNS = 110
_LARGER = 1.05  # A size counts as larger from this ratio on.
_LEAST_LEAD = 0.005
AGAINST: dict[Outcome, str] = {
    "ahead": "ahead of",
    "tied": "tied with",
    "behind": "behind",
    "undecided": "undecided against",
}
_MEANINGS = {
    "recall": "finding the value that came with a key",
    "forgetting": "keeping only the latest value of a key",
    "copying": "repeating earlier tokens in order",
    "fixed kernels": "moving inputs by a fixed rule, such as a delay",
    "recall and memory": "holding tokens, and giving them back",
    "long-range reasoning": "evaluating a nested expression, and tracing a path",
    "routing by content": "picking out inputs by what they hold",
    "state tracking": "following a state that each step changes, such as parity",
    "composition": "chaining several steps, such as from one variable to the next",
    "length generalization": "doing the same on inputs longer than it trained on",
    OVERALL: "the mean of those above",
}


class Match(NamedTuple):
    """The layer against one baseline, on one ability."""

    rival: Score
    gap: Interval
    is_best: bool
    is_own: bool
    """Whether it is the recurrence of the layer, which is a hybrid."""


class Ability(NamedTuple):
    own: Score
    matches: list[Match]
    """With attention, DLR and GLA, with a hybrid's own recurrence, and with the best baseline."""

    @property
    def name(self) -> str:
        return self.own.task.name

    @property
    def headline(self) -> list[Match]:
        return [match for match in self.matches if match.rival.model.name in HEADLINE]

    @property
    def standing(self) -> str:
        """As in "ahead of DLR and GLA, and behind attention"."""
        by_outcome = grouped(self.headline, lambda match: match.gap.outcome())
        parts = [
            f"{words} {listed(HEADLINE[match.rival.model.name] for match in by_outcome[outcome])}"
            for outcome, words in AGAINST.items()
            if outcome in by_outcome
        ]
        return ", and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))

    def times(self, outcome: Outcome) -> int:
        return sum(match.gap.outcome() == outcome for match in self.headline)

    @property
    def lead(self) -> float:
        """Its mean lead. Without baselines, its score."""
        return self.own.mean - (mean(match.rival.mean for match in self.headline) or 0.0)


def _with_overall(scores: Sequence[Score]) -> dict[str, Score]:
    found = abilities(scores)
    return found | {OVERALL: overall(scores)} if len(found) > 1 else found


def judged(own: Sequence[Score], rivals: ByName, alone: ByName) -> list[Ability]:
    """Each ability, and then all of them together if there are several. `alone` has a hybrid's recurrences."""
    theirs = {name: _with_overall(scores) for name, scores in {**rivals, **alone}.items() if name != CONTROL}
    found = []
    for ability, score in _with_overall(own).items():
        means = {name: scores[ability].mean for name, scores in theirs.items() if name in rivals}
        best = max(means, key=means.__getitem__, default="")
        shown = {name: theirs[name][ability] for name in (*HEADLINE, *alone, best) if name in theirs}
        matches = [Match(rival, gap(score, rival), name == best, name in alone) for name, rival in shown.items()]
        found.append(Ability(score, matches))
    return found


def _extreme(first: Ability, others: Sequence[Ability]) -> str:
    """That ability, with any that stand as it does, and how they stand."""
    if not first.headline:
        return f"{first.name}, where it scores {first.own.mean:.2f}"
    alike = [ability.name for ability in others if ability.standing == first.standing]
    return f"{listed([first.name, *alike])}, where it is {first.standing}"


def _sentences(name: str, found: Sequence[Ability]) -> list[str]:
    *each, whole = found
    result = f"it scores {whole.own.mean:.2f} out of 1" + (f", which is {whole.standing}" if whole.headline else "")
    if not each:
        return [f"{name} was tested on one ability, {whole.name}.", f"There {result}.", "Nothing else was measured."]
    best, *others = sorted(each, key=lambda ability: (ability.times("ahead"), ability.lead), reverse=True)
    worst, *middle = sorted(others, key=lambda ability: (not ability.times("behind"), ability.lead))
    middle = middle if best.standing != worst.standing else []
    return [
        f"{'Against the baselines, ' if whole.headline else ''}{name} does best at {_extreme(best, middle)}.",
        f"It does worst at {_extreme(worst, middle)}.",
        f"Overall {result}.",
    ]


def _against_itself(found: Sequence[Ability]) -> Iterator[str]:
    """For a hybrid, a sentence on each of its recurrences."""
    own = [(ability.name, match) for ability in found[:-1] or found for match in ability.matches if match.is_own]
    for name, pairs in grouped(own, lambda pair: pair[1].rival.model.name).items():
        by_outcome = grouped(pairs, lambda pair: pair[1].gap.outcome())
        parts = [f"{each} at {listed(a for a, _ in by_outcome[each])}" for each in AGAINST if each in by_outcome]
        yield f"Against {name} alone, it is {'; '.join(parts)}."


def _on_trained(ability: Score) -> float:
    rungs = [[rung for rung in score.rungs if rung.trained] for score in ability.tasks]
    return mean(mean(rung.mean or 0.0 for rung in trained) for trained in rungs if trained) or 0.0


def _larger(own: Score, rival: Score) -> Iterator[str]:
    for what in ("state", "parameters"):
        mine, theirs = (mean(getattr(score.size, what) for score in side.tasks) for side in (own, rival))
        bound, unsure = (what == "state" and any(s.size.lower_bound for s in side.tasks) for side in (own, rival))
        if mine and theirs and not unsure and mine >= _LARGER * theirs:
            yield f"{'at least ' if bound else ''}{mine / theirs:.{0 if mine >= 10 * theirs else 1}f} times the {what}"
        elif theirs is not None and (mine is None or bound or mine > theirs * _LARGER):
            yield f"perhaps more {what}"


def _match_row(own: Score, match: Match) -> list[str]:
    rival, (value, low, high), outcome = match.rival, match.gap, match.gap.outcome()
    notes = ["its own recurrence"] * match.is_own + ["the best baseline at this"] * match.is_best
    has_trained = any(rung.trained for score in own.tasks for rung in score.rungs)
    if outcome == "ahead" and has_trained and _on_trained(own) - _on_trained(rival) < _LEAST_LEAD:
        notes.append("only on inputs longer than it trained on")
    if outcome == "ahead" and (sizes := list(_larger(own, rival))):
        notes.append(f"yours has {listed(sizes)}")
    if outcome == "behind" and (sizes := [size for size in _larger(rival, own) if "times" in size]):
        notes.append(f"theirs has {listed(sizes)}")
    # An end that rounds to zero keeps its sign, which says whether the interval holds zero.
    interval = f"{value:+z.2f} [{max(low, -1):+.2f}, {min(high, 1):+.2f}]"
    scores = [f"{own.mean:.2f}", f"{rival.mean:.2f}", interval]
    return [f"  {AGAINST[outcome]} {rival.model.name}", *scores, "; ".join(notes)]


def _commands(found: Sequence[Ability]) -> Iterator[str]:
    """Headings, each with the command for those undecided comparisons, the cheapest first."""
    undecided = [(a.own, match.rival) for a in found for match in a.matches if match.gap.outcome() == "undecided"]
    undecided = [(own, rival) for own, rival in undecided if own.model.arguments != rival.model.arguments]
    for text, pairs in grouped(sorted(undecided, key=new_runs), for_verdict).items():
        names = listed(dict.fromkeys(own.task.name for own, _ in pairs))
        yield f"  {names} against {listed(dict.fromkeys(rival.model.name for _, rival in pairs))}:"
        yield "    " + number(text).replace(" && ", " &&\n    ")


def paragraph(text: str) -> str:
    return textwrap.fill(number(text), _COLUMNS, break_on_hyphens=False)


def _limits(whole: Ability) -> Iterator[str]:
    first = whole.own.tasks[0]
    if whole.matches:
        yield f"Tied means within {TIE}, and undecided means too close to call from these seeds."
    if whole.matches and len(first.seeds) == 1:
        yield "With one seed, the intervals are estimates, borrowed from the noisier baselines."
    if whole.matches and first.one_rate:
        yield "All scores are at one learning rate. The leaderboard tunes it, so its numbers differ."


def opening(name: str, found: Sequence[Ability], caveats: Sequence[str]) -> str:
    """The three sentences, what limits them, and each ability's figures."""
    sentences = [*_sentences(name, found), *_against_itself(found)]
    parts = ["\n".join(map(paragraph, sentences)), paragraph(" ".join([*caveats, *_limits(found[-1])]))]
    rows = [_match_row(ability.own, match) for ability in found for match in ability.matches]
    lines = iter(Table(["", "yours", "theirs", "gap [95% interval]", ""], rows).text().splitlines())
    header, blocks = next(lines), []
    for ability in found:
        meaning = f" ({_MEANINGS[ability.name]})" if ability.name in _MEANINGS else ""
        blocks.append(number(f"{ability.name}{meaning}: {ability.own.mean:.2f}"))
        blocks += [next(lines) for _ in ability.matches]
    return "\n\n".join(filter(None, [*parts, "\n".join([header, *blocks] if rows else blocks)]))


def closing(found: Sequence[Ability]) -> str:
    """What the table's columns mean, and how to decide what is undecided."""
    scores, key = found[-1].own.tasks, ["Spread is the standard deviation over seeds."]
    if scores[0].rungs:
        key.append(
            "A ladder is one task at several difficulties, and its score is the mean over them, from 0 for guessing "
            f"to 1. Reach is the difficulty up to which the accuracy or R² stays above {SOLVED}, interpolated; "
            '"under" means that it misses that even on the easiest. State is all the numbers that the whole model '
            "carries from step to step, and used is how many of its layers' numbers carry a signal. Tokens/s is for "
            "training, and is blank if the machine was busy."
        )
    if any(score.measured("ess") is not None for score in scores):
        key.append(
            "TSS (theoretical state-size) is how many numbers each channel of the layer holds, and ESS (effective "
            "state-size) how many of those it uses."
        )
    else:
        key.append('The layer has no ESS or TSS, the state used and held: see "Three ways to get ESS" in the manual.')
    if not (commands := list(_commands(found))):
        return paragraph(" ".join(key))
    heading = "More seeds could decide what is undecided. These are the cheapest commands that may do it:"
    return "\n".join([paragraph(" ".join(key)), "", heading, *commands])
