"""A set of runs in one folder: each trained at most once, side by side, and timed afterwards, one at a time."""

import logging
import math
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core.devices import pick_device, total_memory, under_torchrun
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import locked
from seqbench.core.limits import machine_memory, usable_cores
from seqbench.core.progress import RUNS_LOG, progress
from seqbench.layers.build import training_bytes
from seqbench.records.result import Result, require_all_finished
from seqbench.records.spec import RunSpec
from seqbench.runner.slurm.jobs import require_usable
from seqbench.runner.slurm.pool import SlurmPool
from seqbench.runner.slurm.settings import read_settings
from seqbench.runner.suites import Search, Validation
from seqbench.runner.workers import Crash, Job, LocalPool, pack, require_no_worker
from seqbench.train.identity import RunFolders, warn_of_idle_options
from seqbench.train.logs import Callback
from seqbench.train.measure import lacks, needs_timing
from seqbench_generators.scoring import merit

_WORKER_BYTES = 2**29
_CARD_WORKER_BYTES, _MOST_ON_A_CARD = 2**31, 12
_UNDERESTIMATE = 16  # By this much `training_bytes` may miss our own scans on a GPU.


class Machines(NamedTuple):
    """What the runs run on: --device, --workers and --slurm. From Python, also the callback for their events."""

    device: str = "auto"
    workers: int | None = None
    slurm: Path | None = None
    callback: Callback | None = None

    def require_ready(self, out: Path) -> None:
        """Call this before the models' checks, which can take a minute."""
        require_no_worker()
        if under_torchrun():
            raise BadInput("torchrun spreads one run: start a suite or a sweep without it")
        if self.slurm:
            require_usable(read_settings(self.slurm).cluster, out.resolve())

    def local_device(self) -> torch.device:
        """Where runs are checked. A cluster's login node may have no GPU."""
        return pick_device("cpu" if self.slurm else self.device)

    def training_device(self) -> torch.device:
        """On a cluster, `auto` is CUDA if the jobs ask for GPUs."""
        name = self.device.strip().lower()
        if self.slurm and name == "auto":
            name = "cuda" if read_settings(self.slurm).asks_for_gpus else "cpu"
        return torch.device(name) if self.slurm and re.fullmatch(r"cuda(:\d+)?", name) else pick_device(name)

    def slots(self, specs: Sequence[RunSpec]) -> list[str]:
        """A device for each local worker: as many as the cores and the memory hold. Small runs share a card."""
        device, estimate = self.local_device(), max(training_bytes(spec, spec.task.load()) for spec in specs)
        if device.type == "mps":
            return ["mps"] * (self.workers or 1)
        if device.type == "cuda":
            cards = [str(device)] if ":" in self.device else [f"cuda:{i}" for i in range(torch.cuda.device_count())]
            memory = min(total_memory(torch.device(card)) for card in cards)
            room = memory // (_CARD_WORKER_BYTES + _UNDERESTIMATE * estimate)
            each = max(1, min(_MOST_ON_A_CARD, room, usable_cores() // len(cards)))
            return [cards[i % len(cards)] for i in range(self.workers or each * len(cards))]
        threads = max(spec.train.threads or usable_cores() for spec in specs)
        largest = _WORKER_BYTES + 2 * estimate
        return ["cpu"] * (self.workers or max(1, min(usable_cores() // threads, machine_memory() // largest)))


class OutOfTime(Exception):
    """Some runs were not started, as the runner's deadline had passed."""


class Runner:
    """A run that raises does not stop the others of its stage. CheckFailed reports it when they have ended."""

    def __init__(self, folders: RunFolders, pool: LocalPool | SlurmPool) -> None:
        self.folders, self.pool = folders, pool
        self.deadline = math.inf
        """By `time.monotonic`. A cluster's stage that has begun by then goes on to its end."""
        self.asked: dict[str, RunSpec] = {}
        self.results: dict[str, Result] = {}
        """Both by the id of the spec that was asked for, which does not yet say how the model behaves."""

    def train(self, specs: Sequence[RunSpec], label: str = "runs") -> None:
        """Also add any measurement, but for speed, that a finished run lacks."""
        new = {spec.id: spec for spec in specs if spec.id not in self.results}
        self.asked |= new
        for key, spec in new.items():
            if (result := self.folders.of(spec).result) and not lacks(result, spec.train):
                self.results[key] = result
        self._perform([spec for key, spec in new.items() if key not in self.results], label, timed=False)

    def time(self, specs: Sequence[RunSpec]) -> None:
        """Time runs that have been through `train`, and add any measurement that was not asked for then.

        Local workers first add those side by side. On a cluster that would be one more wait in the queue.
        """
        lacking = [spec for spec in specs if spec != self.asked[spec.id] and lacks(self.results[spec.id], spec.train)]
        if isinstance(self.pool, LocalPool):
            self._perform(lacking, "measuring", timed=False)
            lacking = []
        wanted = [spec for spec in specs if spec in lacking or needs_timing(self.results[spec.id], spec.train)]
        self._perform(wanted, "timing", timed=True)

    def _perform(self, specs: list[RunSpec], label: str, timed: bool) -> None:
        places, crashes = {spec.id: self.folders.of(spec) for spec in specs}, []
        asked = {place.spec.id: key for key, place in places.items()}
        jobs = [Job(place.spec, place.folder, timed, pack(place.spec)) for place in places.values()]
        with progress(len(jobs), label, "run") as bar:
            outcomes = self.pool.perform(takewhile(lambda _: time.monotonic() < self.deadline, jobs))
            for done, (job, outcome) in enumerate(outcomes, 1):
                if isinstance(outcome, Crash):
                    crashes.append(f"{job.folder}: {outcome.text}")
                    status = "crashed: " + outcome.text.strip().rpartition("\n")[2]
                else:
                    self.results[asked[job.spec.id]], status = outcome, outcome.status
                bar.update()
                if bar.disable:
                    logging.getLogger(RUNS_LOG).info("%s %d/%d: %s %s", label, done, len(jobs), job.folder.name, status)
        if crashes:
            counts = f"{len(crashes)} of {len(jobs)} runs did not finish, and repeating the command tries them again"
            raise CheckFailed(f"{counts}. The first was in {crashes[0]}")
        if not self.results.keys() >= places.keys():
            raise OutOfTime


@contextmanager
def running(
    out: Path, machines: Machines, specs: Sequence[RunSpec], folders: RunFolders | None = None
) -> Iterator[Runner]:
    """Hold the folder, with workers that suit runs like `specs`."""
    slurm, device = machines.slurm, str(machines.training_device())
    pool = SlurmPool(slurm, out, device) if slurm else LocalPool(machines.slots(specs), machines.callback)
    with pool, locked(out):
        warn_of_idle_options(specs, machines.local_device())
        yield Runner(folders or RunFolders(out / "runs", machines.local_device()), pool)


def search_rates(
    runner: Runner, searches: Sequence[tuple[RunSpec, Search]]
) -> list[tuple[list[RunSpec], list[RunSpec]]]:
    """For each spec, return its runs on the first seed at every rate tried, and on every seed at the chosen rate."""

    def at(spec: RunSpec, rates: Sequence[float], seeds: Sequence[int]) -> list[RunSpec]:
        return [spec.with_train(lr=rate).model_copy(update={"seed": seed}) for rate in rates for seed in seeds]

    def train(groups: list[list[RunSpec]], label: str) -> list[list[RunSpec]]:
        runner.train([spec for group in groups for spec in group], label)
        require_all_finished(runner.results.values())
        return groups

    def merits(grid: list[RunSpec]) -> Validation:
        results = {spec.train.lr: runner.results[spec.id] for spec in grid}
        return {rate: None if r.validation is None else merit(r.metric, r.validation) for rate, r in results.items()}

    grids = train([at(spec, search.rates, search.seeds[:1]) for spec, search in searches], "rates")
    stage = zip(searches, map(merits, grids), strict=True)
    grids = train([at(spec, search.tried(found), search.seeds[:1]) for (spec, search), found in stage], "further rates")
    stage = zip(searches, map(merits, grids), strict=True)
    chosen = train([at(spec, [search.chosen(found)], search.seeds) for (spec, search), found in stage], "seeds")
    return list(zip(grids, chosen, strict=True))
