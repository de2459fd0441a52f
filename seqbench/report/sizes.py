"""The parameters and state of a comparison's rows. Both depend on the task, so all rows are counted on one footing."""

from collections.abc import Mapping, Sequence

from seqbench.core.settings import section
from seqbench.records.verdict import Size, mean
from seqbench.report.table import Score
from seqbench.report.tables import Cell, at_least
from seqbench_baselines.config import BackboneConfig

_APART = (
    "No task is in every row, so parameters leave out the embedding and the head, "
    "and a state is given only if it is known not to grow with the length."
)


def row_sizes(rows: Mapping[str, Sequence[Score]]) -> tuple[dict[str, list[Cell]], str]:
    """Each row's parameters and state, and a note if they are not of all its tasks."""
    every = [score for row in rows.values() for score in row]
    columns = [{score.task.column for score in row} for row in rows.values()]
    if shared := {score.task.column for score in every}.intersection(*columns):
        kept = {model: [score for score in row if score.task.column in shared] for model, row in rows.items()}
        tasks = ", ".join(dict.fromkeys(score.task.name for score in every if score.task.column in shared))
        note = "" if all(own == shared for own in columns) else f"Sizes are on the tasks that every row has: {tasks}."
    else:
        # A bidirectional model has a second mixer in each layer, so it counts only if all are bidirectional.
        least = min(map(_is_bidirectional, every), default=False)
        kept = {m: [_without_task(s) for s in row if _is_bidirectional(s) == least] for m, row in rows.items()}
        note = _APART
    return {model: [_cell(row, "parameters"), _cell(row, "state")] for model, row in kept.items()}, note


def _is_bidirectional(score: Score) -> bool:
    return bool(score.model.budget.get("model.bidirectional"))


def _cell(row: Sequence[Score], what: str) -> Cell:
    """The mean over the tasks; or the range, where a suite has one task at several sizes."""
    values, bound = [getattr(s.size, what) for s in row], what == "state" and any(s.size.lower_bound for s in row)
    if None not in values and len({score.task.fingerprint for score in row}) < len(row):
        return f"{'at least ' if bound else ''}{min(values):,} to {max(values):,}"
    return at_least(mean(values), bound)


def _without_task(score: Score) -> Score:
    """With the parameters of its blocks alone, and only a state that is the same at every length."""
    from seqbench_baselines.backbones import Backbone, Interface

    parameters, size = None, score.size
    if score.task.spec and size.parameters and "model.backbone" in score.model.budget:
        task = score.task.spec.load()
        config = BackboneConfig(**section(score.model.budget, "model"))
        ends = Backbone([], Interface(task.tokens, task.channels, task.outputs, task.bottleneck), config)
        parameters = size.parameters - sum(weight.numel() for weight in ends.parameters())
    fixed = any(run.memory.state and run.memory.state.grows is False for run in score.runs)
    state = size.state if fixed else None
    return score._replace(size=Size(parameters=parameters, state=state, lower_bound=size.lower_bound))
