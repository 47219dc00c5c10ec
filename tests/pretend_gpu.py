"""A GPU for machines without one. The CPU does the arithmetic, and CUDA's rules about devices are held.

A tensor is on "cuda:0" if its memory is in a register. What a GPU would refuse raises `WrongDevice`: operands on two
devices, a generator of the other device, NumPy on the GPU, a product of integer matrices, and, under deterministic
algorithms, an operation that has no such kernel. Speed, rounding and the backward pass are those of the CPU.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import ClassVar
from unittest.mock import patch
from weakref import WeakSet

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda:0")
_RealGenerator, _real_autocast, _real_fork = torch.Generator, torch.autocast, torch.random.fork_rng

FROM_DATA = {"tensor", "as_tensor", "asarray"}
FIRST_DECIDES = {"copy_", "expand_as", "view_as", "reshape_as", "new_tensor", "tensor_split", "__set__", "__deepcopy__"}
EACH_STAYS = {"broadcast_tensors", "backward", "grad", "result_type", "_has_compatible_shallow_copy_type", "_parse_to"}
TAKES_NO_HOST_NUMBER = {"cat", "stack", "gather", "scatter", "scatter_add", "searchsorted", "index_select", "equal"}
MATRIX_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "linear", "baddbmm"}
READ_BY_HOST = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "equal"}
READ_BY_HOST |= {"masked_select", "allclose", "numpy", "bincount", "linalg_cholesky", "linalg_inv", "linalg_solve"}


class WrongDevice(BaseException):
    """What CUDA would refuse. It is no `Exception`, so that no fallback of the code under test can hide it."""


class GpuGenerator(_RealGenerator):
    device = GPU


class _GeneratorType(type(_RealGenerator)):
    def __call__(cls, device="cpu"):
        return GpuGenerator() if _means_gpu(device) else _RealGenerator()

    def __instancecheck__(cls, instance):
        return isinstance(instance, _RealGenerator)


class PretendGpu(TorchFunctionMode):
    """Sees every call of torch.

    Attributes:
        waits: how often the host has read from the GPU, for which it would have waited.
    """

    memory: ClassVar = WeakSet()  # it outlasts one use, as the library's caches do
    waits = 0

    def holds(self, tensor):
        return tensor.layout == torch.strided and tensor.untyped_storage() in self.memory

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            return self._property(func, args[0])
        if name in ("to", "cpu", "cuda") and isinstance(args[0], Tensor):
            return self._transfer(name, *args, **kwargs)
        if name in EACH_STAYS or name == "device":
            result = func(*args, **kwargs)
            return self._placed(result, name == "grad" and self.holds(next(_tensors(args))))
        operands = list(_tensors((*args, *kwargs.values())))
        places = [self.holds(each) for each in operands]
        if kwargs.get("device") is not None or name in FROM_DATA:
            return self._created(func, name, args, kwargs, any(places))
        on_gpu = places[0] if name in FIRST_DECIDES or name.endswith("item__") else any(places)
        _check_generator(kwargs, on_gpu)
        if any(places):
            self._check(name, args, kwargs, operands, places)
        return self._placed(func(*args, **kwargs), on_gpu)

    def _placed(self, result, on_gpu):
        if on_gpu:
            self.memory.update(each.untyped_storage() for each in _tensors([result]))
        return result

    def _property(self, getter, tensor):
        if not self.holds(tensor):
            return getter(tensor)
        pretended = {"device": GPU, "is_cuda": True, "is_cpu": False}
        name = getattr(getter.__self__, "__name__", "")
        return pretended[name] if name in pretended else self._placed(getter(tensor), True)

    def _transfer(self, name, tensor, *args, copy=False, **kwargs):
        was_on_gpu, dtype, on_gpu = self.holds(tensor), tensor.dtype, name == "cuda"
        if name == "to" and args and isinstance(args[0], Tensor):
            dtype, on_gpu = args[0].dtype, self.holds(args[0])
        elif name == "to":
            device, wanted, *_ = torch._C._nn._parse_to(*args, **kwargs)
            dtype, on_gpu = wanted or dtype, was_on_gpu if device is None else _means_gpu(device)
        self.waits += was_on_gpu and not on_gpu
        return self._placed(tensor.to(dtype, copy=copy or on_gpu != was_on_gpu), on_gpu)

    def _created(self, func, name, args, kwargs, from_gpu):
        on_gpu = from_gpu if kwargs.get("device") is None else _means_gpu(kwargs["device"])
        _check_generator(kwargs, on_gpu)
        result = func(*args, **kwargs | {"device": "cpu"})
        return self._placed(result.clone() if name in FROM_DATA and on_gpu != from_gpu else result, on_gpu)

    def _check(self, name, args, kwargs, operands, places):
        self.waits += name in READ_BY_HOST
        on_host = [each for each, on_gpu in zip(operands, places, strict=True) if not on_gpu]
        if name in ("numpy", "__array__") and not kwargs.get("force"):
            raise WrongDevice("NumPy can't read a tensor on the GPU.")
        if name.endswith("item__"):
            self._check_indexing(args, places[0])
        elif on_host and name not in FIRST_DECIDES and not name.startswith("_foreach"):
            changes_host = not places[0] and name.endswith("_") and (name[:3] == "__i" or name[-2] != "_")
            if changes_host or name in TAKES_NO_HOST_NUMBER or any(each.dim() for each in on_host):
                raise WrongDevice(f"{name} got tensors of both the GPU and the CPU.")
        if name in MATRIX_PRODUCTS and not operands[0].is_floating_point():
            raise WrongDevice(f"CUDA has no {name} of integers.")
        is_median_of_axis = name in ("median", "nanmedian") and len(args) + len(kwargs) > 1
        is_unrepeatable = is_median_of_axis or name == "histc" or (name == "bincount" and len(operands) > 1)
        if is_unrepeatable and torch.are_deterministic_algorithms_enabled():
            raise WrongDevice(f"CUDA has no deterministic {name}.")

    def _check_indexing(self, args, on_gpu):
        indices = [each for each in _tensors(args[1:2]) if each.dim()]
        self.waits += any(self.holds(each) and each.dtype == torch.bool for each in indices)
        if not on_gpu and any(map(self.holds, indices)):
            raise WrongDevice("A tensor of the CPU got indices of the GPU.")
        if indices and any(each.dim() and self.holds(each) != on_gpu for each in _tensors(args[2:])):
            raise WrongDevice("Indexed places got values of the other device.")


@contextmanager
def pretend_gpu() -> Iterator[PretendGpu]:
    """Inside, torch finds one GPU. Its deterministic algorithms are as before afterwards."""
    if torch.cuda.is_available():
        pytest.skip("caches would mix up the pretend GPU with the real one, which has tests of its own")
    import_module("torch._dynamo")  # an optimiser imports it, and it would ask the driver about the GPU
    free = 80 * 10**9
    stand_ins = {
        "torch.Generator": _GeneratorType("Generator", (_RealGenerator,), {}),
        "torch.autocast": lambda _, *args, **kwargs: _real_autocast("cpu", *args, **kwargs),
        "torch.random.fork_rng": lambda **_: _real_fork(devices=[]),
        "torch.cuda.default_generators": [torch.default_generator],
        "torch.cuda.is_available": lambda: True,
        "torch.cuda.device_count": lambda: 1,
        "torch.cuda.current_device": lambda: 0,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.mem_get_info": lambda *_: (free, free),
        "torch.cuda.manual_seed_all": lambda _: None,
        "torch.cuda.synchronize": lambda *_: None,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        yield stack.enter_context(PretendGpu())


def _means_gpu(device):
    return torch.device(device).type == "cuda"


def _check_generator(kwargs, on_gpu):
    if (generator := kwargs.get("generator")) is not None and isinstance(generator, GpuGenerator) != on_gpu:
        raise WrongDevice("A generator was asked for numbers on the other device.")


def _tensors(items):
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)
