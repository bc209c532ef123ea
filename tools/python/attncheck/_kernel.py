"""The user's function: what its signature supports, and calling it on one case."""

import contextlib
import ctypes
import inspect
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from attncheck._arrays import Arrays, UnavailableType, is_array, pack
from attncheck._autograd import Detached, Tensors
from attncheck._channel import Header, Parcel

M_PERTURB = -6
# glibc fills new memory with the complement of the low byte: all ones, a NaN in every type.
PERTURB_WITH_NAN = 0x100


class Unsupported(Exception):
    """Raise it in a kernel to skip the case. Skips are counted and shown."""


class BadResult(Exception):
    """The function returned something that is no result."""


class Kernel:
    def __init__(self, function: Callable[..., Any], arrays: Arrays, poison: bool) -> None:
        self._function = function
        self._arrays = arrays
        self._mallopt = getattr(ctypes.CDLL(None), "mallopt", None) if poison else None
        self._parameters = _keyword_parameters(function)

    def declaration(self) -> Header:
        names = list(self._parameters)
        return {
            "arguments": names,
            "needs": [p.name for p in self._parameters.values() if p.default is p.empty],
            "outputs": names,
            "strided": self._arrays.strided,
            "autograd": self._arrays.with_gradients is not None,
        }

    def answer(self, request: Header, memory: memoryview) -> tuple[Header, list[memoryview]]:
        try:
            return self._call(request, memory)
        except (Unsupported, UnavailableType) as skip:
            return {"status": "unsupported", "message": str(skip) or "it does not say"}, []
        except (BadResult, Detached) as error:
            return {"status": "failed", "kind": "result", "message": str(error)}, []
        except (Exception, SystemExit) as error:
            kind, message = describe_exception(error)
            poisoned = not self._device_works()
            return {"status": "failed", "kind": kind, "message": message, "poisoned": poisoned}, []

    def _call(self, request: Header, memory: memoryview) -> tuple[Header, list[memoryview]]:
        block = self._arrays.upload(memory)
        tensors = {
            slot["name"]: self._arrays.view(
                block[slot["begin"] : slot["end"]], slot["dtype"], slot["shape"], slot["strides"]
            )
            for slot in request["inputs"] + request["outputs"]
        }
        self._arrays.wait(tensors)
        with self._new_memory_as_nan():
            start = time.perf_counter()
            outputs = self._outputs(request, tensors)
            self._arrays.wait(outputs)
            seconds = time.perf_counter() - start
        self._arrays.download(block, memory)

        parcel = Parcel(memory)
        for name, array in outputs.items():
            parcel.add(name, pack(array))
        for entry in parcel.entries:
            if entry["dtype"] not in ("f64", "f32", "f16", "bf16"):
                raise BadResult(f"'{entry['name']}' has dtype {entry['dtype']}")
        return {"status": "done", "seconds": seconds, "returned": parcel.entries}, parcel.parts

    def _outputs(self, request: Header, tensors: Tensors) -> Tensors:
        weights = [slot["name"] for slot in request["inputs"] if slot["weight"]]

        def forward(replaced: Tensors) -> Tensors:
            offered = dict.fromkeys([*request["absent"], "grad_out"]) | request["params"]
            offered |= tensors | replaced
            if weights:
                offered["weights"] = {name: offered[name] for name in weights}
            arguments = {name: offered[name] for name in self._parameters if name in offered}
            return _outputs_in(self._function(**arguments), in_place=arguments.get("out"))

        if "grad_out" not in tensors or "grad_out" in self._parameters:
            return forward({})
        if self._arrays.with_gradients is None:
            raise Unsupported("the case asks for gradients, and NumPy has no autograd")
        inputs = {name: tensors[name] for name in request["differentiated"]}
        weights_among = [name for name in weights if name in inputs]
        return self._arrays.with_gradients(forward, inputs, weights_among, tensors["grad_out"])

    @contextlib.contextmanager
    def _new_memory_as_nan(self) -> Iterator[None]:
        """So that an element left unwritten in torch.empty() is not right by luck."""
        if self._mallopt is None:
            yield
            return
        self._mallopt(M_PERTURB, PERTURB_WITH_NAN)
        try:
            yield
        finally:
            self._mallopt(M_PERTURB, 0)

    def _device_works(self) -> bool:
        try:
            self._arrays.wait()
        except RuntimeError:
            return False
        return True


def _keyword_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        # An nn.Module takes anything, and hands it to forward.
        signature = inspect.signature(getattr(function, "forward", function))
    except ValueError:
        raise ValueError(
            "Python cannot read its signature. Call it from a function whose arguments have "
            "attncheck's names, such as def kernel(q, k, v, causal)"
        ) from None
    parameters = signature.parameters.values()
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY and p.default is p.empty:
            raise ValueError(f"its argument '{p.name}' cannot be passed by keyword")
    return {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def _outputs_in(result: Any, in_place: Any) -> Tensors:
    result = in_place if result is None else result
    if is_array(result):
        return {"out": result}
    if not isinstance(result, Mapping):
        found = "None" if result is None else f"a {type(result).__name__}"
        raise BadResult(f'it returned {found}. Return out, or a dict such as {{"out": out}}')
    outputs = {str(name): value for name, value in result.items() if value is not None}
    for name, value in outputs.items():
        if not is_array(value):
            raise BadResult(f"'{name}' is a {type(value).__name__}, not an array")
    return outputs


def describe_exception(error: BaseException) -> tuple[str, str]:
    """Its kind, by which repeats are grouped, and its message with the user's line."""
    name = type(error).__name__
    message = f"{name}: {error}" if str(error) else name
    frames = traceback.extract_tb(error.__traceback__)
    outside = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    own = [frame for frame in outside if "site-packages" not in frame.filename] or outside
    own = [frame for frame in own if not frame.filename.startswith("<frozen")]
    if not own:
        return name, message
    place = f"{own[-1].filename}:{own[-1].lineno}"
    return f"{name} at line {own[-1].lineno}", f"{message}\nat {place}: {own[-1].line}"
