"""The commands that show what there is."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from seqbench.cli.options import AsJson, Assignments, Config, LadderName, Overwrite, Seed, TaskName, task_or_ladder
from seqbench.cli.output import emit
from seqbench.core.names import choose
from seqbench.report.tables import Table
from seqbench.studies.registry import STUDIES
from seqbench_baselines.registry import MIXERS


def _tasks() -> list[dict[str, Any]]:
    from seqbench.tasks.lookup import superseded_presets
    from seqbench_generators.registry import TASKS

    return [
        {
            "name": name,
            "metric": task.scoring.metric,
            "presets": list(task.presets),
            "superseded": superseded_presets(name),
            "summary": task.summary(),
        }
        for name, task in TASKS.items()
    ]


def _ladders() -> list[dict[str, Any]]:
    from seqbench.tasks.ladders import ladder_names, load_ladder

    return [
        {
            "name": ladder.name,
            "task": ladder.top.name,
            "unit": ladder.unit,
            "primers": [primer.level for primer in ladder.primers],
            "trained": [rung.level for rung in ladder.rungs if rung.trained],
            "untrained": [rung.level for rung in ladder.rungs if not rung.trained],
            "summary": ladder.summary,
        }
        for ladder in map(load_ladder, ladder_names())
    ]


def _models() -> list[dict[str, Any]]:
    return [{"name": name, "tss": entry.tss, "summary": entry.summary} for name, entry in MIXERS.items()]


def _suites() -> list[dict[str, Any]]:
    from seqbench.runner.suites import load_suite, suite_names

    return [
        {"name": suite.name, "tasks": len(suite.tasks), "superseded_by": suite.superseded_by, "summary": suite.summary}
        for suite in map(load_suite, suite_names())
    ]


def _studies() -> list[dict[str, Any]]:
    return [{"name": name, "summary": summary} for name, summary in STUDIES.items()]


_LISTS = {"tasks": _tasks, "ladders": _ladders, "models": _models, "suites": _suites, "studies": _studies}


def list_(
    what: Annotated[str | None, typer.Argument(metavar="[tasks|ladders|models|suites|studies]")] = None,
    as_json: AsJson = False,
) -> None:
    """List the tasks, the ladders, the baseline models, the suites and the studies."""
    found = {kind: _LISTS[kind]() for kind in ([choose(what, _LISTS, "list")] if what else _LISTS)}
    if as_json:
        emit(json.dumps(next(iter(found.values())) if what else found, indent=2))
        return
    tables = []
    for kind, items in found.items():
        header = [kind.replace("ies", "y").removesuffix("s"), *list(items[0])[1:]]
        rows = [[" ".join(map(str, v)) if isinstance(v, list) else v for v in item.values()] for item in items]
        tables.append(Table(header, rows).text())
    emit("\n\n".join(tables))


def show(
    name: TaskName = None,
    ladder: LadderName = None,
    out: Annotated[Path | None, typer.Option("--out", metavar="FILE.png", help="Draw it in this file.")] = None,
    row: Annotated[int, typer.Option("--row", min=0, max=2**62, metavar="N", help="Which training row.")] = 0,
    seed: Seed = 0,
    assignments: Assignments = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Show one row of a task, or of each rung of a ladder, in the terminal or as a picture."""
    from seqbench.report import samples

    what = task_or_ladder(name, ladder, config, assignments)
    if out:
        from seqbench.report.figures import check_picture_path, save_figure

        check_picture_path(out, overwrite)
        save_figure(samples.draw(what, row, seed), out)
    emit(out or samples.describe(what, row, seed))
