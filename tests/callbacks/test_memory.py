"""A measurement is judged by the memory that is free to this process."""

from pathlib import Path

import pytest
import torch

from gaugelab.callbacks import MeasurementError, fisher_spectrum
from gaugelab.callbacks.measures import memory
from gaugelab.callbacks.measures.memory import Memory, memory_of

CGROUPS = {
    "0::/job/step": {
        "job/step/memory.max": "max",
        "job/memory.max": "9000",
        "job/memory.current": "8000",
        "job/memory.stat": "anon 7500\ninactive_file 500",
    },
    "5:cpu,cpuacct:/\n4:memory:/docker/a": {
        "memory/memory.limit_in_bytes": "9000",
        "memory/memory.usage_in_bytes": "8000",
        "memory/memory.stat": "total_inactive_file 500",
    },
}


@pytest.mark.parametrize(("groups", "files"), CGROUPS.items())
def test_a_container_or_a_job_limits_the_hosts_memory(groups, files, monkeypatch):
    for name, text in ({"own": groups} | files).items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUPS", Path())
    monkeypatch.setattr(memory, "OWN_CGROUPS", Path("own"))
    assert memory_of(torch.device("cpu")) == Memory(total=9000, free=1500)
    with pytest.raises(MeasurementError, match="are free"):
        fisher_spectrum(torch.nn.Linear(30, 30), torch.randn(8, 30))


def test_a_gpus_free_memory_includes_what_torch_has_cached(monkeypatch):
    for name, value in (
        ("mem_get_info", (10, 80)),
        ("memory_reserved", 30),
        ("memory_allocated", 25),
    ):
        monkeypatch.setattr(torch.cuda, name, lambda _, value=value: value)
    assert memory_of(torch.device("cuda")) == Memory(total=80, free=15)
