"""All that is shown of a finished suite, by `eval`, `evaluate` and `report` alike."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from seqbench.core.names import counted
from seqbench.records.verdict import Finished, Verdict, mean, mean_and_spread
from seqbench.report import words
from seqbench.report.baselines import CONTROL, HEADLINE, rivals_of, with_usual_noise
from seqbench.report.collect import model_label
from seqbench.report.reading import of_verdict
from seqbench.report.results import length_notes, speed_table, state_cells, state_notes, with_notes
from seqbench.report.table import Score, fullest, grouped, overall
from seqbench.report.tables import Cell, Section, Table, at_least, listed, number
from seqbench.runner.suites import full_suite, is_frontier, load_suite, suite_names
from seqbench_baselines.config import BackboneConfig

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NAMED_LINES, _NO_MIXING = 5, "no mixing"


def _other_depth(suite: str, scores: Sequence[Score]) -> str:
    """Why the model is not compared with its suite's baselines, or nothing if it has as many layers as they have."""
    if suite not in suite_names():
        return ""
    usual = load_suite(suite).model.get("layers", BackboneConfig().layers)
    depths = {score.model.budget.get("model.layers", usual) for score in scores} - {usual}
    if not depths:
        return ""
    return f"It has {counted(max(depths), 'layer')} and the baselines have {usual}, so it is not compared."


def _caveats(verdict: Verdict, scores: Sequence[Score], rivals: Sequence[str]) -> Iterator[str]:
    if unlike := _other_depth(verdict.suite, scores):
        yield unlike
    elif missing := [name for name in HEADLINE if name not in rivals]:
        yield f"This suite has no results of {listed(missing)} to compare with."
    if failed := [f"{score.task.key} ({score.failure})" for score in scores if score.failure]:
        yield f"A failed run or rung counts as guessing, which lowers its score on {listed(failed)}."
    if over := [score.size for score in scores if score.size.is_over_budget]:
        most = max((size.parameters or 0) / (size.budget or 1) for size in over)
        yield f"It is over the budget: even with the smallest MLPs, it has up to {most:.2f} times the parameters."
    for task, reason in verdict.left_out.items():
        yield f"{task} is left out, as {reason}."
    known = len(load_suite(verdict.suite).tasks) if verdict.suite in suite_names() else 0
    if len(scores) < known:
        yield f"Only {len(scores)} of the suite's {known} tasks were run, and each ability stands for those alone."


def task_table(verdict: Verdict, scores: Sequence[Score]) -> Table:
    """A line for each task, with the means over its seeds. A suite measures a ladder's state on one seed."""
    rows: list[list[Cell]] = []
    for judged, score in zip(verdict.tasks, scores, strict=True):
        finished = [run for run in score.runs if run.status == "ok"][: 1 if score.rungs else None]
        notes = ["edge of grid" if judged.at_edge else None, score.failure, *length_notes(score)]
        notes += state_notes(finished) if score.runs else ["its runs were not found"]
        figures = [score.mean, score.spread, score.task.floor, score.measured("ess"), score.measured("tss")]
        note = ", ".join(filter(None, notes))
        rows.append([score.task.name, score.task.metric, *figures, f"{score.lr:g}", *state_cells(finished), note])
    header = ["task", "metric", "score", "spread", "floor", "ess", "tss", "lr", "measured state", "state bytes", "note"]
    rows += [[task, *[None] * (len(header) - 2), f"left out: {reason}"] for task, reason in verdict.left_out.items()]
    return Table(header, rows)


def _ladder_table(verdict: Verdict, scores: Sequence[Score], places: bool) -> Table:
    """ESS, state and speed are on the longest trained rung. With `places`, it says where each speed was measured."""
    rows: list[list[Cell]] = []
    notes = []
    for judged, score in zip(verdict.tasks, scores, strict=True):
        speed = next((run.throughput for run in score.runs if run.throughput and run.throughput.alone), None)
        result: list[Cell] = [score.task.name, score.task.group, score.mean, score.spread]
        used = next((run.memory.state.used for run in score.runs if run.memory.state), None)
        memory = [
            score.measured("ess"),
            score.measured("tss"),
            used,
            at_least(score.size.state, score.size.lower_bound),
        ]
        cost = [score.size.parameters, speed.train_tokens_per_s if speed else None, f"{score.lr:g}"]
        rows.append([*result, score.reach.text(score.task.unit), *memory, *cost])
        said = ["the best rate is at the grid's edge" if judged.at_edge else None, score.failure, *score.remarks]
        notes.append(", ".join(filter(None, [*said, f"timed on {speed.place}" if speed and places else None])))
    header = ["ladder", "ability", "score", "spread", "reach", "ESS", "TSS", "used", "state", "parameters", "tokens/s"]
    return with_notes([*header, "learning rate"], rows, notes)


def _beside_table(scores: Sequence[Score], rivals: dict[str, list[Score]]) -> Table:
    shown = [name for name in HEADLINE if name in rivals]
    rows: list[list[Cell]] = []
    for place, own in enumerate(scores):
        best = max((theirs[place] for theirs in rivals.values()), key=lambda score: score.mean)
        rows.append([own.task.key, own.mean, *(rivals[name][place].mean for name in shown), best.mean, best.model.name])
    return Table(["task", "this run", *shown, "best", "by"], rows)


def _published_table(scores: Sequence[Score], metric: str) -> Table:
    """The plain mean of `metric` over each group's tasks and their seeds, where a failed run counts as the floor."""
    groups = grouped(scores, lambda score: score.task.group)
    means = [
        mean(mean_and_spread([run.metrics.get(metric) for run in score.runs], score.task.floor)[0] for score in own)
        for own in groups.values()
    ]
    rows: list[list[Cell]] = [[name, len(own), found] for (name, own), found in zip(groups.items(), means, strict=True)]
    notes = [", ".join(score.failure for score in own if score.failure) for own in groups.values()]
    header = ["task", "settings", metric.replace("_", " ")]
    return with_notes(header, [*rows, ["mean", len(scores), mean(means)]], [*notes, ""])


def _alone(finished: Finished, rivals: dict[str, list[Score]], more: Sequence[Score] = ()) -> dict[str, list[Score]]:
    """By name, the scores of a hybrid's recurrences by themselves."""
    found = {}
    for part in finished.verdict.alone:
        if isinstance(part, Verdict):
            own = of_verdict(finished._replace(verdict=part), name := model_label(part))
            found[name] = with_usual_noise(fullest(score, more) for score in own)
        elif part in rivals:
            found[part] = rivals[part]
    return found


def sections(finished: Finished, label: str, places: bool = False, more: Sequence[Score] = ()) -> Iterator[Section]:
    """`more` has further seeds, of the layer or of baselines."""
    verdict, scores = finished.verdict, with_usual_noise(fullest(score, more) for score in of_verdict(finished, label))
    unlike, seeds = _other_depth(verdict.suite, scores), min(len(score.seeds) for score in scores)
    rivals = {} if unlike else rivals_of(scores, more)
    or_more = " or more" if any(len(score.seeds) > seeds for score in scores) else ""
    alone = _alone(finished, rivals, more)
    found, ranked = words.judged(scores, rivals, alone), verdict.ranked and not unlike
    yield Section(
        number(f"{label} on {verdict.suite}, from {counted(seeds, 'seed')}{or_more}{'' if ranked else ' (unranked)'}"),
        _ladder_table(verdict, scores, places) if scores[0].rungs else task_table(verdict, scores),
        words.closing(found),
        words.opening(label, found, list(_caveats(verdict, scores, list(rivals)))),
    )
    if rivals and not scores[0].rungs:
        yield Section(f"Beside the baselines of {full_suite(verdict.suite)}, by task", _beside_table(scores, rivals))
    metric = load_suite(verdict.suite).published if verdict.suite in suite_names() else None
    if metric and all(len(score.runs) == len(score.seeds) for score in scores):
        yield Section("As its paper scores it", _published_table(scores, metric))


def shown(finished: Finished) -> list[Section]:
    """What `eval` prints. The speeds on tasks come last, as they differ from one timing to the next."""
    verdict, results, _ = finished
    found = list(sections(finished, model_label(verdict)))
    if not verdict.tasks[0].ladder:
        found.append(Section("Speed", speed_table([results[key] for task in verdict.tasks for key in task.chosen])))
    return found


def picture(finished: Finished, label: str) -> "Figure | None":
    """A suite of ladders, with the layer in front. The headline baselines and the best others have names."""
    from seqbench.report.drawing import draw
    from seqbench.report.points import KINDS

    verdict, own = finished.verdict, of_verdict(finished, label)
    if not own[0].rungs:
        return None
    rivals = rivals_of(own)
    rivals |= (alone := _alone(finished, rivals))
    others = sorted(rivals.keys() - {*HEADLINE, CONTROL}, key=lambda name: (-overall(rivals[name]).mean, name))
    named = [name for name in dict.fromkeys([*HEADLINE, *alone, *others]) if name in rivals][:_NAMED_LINES]
    label = f"{label} (this run)" if label in rivals else label
    scores = []
    for name, theirs in {label: own, **rivals}.items():
        shown = _NO_MIXING if name == CONTROL else name
        scores += [score._replace(task=mine.task).named(shown) for score, mine in zip(theirs, own, strict=True)]
    kind = KINDS["frontier" if is_frontier(verdict.suite) else "ladders"]
    title = f"{label} on {verdict.suite}. A bar is the range of the seeds. {_other_depth(verdict.suite, own)}"
    return draw(list(kind.points(scores)), kind.form, [label, *named, _NO_MIXING], [title], rivals.keys() - named)
