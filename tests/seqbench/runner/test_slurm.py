"""Against a mock of Slurm's commands. tests/cluster/real.py has the tests against Slurm itself."""

import json
import os
import pickle
import signal
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import submitit
from submitit.core.utils import DelayedSubmission, JobPaths

from seqbench.core.errors import BadInput, optional
from seqbench.core.files import write_json
from seqbench.core.settings import gather
from seqbench.records.result import Result
from seqbench.runner.machines import Machines, Runner
from seqbench.runner.slurm.jobs import submit
from seqbench.runner.slurm.pool import SlurmPool
from seqbench.runner.slurm.queue import Queue
from seqbench.runner.slurm.settings import read_settings
from seqbench.runner.sweep import plan_sweep, read_grid
from seqbench.runner.workers import Crash, Job, perform
from tests.cluster.mock import MockSlurm
from tests.seqbench.conftest import TINY, repeatable, sets

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")

GRID = 'models = "none"\ntasks = "cumsum"'
ALIVE = ["PENDING", "RUNNING", "SUSPENDED", "CONFIGURING", "COMPLETING", "RESIZING", "REQUEUED", "REQUEUE_HOLD"]
ALIVE += ["REQUEUE_FED", "RESV_DEL_HOLD", "SIGNALING", "SPECIAL_EXIT", "STAGE_OUT", "STOPPED", "NOT_INVENTED_YET"]
ENDED = ["BOOT_FAIL", "CANCELLED", "DEADLINE", "FAILED", "NODE_FAIL", "PREEMPTED", "TIMEOUT"]
WAIT = [{}] * 8
"""More polls than any job is given after it has ended."""


def sweep(cli, settings="", grid=GRID, out="s"):
    Path("grid.toml").write_text(grid)
    Path("slurm.toml").write_text(settings)
    return cli("sweep", "grid.toml", *sets(*TINY), "--out", out, "--slurm", "slurm.toml")


def results(folder="s"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("runs/*/result.json"))]


@pytest.fixture
def slurm(tmp_path_factory, tmp_path, monkeypatch):
    mock = MockSlurm(tmp_path_factory.mktemp("slurm"))

    def submit_and_list(*arguments):
        handles = submit(*arguments)
        mock.update_queue()
        return handles

    monkeypatch.setattr("seqbench.runner.slurm.pool.submit", submit_and_list)
    monkeypatch.setenv("PATH", f"{mock.folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("seqbench.runner.slurm.pool.time", SimpleNamespace(sleep=mock.sleep))
    monkeypatch.chdir(tmp_path)
    return mock


@pytest.fixture(scope="module")
def one_run(tmp_path_factory):
    grid = read_grid({"models": "none", "tasks": "cumsum"}, gather(None, TINY))
    ((_, spec),) = plan_sweep(grid, Machines("cpu")).runs
    return spec, perform(Job(spec, tmp_path_factory.mktemp("run"), False), "cpu")


@pytest.fixture
def node(monkeypatch):
    """Replace what a job does, by a function of the job."""
    return lambda work: monkeypatch.setattr("seqbench.runner.slurm.jobs.perform", lambda job, _: work(job))


@pytest.fixture
def finish(one_run):
    def write(job, **fields):
        result = one_run[1].model_copy(update={"seed": job.spec.seed} | fields)
        write_json(job.folder / "result.json", result.model_dump(mode="json"))
        return result

    return write


@pytest.fixture
def command(slurm, one_run, node, finish):
    """One command's use of the pool, on runs that take no time. It returns the outcomes by seed."""
    node(finish)

    def run(*steps, seeds=(0,), settings="", timed=False):
        Path("slurm.toml").write_text(settings)
        jobs = [Job(one_run[0].model_copy(update={"seed": seed}), Path(f"s/runs/{seed}"), timed) for seed in seeds]
        slurm.steps, outcomes = list(steps), {}
        slurm.update_queue()
        with suppress(KeyboardInterrupt), SlurmPool(Path("slurm.toml"), Path("s"), "cpu") as pool:
            for job, outcome in pool.perform(jobs):
                outcomes[job.spec.seed] = outcome
        return outcomes

    return run


def seeds_of(outcomes):
    return {seed: outcome.seed if isinstance(outcome, Result) else outcome for seed, outcome in outcomes.items()}


# Watching jobs


def test_a_job_is_awaited_in_every_live_state(slurm, command):
    seeds = range(len(ALIVE))
    states = {f"1_{seed}": state for seed, state in enumerate(ALIVE)}
    assert command(states, *WAIT, seeds=seeds) == {}
    found = command(lambda: [slurm.run(job_id) for job_id in states], seeds=seeds)
    assert (seeds_of(found), list(slurm.scripts())) == ({seed: seed for seed in seeds}, ["1"])


def test_a_job_that_ends_in_any_way_is_not_awaited_even_without_accounting(command):
    states = [*ENDED, "COMPLETED", None]
    found = command({f"1_{seed}": state for seed, state in enumerate(states)}, *WAIT, seeds=range(len(states)))
    endings = [*(f"ended as {state}" for state in ENDED), *["ended without a result"] * 2]
    assert [found[seed].text.partition(":")[0] for seed in range(len(states))] == [
        f"job 1_{seed} {ending}" for seed, ending in enumerate(endings)
    ]


def test_accounting_explains_a_job_that_squeue_has_forgotten(slurm, command):
    slurm.reply("sacct", "CANCELLED by 1000\n")
    assert "job 1 ended as CANCELLED" in command({"1": None}, *WAIT)[0].text


def test_a_job_may_pass_through_an_end_on_its_way_back_into_the_queue(slurm, command):
    steps = [{"1": state} for state in ("PREEMPTED", "PENDING", "NODE_FAIL", "PENDING")]
    assert seeds_of(command(*steps, slurm.run_all)) == {0: 0}


def test_a_result_may_show_late_on_a_shared_file_system(slurm, command):
    assert seeds_of(command({}, {"1": "COMPLETED"}, *[{}] * 5, lambda: slurm.run("1"))) == {0: 0}


def test_a_silent_controller_ends_no_job_and_has_none_submitted_twice(slurm, command, capsys):
    slurm.fail("squeue", "slurm_load_jobs error: Unable to contact slurm controller (connect failure)")
    assert command(*WAIT) == {}
    assert capsys.readouterr().err.count("Unable to contact slurm controller") == 1
    assert command(*WAIT) == {}
    slurm.run_all()
    assert (seeds_of(command()), list(slurm.scripts())) == ({0: 0}, ["1"])


def test_a_job_that_may_never_start_is_pointed_out_once(slurm, command, capsys):
    slurm.reasons = {"1_0": "Priority", "1_1": "PartitionTimeLimit", "1_2": "PartitionTimeLimit"}
    command(*WAIT, seeds=range(3))
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    assert "job 1_1 may never start (PartitionTimeLimit)" in warning


def test_the_right_queue_is_asked(slurm, command, monkeypatch, capsys):
    monkeypatch.setenv("SQUEUE_PARTITION", "other")
    command(settings='slurm_additional_parameters = { clusters = "far" }')
    assert "SQUEUE_PARTITION" not in slurm.environment("squeue")
    assert "--clusters=far" in slurm.calls("squeue")[0]
    assert "scancel --clusters=far 1\n" in capsys.readouterr().err


def test_a_run_s_own_error_is_reported_without_unpickling_anything(slurm, command, node, monkeypatch):
    def fail_and_forbid_pickles():
        slurm.run("1_0")
        node(lambda job: Crash("ZeroDivisionError"))
        slurm.run("1_1", "FAILED")
        monkeypatch.setattr(pickle, "load", pytest.fail)

    found = command(fail_and_forbid_pickles, *WAIT, seeds=[0, 1])
    assert seeds_of(found) == {0: 0, 1: Crash("job 1_1 failed: ZeroDivisionError")}


def test_an_earlier_result_is_not_taken_for_that_of_a_job_that_measures(slurm, command):
    command(slurm.run_all)
    assert "ended as CANCELLED" in command({"2": "CANCELLED"}, *WAIT, timed=True)[0].text


# Memory


@pytest.mark.parametrize(
    ("state", "log", "settings", "key"),
    [
        ("OUT_OF_MEMORY", "", "mem_gb = 1", "mem_gb"),
        ("FAILED", "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.", "", "mem_gb"),
        (None, "slurmstepd: error: Exceeded job memory limit", 'slurm_mem_per_cpu = "1G"', "slurm_mem_per_cpu"),
    ],
)
def test_a_kill_for_memory_leaves_no_result_and_more_memory_reruns_it(slurm, command, state, log, settings, key):
    found = command(lambda: slurm.log("1").write_text(log), {"1": state}, *WAIT, settings=settings)
    assert found == {0: Crash(f"job 1 was killed for using too much memory: raise {key} in slurm.toml")}
    assert results() == []
    assert seeds_of(command(slurm.run_all, settings="mem_gb = 64")) == {0: 0}
    assert slurm.options("2")["mem"] == "64GB"


@pytest.mark.parametrize(("settings", "status"), [("mem_gb = 1", "out-of-memory"), ("mem_gb = 2", "ok")])
def test_a_failed_allocation_is_collected_unless_the_file_has_changed(slurm, command, node, finish, settings, status):
    command(settings="mem_gb = 1")
    node(lambda job: finish(job, status="out-of-memory"))
    slurm.run_all()
    node(finish)
    assert command(slurm.run_all, settings=settings)[0].status == status


# Leaving, and repeating the command


def test_leaving_cancels_nothing_and_repeating_submits_only_what_ended_without_a_result(slurm, command, capsys):
    assert command(seeds=range(4)) == {}
    told = capsys.readouterr().err
    assert ("submitted 4 runs as 1. You may leave" in told, "To stop them: scancel 1\n" in told) == (True, True)
    slurm.run("1_0", None)
    slurm.states |= {"1_1": "RUNNING", "1_2": "OUT_OF_MEMORY", "1_3": None}
    found = command(slurm.run_all, lambda: slurm.run("1_1"), seeds=range(4))
    assert seeds_of(found) == {seed: seed for seed in range(4)}
    assert (slurm.job_ids()[4:], slurm.calls("scancel")) == (["2_0", "2_1"], [])
    told = capsys.readouterr().err
    assert "submitting 2 runs again. The first had no result because job 1_2 was killed for using too much" in told
    assert "found 1 run still in Slurm's queue" in told
    assert json.loads(Path("s/slurm/jobs.json").read_text()) == {"format": 1, "runs": {}}


def test_an_id_that_the_cluster_gives_out_again_is_not_taken_for_the_old_job(slurm, command):
    command()
    slurm.states["1"], slurm.strangers = None, ["1|N/A|RUNNING|None|/home/me/other/job.sh"]
    assert seeds_of(command(slurm.run_all)) == {0: 0}
    assert (list(slurm.scripts()), slurm.calls("scancel")) == (["1", "2"], [])


def test_jobs_that_a_kill_left_without_their_input_are_replaced(slurm, command, monkeypatch):
    move = JobPaths.move_temporary_file

    def killed(paths, path, name, **options):
        if name == "submitted_pickle":
            raise KeyboardInterrupt
        move(paths, path, name, **options)

    with monkeypatch.context() as patch:
        patch.setattr(JobPaths, "move_temporary_file", killed)
        command(seeds=[0, 1])
    assert seeds_of(command(lambda: [slurm.run("2_0"), slurm.run("2_1")], seeds=[0, 1])) == {0: 0, 1: 1}
    assert slurm.calls("scancel") == ["1"]


def test_a_run_that_is_to_measure_more_waits_for_its_live_job_and_then_gets_another(slurm, command):
    command()
    assert (command(*WAIT, timed=True), slurm.job_ids()) == ({}, ["1"])
    assert seeds_of(command(slurm.run_all, slurm.run_all, timed=True)) == {0: 0}
    assert slurm.job_ids() == ["1", "2"]


def test_another_sweep_in_the_folder_keeps_the_first_one_s_jobs(slurm, command):
    for seed in (0, 1, 0):
        command(seeds=[seed])
    assert slurm.job_ids() == ["1", "2"]


def test_a_run_whose_folder_was_deleted_is_submitted_again(slurm, command):
    command()
    slurm.run_all()
    Path("s/runs/0/result.json").unlink()
    assert (seeds_of(command(slurm.run_all)), slurm.job_ids()) == ({0: 0}, ["1", "2"])


@pytest.mark.parametrize(("text", "message"), [('{"format": 2}', "newer than"), ('{"runs": []}', "is damaged")])
def test_a_record_that_cannot_be_read_stops_the_command(slurm, command, text, message):
    command()
    Path("s/slurm/jobs.json").write_text(text)
    with pytest.raises(BadInput, match=message):
        command()
    assert slurm.job_ids() == ["1"]


def test_a_suite_s_next_stage_is_submitted_when_the_command_is_repeated(cli, slurm, tiny_suite):
    Path("slurm.toml").touch()
    arguments, codes = (
        ["eval", "--model", "none", "--suite", "tiny-v1", "--only", "cumsum", "--slurm", "slurm.toml"],
        [],
    )
    for _ in range(3):
        codes.append(cli(*arguments, "--out", "s").code)
        slurm.run_all()
        slurm.update_queue()
    assert (codes, list(slurm.scripts())) == ([130, 130, 0], ["1", "2"])
    assert len(results()) == len(slurm.job_ids())


# On the node


class Exited(BaseException):
    pass


@pytest.fixture
def warned(slurm, node, finish, monkeypatch):
    """Run job 1, and warn it of its end inside a measurement, which passes over most errors."""

    def work(job):
        with optional("a measurement"):
            signal.raise_signal(signal.SIGUSR2)
        return finish(job)

    def leave(code):
        raise Exited

    def run(state):
        node(work)
        with monkeypatch.context() as patch:
            patch.setattr(os, "_exit", leave)
            patch.setattr("submitit.core.logger.get_logger", lambda: SimpleNamespace(info=str, warning=str))
            with pytest.raises(Exited):
                slurm.run("1", state)
        node(finish)

    return run


def test_a_job_that_is_warned_of_its_end_queues_itself_again_and_stops(slurm, command, warned):
    assert command(lambda: warned("PENDING"), *WAIT, settings='slurm_time = "04:00:00"') == {}
    assert (slurm.calls("scontrol")[-1], results()) == ("requeue 1", [])
    assert seeds_of(command(slurm.run_all)) == {0: 0}


def test_a_job_that_cannot_requeue_says_so(slurm, command, warned):
    slurm.fail("scontrol", "Requested operation is presently disabled")
    assert "could not requeue" in command(lambda: warned("FAILED"), *WAIT)[0].text


def test_only_a_job_s_first_process_trains(slurm, command):
    command(lambda: slurm.run("1", "RUNNING", rank=1), settings='slurm_srun_args = "--ntasks 2"')
    assert (results(), "--ntasks 2" in slurm.scripts()["1"].read_text()) == ([], True)


# Submitting


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ("MaxArraySize            = 40001\n", 40001),
        ("MaxArraySize            = 0\n", 1),
        ("MaxArraySize = 40001\nSchedulerParameters = bf_continue,max_array_tasks=500\n", 500),
        ("", 1001),
        (None, 1001),
    ],
)
def test_the_cluster_s_limit_on_arrays(slurm, config, limit):
    slurm.fail("scontrol", "Access denied") if config is None else slurm.reply("scontrol", config)
    assert Queue().array_limit() == limit


@pytest.mark.parametrize(
    ("settings", "arrays"),
    [
        ("", [("0-2%3", None), ("0-2%3", None), ("0-1%2", None)]),
        ("slurm_array_parallelism = 2", [("0-2%2", None), ("0-2%2", "afterany:1"), ("0-1%2", "afterany:2")]),
        (
            'slurm_array_parallelism = 6\nslurm_additional_parameters.dependency = "afterok:99"',
            [("0-2%3", "afterok:99"), ("0-2%3", "afterok:99"), ("0-1%2", "afterok:99,afterany:1")],
        ),
    ],
)
def test_arrays_are_split_and_share_the_parallelism(slurm, command, settings, arrays):
    slurm.reply("scontrol", "MaxArraySize = 3")
    assert seeds_of(command(slurm.run_all, seeds=range(8), settings=settings)) == {seed: seed for seed in range(8)}
    assert [(options["array"], options.get("dependency")) for options in map(slurm.options, "123")] == arrays


def test_new_jobs_share_the_parallelism_with_those_still_alive(slurm, command):
    for seeds in ([0, 1], [0, 1, 2]):
        command(seeds=seeds, settings="slurm_array_parallelism = 2")
    assert slurm.options("2")["dependency"] == "afterany:1"


def test_a_refusal_by_sbatch_takes_two_lines_and_the_next_try_works(cli, slurm):
    slurm.fail("sbatch", "sbatch: error: invalid partition specified: x\nsbatch: error: Batch job submission failed\n")
    code, out, err = sweep(cli, 'slurm_partition = "x"')
    assert (code, out, len(err.splitlines())) == (2, "", 2)
    assert "sbatch refused 1 job: invalid partition specified: x; Batch job submission failed" in err
    slurm.recover("sbatch")
    slurm.steps = [slurm.run_all]
    assert (sweep(cli).code, len(results())) == (0, 1)


def test_a_command_inside_a_job_keeps_that_job_s_variables_from_its_own(slurm, command, monkeypatch):
    variables = {"SLURM_JOB_ID": "9", "SLURM_MEM_PER_CPU": "1", "SLURM_CONF": "my.conf", "SBATCH_ACCOUNT": "lab"}
    for key, value in variables.items():
        monkeypatch.setenv(key, value)
    command()
    assert set(variables) & set(slurm.environment("sbatch")) == {"SLURM_CONF", "SBATCH_ACCOUNT"}


@pytest.mark.parametrize("out", ["50%", "a\\b", "a\nb"])
def test_a_path_that_slurm_would_misread_is_refused(cli, slurm, out):
    code, _, err = sweep(cli, out=out)
    assert (code, "choose another --out" in err, Path(out).exists()) == (2, True, False)


@pytest.mark.parametrize("words", ["sweep grid.toml", "eval --model gla --suite ladder-v1", "study dlr-long-shift"])
def test_a_machine_without_slurm_is_named_before_any_model_is_tried(cli, monkeypatch, words):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delattr("seqbench.runner.sweep.preflight")
    monkeypatch.delattr("seqbench.runner.protocol.preflight")
    Path("grid.toml").write_text(GRID)
    Path("slurm.toml").touch()
    code, _, err = cli(*words.split(), "--out", "s", "--slurm", "slurm.toml")
    assert (code, "cannot find sbatch" in err) == (2, True)


def test_slurm_through_the_local_executor_gives_the_same_runs(cli, inline, monkeypatch):
    # A job times itself. Beside other tests, a second job would be sent to time it again.
    monkeypatch.setattr(Runner, "time", lambda *_: None)
    settings = 'cluster = "local"\ntimeout_min = 5\nslurm_partition = "gpu"'
    code, _, err = sweep(cli, settings, 'models = "gla"\ntasks = "cumsum"', "cluster")
    assert code == 0, err
    assert cli("sweep", "grid.toml", *sets(*TINY), "--out", "here").code == 0
    assert list(map(repeatable, results("cluster"))) == list(map(repeatable, results("here"))) != []
    assert all(result["throughput"] for result in results("cluster"))


# The file


@pytest.mark.parametrize(
    ("text", "device", "kind"),
    [
        ("gpus_per_node = 1", "auto", "cuda"),
        ('slurm_gpus_per_node = "a100:2"', "auto", "cuda"),
        ('slurm_gres = "gpu:1"', "auto", "cuda"),
        ('slurm_gres = "tmp:10,gpu"', "auto", "cuda"),
        ("slurm_additional_parameters = { gpus = 1 }", "auto", "cuda"),
        ('slurm_additional_parameters = { partition = "gpu" }', "auto", "cpu"),
        ('slurm_gres = "gpu:0"', "auto", "cpu"),
        ("gpus_per_node = 0", "auto", "cpu"),
        ("gpus_per_node = 1", "cpu", "cpu"),
        ("", "CUDA", "cuda"),
    ],
)
def test_a_cluster_s_kind_of_device_is_known_beforehand(tmp_path, text, device, kind):
    (tmp_path / "slurm.toml").write_text(text)
    assert Machines(device, None, tmp_path / "slurm.toml").training_device().type == kind


def test_a_job_with_a_gpu_trains_on_it_in_bf16(cli, slurm):
    sweep(cli, "gpus_per_node = 1")
    job, device, _ = DelayedSubmission.load(slurm.scripts()["1"].parent / "1_submitted.pkl").args
    assert (device, job.spec.device, job.spec.train.precision) == ("cuda", "cuda", "bf16")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("", {"job-name": "seqbench", "time": "240", "ntasks-per-node": "1", "requeue": "", "signal": "USR2@90"}),
        ('\ufeffName = "mine"\r\nMem-GB = 1.5\r\n', {"job-name": "mine", "mem": "1536MB"}),
        ('partition = "old"\nslurm_job_name = "mine"', {"partition": "old", "job-name": "mine"}),
        ("slurm_cpus_per_task = '4'\ncpus_per_task = 2\nlocal_cpus_per_task = 1", {"cpus-per-task": "4"}),
        ("gpus_per_node = 0\nslurm_exclusive = false", {"gpus-per-node": None, "exclusive": None}),
        ('slurm_time = "04:00:00"\ntimeout_min = 5', {"time": "240"}),
        ("slurm_time = 04:00:00", {"time": "240"}),
        ('slurm_time = "1:30"', {"time": "2", "signal": "USR2@30"}),
        ('slurm_time = "2-12"', {"time": "3600"}),
        ('slurm_time = "UNLIMITED"', {"time": "0", "signal": "USR2@90"}),
        ('slurm_additional_parameters = { time = "1-0:30", no-requeue = true }', {"time": "1470", "requeue": None}),
    ],
)
def test_what_sbatch_is_told(slurm, command, text, options):
    command(settings=text)
    assert {key: slurm.options().get(key) for key in options} == options


@pytest.mark.parametrize(
    "text", ['slurm_setup = "one\\ntwo"', 'slurm_setup = ["one", "two"]', 'setup = ["one", "two"]']
)
def test_setup_is_a_command_or_a_list(slurm, command, text):
    command(settings=text)
    assert "\none\ntwo\n" in slurm.scripts()["1"].read_text()


def test_every_parameter_of_submitit_s_is_known(tmp_path):
    values = {
        "additional_parameters": "{}",
        "setup": "[]",
        "teardown": "[]",
        "srun_args": "[]",
        "use_srun": "true",
        "stderr_to_stdout": "true",
    }
    names = submitit.SlurmExecutor._valid_parameters() | submitit.AutoExecutor._valid_parameters()
    (tmp_path / "slurm.toml").write_text("\n".join(f"slurm_{name} = {values.get(name, 1)}" for name in names))
    assert read_settings(tmp_path / "slurm.toml").model_fields_set - {"file", "cluster"} == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('Slurm-Comment = "fine"\nslurm_partiton = "gpu"', "Did you mean 'slurm_partition'"),
        ('cluster = "pbs"', "Choose from: slurm, local"),
        ("mem_gb = 1\nMem-GB = 2", "mem_gb is given twice"),
        ('name = "a\\nb"', "must be one line"),
        ('slurm_comment = "a\\rb"', "must be one line"),
        ('slurm_srun_args = ["a\\nb"]', "must be one line"),
        ('slurm_additional_parameters = { comment = "a\\nb" }', "one-line options"),
        ('slurm_additional_parameters = { "a\\nb" = 1 }', "cannot submit with the option"),
        ('slurm_additional_parameters = { array = "0-9" }', "cannot submit with the option 'array'"),
        ('slurm_additional_parameters = "--exclusive"', "must be a table"),
        ("slurm_additional_parameters = { ntasks = 2 }", "ntasks must be 1"),
        ("nodes = 2", "must be 1"),
        ("tasks_per_node = 2", "must be 1"),
        ("slurm_ntasks_per_node = 2", "must be 1"),
        ('slurm_time = "4h"', 'such as "04:00:00"'),
        ("timeout_min = -5", "must be minutes"),
        ('mem_gb = "16G"', "number of gigabytes"),
        ("mem_gb = nan", "number of gigabytes"),
        ("gpus_per_node = true", "whole number"),
        ("slurm_array_parallelism = 0", "at least 1"),
        ('slurm_partition = ["a", "b"]', "must be one line of text"),
        ("slurm_setup = [1]", "list of commands"),
        ('slurm_use_srun = "no"', "true or false"),
        ("slurm_srun_args = true", "line of srun"),
    ],
)
def test_a_bad_file_is_refused_before_any_work(cli, slurm, text, message):
    code, _, err = sweep(cli, text)
    assert (code, message in err, len(err.splitlines()) <= 2) == (2, True, True), err
    assert (slurm.calls("sbatch"), Path("s").exists()) == ([], False)
