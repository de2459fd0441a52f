"""Runs, suites and sweeps, and what they leave behind. The command line calls these too.

Each function checks what it can before it imports torch, so that bad input is refused at once.
"""

from __future__ import annotations

import os
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash
from seqbench.core.names import choose, fold, validate
from seqbench.core.settings import SECTIONS, Settings, flatten, section
from seqbench.core.user_code import forget_files
from seqbench.records.folder import RESULT_NAME
from seqbench.records.result import Result, require_none_leaked
from seqbench.records.spec import Part, RunSpec, TrainConfig
from seqbench.records.stored import read_stored
from seqbench.records.verdict import Verdict
from seqbench.report.notebook import ShownResult, ShownResults, ShownVerdict
from seqbench.runner.subjects import Subject
from seqbench.runner.suites import Suite, load_suite
from seqbench.tasks.own import OwnTask
from seqbench_generators.task import Task

if TYPE_CHECKING:
    import pyarrow as pa
    from torch import nn

    from seqbench.comparing.differences import Differences
    from seqbench.layers.classes import Loaded, ModelArgument
    from seqbench.report.inspection import Inspection
    from seqbench.runner.machines import Machines
    from seqbench.train.logs import Callback

Place = str | os.PathLike[str]
TaskArgument = str | Task | type[OwnTask]

_made: dict[str, tuple[Path, tuple[Part, ...], Loaded]] = {}
"""By id, the runs that `evaluate` has stored in this process: the folder that it was given, and their code."""


class BadArguments(BadInput):
    """Its message names arguments as in `seed`, which the command line writes as --seed."""


@overload
def evaluate(model: ModelArgument, *, suite: str, **options: Any) -> ShownVerdict: ...
@overload
def evaluate(
    model: ModelArgument | None = None, *, sweep: Place | Mapping[str, Any], **options: Any
) -> ShownResults: ...
@overload
def evaluate(
    model: ModelArgument, task: TaskArgument | None = None, settings: Mapping[str, Any] | None = None, **options: Any
) -> ShownResult: ...
def evaluate(  # type: ignore[misc]
    model: ModelArgument | None = None,
    task: TaskArgument | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    ladder: Place | None = None,
    data: Place | None = None,
    suite: str | None = None,
    sweep: Place | Mapping[str, Any] | None = None,
    only: str | Sequence[str] = (),
    seeds: int | None = None,
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    slurm: Place | None = None,
    out: Place | None = None,
    within: Path | None = None,
    overwrite: bool = False,
    callback: Callback | None = None,
) -> ShownResult | ShownVerdict | ShownResults:
    """Train `model` on a `task`, a `ladder`, a `data` folder, a `suite` or a `sweep`.

    `model` is a baseline's name, a class or function that builds a layer from a width, or a list for a hybrid.
    `settings` has the keys of `--set`, such as {"train.lr": 1e-3}. `callback` gets a dict at each validation.
    Without `out` nothing is kept, unless a run or a suite may choose its own folder `within` another.
    It returns what result.json holds, a suite's verdict, or a sweep's results.
    """
    many, given = suite is not None or sweep is not None, flatten(settings or {})
    if sum(each is not None for each in (task, ladder, data, suite, sweep)) != 1:
        raise BadInput('give either a task, such as "mqar", or one of ladder, data, suite and sweep')
    if model is None and sweep is None:
        raise BadInput('give a model, such as "gla" or your class')
    if callback is not None and (slurm or not callable(callback)):
        raise BadInput("callback must be a function of one dict, and cannot hear from Slurm: there, use train.wandb")
    _require_workers(workers)
    if suite is None and (only or seeds is not None):
        raise BadArguments("`only` and `seeds` go with `suite`")
    if not many and (workers or slurm):
        raise BadArguments("`workers` and `slurm` go with a suite or a sweep: for one run, see train.threads")
    if many and (seed or overwrite):
        raise BadArguments("a suite or a sweep has its own seeds and replaces no run: leave out `seed` and `overwrite`")
    if slurm and out is None and within is None:
        raise BadArguments("`slurm` needs `out`, a folder that the cluster's nodes can see")

    machines = partial(_machines, device, workers, slurm, callback)
    forget_files()
    folder = None if out is None else Path(out)
    if sweep is not None:
        return _sweep(model, sweep, given, machines(), folder)
    assert model is not None
    if suite is not None:
        chosen = load_suite(suite).only([only] if isinstance(only, str) else only)
        return _suite(model, chosen if seeds is None else chosen.with_seeds(seeds), given, machines(), folder, within)
    subjects = [Subject("task", task), Subject("ladder", ladder), Subject("data", data)]
    what, stored = next(subject for subject in subjects if subject.name is not None).open(given)
    validate(TrainConfig, {"batch_size": 2**20} | section(given, "train"), "train")  # Whatever its recipe's batch.
    chosen_device = machines().local_device()

    from seqbench.layers.resolve import resolve
    from seqbench.train.identity import RunFolders
    from seqbench.train.run import check_and_run

    spec = resolve(model, what, given, seed, chosen_device, stored)
    place = folder or (within and RunFolders(within, chosen_device))
    result, folder = check_and_run(spec, place, chosen_device, overwrite, callback)
    _remember(result, spec, folder)
    return ShownResult.showing(result, folder)


def _require_workers(workers: object) -> None:
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= 1024):
        raise BadInput(f"workers={workers!r} must be a whole number from 1 to 1024")


def _machines(
    device: str, workers: int | None = None, slurm: Place | None = None, callback: Callback | None = None
) -> Machines:
    """From here on, torch is loaded."""
    from seqbench.layers.classes import look_again
    from seqbench.runner.machines import Machines

    look_again()
    return Machines(str(device), workers, Path(slurm) if slurm else None, callback)


def _remember(result: Result, spec: RunSpec, out: Path | None) -> None:
    from seqbench.layers.classes import held

    if out is not None:
        _made[result.id] = out.absolute(), spec.model.parts, held(spec.model.parts)


def _accept(results: list[Result], specs: list[RunSpec], out: Path | None, verdict: Verdict | None = None) -> None:
    from seqbench.report.results import fault_warnings

    require_none_leaked(results)
    for result, spec in zip(results, specs, strict=True):
        _remember(result, spec, out)
    for fault in fault_warnings(results, verdict):
        warnings.warn(fault, stacklevel=4)


def _suite(
    model: ModelArgument, suite: Suite, options: Settings, machines: Machines, out: Path | None, within: Path | None
) -> ShownVerdict:
    from seqbench.runner.hybrids import run_with_parts
    from seqbench.runner.protocol import plan_suite

    trials = plan_suite(suite, model, options, machines)
    out = out or (within and within / trials[0].base.model.file_name)  # A quick look shares it with its full suite.
    with tempfile.TemporaryDirectory() as scratch:
        finished = run_with_parts(suite, trials, options, out or Path(scratch), machines)
        require_none_leaked(list(finished.results.values()))
        results = [run for run in finished.results.values() if run.model.name == finished.verdict.model]
        _accept(results, [trials[0].base] * len(results), out, finished.verdict)
        return ShownVerdict.showing(finished, is_kept=out is not None)


def _sweep(
    model: ModelArgument | None, sweep: Place | Mapping[str, Any], given: Settings, machines: Machines, out: Path | None
) -> ShownResults:
    from seqbench.runner.machines import running
    from seqbench.runner.sweep import plan_sweep, read_grid

    grid = read_grid(sweep, given, model)
    with tempfile.TemporaryDirectory() as scratch:
        machines.require_ready(out or Path(scratch))
        specs = [spec for _, spec in plan_sweep(grid, machines).runs]
        with running(out or Path(scratch), machines, specs) as runner:
            runner.train(specs)
            runner.time(specs)
    results = [runner.results[spec.id] for spec in specs]
    _accept(results, specs, out)
    return ShownResults(map(ShownResult.showing, results))


def compare(
    *models: ModelArgument,
    vary: Mapping[str, Sequence[Any]] | None = None,
    only: str | Sequence[str] = (),
    settings: Mapping[str, Any] | None = None,
    equal_state: str | None = None,
    minutes: float = 30.0,
    device: str = "auto",
    workers: int | None = None,
    slurm: Place | None = None,
    out: Place | None = None,
    within: Place | None = None,
) -> Differences:
    """Which of the models is better at each ability, as `seqbench compare` finds it. A list is one hybrid.

    `vary` has the values of each setting, as in {"model.width": [32, 64]}. Without `out` nothing is kept.
    The finished runs of the suites `within` that folder are reused too.
    """
    varied = flatten({_model_key(key): values for key, values in (vary or {}).items()})
    if not all(isinstance(values, Iterable) and not isinstance(values, str) for values in varied.values()):
        raise BadInput('vary needs a list for each key, as in {"model.width": [32, 64]}')
    varied = {key: [x.item() if hasattr(x, "item") else x for x in values] for key, values in varied.items()}
    if not (isinstance(minutes, int | float) and minutes >= 0):
        raise BadInput(f"the budget of {minutes!r} minutes must be a number, at least 0")
    if slurm and out is None:
        raise BadInput("slurm needs out, a folder that the cluster's nodes can see")
    _require_workers(workers)
    forget_files()
    given, machines = flatten(settings or {}), _machines(device, workers, slurm)
    key = equal_state and next(iter(flatten({_model_key(equal_state): None}, ["model"])))

    from seqbench.comparing import running

    ladders, elsewhere = (
        [only] if isinstance(only, str) else only,
        sorted(Path(within).glob("*/runs")) if within else [],
    )
    with tempfile.TemporaryDirectory() as scratch:
        found = running.compare(models, given, varied, ladders, key, minutes, machines, Path(out or scratch), elsewhere)
    name = f"compare-{json_hash([str(given), list(found.sizes), list(ladders)])[:10]}.png"
    found.picture = Path(out, name) if out and found.plot(Path(out, name)) else None
    return found


def _model_key(key: str) -> str:
    """A key without a section is the model's."""
    return key if fold(key.partition(".")[0]) in SECTIONS else f"model.{key}"


def inspect(
    run: Result | Place,
    model: ModelArgument | None = None,
    *,
    task: str | type[OwnTask] | None = None,
    only: str | None = None,
    rung: float | None = None,
    split: str = "test",
    device: str = "auto",
) -> Inspection:
    """Where a finished run fails, as `seqbench inspect` shows it. `run` and `model` are as for `load_model`."""
    split = choose(split, ("test", "validation"), "split")
    forget_files()
    chosen_device = _machines(device).local_device()

    from seqbench.report.inspecting import inspect_run, run_in

    folder, model = _located(run, model)
    return inspect_run(run_in(folder, only), model, task, rung, split, chosen_device)


def load_results(*folders: Place | Sequence[Place]) -> pa.Table:
    """One row for each run under these folders, and a column for each figure, such as "memory.ess"."""
    import pyarrow as pa

    from seqbench.records.flat import columns
    from seqbench.report.collect import collect

    lists = ([each] if isinstance(each, str | os.PathLike) else each for each in folders or ["runs"])
    return pa.table(columns(collect([Path(folder) for each in lists for folder in each]).rows()))


def load_model(run: Result | Place, model: ModelArgument | None = None) -> nn.Module:
    """A finished run's model, on the CPU and in evaluation mode, with the weights that were scored.

    `run` is what `evaluate` returned, or a run's folder. For the folder of your own layer, `model` names its code.
    It is refused if that code no longer gives the outputs that the run's model gave.
    """
    from seqbench.core.devices import same_random_numbers_after
    from seqbench.layers.classes import look_again, relocated
    from seqbench.train.stored import checked_model, stored_run

    forget_files()
    look_again()
    folder, model = _located(run, model)
    spec = relocated(stored_run(folder)[0], model, "model=")
    with same_random_numbers_after():
        return checked_model(folder, spec).eval()


def _located(run: Result | Place, model: ModelArgument | None) -> tuple[Path, ModelArgument | None]:
    """A run's folder and its code. That of a result from this process need not be named."""
    from seqbench.layers.classes import adopt

    if not isinstance(run, Result):
        return Path(run), model
    if run.id not in _made:
        raise BadInput("this result's weights were not kept: pass out= to evaluate, or name the run's folder")
    out, parts, builders = _made[run.id]
    adopt(builders)
    return _folder_of(run, out), parts if model is None else model


def _folder_of(result: Result, out: Path) -> Path:
    """Most runs' folders are named after their ids."""
    for path in (*out.glob(f"runs/*{result.id[:10]}/{RESULT_NAME}"), *out.rglob(RESULT_NAME)):
        if read_stored(Result, path).id == result.id:
            return path.parent
    raise BadInput(f"{out} now holds another run")
