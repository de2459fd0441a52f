"""The commands that make many runs."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast, get_args

import typer

from seqbench.cli.options import Assignments, Device, OutFolder, Overwrite, Slurm, Workers
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.settings import Settings, gather
from seqbench.report.tables import Table

if TYPE_CHECKING:
    from seqbench.records.result import Result
    from seqbench.records.verdict import Verdict
    from seqbench.runner.suites import Suite


def run_suite_command(
    model: str,
    suite: "Suite",
    options: Settings,
    out: Path | None,
    device: str,
    workers: int | None,
    slurm: Path | None,
) -> None:
    from seqbench.leaderboard.verdicts import draw_verdict, verdict_sections
    from seqbench.runner.machines import Machines
    from seqbench.runner.protocol import plan_suite, run_suite

    machines = Machines(device, workers, slurm)
    trials = plan_suite(suite, model, options, machines)
    out = out or Path("runs", trials[0].base.model.file_name)  # The quick look and the full suite share their runs.
    finished = run_suite(suite, trials, options, out, machines)
    _report_faults(list(finished.results.values()), finished.verdict)
    for part in verdict_sections(finished):
        emit(f"{part.text()}\n")
    if drawn := draw_verdict(finished):
        emit(f"drawn in {drawn[1]}")
    emit(f"saved in {out}")


def _report_faults(results: list["Result"], verdict: "Verdict | None" = None) -> None:
    from seqbench.records.result import require_all_finished, require_none_leaked
    from seqbench.report.results import fault_warnings

    require_none_leaked(results)
    require_all_finished(results)
    for text in fault_warnings(results, verdict):
        print(f"warning: {text}", file=sys.stderr)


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

    from seqbench.report.results import run_table
    from seqbench.runner.machines import Machines
    from seqbench.runner.sweep import estimate_seconds, plan_sweep, read_grid, run_sweep
    from seqbench.train.identity import RunFolders

    machines = Machines(device, workers, slurm)
    if out and not dry_run:
        machines.require_ready(out)
    plan = plan_sweep(read_grid(file, gather(None, assignments)), machines)
    for line in plan.skipped_lines():
        print(line, file=sys.stderr)
    specs = [spec for _, spec in plan.runs]
    if out and not dry_run:
        results = run_sweep(plan, out, machines)
        emit(run_table(results).text())
        _report_faults(results)
        return
    folders = out and RunFolders(out / "runs", machines.local_device())
    to_do = [spec for spec in specs if not (folders and folders.of(spec).result)]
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


def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help="See `seqbench list studies`.")],
    out: OutFolder,
    size: Annotated[
        str, typer.Option("--size", help="On 2 cores, quick takes minutes and full up to 90. published is for GPUs.")
    ] = "quick",
    hf: Annotated[str | None, typer.Option("--hf", metavar="MODEL_ID", help="For state-modulation.")] = None,
    text_file: Annotated[
        Path | None,
        typer.Option("--text-file", metavar="PATH", help="Your text, for language-models or state-modulation."),
    ] = None,
    device: Device = "auto",
    workers: Workers = None,
    slurm: Slurm = None,
    overwrite: Overwrite = False,
) -> None:
    """Rerun a paper's experiment, and judge its claims. Repeat the command to resume it."""
    from seqbench.studies.registry import FIRST_NAME, STUDIES, Size

    name, size = choose(name, STUDIES, "study"), choose(size, [*get_args(Size), FIRST_NAME], "size")
    if hf and name != "state-modulation":
        raise BadInput("--hf is for the study state-modulation")
    if text_file and name not in ("language-models", "state-modulation"):
        raise BadInput("--text-file is for the studies language-models and state-modulation")

    from seqbench.runner.machines import Machines
    from seqbench.studies.corpus import read_texts
    from seqbench.studies.lab import Lab, run_study

    texts = read_texts(text_file, out) if text_file else []
    lab = Lab(out, Machines(device, workers, slurm), cast(Size, "quick" if size == FIRST_NAME else size), hf, texts)
    emit(run_study(name, lab, overwrite).text(out))
