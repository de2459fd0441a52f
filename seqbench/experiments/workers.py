"""Runs side by side on this machine: one long-lived process for each core or GPU."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Literal, NamedTuple

from seqbench.core.errors import BadInput, user_traceback
from seqbench.runs.result import Result
from seqbench.runs.spec import RunSpec


class Job(NamedTuple):
    action: Literal["train", "time"]
    spec: RunSpec
    folder: Path


class Crash(NamedTuple):
    """A job that raised. Nothing is recorded, so repeating the command tries it again."""

    text: str


Outcome = Result | Crash


def perform(job: Job, device_name: str) -> Outcome:
    from seqbench.core.devices import keep_freed_memory, pick_device
    from seqbench.harness.run import require_same_source, run, time_run

    keep_freed_memory()
    try:
        device = pick_device(device_name)
        require_same_source(job.spec)
        if job.action == "time":
            return time_run(job.spec, job.folder, device)
        return run(job.spec, job.folder, device, alone=False)
    except BadInput as error:
        return Crash(str(error))
    except Exception as error:
        return Crash(user_traceback(error) or traceback.format_exc())


def _serve(pipe: Connection, device: str) -> None:
    def die_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends its workers.
    os.dup2(sys.stderr.fileno(), 1)  # What a user's mixer prints stays out of the results.
    threading.Thread(target=die_with_parent, daemon=True).start()
    try:
        while True:
            pipe.send(perform(pipe.recv(), device))
    except (EOFError, BrokenPipeError):
        return


class _Worker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.device, (self.pipe, theirs) = device, context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, device))
        self.process.start()
        theirs.close()


class LocalPool(AbstractContextManager["LocalPool"]):
    """Give it jobs with `submit`, also while reading `outcomes`. Workers start only when there is work for them."""

    def __init__(self, devices: list[str]) -> None:
        self.unstarted, self.first_device = list(devices), devices[0]
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Job] = {}
        self.waiting: list[Job] = []
        self.killed_once: set[Path] = set()

    def submit(self, jobs: Iterable[Job]) -> None:
        self.waiting += jobs

    def outcomes(self) -> Iterator[tuple[Job, Outcome]]:
        while self.waiting or self.busy:
            while self.waiting and (self.idle or self.unstarted) and not self._must_wait():
                worker = self.idle.pop() if self.idle else _Worker(self.unstarted.pop(0))
                self.busy[worker] = job = self.waiting.pop(0)
                worker.pipe.send(job)
            ready = wait([worker.pipe for worker in self.busy])
            worker = next(worker for worker in self.busy if worker.pipe in ready)
            job = self.busy.pop(worker)
            if (outcome := self._collect(worker, job)) is not None:
                yield job, outcome

    def _must_wait(self) -> bool:
        """A timing has the machine to itself, and so has a run that was killed beside others."""
        jobs = [self.waiting[0], *self.busy.values()]
        return bool(self.busy) and any(job.action == "time" or job.folder in self.killed_once for job in jobs)

    def _collect(self, worker: _Worker, job: Job) -> Outcome | None:
        try:
            outcome: Outcome = worker.pipe.recv()
        except (EOFError, ConnectionError):
            worker.process.join()
            self.unstarted.append(worker.device)
            return self._after_death(job, worker.process.exitcode)
        self.idle.append(worker)
        return outcome

    def _after_death(self, job: Job, code: int | None) -> Outcome | None:
        """The system ends a process that takes too much memory with SIGKILL. Once may be a neighbour's fault."""
        from seqbench.core.devices import pick_device
        from seqbench.harness.run import record_out_of_memory

        if code != -9 or job.action == "time":
            return Crash(f"the worker died with exit code {code}")
        if job.folder not in self.killed_once:
            self.killed_once.add(job.folder)
            self.waiting.append(job)
            return None
        reason = "the system killed it twice, the second time with no other run beside it"
        return record_out_of_memory(job.spec, job.folder, pick_device(self.first_device), reason)

    def __exit__(self, *_: object) -> None:
        for worker in (*self.idle, *self.busy):
            worker.process.kill()  # Safe at any moment: every file appears whole or not at all.
            worker.process.join()
