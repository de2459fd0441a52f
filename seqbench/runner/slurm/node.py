"""What submitit calls on a node. It answers in JSON, so that nothing is unpickled when results are collected."""

import os
import signal
from pathlib import Path
from types import FrameType
from typing import Any

from seqbench.core.files import json_hash, read_json
from seqbench.records.folder import RESULT_NAME
from seqbench.runner.slurm.record import Receipt, write_receipt
from seqbench.runner.workers import Crash, Job, perform


class OnNode:
    def __call__(self, job: Job, device: str, receipt: Path) -> None:
        from submitit import JobEnvironment

        environment = JobEnvironment()
        if environment.global_rank:  # An option of srun's started more than one process.
            return
        receipt.unlink(missing_ok=True)  # From before it was requeued.
        _exit_after_handling(signal.Signals[f"SIG{environment.USR_SIG}"], receipt)
        outcome = perform(job._replace(timed=True), device)  # It has its allocation to itself.
        if isinstance(outcome, Crash):
            write_receipt(receipt, Receipt(error=outcome.text))
            raise SystemExit(outcome.text)
        write_receipt(receipt, Receipt(result=json_hash(read_json(job.folder / RESULT_NAME))))

    def checkpoint(self, *arguments: Any) -> Any:
        """On pre-emption or at the time limit: queue the same call again, which resumes from its checkpoint."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self, *arguments)


def _exit_after_handling(warning: signal.Signals, receipt: Path) -> None:
    """submitit's handler requeues and then raises, which the run would take for a fault of the model's, or pass over.

    Exiting on the spot is safe, as every file appears whole or not at all.
    """
    requeue = signal.getsignal(warning)

    def handle(number: int, frame: FrameType | None) -> None:
        code = 1
        try:
            assert callable(requeue)
            requeue(number, frame)
        except SystemExit as stop:
            code = int(stop.code or 0)
        except Exception as error:
            write_receipt(
                receipt, Receipt(error=f"it ran out of time or was pre-empted, and could not requeue: {error}")
            )
        finally:
            os._exit(code)

    signal.signal(warning, handle)
