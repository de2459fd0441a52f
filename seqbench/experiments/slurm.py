"""Runs on a Slurm cluster, as job arrays through submitit."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.settings import read_toml
from seqbench.experiments.workers import Crash, Job, Outcome, perform
from seqbench.runs.folder import RESULT_NAME
from seqbench.runs.result import Result, read_stored

_REQUEUES = 50
_USUAL_KEYS = ["name", "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node"]
_USUAL_KEYS += [f"slurm_{key}" for key in ("partition", "account", "qos", "gres", "constraint", "array_parallelism")]


def _settings(file: Path) -> dict[str, Any]:
    return {key.strip().lower().replace("-", "_"): value for key, value in read_toml(file).items()}


def asks_for_gpus(file: Path) -> bool:
    settings = _settings(file)
    counts = [value for key, value in settings.items() if "gpus" in key]
    return any(counts) or "gpu" in str(settings.get("slurm_gres")) + str(settings.get("slurm_additional_parameters"))


class _Submitted:
    """What submitit calls on a node. It leaves its result in the run's folder, where it is read as JSON."""

    def __call__(self, job: Job, device: str) -> None:
        outcome = perform(job._replace(timed=True), device)  # It has its allocation to itself.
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
        settings = _settings(file)
        cluster = choose(str(settings.pop("cluster", "slurm")), ["slurm", "local"], "cluster")
        try:
            for key, value in settings.items():
                try:
                    submitit.AutoExecutor(out, "debug").update_parameters(**{key: value})  # It needs no Slurm.
                except NameError:
                    choose(key, _USUAL_KEYS, f"key in {file}:")
            self.executor = submitit.AutoExecutor(out.resolve() / "slurm", cluster, slurm_max_num_timeout=_REQUEUES)
            self.executor.update_parameters(**{"name": "seqbench", "timeout_min": 240} | settings)
        except (RuntimeError, ValueError, AssertionError) as error:
            raise BadInput(f"cannot use {cluster} with {file}: {error}") from None
        self.device, self.pause = device, 10.0 if cluster == "slurm" else 0.1
        self.running: list[tuple[Job, Any]] = []

    def perform(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        jobs = [job._replace(folder=job.folder.resolve()) for job in jobs]
        before = {job.folder: _written(job) for job in jobs}
        handles = self.executor.map_array(_Submitted(), jobs, [self.device] * len(jobs)) if jobs else []
        self.running = list(zip(jobs, handles, strict=True))
        while self.running:
            time.sleep(self.pause)
            for job, handle in [pair for pair in self.running if pair[1].done()]:
                self.running.remove((job, handle))
                if _written(job) not in (None, before[job.folder]):
                    yield job, read_stored(Result, job.folder / RESULT_NAME)
                else:
                    advice = "raise mem_gb" if handle.state == "OUT_OF_MEMORY" else f"see {handle.paths.stderr}"
                    yield job, Crash(f"job {handle.job_id} ended as {handle.state}, without a result: {advice}")

    def __exit__(self, *_: object) -> None:
        for _job, handle in self.running:
            handle.cancel(check=False)


def _written(job: Job) -> int | None:
    """A job that only measures has an earlier result in its folder."""
    path = job.folder / RESULT_NAME
    return path.stat().st_mtime_ns if path.exists() else None
