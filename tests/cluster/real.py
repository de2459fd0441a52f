"""Against Slurm itself, on the one-node cluster of cluster.sh. Run it by name: pytest tests/cluster/real.py"""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.seqbench.conftest import TINY, repeatable, sets

LAYER = '''
import os
import time

import torch


class Gated(torch.nn.Module):
    """In a job, it notes each step's input, and waits after the first checkpoint for as long as `hold` exists."""

    def __init__(self, width):
        super().__init__()
        self.linear, self.steps = torch.nn.Linear(width, width), 0

    def forward(self, x):
        if "SLURM_JOB_ID" in os.environ and self.training and len(x) == 4:
            self.steps += 1
            with open("steps", "a") as file:
                print(os.environ.get("SLURM_RESTART_COUNT", 0), x.abs().sum().item(), file=file)
            if self.steps == 3 and os.path.exists("hold"):
                open("held", "w").close()
                while os.path.exists("hold"):
                    time.sleep(0.1)
        return self.linear(x)
'''


def slurm(*words):
    return subprocess.run(words, capture_output=True, text=True, check=True).stdout.strip()


def queue(fields="%T", *options):
    return slurm("squeue", "--noheader", "--array", f"--format={fields}", *options).splitlines()


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out, with {queue('%i %T %r')}"
        time.sleep(0.5)
    return value


def results(folder="out"):
    """Without the memory on offer, which for a job is its allocation."""
    found = [repeatable(json.loads(path.read_text())) for path in sorted(Path(folder).glob("runs/*/result.json"))]
    for result in found:
        del result["hardware"]["memory_bytes"]
    return found


@pytest.fixture(scope="module", autouse=True)
def _cluster(tmp_path_factory):
    script, folder = Path(__file__).with_name("cluster.sh"), tmp_path_factory.mktemp("cluster")
    subprocess.run([script, "start", folder], check=True)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PATH", f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
            yield
    finally:
        subprocess.run([script, "stop", folder], check=True)


class Sweep:
    """The command, in a process group of its own as under a shell."""

    def __init__(self, settings="", seeds=(0,), out="out"):
        Path("grid.toml").write_text(f'models = "gated.py:Gated"\ntasks = "cumsum"\nseeds = {list(seeds)}')
        Path("slurm.toml").write_text(settings or "")
        where = ["--workers", "1"] if settings is None else ["--slurm", "slurm.toml"]
        words = [sys.executable, "-m", "seqbench", "sweep", "grid.toml", *sets(*TINY, "model.layers=1"), "--out", out]
        words = ["env", "--default-signal", *words, *where]  # Under nohup or &, it would ignore SIGHUP or SIGINT.
        with open("stdout", "w") as stdout, open("stderr", "w") as stderr:
            self.process = subprocess.Popen(words, stdout=stdout, stderr=stderr, start_new_session=True)

    @property
    def err(self):
        return Path("stderr").read_text()

    def says(self, pattern):
        until(lambda: re.search(pattern, self.err) or self.process.poll() is not None)
        assert re.search(pattern, self.err), self.err
        return re.search(pattern, self.err)

    def ends_with(self, code):
        assert (self.process.wait(600), "Traceback" in self.err) == (code, False), self.err
        return self.err

    def kill(self, number):
        os.killpg(self.process.pid, number)
        self.process.wait(60)


@pytest.fixture
def sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("gated.py").write_text(LAYER)
    started = []

    def start(*arguments, **options):
        started.append(Sweep(*arguments, **options))
        return started[-1]

    yield start
    for command in started:
        command.process.kill()
        command.process.wait()
    slurm("scancel", f"--user={os.getuid()}")
    until(lambda: not queue())


def held():
    """The id of the job, once it has a checkpoint."""
    until(Path("held").exists)
    Path("held").unlink()
    return queue("%i", "--states=RUNNING")[0]


def test_the_cluster_listens_on_no_address_of_this_machine():
    assert "slurmctld" in slurm("ss", "-ltnp")
    here = {line.split()[-1] for line in slurm("env", "PATH=/usr/bin:/usr/sbin", "ss", "-ltnp").splitlines()[1:]}
    assert here.isdisjoint(line.split()[-1] for line in slurm("ss", "-ltnp").splitlines()[1:])


def test_split_arrays_give_the_results_of_this_machine(sweep):
    settings = 'slurm_array_parallelism = 2\nslurm_setup = "echo $SLURM_JOB_ID >> set-up"\nslurm_comment = "it\'s #1"'
    command = sweep(settings + '\nslurm_additional_parameters = { export = "NONE" }', range(3), "my runs")
    first, second = command.says(r"submitted 3 runs as (\d+), (\d+)\.").groups()
    assert queue("%i %r %k", f"--jobs={second}") == [f"{second} Dependency it's #1"]
    assert sorted(queue("%i", f"--jobs={first}")) == [f"{first}_0", f"{first}_1"]
    command.ends_with(0)
    assert len(Path("set-up").read_text().split()) >= 3
    sweep(None, range(3), "here").ends_with(0)
    assert (results("my runs"), len(results("here"))) == (results("here"), 3)


def test_a_job_outlasts_a_suspension_and_its_time_limit_and_resumes_from_its_checkpoint(sweep):
    Path("hold").touch()
    command = sweep('slurm_time = "04:00:00"\ncpus_per_task = 2')
    job = held()
    slurm("scontrol", "suspend", job)
    time.sleep(25)  # The command asks twice in this time.
    assert (queue(), command.process.poll()) == (["SUSPENDED"], None)
    slurm("scontrol", "resume", job)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=2")
    until(lambda: queue() == ["PENDING"])
    Path("hold").unlink()
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=240")
    command.ends_with(0)
    sweep(None, out="here").ends_with(0)
    assert results() == results("here") != []
    restarts, inputs = zip(*map(str.split, Path("steps").read_text().splitlines()[:4]), strict=True)
    assert restarts == ("0", "0", "0", "1")
    assert inputs[3] == inputs[2] != inputs[0]
    (log,) = Path("out/slurm").glob(f"*/{job}_0_log.out")
    assert f"Requeued job {job}" in log.read_text()


def test_a_cancelled_and_a_pre_empted_job_are_reported_and_repeating_resumes(sweep):
    Path("hold").touch()
    command = sweep()
    job = held()
    subprocess.run(command.says("To stop them: (.*)")[1].split(), check=True)
    assert f"job {job} ended as CANCELLED" in command.ends_with(1)
    command = sweep()
    job = held()
    slurm("sbatch", "--partition=urgent", "--cpus-per-task=2", "--wrap=true")
    assert f"job {job} ended as PREEMPTED" in command.ends_with(1)
    assert [json.loads(path.read_text())["step"] for path in Path("out").glob("runs/*/checkpoint.json")] == [4]


def test_a_kill_for_memory_is_no_result_and_more_memory_reruns_it(sweep):
    assert "raise mem_gb" in sweep("mem_gb = 0.1").ends_with(1)
    assert results() == []
    sweep("mem_gb = 4").ends_with(0)
    (result,) = (json.loads(path.read_text()) for path in Path("out").glob("runs/*/result.json"))
    assert (result["status"], result["hardware"]["memory_bytes"]) == ("ok", 4 * 2**30)


def test_a_refusal_and_a_job_that_can_never_start_are_explained(sweep):
    err = sweep('slurm_partition = "nowhere"').ends_with(2)
    assert ("invalid partition specified: nowhere" in err, len(err.splitlines())) == (True, 2)
    sweep('slurm_time = "2-00:00:00"').says(r"may never start \(PartitionTimeLimit\)")


def test_jobs_outlive_the_command_and_repeating_it_collects_them(sweep):
    Path("hold").touch()
    command = sweep(seeds=[0, 1])
    array = command.says(r"submitted 2 runs as (\d+)\.")[1]
    command.kill(signal.SIGHUP)
    for number in (signal.SIGKILL, signal.SIGINT):
        command = sweep(seeds=[0, 1])
        command.says("found 2 runs still in Slurm's queue")
        command.kill(number)
        assert sorted(queue("%i")) == [f"{array}_0", f"{array}_1"]
    Path("hold").unlink()
    until(lambda: not queue())
    assert [result["status"] for result in results()] == ["ok", "ok"]
    assert "again" not in sweep(seeds=[0, 1]).ends_with(0)
    assert Path("stdout").read_text().count("Gated") == 2
