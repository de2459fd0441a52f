"""The commands that check, train and score models."""

import os
import re
from pathlib import Path
from typing import Annotated, cast, get_args

import typer

from seqbench.cli import options
from seqbench.cli.options import option
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.limits import keep_freed_memory
from seqbench.core.names import choose
from seqbench.core.settings import gather, section
from seqbench.report.tables import Table
from seqbench.studies.registry import STUDIES, Size


def check(
    model: options.ModelName,
    name: Annotated[str, typer.Option("--task", metavar="TASK", help="The task whose sizes to use.")] = "mqar",
    device: options.Device = "auto",
    assignments: options.Assignments = None,
    config: options.Config = None,
) -> None:
    """Check a mixer's shapes, gradients, causality and operator, and measure its state."""
    from seqbench.tasks.lookup import get_task

    settings = gather(config, assignments)
    task = get_task(name, **section(settings, "task"))

    from seqbench.core import devices
    from seqbench.layers.build import require_fit
    from seqbench.layers.check import check_model
    from seqbench.layers.resolve import resolve
    from seqbench.train.identity import warn_of_idle_options

    chosen_device = devices.pick_device(device)
    spec = resolve(model, task, settings, 0, chosen_device, any_direction=True)
    require_fit(spec, task, chosen_device)
    warn_of_idle_options([spec], chosen_device)
    findings = check_model(spec, task, chosen_device)
    rows = [(f.subject, f.check, f.outcome, f.detail.strip().rpartition("\n")[2]) for f in findings]
    emit(Table(["model", "check", "result", "detail"], rows).text())
    if failed := [finding for finding in findings if finding.outcome == "failed"]:
        tracebacks = "".join(f"\n{finding.detail.rstrip()}" for finding in failed if "\n" in finding.detail)
        raise CheckFailed(f"{spec.model.name} failed: {', '.join(finding.check for finding in failed)}{tracebacks}")


def eval_(
    model: options.ModelName,
    task: Annotated[str | None, option("--task", "TASK", "Train on this task's stream.")] = None,
    data: Annotated[Path | None, option("--data", "DIR", "Train on a dataset folder.")] = None,
    ladder: options.LadderName = None,
    suite: Annotated[str | None, option("--suite", "SUITE", "Run a whole suite.")] = None,
    out: Annotated[Path | None, option("--out", "DIR", "By default, a folder in runs/.")] = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    assignments: options.Assignments = None,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
    only: options.Only = None,
    seeds: Annotated[int | None, option("--seeds", "N", "Run the suite on more seeds than its own, unranked.")] = None,
    workers: options.Workers = None,
    slurm: options.Slurm = None,
) -> None:
    """Train a model and report its score, ESS, TSS and throughput. Repeat the command to resume it."""
    if [task, data, ladder, suite].count(None) != 3:
        raise BadInput("give exactly one of --task, --data, --ladder and --suite, such as --task mqar")
    settings = gather(config, assignments)

    from seqbench.api import BadArguments, evaluate

    keep_freed_memory()
    what = {"data": data, "ladder": ladder, "suite": suite, "only": only or (), "seed": seed, "seeds": seeds}
    where = {"device": device, "workers": workers, "slurm": slurm, "out": out, "within": Path("runs")}
    try:
        found = evaluate(model, task, settings, **what, **where, overwrite=overwrite)
    except BadArguments as error:
        raise BadInput(re.sub(r"`(\w+)`", r"--\1", str(error))) from None

    from seqbench.core.devices import under_torchrun

    if not under_torchrun() or os.environ["RANK"] == "0":
        emit(found)
    if suite is None and found.status != "ok":
        raise CheckFailed(f"{found.status}: {found.reason}")


def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The grid.")],
    out: Annotated[Path | None, option("--out", "DIR", "The folder to write.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the runs and a time estimate.")] = False,
    device: options.Device = "auto",
    assignments: options.Assignments = None,
    workers: options.Workers = None,
    slurm: options.Slurm = None,
) -> None:
    """Run every combination in a grid of models, tasks and settings. Repeat the command to resume it."""
    if out is None and not dry_run:
        raise BadInput("give --out DIR for the runs, or --dry-run to see them")
    settings = gather(None, assignments)

    from seqbench.api import evaluate
    from seqbench.records.result import require_all_finished
    from seqbench.runner.machines import Machines
    from seqbench.runner.sweep import estimate_seconds, plan_sweep, read_grid

    if not dry_run:
        results = evaluate(sweep=file, settings=settings, device=device, workers=workers, slurm=slurm, out=out)
        emit(results)
        require_all_finished(results)
        return
    machines = Machines(device, workers, slurm)
    runs, skipped = plan_sweep(read_grid(file, settings), machines)
    specs = [spec for _, spec in runs]
    seconds, slots = estimate_seconds(specs, out, machines), len(machines.slots(specs))
    rows = []
    for point, spec in runs:
        estimate = _duration(seconds[spec.id]) if spec.id in seconds else "done"
        rows.append([*(None if value is None else str(value) for value in point.values()), estimate])
    emit(Table([*runs[0][0], "estimate"], rows).text())
    total = _duration(max([sum(seconds.values()) / slots, *seconds.values()]))
    emit(f"\n{len(runs)} runs, {len(seconds)} to do, {len(skipped)} skipped: about {total} on {slots} workers here")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def study(
    name: Annotated[str, typer.Argument(metavar="NAME", help="See `seqbench list studies`.")],
    out: options.OutFolder,
    size: Annotated[
        str, typer.Option("--size", help="On 2 cores, quick takes minutes and full up to 90. published is for GPUs.")
    ] = "quick",
    hf: Annotated[str | None, typer.Option("--hf", metavar="MODEL_ID", help="For state-modulation.")] = None,
    text_file: Annotated[Path | None, option("--text-file", "PATH", "For language-models or state-modulation.")] = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    slurm: options.Slurm = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Rerun a paper's experiment, and judge its claims. Repeat the command to resume it."""
    name, size = choose(name, STUDIES, "study"), choose(size, get_args(Size), "size")
    if hf and name != "state-modulation":
        raise BadInput("--hf is for the study state-modulation")
    if text_file and name not in ("language-models", "state-modulation"):
        raise BadInput("--text-file is for the studies language-models and state-modulation")

    from seqbench.runner.machines import Machines
    from seqbench.studies.finding import run_study
    from seqbench.studies.lab import Lab

    lab = Lab(out, Machines(device, workers, slurm), cast(Size, size), hf, text_file)
    emit(run_study(name, lab, overwrite).text(out))


def distill(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A finished run: the teacher.")],
    layer: Annotated[int, typer.Option("--layer", min=0, metavar="N", help="Which mixer, counting from 0.")],
    out: options.OutFolder,
    model: options.OwnModel = None,
    device: options.Device = "auto",
    assignments: options.Assignments = None,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Replace a trained mixer by a smaller one, such as with --set model.state=4."""
    settings = gather(config, assignments, ["model", "train"])

    from seqbench.core.devices import pick_device
    from seqbench.report.summary import distilled_summary
    from seqbench.runner.distill import RECORD_NAME, distill

    found = distill(run, layer, settings, out, pick_device(device), model, overwrite)
    emit(distilled_summary(found, out / RECORD_NAME))
