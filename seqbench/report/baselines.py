"""The scores of the baselines, whose board entries ship with the package."""

from collections.abc import Iterable, Mapping, Sequence

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, fold
from seqbench.records.shipped import shipped_entries
from seqbench.report.reading import joined, of_entry
from seqbench.report.stats import Noise, usual_noise
from seqbench.report.table import Column, Score, differing, fullest, grouped
from seqbench.runner.suites import full_suite, is_frontier, suite_names

HEADLINE = {"attention": "attention", "dlr": "DLR", "gla": "GLA"}
"""The baselines that every verdict names, and how a sentence spells them."""
CONTROL = "none"


def baselines(suite: str, rates: Mapping[str, float] = {}) -> dict[str, dict[str, Score]]:
    """By name and task."""
    return {name: of_entry(entry, rates) for name, entry in shipped_entries(suite).items()}


def with_usual_noise(scores: Iterable[Score]) -> list[Score]:
    """Give the scores of a suite the noise between seeds that its baselines have, if any has only one seed."""
    scores = list(scores)
    usual: dict[tuple[str, str], Noise] = {}
    for suite in {full_suite(score.task.suite) for score in scores if score.task.suite and len(score.seeds) == 1}:
        mixing = [score for name, own in baselines(suite).items() if name != CONTROL for score in own.values()]
        for key, same in grouped(mixing, lambda score: score.task.key).items():
            usual[suite, key] = usual_noise(score.counted for score in same)
    return [s._replace(usual_noise=usual.get((full_suite(s.task.suite or ""), s.task.key))) for s in scores]


def _quick_rates(own: Iterable[Score], suite: str) -> dict[str, float]:
    """A quick look at `suite` tries one rate, so it meets the baselines' runs at that rate."""
    return {s.task.key: s.lr for s in own if s.task.suite != suite and full_suite(s.task.suite or "") == suite}


def rivals_of(own: Sequence[Score], at_hand: Sequence[Score] = ()) -> dict[str, list[Score]]:
    """By name, the baselines' scores on the tasks of one verdict, with any further seeds that are at hand."""
    suite, keys = full_suite(str(own[0].task.suite)), [score.task.key for score in own]
    found = baselines(suite, _quick_rates(own, suite))
    whole = (theirs for theirs in found.values() if theirs.keys() >= set(keys))
    scores = with_usual_noise(fullest(theirs[key], at_hand) for theirs in whole for key in keys)
    return grouped(scores, lambda score: score.model.name)


def _trained_most_like(own: Score, offered: list[Score]) -> list[Score]:
    """Those of one suite. Two versions of a suite can share a ladder's rows, and train other backbones on them."""
    nearest = min(offered, key=lambda score: len(differing([own.model.budget, score.model.budget])))
    return [score for score in offered if score.task.suite == nearest.task.suite]


def beside(own: list[Score], names: str | None, at_all_sizes: bool = False) -> list[Score]:
    """`own`, and on its tasks the baselines that --against names. `at_all_sizes` adds a frontier's other widths."""
    if names is None or not own:
        return own
    wanted = {score.task.column: score for score in sorted(own, key=lambda score: len(score.seeds))}
    fingerprints = {fingerprint for fingerprint, _ in wanted}
    used = {full_suite(score.task.suite) for score in own if score.task.suite}
    offered: list[Score] = []
    found: dict[str, dict[Column, Score]] = {}
    for suite in sorted(suite_names(), key=lambda name: name not in used):
        rates = _quick_rates(wanted.values(), suite)
        for name, entry in shipped_entries(suite).items():
            found.setdefault(name, {})
            scores = of_entry(entry, rates, fingerprints).values()
            offered += [s for s in scores if s.task.column in wanted or (at_all_sizes and is_frontier(suite))]
    for column, same in grouped(offered, lambda score: score.task.column).items():
        for score in _trained_most_like(wanted.get(column, same[0]), same):
            found[score.model.name][column] = score
    for columns in found.values() if at_all_sizes else ():
        for fingerprint in [s.task.fingerprint for s in columns.values() if s.task.variant and not s.task.longer]:
            columns.pop((fingerprint, ""), None)  # It is one of the sizes.
    able = [name for name, columns in found.items() if columns]
    asked = able if fold(names) == "all" else [choose(n, found, "baseline") for n in names.split(",") if n.strip()]
    if lacking := [name for name in asked or ["any baseline"] if name not in able]:
        others = f"These have: {', '.join(able)}" if able else "Train it on them yourself, and name its folder too"
        raise BadInput(f"the board has no runs of {lacking[0]} on these tasks. {others}")
    return joined(own, [score for name in dict.fromkeys(asked) for score in found[name].values()], "board")
