"""PyTorch, NumPy and JAX arrays to and from plain memory. Each library is imported on first use."""

import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from attncheck._autograd import Tensors, with_jax_gradients, with_torch_gradients

# The program's names of types, and those that the three libraries share.
LONG_NAMES = {
    "f64": "float64",
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "i64": "int64",
    "i32": "int32",
    "i16": "int16",
    "i8": "int8",
    "u64": "uint64",
    "u32": "uint32",
    "u16": "uint16",
    "u8": "uint8",
    "bool": "bool",
}
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()}


class UnavailableType(ValueError):
    """The array library cannot hold this type as it is set up."""


@dataclass
class Packed:
    dtype: str  # the program's name, or else the library's
    shape: list[int]
    memory: memoryview  # row-major bytes


class Arrays:
    """NumPy's arrays, and what the other libraries override."""

    strided = True
    with_gradients: Callable[..., Tensors] | None = None

    def __init__(self, device: str) -> None:
        if device != "cpu":
            raise ValueError(f"NumPy arrays cannot be on the device '{device}'")
        self._numpy = importlib.import_module("numpy")

    def upload(self, memory: memoryview) -> Any:
        """A block of bytes on the device. On the CPU it is the same memory."""
        return memory

    def download(self, block: Any, memory: memoryview) -> None:
        """Brings back what was written to a block."""

    def view(self, block: Any, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """An array over a block, with strides in elements."""
        if dtype == "bf16":
            try:
                importlib.import_module("ml_dtypes")
            except ImportError:
                raise UnavailableType("NumPy has bf16 only with `pip install ml_dtypes`") from None
        element = self._numpy.dtype(LONG_NAMES[dtype])
        steps = [stride * element.itemsize for stride in strides]
        return self._numpy.ndarray(shape, element, block, 0, None if 0 in shape else steps)

    def wait(self, result: Any = None) -> None:
        """Returns when the device has finished, or raises what went wrong on it."""


class TorchArrays(Arrays):
    with_gradients = staticmethod(with_torch_gradients)

    def __init__(self, device: str) -> None:
        self._torch = importlib.import_module("torch")
        self._device = self._torch.device(device)
        self._torch.zeros(1, device=self._device)
        if self._device.type == "cuda" and self._device.index is not None:
            # Triton and extensions launch on the current device, wherever their tensors are.
            self._torch.cuda.set_device(self._device)

    def upload(self, memory: memoryview) -> Any:
        return _torch_bytes(memory).to(self._device)

    def download(self, block: Any, memory: memoryview) -> None:
        if self._device.type != "cpu":
            _torch_bytes(memory).copy_(block)

    def view(self, block: Any, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        element = getattr(self._torch, LONG_NAMES[dtype])
        if 0 in shape:
            return self._torch.empty(shape, dtype=element, device=self._device)
        # Through DLPack it gets a storage of its own, which starts where it does.
        return self._torch.from_dlpack(block).view(element).as_strided(shape, strides)

    def wait(self, result: Any = None) -> None:
        if self._device.type != "cpu":
            getattr(self._torch, self._device.type).synchronize()


class JaxArrays(Arrays):
    strided = False
    with_gradients = staticmethod(with_jax_gradients)

    def __init__(self, device: str) -> None:
        super().__init__("cpu")
        self._jax = importlib.import_module("jax")
        platform, _, index = device.partition(":")
        self._device = self._jax.devices(platform)[int(index or 0)]

    def view(self, block: Any, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        if dtype == "f64" and not self._jax.config.jax_enable_x64:
            raise UnavailableType("JAX has f64 only with JAX_ENABLE_X64=1")
        return self._jax.device_put(super().view(block, dtype, shape, strides), self._device)

    def wait(self, result: Any = None) -> None:
        self._jax.block_until_ready(result)


LIBRARIES = {"torch": TorchArrays, "numpy": Arrays, "jax": JaxArrays}


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def pack(array: Any) -> Packed:
    if is_torch(array):
        tensor = array.detach().to("cpu").resolve_neg()
        memory = memoryview(bytearray(tensor.numel() * tensor.element_size()))
        if memory:
            _torch_bytes(memory).view(tensor.dtype).view(tensor.shape).copy_(tensor)
        name = str(tensor.dtype).removeprefix("torch.")
        return Packed(SHORT_NAMES.get(name, name), list(tensor.shape), memory)
    host = to_numpy(array)
    name = host.dtype.name
    return Packed(SHORT_NAMES.get(name, name), list(host.shape), memoryview(host.tobytes()))


def to_numpy(array: Any) -> Any:
    """Aligned and in this machine's byte order, which seldom takes a copy."""
    numpy = importlib.import_module("numpy")
    if hasattr(array, "__cuda_array_interface__") and not is_jax(array):
        array = numpy.from_dlpack(array, device="cpu")
    host = numpy.asarray(array) if hasattr(array, "__array__") else numpy.from_dlpack(array)
    return numpy.require(host, host.dtype.newbyteorder("="), "A")


def _torch_bytes(memory: memoryview) -> Any:
    torch = sys.modules["torch"]
    if not memory:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(memory, dtype=torch.uint8)
