"""What the ranks send one another in a training step, on the CPU."""

import socket
from collections import defaultdict

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Of a tensor's bytes, what an average rank of n sends, by the ring algorithms.
SENT = {"allreduce_": lambda n: 2 * (n - 1) / n, "broadcast_": lambda n: (n - 1) / n}


class Traffic(TorchDispatchMode):
    """The `calls` of collectives, each as (name, bytes), under the `phase` in which they came."""

    def __init__(self):
        super().__init__()
        self.phase, self.calls = None, defaultdict(list)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            size = sum(x.nbytes for x in tree_leaves(args[0]) if isinstance(x, torch.Tensor))
            self.calls[self.phase].append((func.overloadpacket.__name__, size))
        return func(*args, **(kwargs or {}))

    def bytes_sent(self, phase):
        return sum(SENT[name](dist.get_world_size()) * size for name, size in self.calls[phase])


def on_ranks(ranks, function, *args):
    """Each rank's result of `function(*args)`."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with mp.get_context("spawn").Pool(ranks) as pool:
        jobs = [(rank, ranks, port, function, args) for rank in range(ranks)]
        return pool.starmap_async(_as_rank, jobs, chunksize=1).get(timeout=600)


def _as_rank(rank, ranks, port, function, args):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=ranks)
    try:
        return function(*args)
    finally:
        dist.destroy_process_group()
