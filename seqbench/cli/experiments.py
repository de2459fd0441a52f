"""The commands that make many runs, and read them."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seqbench.cli.options import Assignments, Device, OutFolder, Overwrite, Slurm, Workers
from seqbench.core.errors import BadInput
from seqbench.core.files import read_text, refuse_to_replace, write_text
from seqbench.core.names import choose
from seqbench.core.settings import Settings, gather
from seqbench.report.tables import Table

if TYPE_CHECKING:
    from seqbench.experiments.suites import Suite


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
    from seqbench.experiments.runner import Where
    from seqbench.leaderboard.baselines import among_baselines
    from seqbench.report.results import edge_warnings, speed_table, verdict_table, verdict_title

    where = Where(out or Path(), device, workers, slurm)
    trials = plan_suite(suite, model, options, where)
    # The quick look and the full suite share a folder, and so their runs.
    where = where._replace(out=out or Path("runs", trials[0].base.model.file_name))
    verdict, results = run_suite(suite, trials, options, where)
    chosen = [results[key] for task in verdict.tasks for key in task.chosen]
    print(f"{verdict_title(verdict)}\n{verdict_table(verdict, results).text()}\n\n{speed_table(chosen).text()}\n")
    for title, table in among_baselines(verdict):
        print(f"{title}\n{table.text()}\n")
    print(f"saved in {where.out}")
    for warning in edge_warnings(verdict):
        print(f"warning: {warning}", file=sys.stderr)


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

    from seqbench.experiments.runner import Where, carry_out, finished
    from seqbench.experiments.sweep import estimate_seconds, plan_sweep, read_grid
    from seqbench.report.results import run_table

    where = Where(out or Path(os.devnull), device, workers, slurm)
    plan = plan_sweep(read_grid(file, gather(None, assignments)), where)
    for line in plan.skipped_lines():
        print(line, file=sys.stderr)
    specs = [spec for _, spec in plan.runs]
    if not dry_run:
        results = carry_out(specs, where)
        print(run_table([results[spec.id] for spec in specs]).text())
        return
    to_do = [spec for spec in specs if not finished(spec, where)]
    seconds = dict(zip((spec.id for spec in to_do), estimate_seconds(to_do, where), strict=True))
    rows = [
        [
            *(None if v is None else str(v) for v in point.values()),
            _duration(seconds[spec.id]) if spec.id in seconds else "done",
        ]
        for point, spec in plan.runs
    ]
    slots = len(where._replace(device=str(where.local_device())).slots(specs))
    total = max([sum(seconds.values()) / slots, *seconds.values()])
    print(Table([*plan.runs[0][0], "estimate"], rows).text())
    counts = f"{len(specs)} runs, {len(to_do)} to do, {len(plan.skipped)} skipped"
    print(f"\n{counts}: about {_duration(total)} on {slots} workers here")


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
    from seqbench.report.collect import collect
    from seqbench.report.results import report_text

    form = choose(form, ["table", "csv", "markdown", "html"], "format")
    if out:
        refuse_to_replace(out, overwrite)
    found = collect(folders)
    if runs or (form == "csv" and found.loose):  # A CSV file has room for one table.
        found = found.as_runs()
    if form == "html":
        from seqbench.report.page import render_page

        text = render_page(found)
    else:
        text = report_text(found, form)
    if out:
        try:
            write_text(out, text + "\n")
        except OSError as error:
            raise BadInput(f"cannot write {out}: {error.strerror}") from None
    print(out or text)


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

    from seqbench.experiments.runner import Where
    from seqbench.studies.lab import Lab, conduct

    print(conduct(name, Lab(Where(out, device, workers, slurm), size == "published", hf, text), overwrite).text(out))
