"""Runs on a Slurm cluster, as job arrays that outlive the command that submitted them."""

import re
import secrets
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from seqbench.core.files import json_hash, read_json, write_json
from seqbench.core.names import counted
from seqbench.records.folder import RESULT_NAME, write_spec
from seqbench.records.result import Result
from seqbench.records.stored import read_stored
from seqbench.runner.slurm.jobs import Receipt, Ticket, Tickets, receipt_path, request_of, submit
from seqbench.runner.slurm.queue import Listing, NoAnswer, Queue, Status
from seqbench.runner.slurm.settings import read_settings
from seqbench.runner.workers import Crash, Job, Outcome

_POLLS_FOR_REQUEUE = 2
"""A job may show as PREEMPTED or NODE_FAIL on its way back into the queue."""
_POLLS_FOR_FILES = 7
"""NFS may hide a new file from other machines for a minute."""
_MEMORY_KILL = re.compile(rb"oom[-_]kill|task \d+: Out Of Memory|exceeded (job |step )?memory limit", re.IGNORECASE)


class SlurmPool(AbstractContextManager["SlurmPool"]):
    """Like LocalPool. The file holds submitit's parameters, and `cluster = "local"` to try it without Slurm."""

    def __init__(self, file: Path, out: Path, device: str) -> None:
        self.settings, self.folder, self.device = read_settings(file), out.resolve() / "slurm", device
        self.local = self.settings.cluster == "local"
        self.pause_seconds = 0.1 if self.local else 10.0
        self.settings_hash = json_hash(self.settings.given)[:16]
        self.queue = Queue(self.settings.other_clusters)
        self.tickets: dict[str, Ticket] = {}
        self.waiting: dict[str, Job] = {}
        """Both by the name of the run's folder."""
        self.processes: dict[tuple[str, int], Any] = {}
        """With `cluster = "local"`, whose jobs end with the command."""
        self.warned_of: set[str] = set()

    def perform(self, given: Iterable[Job]) -> Iterator[tuple[Job, Outcome]]:
        if not self.local and (self.folder / "jobs.json").exists():
            self.tickets = read_stored(Tickets, self.folder / "jobs.json").runs
        jobs = [job._replace(folder=job.folder.resolve()) for job in given]
        while jobs:
            self._submit(self._take_up(jobs))
            # A job of an earlier command, which was asked to measure something else, must end before its run's next.
            later = {name: job for name, job in self.waiting.items() if self.tickets[name].request != request_of(job)}
            yield from ((job, outcome) for job, outcome in self._watch() if job.folder.name not in later)
            jobs = list(later.values())

    def _take_up(self, jobs: list[Job]) -> list[Job]:
        """Wait for the jobs that earlier commands left alive or finished, and return those still to submit."""
        known = [(job, self.tickets[job.folder.name]) for job in jobs if job.folder.name in self.tickets]
        listing: Listing | None = {}
        if not all(self._result(job, ticket) for job, ticket in known):
            while (listing := self._listing()) is None:
                time.sleep(self.pause_seconds)
        failed, doomed, alive = [], [], []
        for job, ticket in known:
            status = (listing or {}).get(ticket.key)
            if result := self._result(job, ticket):
                may_now_fit = result.status == "out-of-memory" and ticket.settings != self.settings_hash
                if ticket.request == request_of(job) and not may_now_fit:
                    self.waiting[job.folder.name] = job
            elif status and status.alive and ticket.job_id:
                self.waiting[job.folder.name] = job
                alive.append(job)
            elif status and status.alive:  # The command was killed before it gave this job its input.
                doomed.append(status.job_id)
            elif ticket.job_id and not self._receipt(ticket).result:
                failed.append((ticket, status))
        if doomed:
            self.queue.cancel(_arrays(doomed))
        if failed:
            first = self._crash(*failed[0]).text
            _say(f"warning: submitting {counted(len(failed), 'run')} again. The first had no result because {first}")
        if alive:
            _say(f"found {counted(len(alive), 'run')} still in Slurm's queue. {self._how_to_leave(alive)}")
        return [job for job in jobs if job.folder.name not in self.waiting]

    def _submit(self, jobs: list[Job]) -> None:
        """Slurm limits each array's running jobs by itself, so arrays that would pass the limit together take turns."""
        if not jobs:
            return
        size = len(jobs) if self.local else self.queue.array_limit()
        earlier = [job for name, job in self.waiting.items() if not self._result(job, self.tickets[name])]
        take_turns = not self.local and len(earlier) + len(jobs) > self.settings.array_parallelism
        side_by_side = max(1, self.settings.array_parallelism // size)
        arrays: list[str] = []
        for start in range(0, len(jobs), size):
            after = [arrays[-side_by_side]] if len(arrays) >= side_by_side else self._ids(earlier)
            array = jobs[start : start + size]
            self._submit_array(array, after if take_turns else [])
            arrays += self._ids(array)
        if not self.local:
            _say(f"submitted {counted(len(jobs), 'run')} as {', '.join(arrays)}. {self._how_to_leave(jobs)}")

    def _submit_array(self, jobs: list[Job], after: list[str]) -> None:
        batch = secrets.token_hex(6)
        tickets = {
            job.folder.name: Ticket(batch=batch, index=index, request=request_of(job), settings=self.settings_hash)
            for index, job in enumerate(jobs)
        }
        self.tickets |= tickets
        for job in (job for job in jobs if not job.folder.exists()):
            write_spec(job.folder, job.spec)  # A later command, on any processor, then knows the run by its probe.
        self._save()  # Before sbatch, so that no kill leaves a job that nobody knows of.
        handles = submit(self.settings, after, self.folder / batch, jobs, self.device)
        for job, (name, ticket), handle in zip(jobs, tickets.items(), handles, strict=True):
            self.tickets[name], self.waiting[name] = ticket.model_copy(update={"job_id": handle.job_id}), job
            if self.local:
                self.processes[ticket.key] = handle
        self._save()

    def _watch(self) -> Iterator[tuple[Job, Outcome]]:
        polls_since_end: Counter[str] = Counter()
        while self.waiting:
            listing, ended = self._listing(), []
            for name, job in self.waiting.items():
                ticket = self.tickets[name]
                status = (listing or {}).get(ticket.key)
                over = listing is not None and not (status and status.alive)
                polls_since_end[name] = polls_since_end[name] + 1 if over else 0
                patience = _POLLS_FOR_REQUEUE if status and status.state != "COMPLETED" else _POLLS_FOR_FILES
                # Looking for the files of thousands of pending jobs would burden a shared file system.
                result = None if status and status.state == "PENDING" else self._result(job, ticket)
                if result or polls_since_end[name] >= patience:
                    ended.append((job, result or self._crash(ticket, status)))
                elif status and status.stuck:
                    fix = f"If that is not meant, cancel the jobs, change {self.settings.file} and repeat the command"
                    self._warn_once(status.reason, f"job {status.job_id} may never start ({status.reason}). {fix}")
            if ended:
                for job, _ in ended:
                    del self.waiting[job.folder.name], self.tickets[job.folder.name]
                self._save()
                yield from ended
            if self.waiting:
                time.sleep(self.pause_seconds)

    def _listing(self) -> Listing | None:
        """None if the controller is silent. The jobs go on without it."""
        if self.local:
            states = {True: "COMPLETED", False: "RUNNING"}
            return {key: Status(process.job_id, states[process.done()]) for key, process in self.processes.items()}
        try:
            return self.queue.listing()
        except NoAnswer as error:
            self._warn_once("squeue", f"squeue gives no answer, and will be asked until it does: {error}")
            return None

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self.warned_of:
            self.warned_of.add(subject)
            _say(f"warning: {text}")

    def _receipt(self, ticket: Ticket) -> Receipt:
        path = receipt_path(self.folder / ticket.batch, ticket.index)
        return read_stored(Receipt, path) if path.exists() else Receipt()

    def _result(self, job: Job, ticket: Ticket) -> Result | None:
        path, left = job.folder / RESULT_NAME, self._receipt(ticket).result
        return read_stored(Result, path) if left and path.exists() and json_hash(read_json(path)) == left else None

    def _crash(self, ticket: Ticket, status: Status | None) -> Crash:
        assert ticket.job_id
        if error := self._receipt(ticket).error:
            return Crash(f"job {ticket.job_id} failed: {error}")
        state = status.state if status else self.queue.last_state(ticket.job_id)
        log = min((self.folder / ticket.batch).glob(f"{ticket.job_id}_0_log.*"), default=None)  # .err, or else .out
        if state == "OUT_OF_MEMORY" or (log and _tells_of_memory_kill(log)):
            advice = f"raise {self.settings.memory_key} in {self.settings.file}"
            return Crash(f"job {ticket.job_id} was killed for using too much memory: {advice}")
        ending = f"ended as {state}" if state and state != "COMPLETED" else "ended without a result"
        hint = f"see {log}" if log else f"it has no log, so it never started or its node cannot write to {self.folder}"
        return Crash(f"job {ticket.job_id} {ending}: {hint}")

    def _save(self) -> None:
        if not self.local:
            write_json(self.folder / "jobs.json", Tickets(runs=self.tickets).model_dump())

    def _ids(self, jobs: Iterable[Job]) -> list[str]:
        return _arrays(str(self.tickets[job.folder.name].job_id) for job in jobs)

    def _how_to_leave(self, jobs: Iterable[Job]) -> str:
        stop = self.queue.cancel_line(self._ids(jobs))
        return f"You may leave: the jobs go on, and repeating the command collects them.\nTo stop them: {stop}"

    def __exit__(self, *_: object) -> None:
        if self.local:
            for name in self.waiting:
                self.processes[self.tickets[name].key].cancel(check=False)
        elif self.waiting:
            _say(f"{counted(len(self.waiting), 'run')} left with Slurm. {self._how_to_leave(self.waiting.values())}")


def _tells_of_memory_kill(log: Path) -> bool:
    """The job's own state is often only FAILED, as it is the step inside that was killed."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - 4096))
        return bool(_MEMORY_KILL.search(file.read()))


def _arrays(job_ids: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(job_id.partition("_")[0] for job_id in job_ids))


def _say(text: str) -> None:
    tqdm.write(text, file=sys.stderr)  # Above the progress bar.
