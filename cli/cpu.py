"""Two settings of the whole process, which the command makes and a library must not."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process() -> None:
    torch.set_flush_denormal(True)  # decaying weights and moments otherwise slow a CPU manyfold
    if platform.libc_ver()[0] == "glibc":
        # Keep freed activations for the next step. Faulting them in again can be a fifth of it.
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**30)
