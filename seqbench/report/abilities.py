"""A suite of ladders in words: for each ability, how far a layer gets and where it stands among the baselines."""

import textwrap
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from seqbench.core.names import counted
from seqbench.records.result import Result
from seqbench.records.verdict import LadderVerdict, Verdict, mean
from seqbench.report.collect import chosen_runs
from seqbench.report.comparison import (
    CONTROL,
    HEADLINE,
    RISK,
    Baselines,
    Climbs,
    Gap,
    Layer,
    Weights,
    difference,
    failure,
    mean_area,
    risk_of_each,
)
from seqbench.report.tables import Cell, Table, at_least, number
from seqbench.runner.suites import load_suite, suite_names
from seqbench_baselines.config import BackboneConfig

_OVERALL, _COLUMNS = "overall", 110
_LARGER = 1.05  # A size counts as larger from this ratio on.
_TOO_WIDE, _LEAST_LEAD = 0.15, 0.005


class Comparison(NamedTuple):
    baseline: str
    is_best: bool
    gap: Gap
    sizes: list[str]
    """What the layer has more of, if it is ahead."""
    only_untrained: bool
    """Whether it is ahead only by the rungs that were not trained on."""


class Ability(NamedTuple):
    name: str
    area: float
    reaches: list[str]
    comparisons: list[Comparison]

    def is_beyond_headline(self) -> bool:
        """Whether the layer is ahead of attention, DLR and GLA alike."""
        ahead = {each.baseline for each in self.comparisons if each.gap.word == "ahead of"}
        return ahead >= set(HEADLINE)


def ladders_of(verdict: Verdict) -> dict[str, LadderVerdict]:
    return {task.task: task.ladder for task in verdict.tasks if task.ladder}


def layer_of(verdict: Verdict) -> Layer:
    return {
        t.task: Climbs(areas=t.scores, scores=t.ladder.scores, size=t.ladder.size) for t in verdict.tasks if t.ladder
    }


def other_depth(verdict: Verdict, results: Mapping[str, Result]) -> str:
    """Why the model is not compared with its suite's baselines, or nothing if it has as many layers as they have."""
    if verdict.suite not in suite_names():
        return ""
    usual = load_suite(verdict.suite).model.get("layers", BackboneConfig().layers)
    depths = (run.model.params.get("layers", usual) for task in verdict.tasks for run in chosen_runs(task, results))
    own = next((depth for depth in depths if depth != usual), None)
    return f"It has {counted(own, 'layer')} and the baselines have {usual}, so it is not compared." if own else ""


def abilities(verdict: Verdict, baselines: Baselines) -> list[Ability]:
    """Each ability, and then all of them with equal weights."""
    layer, ladders = layer_of(verdict), ladders_of(verdict)
    groups: dict[str, list[str]] = {}
    for task in verdict.tasks:
        groups.setdefault(task.group, []).append(task.task)
    weights = {name: dict.fromkeys(keys, 1 / len(keys)) for name, keys in groups.items()}
    if len(groups) > 1:
        weights[_OVERALL] = {key: 1 / len(keys) / len(groups) for keys in groups.values() for key in keys}
    rivals = {name: rival for name, rival in baselines.rivals.items() if name != CONTROL}
    full = {name: rival for name, rival in baselines.full.items() if name != CONTROL}
    # The best is picked from among all the baselines, so each of them counts as a comparison.
    differences = {
        (name, rival): difference(layer, rival, Baselines(full, rivals), shares)
        for name, shares in weights.items()
        for rival in rivals
    }

    found, risk = [], risk_of_each(differences.values())
    for name, shares in weights.items():
        best, comparisons = max(rivals, key=lambda rival: mean_area(rivals[rival], shares), default=None), []
        for rival in (rival for rival in dict.fromkeys([*HEADLINE, best]) if rival in rivals):
            apart = differences[name, rival].at(risk)
            ahead = apart.word == "ahead of"
            sizes = list(_larger(layer, rivals[rival], list(shares))) if ahead else []
            lead = _on_trained(layer, ladders, shares) - _on_trained(rivals[rival], ladders, shares)
            comparisons.append(Comparison(rival, rival == best, apart, sizes, ahead and lead < _LEAST_LEAD))
        reaches = [f"{_reach_text(layer[key], ladders[key])} on {key}" for key in groups.get(name, [])]
        found.append(Ability(name, mean_area(layer, shares), reaches, comparisons))
    return found


def _reach_text(climbs: Climbs, ladder: LadderVerdict) -> str:
    return climbs.reach(ladder.levels).text(ladder.unit)


def _on_trained(layer: Layer, ladders: Mapping[str, LadderVerdict], weights: Weights) -> float:
    """The mean score on the trained rungs."""
    total = 0.0
    for key, weight in weights.items():
        rungs = zip(layer[key].by_rung(len(ladders[key].levels)), ladders[key].trained, strict=True)
        total += weight * (mean(mean(seeds) for seeds, trained in rungs if trained) or 0.0)
    return total


def _larger(layer: Layer, rival: Layer, keys: list[str]) -> Iterator[str]:
    for what in ("state", "parameters"):
        own, theirs = (mean(getattr(side[key].size, what) for key in keys) for side in (layer, rival))
        bound, unsure = (what == "state" and any(side[k].size.lower_bound for k in keys) for side in (layer, rival))
        if own and theirs and not unsure and own >= _LARGER * theirs:
            yield f"{'at least ' if bound else ''}{own / theirs:.1f} times its {what}"
        elif own is None or theirs is None or bound or own > theirs * _LARGER:
            yield f"perhaps more {what}"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _paragraph(text: str) -> str:
    return textwrap.fill(number(text), _COLUMNS)


def _comparison_row(comparison: Comparison) -> list[Cell]:
    value, margin = comparison.gap
    notes = ["the best baseline"] if comparison.is_best else []
    notes += ["only on untrained rungs"] if comparison.only_untrained else []
    notes += [f"with {_listed(comparison.sizes)}"] if comparison.sizes else []
    notes += ["the seeds differ too much to tell"] if comparison.gap.word == "level with" and margin > _TOO_WIDE else []
    # An end that rounds to zero keeps its sign, which says whether the interval holds zero.
    interval = f"{value:+z.2f} [{max(-1, value - margin):+.2f}, {min(1, value + margin):+.2f}]"
    return [f"  {comparison.gap.word} {comparison.baseline}", interval, "; ".join(notes)]


def _answer(name: str, found: list[Ability]) -> str:
    each = [ability for ability in found if ability.name != _OVERALL]
    compared = {comparison.baseline for comparison in each[0].comparisons}
    if missing := [baseline for baseline in HEADLINE if baseline not in compared]:
        return f"No answer for attention, DLR and GLA together: this suite has no results of {_listed(missing)}."
    beyond = [ability.name for ability in each if ability.is_beyond_headline()]
    behind = [a.name for a in each if all(c.gap.word == "behind" for c in a.comparisons if c.baseline in HEADLINE)]
    text = f"{name} is ahead of all of attention, DLR and GLA on {_listed(beyond) or 'no ability'}."
    for ability in (ability for ability in each if ability.name in beyond):
        if names := [c.baseline for c in ability.comparisons if c.only_untrained and c.baseline in HEADLINE]:
            text += f" On {ability.name}, its lead over {_listed(names)} comes only from untrained rungs."
    return text + (f" It is behind all three on {_listed(behind)}." if behind else "")


def _failures(verdict: Verdict) -> str:
    failed = [f"{task.scores.count(None)} on {task.task}" for task in verdict.tasks if None in task.scores]
    runs = counted(sum(len(task.scores) for task in verdict.tasks), "run")
    count = sum(task.scores.count(None) for task in verdict.tasks)
    parts = [f"{count} of {runs} failed, which counts as an area of 0: {_listed(failed)}."] if failed else []
    rungs = {task.task: failure([], task.ladder) for task in verdict.tasks}
    parts += [f"On {key} it {text}, which counts as 0 there." for key, text in rungs.items() if text]
    return " ".join(parts) or f"No seed failed, in {runs}."


def words(verdict: Verdict, name: str, baselines: Baselines, unlike: str = "") -> str:
    """`unlike` is a reason not to compare it with the baselines."""
    baselines = baselines._replace(rivals={}) if unlike else baselines
    found, seeds = abilities(verdict, baselines), len(verdict.tasks[0].scores)
    rows = Table(["", "", ""], [_comparison_row(each) for ability in found for each in ability.comparisons])
    lines, blocks = iter(rows.text().splitlines()), []
    for ability in found:
        reaches = f" Reach: {'; '.join(ability.reaches)}." if ability.reaches else ""
        heading = _paragraph(f"{ability.name}: area {ability.area:.2f}.{reaches}")
        blocks.append("\n".join([heading, *(next(lines) for _ in ability.comparisons)]))
    method = f"Differences are in area, with intervals over seeds that keep the false discovery rate to {RISK:.0%}"
    if seeds == 1:
        method += (
            ". This is one seed at one rate, beside the baselines at that rate: it is taken to be as steady as they"
        )
    left_out = [f" {task} is left out, as {reason}." for task, reason in verdict.left_out.items()]
    known = max(map(len, baselines.full.values()), default=0)
    if (ran := len(verdict.tasks)) < known:
        left_out.append(f" Only {ran} of the {known} ladders were run, and each ability stands for those alone.")
    ending = _paragraph(f"{_failures(verdict)}{''.join(left_out)}" + (f" {method}." if baselines.rivals else ""))
    return "\n\n".join([_paragraph(unlike or _answer(name, found)), *blocks, ending])


def ladder_table(verdict: Verdict, results: Mapping[str, Result], places: bool = False) -> Table:
    """ESS, state and speed are those of the first seed that has a score, on the longest trained rung.

    With `places`, it says where each speed was measured.
    """
    rows: list[list[Cell]] = []
    layer = layer_of(verdict)
    for task in verdict.tasks:
        assert task.ladder is not None
        run, size = next((run for run in chosen_runs(task, results) if run.status == "ok"), None), task.ladder.size
        memory, speed = run and run.memory, run.throughput if run and run.throughput and run.throughput.alone else None
        notes = ["edge of grid" if task.at_edge else None, failure(task.scores, task.ladder)]
        notes += [f"timed on {speed.place}"] if speed and places else []
        used = [memory.ess, memory.tss, memory.state.used if memory.state else None] if memory else [None] * 3
        cells: list[Cell] = [task.task, task.mean, task.spread, _reach_text(layer[task.task], task.ladder)]
        sizes = [at_least(size.state, size.lower_bound), size.parameters, speed.train_tokens_per_s if speed else None]
        rows.append([*cells, f"{task.lr:g}", *used, *sizes, ", ".join(filter(None, notes))])
    measures = ["ESS", "TSS", "used", "state", "parameters", "tokens/s"]
    return Table(["ladder", "area", "spread", "reach", "lr", *measures, "note"], rows)
