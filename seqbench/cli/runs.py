"""The commands that check, train and score a model."""

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seqbench.cli.options import (
    AsJson,
    Assignments,
    Config,
    Device,
    LadderName,
    ModelName,
    Only,
    OutFolder,
    Overwrite,
    OwnModel,
    Seed,
    Slurm,
    Workers,
)
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.settings import gather, section

if TYPE_CHECKING:
    from seqbench_generators.task import Task


def check(
    model: ModelName,
    name: Annotated[str, typer.Option("--task", metavar="TASK", help="The task whose sizes to use.")] = "mqar",
    device: Device = "auto",
    assignments: Assignments = None,
    config: Config = None,
) -> None:
    """Check a mixer's shapes, gradients, causality and operator, and measure its state."""
    from seqbench.tasks.lookup import get_task

    settings = gather(config, assignments)
    task = get_task(name, **section(settings, "task"))

    from seqbench.core import devices
    from seqbench.layers.build import require_fit
    from seqbench.layers.check import check_model
    from seqbench.layers.resolve import resolve
    from seqbench.report.tables import Table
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
    model: ModelName,
    name: Annotated[str | None, typer.Option("--task", metavar="TASK", help="Train on this task's stream.")] = None,
    data: Annotated[Path | None, typer.Option("--data", metavar="DIR", help="Train on a dataset folder.")] = None,
    ladder: LadderName = None,
    suite: Annotated[str | None, typer.Option("--suite", metavar="SUITE", help="Run a whole suite.")] = None,
    out: Annotated[Path | None, typer.Option("--out", metavar="DIR", help="By default, a folder in runs/.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    assignments: Assignments = None,
    config: Config = None,
    overwrite: Overwrite = False,
    only: Only = None,
    workers: Workers = None,
    slurm: Slurm = None,
) -> None:
    """Train a model and report its score, ESS, TSS and throughput. Repeat the command to resume it."""
    if [name, data, ladder, suite].count(None) != 3:
        raise BadInput("give exactly one of --task, --data, --ladder and --suite, such as --task mqar")
    settings = gather(config, assignments)
    if suite is not None:
        from seqbench.cli.experiments import run_suite_command
        from seqbench.runner.suites import load_suite

        if seed or overwrite:
            raise BadInput("a suite fixes its seeds and never replaces a run: leave out --seed and --overwrite")
        run_suite_command(model, load_suite(suite).only(only or ()), settings, out, device, workers, slurm)
        return
    if only or workers or slurm:
        raise BadInput(
            "--only, --workers and --slurm go with --suite; to spread one run see train.threads and torchrun"
        )

    from seqbench.core.names import validate
    from seqbench.records.spec import TrainConfig, open_data
    from seqbench.tasks.ladders import Ladder, load_ladder
    from seqbench.tasks.lookup import get_task

    task: Task | Ladder
    if data:
        task, stored = open_data(data, settings)
    else:
        params, stored = section(settings, "task"), None
        task = get_task(str(name), **params) if ladder is None else load_ladder(ladder, params)
    validate(TrainConfig, {"batch_size": 2**20} | section(settings, "train"), "train")  # Before torch loads.

    from seqbench.core.devices import keep_freed_memory, pick_device, under_torchrun
    from seqbench.layers.resolve import resolve
    from seqbench.report.summary import run_summary
    from seqbench.train.identity import RunFolders
    from seqbench.train.run import check_and_run

    keep_freed_memory()
    chosen_device = pick_device(device)
    spec = resolve(model, task, settings, seed, chosen_device, stored)
    result, folder = check_and_run(spec, out or RunFolders(Path("runs"), chosen_device), chosen_device, overwrite)
    if folder and (not under_torchrun() or os.environ["RANK"] == "0"):
        emit(run_summary(result, folder))
    if result.status != "ok":
        raise CheckFailed(f"{result.status}: {result.reason}")


def distill(
    run: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A finished run: the teacher.")],
    layer: Annotated[int, typer.Option("--layer", min=0, metavar="N", help="Which mixer, counting from 0.")],
    out: OutFolder,
    model: OwnModel = None,
    device: Device = "auto",
    assignments: Assignments = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Replace a trained mixer by a smaller one, such as with --set model.state=4."""
    settings = gather(config, assignments, ["model", "train"])

    from seqbench.core.devices import pick_device
    from seqbench.report.summary import distilled_summary
    from seqbench.runner.distill import RECORD_NAME, distill

    found = distill(run, layer, settings, out, pick_device(device), model, overwrite)
    emit(distilled_summary(found, out / RECORD_NAME))


def score(
    data: Annotated[Path, typer.Option("--data", metavar="DIR", help="A dataset folder.")],
    predictions: Annotated[Path, typer.Option("--predictions", metavar="FILE.npy", help="One for each row.")],
    split: Annotated[str, typer.Option("--split", help="train, validation or test.")] = "test",
    as_json: AsJson = False,
) -> None:
    """Score predictions that were made elsewhere."""
    from seqbench.data.folder import Folder
    from seqbench.data.predictions import score_predictions
    from seqbench.report.summary import metric_rows
    from seqbench.report.tables import Table

    metrics = score_predictions(Folder(data), split, predictions)
    emit(json.dumps(metrics, indent=2) if as_json else Table(["", ""], metric_rows(metrics)).text())
