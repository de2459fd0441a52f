"""Handing one array of jobs to submitit, and reading the logs that it leaves."""

import io
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.runner.slurm.node import OnNode
from seqbench.runner.slurm.queue import one_line
from seqbench.runner.workers import Job

_REQUEUES = 50
_MEMORY_KILL = re.compile(rb"oom[-_]kill|task \d+: Out Of Memory|exceeded (job |step )?memory limit", re.IGNORECASE)
_LOG_TAIL_BYTES = 4096


class Refused(Exception):
    """With what sbatch said, in one line."""


def require_usable(cluster: str, folder: Path) -> None:
    try:
        import submitit  # noqa: F401
    except ImportError:
        raise BadInput("--slurm needs the `slurm` extra: pip install submitit") from None
    if cluster == "slurm" and (missing := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]):
        advice = 'run this on the cluster\'s login node, or set cluster = "local" to try it without Slurm'
        raise BadInput(f"--slurm cannot find {missing[0]}: {advice}")
    # Both Slurm and submitit fill in patterns such as %j in the paths of logs.
    if found := re.search(r"[%\\\r\n]" if cluster == "slurm" else "%[jtAa]", str(folder)):
        raise BadInput(f"--slurm cannot use a path with {found[0]!r} in it, {str(folder)!r}: choose another --out")


def submit(
    cluster: str, parameters: dict[str, Any], folder: Path, jobs: list[Job], device: str, receipts: list[Path]
) -> list[Any]:
    """submitit's handle for each job."""
    from submitit import AutoExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError

    executor = AutoExecutor(folder, cluster, slurm_max_num_timeout=_REQUEUES)
    try:
        executor.update_parameters(**parameters)
    except NameError as error:
        raise BadInput(f"{str(error).partition('. ')[0]}: upgrade submitit, or remove that key") from None
    try:
        with _outside_any_job(cluster), redirect_stderr(io.StringIO()):  # submitit prints what it then raises.
            return list(executor.map_array(OnNode(), jobs, [device] * len(jobs), receipts))
    except (FailedJobError, FailedSubmissionError) as error:
        raise Refused(one_line(str(error))) from None


@contextmanager
def _outside_any_job(cluster: str) -> Iterator[None]:
    """If this command is itself in a job, its variables would tell the new jobs' srun of the wrong CPUs and memory."""
    from submitit.helpers import clean_env

    if cluster != "slurm" or "SLURM_JOB_ID" not in os.environ:
        yield
        return
    wanted = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_", "SUBMITIT_PREEMPT_SIGNAL")
    kept = {key: value for key, value in os.environ.items() if key.startswith(wanted)}
    with clean_env():
        os.environ.update(kept)
        yield


def find_log(folder: Path, job_id: str) -> Path | None:
    return next(filter(Path.exists, (folder / f"{job_id}_0_log.{stream}" for stream in ("err", "out"))), None)


def tells_of_memory_kill(log: Path) -> bool:
    """The job's own state is often only FAILED, as it is the step inside that was killed."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return bool(_MEMORY_KILL.search(file.read()))
