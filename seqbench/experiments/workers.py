"""Runs side by side on this machine: long-lived processes, each on a core or a GPU."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core.devices import is_usable, keep_freed_memory, pick_device, release_memory
from seqbench.core.errors import BadInput, CheckFailed, explain_error
from seqbench.harness.run import run
from seqbench.models.classes import relocated
from seqbench.runs.result import Result
from seqbench.runs.spec import RunSpec


class Job(NamedTuple):
    spec: RunSpec
    folder: Path
    timed: bool


class Crash(NamedTuple):
    """A job that raised or was killed. No result is recorded and its checkpoint stays, so it can be tried again."""

    text: str


Outcome = Result | Crash

_KILLED = Crash("its worker was killed twice, the second time with no other run beside it. The system may lack memory")


def perform(job: Job, device: str) -> Outcome:
    keep_freed_memory()
    try:
        # This loads the model's files anew, and must not file an edited mixer's result under the old id.
        spec = relocated(job.spec, [part.location or part.name for part in job.spec.model.parts])
        return run(spec, job.folder, pick_device(device), alone=job.timed)
    except (BadInput, CheckFailed) as error:
        return Crash(str(error))
    except (Exception, SystemExit) as error:
        return Crash(explain_error(error) or traceback.format_exc())


def _serve(pipe: Connection, device: str) -> None:
    def die_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends its workers.
    os.dup2(sys.stderr.fileno(), 1)  # What a user's mixer prints stays out of the results.
    sys.stdout = sys.stderr
    threading.Thread(target=die_with_parent, daemon=True).start()
    _work(pipe, device)


def _work(pipe: Connection, device: str) -> None:
    """Answer each job with its outcome, and whether this process can take another."""
    usable = True
    with suppress(EOFError, BrokenPipeError):
        while usable:
            outcome = perform(pipe.recv(), device)
            if usable := is_usable(torch.device(device)):
                release_memory(torch.device(device))  # An idle worker must not crowd out its neighbours.
            pipe.send((outcome, usable))


class _Worker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.device, (self.pipe, theirs) = device, context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, device))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()  # Safe at any moment: every file appears whole or not at all.
        self.process.join()


class LocalPool(AbstractContextManager["LocalPool"]):
    """Workers start only when there is work for them, and stay for the next stage."""

    def __init__(self, devices: list[str]) -> None:
        self.unstarted, self.shared = list(devices), len(set(devices)) < len(devices)
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Job] = {}

    def perform(self, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
        """A timing has the machine to itself. So has a second try of a job that a neighbour may have starved."""
        again = []
        for job, outcome in self._perform(jobs, alone=any(job.timed for job in jobs)):
            if outcome == _KILLED or (
                self.shared and isinstance(outcome, Result) and outcome.status == "out-of-memory"
            ):
                again.append(job)
            else:
                yield job, outcome
        yield from self._perform(again, alone=True)

    def _perform(self, jobs: list[Job], alone: bool) -> Iterator[tuple[Job, Outcome]]:
        waiting = deque(jobs)
        while waiting or self.busy:
            while waiting and (self.idle or self.unstarted) and not (alone and self.busy):
                worker = self.idle.pop() if self.idle else _Worker(self.unstarted.pop(0))
                self.busy[worker] = waiting.popleft()
                with suppress(ConnectionError):  # It was killed while it was idle, as `_collect` will find.
                    worker.pipe.send(self.busy[worker])
            ready = wait([worker.pipe for worker in self.busy])
            worker = next(worker for worker in self.busy if worker.pipe in ready)
            yield self.busy.pop(worker), self._collect(worker)

    def _collect(self, worker: _Worker) -> Outcome:
        outcome: Outcome
        try:
            outcome, usable = worker.pipe.recv()
        except (EOFError, ConnectionError):
            worker.process.join()
            code, usable = worker.process.exitcode, False
            outcome = _KILLED if code in (-9, -15) else Crash(f"its worker died with exit code {code}")
        if usable:
            self.idle.append(worker)
        else:
            worker.stop()
            self.unstarted.append(worker.device)
        return outcome

    def __exit__(self, *_: object) -> None:
        for worker in (*self.idle, *self.busy):
            worker.stop()
