"""A simulated accelerator: the CPU's numbers under CUDA's rules, with a record of every wait.

`install` changes torch for good, so it needs a process of its own. What is simulated:

- An operation refuses a mix of devices, except for scalars and indices on the host.
- Reading a value, an output whose size depends on values, and a blocking copy are waits.
- A copy to the host that does not block holds rubbish until something has waited for it.
"""

import sys
from pathlib import Path

import torch
from lightning.pytorch import Callback, accelerators, strategies
from torch.utils import backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

NAME = "simulated"
OPTIONS = [f"--trainer.accelerator={NAME}", f"--trainer.strategy={NAME}"]
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_SOLVERS = {"_linalg_eigh", "_linalg_svd", "_linalg_check_errors", "linalg_matrix_exp"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_TORCH = str(Path(torch.__file__).parent)


class Timeline(Callback):
    """The waits of each step, from its start to the next one's, by the line that caused them."""

    waits: dict = {}  # noqa: RUF012
    step = None
    has_float64 = True
    _in_flight: list = []  # noqa: RUF012

    def on_train_batch_start(self, trainer, *_):
        Timeline.step = trainer.global_step + 1
        Timeline.waits.setdefault(Timeline.step, [])

    def teardown(self, *_, **__):
        Timeline.step = None

    @classmethod
    def wait(cls, what):
        frame = sys._getframe()
        while frame.f_code.co_filename.startswith((_TORCH, __file__)) and frame.f_back:
            frame = frame.f_back
        line = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
        cls.waits.setdefault(cls.step, []).append(f"{what} at {line}")
        cls.land()

    @classmethod
    def land(cls):
        while cls._in_flight:
            target, values = cls._in_flight.pop()
            target.copy_(values)

    @classmethod
    def send_home(cls, target):
        cls._in_flight.append((target, target.clone()))
        target.fill_(-77)


class Event:
    """Waiting for an earlier step's event leaves the device with work, so it does not count."""

    def record(self):
        self.step = Timeline.step

    def synchronize(self):
        Timeline.wait("event") if self.step == Timeline.step else Timeline.land()


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        with torch.inference_mode(host.is_inference()):
            self = cls._make_wrapper_subclass(
                cls, host.shape, **layout, dtype=host.dtype, device=_device()
            )
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __format__(self, spec):
        return format(self.item(), spec)

    def __reduce_ex__(self, protocol):
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        clone = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(clone, self.requires_grad) if is_parameter else clone

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()


class Dispatch(TorchDispatchMode):
    """Also sees the operations that create a tensor on the device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _device():
    return torch.device(NAME, 0)


def _dispatch(func, args, kwargs):
    name, asked = func.overloadpacket.__name__, kwargs.get("device")
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    ours = {id(x.host): x for x in tensors if isinstance(x, OnDevice)}
    if not ours and getattr(asked, "type", None) != NAME:
        return func(*args, **kwargs)
    with Dispatch():  # inference mode leaves composite operations whole
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
    if name == "copy_":
        to_device = isinstance(args[0], OnDevice)
    else:
        to_device = asked is None or asked.type == NAME
    is_late = False
    if name in ("copy_", "_to_copy"):
        crosses = isinstance(args[name == "copy_"], OnDevice) != to_device
        if kwargs.get("non_blocking") or any(x is True for x in args[2:]):
            is_late = crosses and not to_device
        elif crosses:
            Timeline.wait("a blocking copy")
    else:
        _check(func, args, kwargs, tensors if asked is None else [])

    inner_args, inner_kwargs = tree_map_only(OnDevice, lambda x: x.host, (args, kwargs))
    result = func(*inner_args, **inner_kwargs | ({"device": "cpu"} if asked else {}))
    if not to_device:
        if is_late:
            Timeline.send_home(result)
        return result

    def wrap(host):
        if host.dtype == torch.float64 and not Timeline.has_float64:
            raise TypeError("This device has no float64.")
        return ours[id(host)] if func._schema.is_mutable and id(host) in ours else OnDevice(host)

    result = tree_map_only(torch.Tensor, wrap, result)
    if torch.Tag.inplace_view in func.tags and name != "detach_":
        return return_and_correct_aliasing(func, args, kwargs, result)
    return result


def _check(func, args, kwargs, tensors):
    name = func.overloadpacket.__name__
    on_host = [x for x in tensors if not isinstance(x, OnDevice)]
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if any(index.dtype == torch.bool or not isinstance(index, OnDevice) for index in indices):
            Timeline.wait("a mask, or indices on the host")
        on_host = [x for x in on_host if not any(x is index for index in indices)]
    elif name in _SOLVERS or _WAITING_TAGS.intersection(func.tags):
        Timeline.wait(name)
    written = func._schema.is_mutable and any(x is args[0] for x in on_host)
    rng = kwargs.get("generator")
    if written or any(x.ndim for x in on_host) or (rng and rng._cdata not in _Generator.on_device):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")


class _Generator(torch.Generator):
    """One for the device is one of the host's, which is remembered."""

    on_device: dict = {}  # noqa: RUF012

    def __new__(cls, device="cpu"):
        rng = torch._C.Generator()
        if torch.device(device).type == NAME:
            cls.on_device[rng._cdata] = rng
        return rng


class _Backend(backend_registration._DummyBackendModule):
    Event = Event

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()  # random numbers are drawn on the host

    def set_rng_state(self, state, device=None):
        pass


class _Accelerator(accelerators.CPUAccelerator):
    def setup_device(self, device):
        assert device.type == NAME


def install():
    accelerators.AcceleratorRegistry.register(NAME, _Accelerator)
    strategies.StrategyRegistry.register(NAME, lambda: strategies.SingleDeviceStrategy(_device()))
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(x, device=)` is a copy
    torch.Generator = _Generator
    torch.autograd.set_multithreading_enabled(False)
