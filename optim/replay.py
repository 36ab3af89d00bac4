"""An optimizer's step as a CUDA graph: one launch in place of hundreds."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replay:
    """Captures a step that reads the parameters' gradients and changes tensors only in place."""

    def __init__(self) -> None:
        self._constants: object = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._grads: list[Tensor] = []

    def run(self, step: Callable[[], None], parameters: Sequence[Tensor], settings: object) -> None:
        """Call `step`, or replay it if the addresses and the `settings` are those of the last call.

        So a setting that a schedule changes at every step, such as a momentum, is never captured.
        """
        constants = settings, [parameter.data_ptr() for parameter in parameters]
        if constants != self._constants:
            self._constants, self._graph = constants, None
            step()
            return
        with torch.cuda.device(parameters[0].device):
            if self._graph is None:
                self._graph = self._capture(step, parameters)
            torch._foreach_copy_(self._grads, _grads(parameters))
            self._graph.replay()
        torch.autograd.graph.increment_version(parameters)

    def _capture(
        self, step: Callable[[], None], parameters: Sequence[Tensor]
    ) -> torch.cuda.CUDAGraph:
        """A graph reads fixed addresses, and each backward pass allocates new gradients."""
        own, graph = _grads(parameters), torch.cuda.CUDAGraph()
        self._grads = [torch.empty_like(grad) for grad in own]
        _assign(parameters, self._grads)
        try:
            # By default, a loader's thread that pins memory meanwhile would spoil the capture.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                step()
        finally:
            _assign(parameters, own)
        return graph


def _grads(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _assign(parameters: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    with_grads = (parameter for parameter in parameters if parameter.grad is not None)
    for parameter, grad in zip(with_grads, grads, strict=True):
        parameter.grad = grad
