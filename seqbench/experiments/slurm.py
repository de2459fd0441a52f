"""Runs on a Slurm cluster, as job arrays through submitit."""

import inspect
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.settings import read_toml
from seqbench.experiments.workers import Crash, Job, Outcome, perform
from seqbench.runs.result import RESULT_NAME, Result, read_stored

_REQUEUES = 50
_GENERAL_KEYS = ("name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")


class _Submitted:
    """What submitit calls on a node. It leaves its result in the run's folder, where it is read as JSON."""

    def __call__(self, job: Job, device: str) -> None:
        outcome = perform(job, device)
        if isinstance(outcome, Result):  # A job has its allocation to itself, so it times itself.
            outcome = perform(job._replace(action="time"), device)
        if isinstance(outcome, Crash):
            raise RuntimeError(outcome.text)

    def checkpoint(self, job: Job, device: str) -> Any:
        """On pre-emption or at the time limit: queue the same call again, which resumes from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, job, device)


class SlurmPool(AbstractContextManager["SlurmPool"]):
    """Like LocalPool. The file holds submitit's parameters, and `cluster = "local"` to try it without Slurm."""

    def __init__(self, file: Path, out: Path, device: str) -> None:
        try:
            import submitit
        except ImportError:
            raise BadInput("--slurm needs the `slurm` extra: pip install submitit") from None
        sbatch = inspect.signature(submitit.slurm.slurm._make_sbatch_string).parameters
        keys = ["cluster", *_GENERAL_KEYS, *(f"slurm_{key}" for key in sbatch if key not in ("command", "folder"))]
        settings = {choose(key, keys, f"key in {file}:"): value for key, value in read_toml(file).items()}
        cluster = choose(str(settings.pop("cluster", "slurm")), ["slurm", "local"], "cluster")
        try:
            self.executor = submitit.AutoExecutor(out.resolve() / "slurm", cluster, slurm_max_num_timeout=_REQUEUES)
            self.executor.update_parameters(**{"name": "seqbench", "timeout_min": 240} | settings)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise BadInput(f"cannot use {cluster} with {file}: {error}") from None
        self.device, self.pause = device, 10.0 if cluster == "slurm" else 0.1
        self.waiting: list[Job] = []
        self.running: list[tuple[Job, Any]] = []

    def submit(self, jobs: Iterable[Job]) -> None:
        self.waiting += [job._replace(folder=job.folder.resolve()) for job in jobs]

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        while self.waiting or self.running:
            if self.waiting:
                jobs, self.waiting = self.waiting, []
                self.running += zip(
                    jobs, self.executor.map_array(_Submitted(), jobs, [self.device] * len(jobs)), strict=True
                )
            time.sleep(self.pause)
            for job, handle in [pair for pair in self.running if pair[1].done()]:
                self.running.remove((job, handle))
                yield job, self._outcome(job, handle)

    def _outcome(self, job: Job, handle: Any) -> Outcome:
        if (job.folder / RESULT_NAME).is_file():
            return read_stored(Result, job.folder / RESULT_NAME)
        if handle.state == "OUT_OF_MEMORY":
            from seqbench.core.devices import pick_device
            from seqbench.harness.run import record_out_of_memory

            return record_out_of_memory(job.spec, job.folder, pick_device("cpu"), "Slurm ended it for its memory")
        return Crash(f"job {handle.job_id} ended without a result: see {handle.paths.stderr}")

    def __exit__(self, *_: object) -> None:
        for _job, handle in self.running:
            handle.cancel(check=False)
