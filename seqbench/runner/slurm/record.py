"""What is kept in OUT/slurm, so that a later command can take up the jobs of an earlier one."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from seqbench.core.files import json_hash, write_json
from seqbench.records.spec import Frozen
from seqbench.records.stored import read_stored
from seqbench.runner.workers import Job

_NAME = "jobs.json"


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

    def receipt_path(self, folder: Path) -> Path:
        return folder / self.batch / f"{self.index}.receipt.json"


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


def read_tickets(folder: Path) -> dict[str, Ticket]:
    return read_stored(Tickets, folder / _NAME).runs if (folder / _NAME).exists() else {}


def write_tickets(folder: Path, tickets: dict[str, Ticket]) -> None:
    write_json(folder / _NAME, Tickets(runs=tickets).model_dump(mode="json"))


def read_receipt(path: Path) -> Receipt:
    return read_stored(Receipt, path) if path.exists() else Receipt()


def write_receipt(path: Path, receipt: Receipt) -> None:
    write_json(path, receipt.model_dump(mode="json"))
