"""Slurm's commands as scripts that replay what a test has set, and a node that runs in this process."""

import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

from submitit.core.submission import process_job

COMMAND = """#!/bin/sh
echo "$*" >> "$0.calls"
env > "$0.env"
[ -f "$0.error" ] && { cat "$0.error" >&2; exit 1; }
"""
REPLY = 'cat "$0.reply"'
SBATCH = """read last < "$0.reply"
echo $((last + 1)) | tee "$0.reply" | sed 's/^/Submitted batch job /'
echo "$((last + 1)) $1" >> "$0.accepted"
"""


class MockSlurm:
    """A job is PENDING until `states` says otherwise. None is a job that the controller has forgotten."""

    def __init__(self, folder):
        self.folder, self.states, self.reasons, self.steps = folder, {}, {}, []
        self.strangers = []
        """Lines of squeue for jobs that are not seqbench's."""
        for name in ("sacct", "sbatch", "scancel", "scontrol", "squeue", "srun"):
            (folder / name).write_text(COMMAND + (SBATCH if name == "sbatch" else REPLY))
            (folder / name).chmod(0o755)
            (folder / f"{name}.calls").touch()
            self.reply(name, "")
        (folder / "sbatch.accepted").touch()
        self.reply("sbatch", "0\n")
        self.fail("sacct", "Slurm accounting storage is disabled")

    def reply(self, name, text):
        (self.folder / f"{name}.error").unlink(missing_ok=True)
        (self.folder / f"{name}.reply").write_text(text)

    def fail(self, name, text):
        (self.folder / f"{name}.error").write_text(text)

    def recover(self, name):
        (self.folder / f"{name}.error").unlink()

    def calls(self, name):
        return (self.folder / f"{name}.calls").read_text().splitlines()

    def environment(self, name):
        return dict(re.findall(r"^(\w+)=(.*)", (self.folder / f"{name}.env").read_text(), re.MULTILINE))

    def scripts(self):
        """By the id of the array."""
        lines = (self.folder / "sbatch.accepted").read_text().splitlines()
        return {number: Path(path) for number, path in (line.split(" ", 1) for line in lines)}

    def options(self, number="1"):
        return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", self.scripts()[number].read_text(), re.MULTILINE))

    def job_ids(self):
        ids = []
        for number in self.scripts():
            array = re.match(r"0-(\d+)", self.options(number).get("array", ""))
            ids += [f"{number}_{index}" for index in range(int(array[1]) + 1)] if array else [number]
        return ids

    def update_queue(self):
        lines, scripts = list(self.strangers), self.scripts()
        for job_id in self.job_ids():
            number, _, index = job_id.partition("_")
            if state := self.states.get(job_id, "PENDING"):
                lines.append(f"{job_id}|{index or 'N/A'}|{state}|{self.reasons.get(job_id, 'None')}|{scripts[number]}")
        (self.folder / "squeue.reply").write_text("\n".join(lines))

    def log(self, job_id):
        return self.scripts()[job_id.partition("_")[0]].parent / f"{job_id}_0_log.err"

    def run(self, job_id, state="COMPLETED", rank=0):
        """Do as the job's script would."""
        number, _, index = job_id.partition("_")
        env = {"SUBMITIT_EXECUTOR": "slurm", "SLURM_JOB_ID": number, "SLURM_PROCID": str(rank)}
        env |= {"SLURM_ARRAY_JOB_ID": number, "SLURM_ARRAY_TASK_ID": index} if index else {}
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGCONT, signal.SIGUSR2)}
        self.states[job_id] = state
        self.log(job_id).touch()
        try:
            with patch.dict(os.environ, env), patch("submitit.core.submission.get_logger"), suppress(SystemExit):
                process_job(self.log(job_id).parent)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)

    def run_all(self):
        for job_id in self.job_ids():
            if self.states.get(job_id, "PENDING") == "PENDING":
                self.run(job_id)

    def sleep(self, _seconds):
        """Take the next step, which is a function or some jobs' new states. After the last, the user presses Ctrl-C."""
        if not self.steps:
            raise KeyboardInterrupt
        step = self.steps.pop(0)
        step() if callable(step) else self.states.update(step)
        self.update_queue()
