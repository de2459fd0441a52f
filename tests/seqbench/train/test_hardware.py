import pytest
import torch

from seqbench.core import devices


@pytest.mark.parametrize(
    ("cpuinfo", "name"),
    [
        ("cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\n", "AMD EPYC (family 25, model 17)"),
        ("cpu family\t: 26\nmodel name\t: AMD EPYC\nmodel\t\t: 2\n", "AMD EPYC (family 26, model 2)"),
        ("model name\t: ARMv8 Processor\n", "ARMv8 Processor"),
    ],
)
def test_generations_of_a_processor_with_one_name_are_told_apart(cpuinfo, name, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(cpuinfo)
    monkeypatch.setattr(devices, "Path", lambda _, file: tmp_path / file)
    assert devices.describe_hardware(torch.device("cpu"))["name"] == name
