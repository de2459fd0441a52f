"""All that is shown of a finished suite, by `eval` and by `evaluate` alike."""

from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure

from seqbench.leaderboard.baselines import among_baselines, ladder_baselines
from seqbench.report.abilities import other_depth
from seqbench.report.collect import Found
from seqbench.report.figures import save_figure
from seqbench.report.ladder_charts import verdict_figure
from seqbench.report.results import Section, model_label, sections, speed_table
from seqbench.runner.protocol import Finished


def verdict_sections(finished: Finished) -> Iterator[Section]:
    verdict, results, _ = finished
    first, *published = sections(Found([(verdict, results)], {}, []), ladder_baselines)
    yield first
    if not verdict.tasks[0].ladder:
        yield Section("", speed_table([results[key] for task in verdict.tasks for key in task.chosen]))
        yield from published
        if not other_depth(verdict, results):
            yield from (Section(title, table) for title, table in among_baselines(verdict))


def draw_verdict(finished: Finished) -> tuple[Figure, Path] | None:
    """Draw a suite of ladders, and save the picture beside the verdict's file. None for any other suite."""
    verdict, results, path = finished
    if not verdict.tasks[0].ladder:
        return None
    picture = path.with_name(path.name.removesuffix(".verdict.json") + ".png")
    figure = verdict_figure(verdict, results, model_label(verdict), ladder_baselines(verdict.suite).rivals)
    save_figure(figure, picture)
    return figure, picture
