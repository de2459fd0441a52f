"""What Slurm says of its jobs. squeue decides whether one is alive. sacct, which many clusters lack, only explains."""

import os
import re
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired, run
from typing import NamedTuple

from seqbench.core.errors import CheckFailed

_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"}
_ENDED |= {"TIMEOUT"}
"""Every other state is alive, also one that a later Slurm adds."""
_STUCK = re.compile(r"held|NeverSatisfied|^Partition(Time|Node|Config)|BadConstraints|^Invalid|PerJob", re.IGNORECASE)
_DEFAULT_ARRAY_LIMIT = 1001


class NoAnswer(Exception):
    """A command of Slurm's failed, which says nothing about the jobs."""


class Status(NamedTuple):
    job_id: str
    state: str
    reason: str = ""

    @property
    def alive(self) -> bool:
        return self.state not in _ENDED

    @property
    def stuck(self) -> bool:
        """Whether the job is pending for a reason that waiting will not fix."""
        return self.alive and bool(_STUCK.search(self.reason))


Listing = dict[tuple[str, int], Status]
"""By the name of the folder that holds the job's script, and its index in its array."""


class Queue(NamedTuple):
    clusters: str | None = None
    """sbatch's --clusters, if the jobs go to another cluster than this machine's."""

    def listing(self) -> Listing:
        """The user's jobs. They are known by their scripts, as a cluster gives out an id again in time."""
        options = ["--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}"]
        listing: Listing = {}
        for line in self._ask("squeue", *options, "--format=%i|%K|%T|%r|%o").splitlines():
            if len(fields := line.split("|", 4)) == 5:
                job_id, index, state, reason, script = fields
                key = Path(script).parent.name, int(index) if index.isdecimal() else 0
                if key not in listing or not listing[key].alive:  # In a federation, a job has several lines.
                    listing[key] = Status(job_id, state, reason)
        return listing

    def last_state(self, job_id: str) -> str | None:
        """The final state, from sacct, of a job that squeue no longer lists."""
        try:
            words = self._ask("sacct", "--noheader", "--parsable2", "--allocations", "--format=State", "-j", job_id)
        except NoAnswer:
            return None
        return next((word for word in words.split() if word in _ENDED), None)

    def array_limit(self) -> int:
        """The most jobs in one array. 1 where arrays are turned off."""
        try:
            config = self._ask("scontrol", "show", "config")
        except NoAnswer:
            return _DEFAULT_ARRAY_LIMIT
        limits = re.findall(r"\b(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
        return max(1, min(map(int, limits), default=_DEFAULT_ARRAY_LIMIT))

    def cancel(self, job_ids: list[str]) -> None:
        try:
            self._ask("scancel", *job_ids)
        except NoAnswer as error:
            raise CheckFailed(f"cannot cancel half-submitted jobs ({error}): repeat the command") from None

    def cancel_line(self, job_ids: list[str]) -> str:
        return " ".join(self._command("scancel", *job_ids))

    def _command(self, name: str, *arguments: str) -> list[str]:
        return [name, *([f"--clusters={self.clusters}"] if self.clusters else []), *arguments]

    def _ask(self, name: str, *arguments: str) -> str:
        # A user's own defaults, such as SQUEUE_PARTITION, would hide jobs.
        env = {key: value for key, value in os.environ.items() if not key.startswith(f"{name.upper()}_")}
        command = self._command(name, *arguments)
        try:
            done = run(command, stdin=DEVNULL, capture_output=True, errors="replace", env=env, timeout=120)
        except (OSError, TimeoutExpired) as error:
            raise NoAnswer(str(error)) from None
        if done.returncode:
            raise NoAnswer(one_line(done.stderr) or f"{name} exited with {done.returncode}")
        return str(done.stdout)


def one_line(complaint: str) -> str:
    lines = (re.sub(r"^\w+: error: ", "", line.strip()) for line in complaint.splitlines())
    return "; ".join(line.rstrip(".") for line in lines if line)
