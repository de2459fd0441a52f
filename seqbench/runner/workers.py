"""Runs side by side on this machine: long-lived processes, each on a core or a GPU.

A job's parcel has the code that a worker cannot load by name: a notebook's class, a lambda or a partial. These pickles
go only from a process to the workers that it starts. No result holds one.
"""

import io
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from multiprocessing.connection import Connection, wait
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch

from seqbench.core.devices import is_usable, pick_device, release_memory
from seqbench.core.errors import BadInput, CheckFailed, explain_error
from seqbench.core.limits import keep_freed_memory
from seqbench.fla.importing import importable
from seqbench.layers.classes import adopt, held, must_be_sent, plain_name, relocated
from seqbench.records.result import Result
from seqbench.records.spec import RunSpec
from seqbench.tasks.own import adopt_tasks, held_task
from seqbench.train.logs import Callback, Guarded
from seqbench.train.run import as_it_was_sent, run


class Job(NamedTuple):
    spec: RunSpec
    folder: Path
    timed: bool
    parcel: bytes | None = None


class Crash(NamedTuple):
    """A job that raised or was killed. No result is recorded and its checkpoint stays, so it can be tried again."""

    text: str


Outcome = Result | Crash

_WORKING = "SEQBENCH_WORKING_IN"
_KILLED = Crash("its worker was killed twice, the second time with no other run beside it. The system may lack memory")


def _cached(function: Any, options: dict[str, Any]) -> Any:
    return lru_cache(**options)(function)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Never pickle an object of `__main__` by name, as workers do not have that module."""
        if not isinstance(value, type | FunctionType) and getattr(value, "__module__", None) == "__main__":
            if hasattr(value, "cache_parameters"):
                return _cached, (value.__wrapped__, value.cache_parameters())
            if callable(value) and type(value) not in self.dispatch_table and isinstance(value.__reduce_ex__(4), str):
                raise pickle.PicklingError(f"{value!r} is pickled only by its name")
        try:
            return super().reducer_override(value)
        except NameError:  # On Python 3.14, an annotation may name what only a type checker imports.
            value.__annotations__ = {}
            return super().reducer_override(value)


def pack(spec: RunSpec) -> bytes | None:
    builders, tasks = held(filter(must_be_sent, spec.model.parts)), held_task(spec.task.name, spec.task.params)
    if not builders and not tasks:
        return None
    try:
        _ByValue(file := io.BytesIO()).dump((builders, tasks))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        advice = "make that object inside the class, or move the class to a file"
        raise BadInput(f"{spec.model.name} cannot be sent to a worker ({error}): {advice}") from None
    return file.getvalue()


def _unpack(spec: RunSpec, parcel: bytes | None) -> RunSpec:
    """Load the run's code anew. An edited mixer's result must not be filed under the old id."""
    with importable():
        builders, tasks = pickle.loads(parcel) if parcel else ({}, {})
    adopt(builders)
    adopt_tasks(tasks)
    found = relocated(spec, [part if part.location in builders else plain_name(part) for part in spec.model.parts])
    if found.id != spec.id:
        raise BadInput(f"the source of {spec.model.name}, or a library that it uses, has changed since it was loaded")
    return found


def perform(job: Job, device: str, callback: Callback | None = None) -> Outcome:
    keep_freed_memory()
    try:
        os.environ[_WORKING] = str(job.folder)
        spec = as_it_was_sent(_unpack(job.spec, job.parcel), place := pick_device(device))
        return run(spec, job.folder, place, alone=job.timed, callback=callback)
    except (BadInput, CheckFailed) as error:
        return Crash(str(error))
    except (Exception, SystemExit) as error:
        return Crash(explain_error(error) or traceback.format_exc())
    finally:
        del os.environ[_WORKING]


def require_no_worker() -> None:
    """Each worker imports the layer's module, so a sweep at its top level would start workers without end."""
    if _WORKING in os.environ:
        raise BadInput(
            "a worker imported a module that starts a suite or a sweep at its top level: "
            'put that call under `if __name__ == "__main__":`, or in a script of its own'
        )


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
    """Answer each job with its events, and then with its outcome and whether this process can take another."""
    usable = True
    with suppress(EOFError, BrokenPipeError):
        while usable:
            job = pipe.recv()
            outcome = perform(job, device, pipe.send)
            if usable := is_usable(torch.device(device)):
                release_memory(torch.device(device))  # An idle worker must not crowd out its neighbours.
            pipe.send((outcome, usable))


class _Worker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self.device, (self.pipe, theirs) = device, context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, device))
        # Hide __main__, or the worker would run the user's script again. Each job's parcel has the code it needs.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = main
        theirs.close()

    def stop(self) -> None:
        self.process.kill()  # Safe at any moment: every file appears whole or not at all.
        self.process.join()


class LocalPool(AbstractContextManager["LocalPool"]):
    """Workers start only when there is work for them, and stay for the next stage."""

    def __init__(self, devices: list[str], callback: Callback | None = None) -> None:
        self.callback = Guarded("the callback", callback) if callback else lambda _: None
        self.unstarted, self.shared = list(devices), len(set(devices)) < len(devices)
        self.idle: list[_Worker] = []
        self.busy: dict[_Worker, Job] = {}

    def perform(self, jobs: Iterable[Job]) -> Iterator[tuple[Job, Outcome]]:
        """A job is taken from `jobs` when a worker is free for it.

        Timed jobs run one at a time. So does the retry of a job that another may have starved of memory.
        """
        again = []
        for job, outcome in self._perform(iter(jobs), alone=False):
            starved = self.shared and isinstance(outcome, Result) and outcome.status == "out-of-memory"
            if starved or outcome == _KILLED:
                again.append(job)
            else:
                yield job, outcome
        yield from self._perform(iter(again), alone=True)

    def _perform(self, jobs: Iterator[Job], alone: bool) -> Iterator[tuple[Job, Outcome]]:
        while True:
            while (self.idle or self.unstarted) and not (alone and self.busy) and (job := next(jobs, None)):
                worker = self.idle.pop() if self.idle else _Worker(self.unstarted.pop(0))
                self.busy[worker], alone = job, alone or job.timed
                with suppress(ConnectionError):  # It was killed while it was idle, as `_collect` will find.
                    worker.pipe.send(job)
            if not self.busy:
                return
            ready = wait([worker.pipe for worker in self.busy])
            worker = next(worker for worker in self.busy if worker.pipe in ready)
            if (outcome := self._collect(worker)) is not None:
                yield self.busy.pop(worker), outcome

    def _collect(self, worker: _Worker) -> Outcome | None:
        """None if the message is an event of a run that goes on."""
        outcome: Outcome
        try:
            if isinstance(message := worker.pipe.recv(), dict):
                self.callback(message)
                return None
            outcome, usable = message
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
