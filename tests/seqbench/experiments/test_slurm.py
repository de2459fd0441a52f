import json
from pathlib import Path

import pytest

from seqbench.experiments.runner import Machines
from seqbench.experiments.slurm import _Submitted
from tests.seqbench.conftest import TINY, repeatable, sets


def sweep(cli, text, *flags):
    Path("grid.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cli("sweep", "grid.toml", *sets(*TINY), *flags)


def results(folder="s"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("runs/*/result.json"))]


@pytest.mark.parametrize(
    ("text", "device", "kind"),
    [
        ("gpus_per_node = 1", "auto", "cuda"),
        ('slurm_gres = "gpu:1"', "auto", "cuda"),
        ("gpus_per_node = 0", "auto", "cpu"),
        ("gpus_per_node = 1", "cpu", "cpu"),
        ("", "CUDA", "cuda"),
    ],
)
def test_a_cluster_s_kind_of_device_is_known_beforehand(tmp_path, text, device, kind):
    (tmp_path / "slurm.toml").write_text(text)
    assert Machines(device, None, tmp_path / "slurm.toml").training_device().type == kind


def test_slurm_through_the_local_executor_gives_the_same_runs(cli, inline):
    Path("slurm.toml").write_text('cluster = "local"\ntimeout_min = 5')
    grid = 'models = "gla"\ntasks = "cumsum"\nseeds = [0, 1]'
    code, _, err = sweep(cli, grid, "--out", "cluster", "--slurm", "slurm.toml")
    assert code == 0, err
    assert sweep(cli, grid, "--out", "here").code == 0
    assert list(map(repeatable, results("cluster"))) == list(map(repeatable, results("here"))) != []
    assert all(result["throughput"] for result in results("cluster"))


def test_a_pre_empted_job_queues_itself_again():
    again = _Submitted().checkpoint("job", "cuda")
    assert (type(again.function), again.args) == (_Submitted, ("job", "cuda"))


def test_a_misspelt_slurm_key_is_refused(cli):
    Path("slurm.toml").write_text('Slurm-Comment = "fine"\nslurm_partiton = "gpu"')
    code, _, err = sweep(cli, 'models = "gla"\ntasks = "cumsum"', "--out", "s", "--slurm", "slurm.toml")
    assert (code, "Did you mean 'slurm_partition'" in err) == (2, True)
