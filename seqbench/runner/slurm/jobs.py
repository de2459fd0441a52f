"""One job: its ticket, its way through submitit to a node, and the receipt that it leaves.

Tickets and receipts let a later command take up an earlier one's jobs. They are JSON, so nothing is unpickled here.
"""

import io
import os
import re
import shutil
import signal
from contextlib import ExitStack, redirect_stderr
from importlib.util import find_spec
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from pydantic import Field

from seqbench.core.errors import BadInput
from seqbench.core.files import json_hash, read_json, write_json
from seqbench.core.names import counted
from seqbench.records.folder import RESULT_NAME
from seqbench.records.spec import Frozen
from seqbench.runner.slurm.queue import one_line
from seqbench.runner.slurm.settings import SlurmSettings
from seqbench.runner.workers import Crash, Job, perform

_REQUEUES = 50


class Ticket(Frozen):
    """A job that was submitted, and whose outcome no command has collected."""

    batch: str = Field(pattern=r"^[0-9a-f]+$")
    """The folder of its array's script and logs. Its name is random, and so is never used twice."""
    index: int
    request: str
    """A hash of what it is to train and measure."""
    settings: str
    """A hash of what it asked of the cluster."""
    job_id: str | None = None
    """None until its submission is complete."""

    @property
    def key(self) -> tuple[str, int]:
        return self.batch, self.index


class Tickets(Frozen):
    format: Literal[1] = 1
    runs: dict[str, Ticket]
    """By the name of the run's folder."""


class Receipt(Frozen):
    """What a job leaves when it ends by itself."""

    format: Literal[1] = 1
    result: str | None = None
    """A hash of the result.json that it left, as the folder may hold an earlier one."""
    error: str | None = None


def request_of(job: Job) -> str:
    return json_hash([job.spec.model_dump(mode="json"), job.timed])[:16]


def receipt_path(batch: Path, index: int) -> Path:
    return batch / f"{index}.receipt.json"


def require_usable(cluster: str, folder: Path) -> None:
    if not find_spec("submitit"):
        raise BadInput("--slurm needs the `slurm` extra: pip install submitit")
    if cluster == "slurm" and (missing := [name for name in ("sbatch", "squeue", "srun") if not shutil.which(name)]):
        advice = 'run this on the cluster\'s login node, or set cluster = "local" to try it without Slurm'
        raise BadInput(f"--slurm cannot find {missing[0]}: {advice}")
    # Both Slurm and submitit fill in patterns such as %j in the paths of logs.
    if found := re.search(r"[%\\\r\n]" if cluster == "slurm" else "%[jtAa]", str(folder)):
        raise BadInput(f"--slurm cannot use a path with {found[0]!r} in it, {str(folder)!r}: choose another --out")


def submit(settings: SlurmSettings, after: list[str], batch: Path, jobs: list[Job], device: str) -> list[Any]:
    """Submit one array, to start when the jobs `after` have ended, and return submitit's handle for each job."""
    from submitit import AutoExecutor
    from submitit.core.utils import FailedJobError, FailedSubmissionError
    from submitit.helpers import clean_env

    executor = AutoExecutor(batch, settings.cluster, slurm_max_num_timeout=_REQUEUES)
    try:
        executor.update_parameters(**settings.for_submitit(after))
    except NameError as error:
        raise BadInput(f"{str(error).partition('. ')[0]}: upgrade submitit, or remove that key") from None
    with ExitStack() as stack, redirect_stderr(io.StringIO()):  # submitit prints what it then raises.
        if settings.cluster == "slurm" and "SLURM_JOB_ID" in os.environ:  # This job's variables would mislead srun.
            wanted = ("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_", "SUBMITIT_PREEMPT_SIGNAL")
            kept = {key: value for key, value in os.environ.items() if key.startswith(wanted)}
            stack.enter_context(clean_env())
            os.environ.update(kept)
        receipts = [receipt_path(batch, index) for index in range(len(jobs))]
        try:
            return list(executor.map_array(OnNode(), jobs, [device] * len(jobs), receipts))
        except (FailedJobError, FailedSubmissionError) as error:
            advice = f"Change {settings.file}, or wait if the cluster is full or down, and repeat the command"
            raise BadInput(f"sbatch refused {counted(len(jobs), 'job')}: {one_line(str(error))}.\n{advice}") from None


class OnNode:
    """What submitit calls on a node."""

    def __call__(self, job: Job, device: str, receipt: Path) -> None:
        from submitit import JobEnvironment

        environment = JobEnvironment()
        if environment.global_rank:  # An option of srun's started more than one process.
            return
        receipt.unlink(missing_ok=True)  # From before it was requeued.
        _exit_after_handling(signal.Signals[f"SIG{environment.USR_SIG}"], receipt)
        outcome = perform(job._replace(timed=True), device)  # It has its allocation to itself.
        if isinstance(outcome, Crash):
            write_json(receipt, Receipt(error=outcome.text).model_dump())
            raise SystemExit(outcome.text)
        write_json(receipt, Receipt(result=json_hash(read_json(job.folder / RESULT_NAME))).model_dump())

    def checkpoint(self, *arguments: Any) -> Any:
        """On pre-emption or at the time limit: queue the same call again, which resumes from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def _exit_after_handling(warning: signal.Signals, receipt: Path) -> None:
    """submitit's handler requeues and then raises, which the run would take for a fault of the model's, or pass over.

    Exiting on the spot is safe, as every file appears whole or not at all.
    """
    requeue: Any = signal.getsignal(warning)

    def handle(number: int, frame: FrameType | None) -> None:
        code = 1
        try:
            requeue(number, frame)
        except SystemExit as stop:
            code = int(stop.code or 0)
        except Exception as error:
            fault = f"it ran out of time or was pre-empted, and could not requeue: {error}"
            write_json(receipt, Receipt(error=fault).model_dump())
        finally:
            os._exit(code)

    signal.signal(warning, handle)
