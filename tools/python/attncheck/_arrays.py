"""PyTorch, NumPy and JAX arrays to and from plain memory. Each library is imported on first use."""

import contextlib
import importlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from attncheck._autograd import Tensors, with_jax_gradients, with_torch_gradients
from attncheck._pages import sparse_pages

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
    "e4m3": "float8_e4m3fn",
    "e5m2": "float8_e5m2",
    "e4m3fnuz": "float8_e4m3fnuz",
    "e5m2fnuz": "float8_e5m2fnuz",
}
# The program takes the codes and the scales of MXFP4 as bytes.
SHORT_NAMES = {long: short for short, long in LONG_NAMES.items()} | {
    "float4_e2m1fn_x2": "u8",
    "float8_e8m0fnu": "u8",
}
# Those that NumPy has only through ml_dtypes.
FOREIGN_TO_NUMPY = ("bf16", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")


class Unavailable(ValueError):
    """The array library, as it is set up, cannot hold this type or this tensor."""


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

    def sparse_block(self, size: int) -> Any:
        """A huge block, of which little will be touched."""
        try:
            return self.upload(sparse_pages(size))
        except OSError:
            raise Unavailable(
                "the system refuses the address space for offsets past 2^31"
            ) from None

    def updated_in_place(self, earlier: Any, view: Any) -> Any:
        """The object of an earlier call if that still is this view, as after `x[...] = new`."""
        return earlier if earlier.__array_interface__ == view.__array_interface__ else view

    def ordinary_mode(self) -> contextlib.AbstractContextManager[Any]:
        """Undoes a mode of the caller's in which arrays cannot be differentiated."""
        return contextlib.nullcontext()

    def view(self, block: Any, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        """An array over a block, with strides in elements."""
        if dtype in FOREIGN_TO_NUMPY:
            try:
                importlib.import_module("ml_dtypes")
            except ImportError:
                raise Unavailable(f"NumPy has {dtype} only with `pip install ml_dtypes`") from None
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

    def sparse_block(self, size: int) -> Any:
        if self._device.type == "cpu":
            return super().sparse_block(size)
        try:
            return self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        except self._torch.cuda.OutOfMemoryError:
            raise Unavailable(
                f"the GPU has no room for the {size >> 20} MiB that a tensor of this case spans"
            ) from None

    def updated_in_place(self, earlier: Any, view: Any) -> Any:
        self._torch.autograd.graph.increment_version(earlier)
        # The function may have reshaped it, or made it gather gradients.
        old, new = ((x.data_ptr(), x.shape, x.stride(), x.requires_grad) for x in (earlier, view))
        return earlier if old == new else view

    def ordinary_mode(self) -> contextlib.AbstractContextManager[Any]:
        if not self._torch.is_inference_mode_enabled():
            return super().ordinary_mode()
        mode: contextlib.AbstractContextManager[Any] = self._torch.inference_mode(False)
        return mode

    def view(self, block: Any, dtype: str, shape: Sequence[int], strides: Sequence[int]) -> Any:
        element = getattr(self._torch, LONG_NAMES[dtype])
        if 0 in shape:
            return self._torch.empty(shape, dtype=element, device=self._device)
        # Through DLPack it gets a storage of its own, which starts where it does.
        return self._torch.from_dlpack(block).view(element).as_strided(shape, strides)

    def wait(self, result: Any = None) -> None:
        if self._device.type == "cuda":
            # Python can stop this loop if a kernel hangs, and could not stop the call below.
            stream = self._torch.cuda.current_stream(self._device)
            while not stream.query():
                pass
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
            raise Unavailable("JAX has f64 only with JAX_ENABLE_X64=1")
        return self._jax.device_put(super().view(block, dtype, shape, strides), self._device)

    def updated_in_place(self, earlier: Any, view: Any) -> Any:
        return view

    def wait(self, result: Any = None) -> None:
        self._jax.block_until_ready(result)


LIBRARIES = {"torch": TorchArrays, "numpy": Arrays, "jax": JaxArrays}


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_jax(value: Any) -> bool:
    return "jax" in sys.modules and isinstance(value, sys.modules["jax"].Array)


def is_array(value: Any) -> bool:
    return hasattr(value, "__dlpack__") or hasattr(value, "__array__")


def is_plain(array: Any) -> bool:
    """Not a subclass or a proxy, which could put its work off until it is read."""
    if is_torch(array):
        return type(array) is sys.modules["torch"].Tensor
    return is_jax(array) or ("numpy" in sys.modules and type(array) is sys.modules["numpy"].ndarray)


def pack(array: Any) -> Packed:
    if is_torch(array):
        tensor = array.detach().to("cpu").resolve_neg()
        memory = memoryview(bytearray(tensor.numel() * tensor.element_size()))
        if memory:
            # PyTorch cannot copy every type of one byte.
            bits = tensor.view(sys.modules["torch"].uint8) if tensor.element_size() == 1 else tensor
            _torch_bytes(memory).view(bits.dtype).view(tensor.shape).copy_(bits)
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
