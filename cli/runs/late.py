"""Read values from the device without keeping it idle."""

import torch
from torch import Tensor


class LateRead:
    """Starts a copy to the host, which takes its turn behind the device's queued work.

    `values` waits for that copy alone. Called a step later, it leaves the device with that step.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._copy, self._done = tensor.to("cpu", non_blocking=True), None
        if not tensor.is_cpu:
            self._done = torch.get_device_module(tensor.device).Event()
            self._done.record()

    def values(self) -> list[int]:
        if self._done is not None:
            self._done.synchronize()
        return self._copy.tolist()
