"""What the launcher and the machine decide: the number of ranks, the accelerator, and TF32."""

import os
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.accelerators import MPSAccelerator

from ..errors import RunError

_BACKENDS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.cudnn)


class Launch(NamedTuple):
    """Ranks that were started from outside."""

    launcher: str
    ranks: int
    nodes: int

    @property
    def options(self) -> list[str]:
        return [
            f"--trainer.devices={self.ranks // self.nodes}",
            f"--trainer.num_nodes={self.nodes}",
        ]


def launch() -> Launch | None:
    """The job that this process is a rank of, if `torchrun` or `srun` started several."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:
        ranks = int(variables["WORLD_SIZE"])
        found = Launch("torchrun", ranks, -(-ranks // int(variables["LOCAL_WORLD_SIZE"])))
    elif "SLURM_PROCID" in variables and not _is_slurms_own_shell():
        ranks = variables.get("SLURM_STEP_NUM_TASKS") or variables.get("SLURM_NTASKS") or 1
        nodes = variables.get("SLURM_STEP_NUM_NODES") or variables.get("SLURM_NNODES") or 1
        found = Launch("srun", int(ranks), int(nodes))
    else:
        return None
    if found.ranks % found.nodes:
        raise RunError(f"{found.ranks} ranks do not divide evenly among {found.nodes} nodes.")
    return found if found.ranks > 1 else None


def check_world_size(trainer: Trainer) -> None:
    if (job := launch()) and job.ranks != (asked := trainer.num_devices * trainer.num_nodes):
        raise RunError(
            f"{job.launcher} started {job.ranks} ranks, and trainer.devices times "
            f"trainer.num_nodes is {asked}. Leave both out."
        )


def usable_accelerator(accelerator: Any) -> Any:
    """Apple's GPU has no float64, which the measurements need, so `auto` is the CPU there."""
    on_apple = MPSAccelerator.is_available()
    if accelerator == "mps" or (accelerator == "gpu" and on_apple):
        raise RunError(
            "Apple's GPU has no float64, which runs need. Use --trainer.accelerator=cpu."
        )
    return "cpu" if accelerator == "auto" and on_apple else accelerator


class TF32(Callback):
    """Allows or forbids TF32 in a GPU's float32 products and convolutions, while a trainer runs."""

    def __init__(self, allowed: bool) -> None:
        self._allowed, self._earlier = allowed, {}

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.strategy.root_device.type != "cpu":
            for backend in _BACKENDS:
                self._earlier[backend], backend.allow_tf32 = backend.allow_tf32, self._allowed

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        while self._earlier:
            backend, allowed = self._earlier.popitem()
            backend.allow_tf32 = allowed


def _is_slurms_own_shell() -> bool:
    """A batch script and an interactive shell have a job's variables, but are one process."""
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    return in_script or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
