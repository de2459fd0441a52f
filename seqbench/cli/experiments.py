"""The commands that make many runs, and read them."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seqbench.cli.options import Assignments, Device, OutFolder, Overwrite, Slurm, Workers
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput
from seqbench.core.files import read_text, refuse_to_replace, write_text
from seqbench.core.names import choose
from seqbench.core.settings import Settings, gather
from seqbench.report.tables import Table

if TYPE_CHECKING:
    from seqbench.experiments.protocol import Finished
    from seqbench.experiments.suites import Suite
    from seqbench.runs.result import Result


def run_suite_command(
    model: str,
    suite: "Suite",
    options: Settings,
    out: Path | None,
    device: str,
    workers: int | None,
    slurm: Path | None,
) -> None:
    from seqbench.experiments.protocol import plan_suite, run_suite
    from seqbench.experiments.runner import Machines
    from seqbench.report.results import edge_warnings

    machines = Machines(device, workers, slurm)
    trials = plan_suite(suite, model, options, machines)
    out = out or Path("runs", trials[0].base.model.file_name)  # The quick look and the full suite share their runs.
    finished = run_suite(suite, trials, options, out, machines)
    _report_faults(list(finished.results.values()))
    if suite.has_ladders:
        _show_ladders(finished)
    else:
        _show_tasks(finished, suite)
    emit(f"saved in {out}")
    for warning in edge_warnings(finished.verdict):
        print(f"warning: {warning}", file=sys.stderr)


def _show_tasks(finished: "Finished", suite: "Suite") -> None:
    from seqbench.leaderboard.baselines import among_baselines
    from seqbench.report.results import published_table, speed_table, verdict_table, verdict_title

    verdict, results, _ = finished
    chosen = [results[key] for task in verdict.tasks for key in task.chosen]
    emit(f"{verdict_title(verdict)}\n{verdict_table(verdict, results).text()}\n\n{speed_table(chosen).text()}\n")
    if suite.published:
        emit(f"As its paper scores it\n{published_table(verdict, results, suite.published).text()}\n")
    for title, table in among_baselines(verdict):
        emit(f"{title}\n{table.text()}\n")


def _show_ladders(finished: "Finished") -> None:
    from seqbench.leaderboard.baselines import ladder_baselines
    from seqbench.report.abilities import ladder_table, words
    from seqbench.report.figures import save_figure
    from seqbench.report.ladder_charts import verdict_figure
    from seqbench.report.results import model_label, verdict_title

    verdict, results, path = finished
    baselines, label = ladder_baselines(verdict.suite), model_label(verdict)
    picture = path.with_name(path.name.removesuffix(".verdict.json") + ".png")
    emit(f"{verdict_title(verdict)}\n{ladder_table(verdict, results).text()}\n\n{words(verdict, label, baselines)}\n")
    save_figure(verdict_figure(verdict, label, baselines.rivals), picture)
    emit(f"drawn in {picture}")


def _report_faults(results: list["Result"]) -> None:
    from seqbench.runs.result import require_none_leaked

    require_none_leaked(results)
    if short := sum(result.status == "out-of-memory" for result in results):
        print(f"warning: {short} runs ran out of memory, and repeating the command tries them again", file=sys.stderr)


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The grid.")],
    out: Annotated[Path | None, typer.Option("--out", metavar="DIR", help="The folder to write.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the runs and a time estimate.")] = False,
    device: Device = "auto",
    assignments: Assignments = None,
    workers: Workers = None,
    slurm: Slurm = None,
) -> None:
    """Run every combination in a grid of models, tasks and settings. Repeat the command to resume it."""
    if out is None and not dry_run:
        raise BadInput("give --out DIR for the runs, or --dry-run to see them")

    from seqbench.experiments.runner import Machines, running
    from seqbench.experiments.sweep import estimate_seconds, plan_sweep, read_grid
    from seqbench.report.results import run_table
    from seqbench.runs.folder import RunFolders, final_result

    machines = Machines(device, workers, slurm)
    plan = plan_sweep(read_grid(file, gather(None, assignments)), machines)
    for line in plan.skipped_lines():
        print(line, file=sys.stderr)
    specs = [spec for _, spec in plan.runs]
    if out and not dry_run:
        with running(out, machines, specs) as runner:
            runner.train(specs)
            runner.time(specs)
        results = [runner.results[spec.id] for spec in specs]
        emit(run_table(results).text())
        _report_faults(results)
        return
    folders = out and RunFolders(out / "runs")
    to_do = [spec for spec in specs if not (folders and final_result(folders.of(spec)))]
    seconds = dict(zip((spec.id for spec in to_do), estimate_seconds(to_do, machines), strict=True))
    rows = [
        [
            *(None if v is None else str(v) for v in point.values()),
            _duration(seconds[spec.id]) if spec.id in seconds else "done",
        ]
        for point, spec in plan.runs
    ]
    slots = len(machines.slots(specs))
    total = max([sum(seconds.values()) / slots, *seconds.values()])
    emit(Table([*plan.runs[0][0], "estimate"], rows).text())
    counts = f"{len(specs)} runs, {len(to_do)} to do, {len(plan.skipped)} skipped"
    emit(f"\n{counts}: about {_duration(total)} on {slots} workers here")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, sweeps or suites.")],
    form: Annotated[str, typer.Option("--format", metavar="FORMAT", help="table, csv, markdown or html.")] = "table",
    runs: Annotated[bool, typer.Option("--runs", help="List a suite's every run, not its verdict.")] = False,
    out: Annotated[Path | None, typer.Option("--out", metavar="FILE", help="Write it here.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Tabulate results, or make one HTML page of them with figures."""
    from seqbench.leaderboard.baselines import ladder_baselines
    from seqbench.report.collect import collect
    from seqbench.report.results import report_text

    form = choose(form, ["table", "csv", "markdown", "html"], "format")
    if out:
        refuse_to_replace(out, overwrite)
    found = collect(folders)
    if untested := sum(r.status == "ok" and not r.tested_for_leaks for r in found.results.values()):
        print(f"warning: {untested} of the runs were never tested for leaks: repeat `eval` to do so", file=sys.stderr)
    if runs or (form == "csv" and found.loose):  # A CSV file has room for one table.
        found = found.as_runs()
    if form == "html":
        from seqbench.report.page import render_page

        text = render_page(found, ladder_baselines)
    else:
        text = report_text(found, form, ladder_baselines)
    if out:
        write_text(out, text + "\n")
    emit(out or text)


def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help="See `seqbench list studies`.")],
    out: OutFolder,
    size: Annotated[str, typer.Option("--size", help="small, for 2 cores, or published, for GPUs.")] = "small",
    hf: Annotated[str | None, typer.Option("--hf", metavar="MODEL_ID", help="For state-modulation.")] = None,
    text_file: Annotated[
        Path | None, typer.Option("--text-file", metavar="FILE", help="For state-modulation's perplexities.")
    ] = None,
    device: Device = "auto",
    workers: Workers = None,
    slurm: Slurm = None,
    overwrite: Overwrite = False,
) -> None:
    """Rerun a paper's experiment, and judge its claims. Repeat the command to resume it."""
    from seqbench.studies.registry import STUDIES

    name, size = choose(name, STUDIES, "study"), choose(size, ["small", "published"], "size")
    if (hf or text_file) and name != "state-modulation":
        raise BadInput("--hf and --text-file are for the study state-modulation")
    text = read_text(text_file) if text_file else None

    from seqbench.experiments.runner import Machines
    from seqbench.studies.lab import Lab, run_study

    emit(
        run_study(name, Lab(out, Machines(device, workers, slurm), size == "published", hf, text), overwrite).text(out)
    )
