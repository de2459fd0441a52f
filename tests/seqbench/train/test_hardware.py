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


def test_without_proc_a_processor_has_its_name_and_memory_its_peak(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "Path", lambda *_: tmp_path / "missing/file")
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"cpu_name": "Apple M2 Pro"})
    cpu = torch.device("cpu")
    assert devices.describe_hardware(cpu)["name"] == "Apple M2 Pro"
    before = devices.memory_in_use(cpu)
    with devices.watching_memory(cpu) as peak:
        torch.nn.Identity()(torch.ones(2**26))
    assert peak() - before > 2**27 > devices.memory_in_use(cpu) - before
