"""How much memory a measurement may use."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import nn

from ..errors import MeasurementError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# For cgroups 2 and 1: the limit, the use, and the part of that which is cache to be dropped.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


class Memory(NamedTuple):
    """In bytes. Work is divided by `total`, so that its round-off does not vary with `free`."""

    total: int
    free: int

    def share(self, fraction: float) -> float:
        """That fraction of the total, unless too little is free for that."""
        return min(fraction * self.total, self.free / 2)


def check_memory(model: nn.Module, needed: int, what: str) -> Memory:
    """The memory of the model's device, of which `needed` bytes must be free."""
    memory = memory_of(next(model.parameters()).device)
    if needed > memory.free:
        raise MeasurementError(
            f"{what} would take {needed / 1e9:,.1f} GB, and {memory.free / 1e9:,.1f} GB are free."
        )
    return memory


def memory_of(device: torch.device) -> Memory:
    """A GPU's, or else the host's within the limits of a container or a Slurm job."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return Memory(total, free + cached)
    host = psutil.virtual_memory()
    limits = [Memory(host.total, host.available), *_cgroup_limits()]
    return Memory(min(limit.total for limit in limits), min(limit.free for limit in limits))


def _cgroup_limits() -> list[Memory]:
    """Those of this process's control groups, and of the groups above them."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents) if controller in _FILES else ():
            folder, (limit, usage, cache) = CGROUPS / controller / group, _FILES[controller]
            with suppress(OSError, ValueError):  # the group is hidden, or its limit is "max"
                total, used = (int((folder / file).read_text()) for file in (limit, usage))
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                limits.append(Memory(total, total - used + int(counts.get(cache, 0))))
    return limits
