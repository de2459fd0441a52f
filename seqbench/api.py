"""From Python: runs, suites and sweeps, and what they leave behind."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, overload

import pyarrow as pa
from torch import nn

from seqbench.core.devices import pick_device, same_random_numbers_after
from seqbench.core.errors import BadInput
from seqbench.core.settings import Settings, flatten, read_toml, section
from seqbench.layers.classes import Loaded, ModelArgument, adopt, held, look_again, relocated
from seqbench.layers.resolve import resolve
from seqbench.records.flat import columns
from seqbench.records.folder import RESULT_NAME
from seqbench.records.result import Result, read_stored, require_none_leaked
from seqbench.records.spec import Part, RunSpec, open_data
from seqbench.report.collect import collect
from seqbench.report.notebook import ShownResult, ShownResults, ShownVerdict
from seqbench.report.results import fault_warnings
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite, run_suite
from seqbench.runner.suites import load_suite
from seqbench.runner.sweep import grid_of, plan_sweep, run_sweep
from seqbench.tasks.ladders import Ladder, load_ladder
from seqbench.tasks.lookup import get_task, with_params
from seqbench.tasks.own import OwnTask
from seqbench.train.logs import Callback
from seqbench.train.run import check_and_run
from seqbench.train.stored import checked_model, stored_run
from seqbench_generators.task import Task

Place = str | os.PathLike[str]
TaskArgument = str | Task | type[OwnTask]

_made: dict[str, tuple[Path, tuple[Part, ...], Loaded]] = {}
"""By id, the runs that `evaluate` has stored in this process: the folder that it was given, and their code."""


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
    seed: int = 0,
    device: str = "auto",
    workers: int | None = None,
    slurm: Place | None = None,
    out: Place | None = None,
    overwrite: bool = False,
    callback: Callback | None = None,
) -> ShownResult | ShownVerdict | ShownResults:
    """Train `model` on a `task`, a `ladder`, a `data` folder, a `suite` or a `sweep`, as the command line does.

    `model` is a baseline's name, a class or function that builds a layer from a width, or a list for a hybrid.
    `settings` has the keys of `--set`, such as {"train.lr": 1e-3}. `callback` gets a dict at each validation.
    Without `out`, nothing is kept. It returns what result.json holds, a suite's verdict, or a sweep's results.
    """
    if sum(each is not None for each in (task, ladder, data, suite, sweep)) != 1:
        raise BadInput('give either a task, such as "mqar", or one of ladder, data, suite and sweep')
    if model is None and sweep is None:
        raise BadInput('give a model, such as "gla" or your class')
    if callback is not None and (slurm or not callable(callback)):
        raise BadInput("callback must be a function of one dict, and cannot hear from Slurm: there, use train.wandb")
    if workers is not None and not (isinstance(workers, int) and 1 <= workers <= 1024):
        raise BadInput(f"workers={workers!r} must be a whole number from 1 to 1024")
    many, given = suite is not None or sweep is not None, flatten(settings or {})
    if (only and suite is None) or (not many and (workers or slurm)):
        raise BadInput("only goes with a suite, and workers and slurm with a suite or a sweep")
    if many and (seed or overwrite or (slurm and out is None)):
        raise BadInput("a suite or a sweep has its own seeds, never replaces a run, and on Slurm needs out")

    machines = Machines(str(device), workers, Path(slurm) if slurm else None, callback)
    look_again()
    if sweep is not None:
        return _sweep(model, sweep, given, out, machines)
    assert model is not None
    if suite is not None:
        return _suite(model, suite, [only] if isinstance(only, str) else only, given, out, machines)
    what, stored = open_data(Path(data), given) if data is not None else (_task(task, ladder, given), None)
    spec = resolve(model, what, given, seed, chosen_device := pick_device(machines.device), stored)
    result, folder = check_and_run(spec, None if out is None else Path(out), chosen_device, overwrite, callback)
    _remember(result, spec, folder)
    return ShownResult.of(result)


def _task(task: TaskArgument | None, ladder: Place | None, settings: Settings) -> Task | Ladder:
    changes = section(settings, "task")
    if task is None:
        return load_ladder(os.fspath(ladder or ""), changes)
    return with_params(task, changes) if isinstance(task, Task) else get_task(task, **changes)


@contextmanager
def _folder(out: Place | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch if out is None else out)


def _remember(result: Result, spec: RunSpec, out: Place | None) -> None:
    if out is not None:
        _made[result.id] = Path(out).absolute(), spec.model.parts, held(spec.model.parts)


def _shown(results: Sequence[Result], specs: Sequence[RunSpec], out: Place | None) -> ShownResults:
    require_none_leaked(results)
    for result, spec in zip(results, specs, strict=True):
        _remember(result, spec, out)
    return ShownResults(map(ShownResult.of, results))


def _suite(
    model: ModelArgument, name: str, only: Sequence[str], options: Settings, out: Place | None, machines: Machines
) -> ShownVerdict:
    from seqbench.leaderboard.verdicts import draw_verdict, verdict_sections
    from seqbench.report.page import data_url

    suite = load_suite(name).only(only)
    trials = plan_suite(suite, model, options, machines)
    with _folder(out) as folder:
        finished = run_suite(suite, trials, options, folder, machines)
        drawn = draw_verdict(finished)
    results = list(finished.results.values())
    shown, parts = _shown(results, [trials[0].base] * len(results), out), list(verdict_sections(finished))
    for text in fault_warnings(results, finished.verdict):
        warnings.warn(text, stacklevel=3)
    picture = f'<img src="{data_url(drawn[0])}" alt="The score on each rung" style="max-width: 100%">' if drawn else ""
    page = "".join(part.html() for part in parts) + picture
    return ShownVerdict.of(finished.verdict, shown, "\n\n".join(part.text() for part in parts), page)


def _sweep(
    model: ModelArgument | None,
    sweep: Place | Mapping[str, Any],
    given: Settings,
    out: Place | None,
    machines: Machines,
) -> ShownResults:
    if isinstance(sweep, Mapping):
        grid = grid_of(sweep, given, "the sweep", Path(), model)
    else:
        grid = grid_of(read_toml(Path(sweep)), given, str(sweep), Path(sweep).parent, model)
    with _folder(out) as folder:
        machines.require_ready(folder)
        plan = plan_sweep(grid, machines)
        for line in plan.skipped_lines():
            warnings.warn(line, stacklevel=3)
        results = run_sweep(plan, folder, machines)
    for text in fault_warnings(results):
        warnings.warn(text, stacklevel=3)
    return _shown(results, [spec for _, spec in plan.runs], out)


def load_results(*folders: Place | Sequence[Place]) -> pa.Table:
    """One row for each run under these folders, and a column for each figure, such as "memory.ess"."""
    lists = ([each] if isinstance(each, str | os.PathLike) else each for each in folders or ["runs"])
    return pa.table(columns(collect([Path(folder) for each in lists for folder in each]).rows()))


def load_model(run: Result | Place, model: ModelArgument | None = None) -> nn.Module:
    """A finished run's model, on the CPU and in evaluation mode, with the weights that were scored.

    `run` is what `evaluate` returned, or a run's folder. For the folder of your own layer, `model` names its code.
    It is refused if that code no longer gives the outputs that the run's model gave.
    """
    look_again()
    if isinstance(run, Result):
        if run.id not in _made:
            raise BadInput("this result's weights were not kept: pass out= to evaluate, or name the run's folder")
        out, parts, builders = _made[run.id]
        adopt(builders)
        folder, model = _folder_of(run, out), parts if model is None else model
    else:
        folder = Path(run)
    spec = relocated(stored_run(folder)[0], model, "model=")
    with same_random_numbers_after():
        return checked_model(folder, spec).eval()


def _folder_of(result: Result, out: Path) -> Path:
    """Most runs' folders are named after their ids."""
    for path in (*out.glob(f"runs/*{result.id[:10]}/{RESULT_NAME}"), *out.rglob(RESULT_NAME)):
        if read_stored(Result, path).id == result.id:
            return path.parent
    raise BadInput(f"{out} now holds another run")
