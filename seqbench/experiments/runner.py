"""Carrying out a set of runs in one folder: each at most once, and all timed afterwards, one at a time."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core.devices import pick_device
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import locked
from seqbench.core.limits import machine_memory, usable_cores
from seqbench.core.progress import progress
from seqbench.experiments.slurm import SlurmPool
from seqbench.experiments.workers import Crash, Job, LocalPool
from seqbench.harness.ranks import under_torchrun
from seqbench.models.build import training_bytes
from seqbench.runs.result import RESULT_NAME, Result, read_stored
from seqbench.runs.spec import RunSpec

Results = dict[str, Result]
"""By run id."""

_WORKER_BYTES = 2**29


class Where(NamedTuple):
    """The folder that the runs go in, and what they run on."""

    out: Path
    device: str = "auto"
    workers: int | None = None
    slurm: Path | None = None

    def folder(self, spec: RunSpec) -> Path:
        return self.out / "runs" / spec.folder_name

    def local_device(self) -> torch.device:
        """Where runs are checked. A cluster's login node may have no GPU."""
        return pick_device("cpu" if self.slurm else self.device)

    def training_device(self) -> torch.device:
        """What decides the precision. For a cluster, only `--device cuda` says that the nodes have GPUs."""
        return torch.device("cuda") if self.slurm and self.device.lower() == "cuda" else self.local_device()

    def pool(self, specs: list[RunSpec]) -> LocalPool | SlurmPool:
        if under_torchrun():
            raise BadInput("torchrun spreads one run: start a suite or a sweep without it")
        if self.slurm:
            return SlurmPool(self.slurm, self.out, self.device)
        return LocalPool(self.slots(specs))

    def slots(self, specs: list[RunSpec]) -> list[str]:
        """A device for each worker: one to a GPU, or as many as the cores and the memory hold."""
        device = pick_device(self.device)
        if device.type == "cuda":
            cards = [str(device)] if ":" in self.device else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
            return [cards[i % len(cards)] for i in range(self.workers or len(cards))]
        threads = max(spec.train.threads or usable_cores() for spec in specs)
        largest = _WORKER_BYTES + 2 * max(training_bytes(spec, spec.task.load()) for spec in specs)
        return ["cpu"] * (self.workers or max(1, min(usable_cores() // threads, machine_memory() // largest)))


def finished(spec: RunSpec, where: Where) -> Result | None:
    path = where.folder(spec) / RESULT_NAME
    result = read_stored(Result, path) if path.is_file() else None
    return result if result and result.id == spec.id else None


def carry_out(
    first: list[RunSpec],
    where: Where,
    *,
    total: int | None = None,
    follow: Callable[[Results], Iterable[RunSpec]] = lambda _: (),
    timed: Callable[[Results], Iterable[str]] = lambda results: results,
) -> Results:
    """Run `first`, and whatever `follow` asks for in view of the results so far. Then time the ids that `timed` gives.

    A run that raises does not stop the others. CheckFailed reports it at the end.
    """
    results: Results = {}
    specs: dict[str, RunSpec] = {}
    crashes: list[str] = []
    with where.pool(first) as pool, locked(where.out), progress(total or len(first), "runs", "run") as bar:

        def start(wanted: Iterable[RunSpec]) -> None:
            while new := {key: spec for spec in wanted if (key := spec.id) not in specs}:
                specs.update(new)
                stored = {key: result for key, spec in new.items() if (result := finished(spec, where))}
                results.update(stored)
                bar.update(len(stored))
                pool.submit(Job("train", spec, where.folder(spec)) for key, spec in new.items() if key not in stored)
                wanted = follow(results)

        def drain() -> None:
            for job, outcome in pool.outcomes():
                if isinstance(outcome, Crash):
                    crashes.append(f"{job.folder}: {outcome.text}")
                else:
                    results[outcome.id] = outcome
                    start(follow(results))
                bar.update(job.action == "train")

        start(first)
        drain()
        bar.set_description("timing")
        pool.submit(
            Job("time", specs[key], where.folder(specs[key])) for key in timed(results) if results[key].needs_timing
        )
        drain()
    if crashes:
        raise CheckFailed(
            f"{len(crashes)} runs raised an error, and {len(results)} finished. The first was in {crashes[0]}"
        )
    return results
