"""The user's function: what its signature supports, and calling it on one case."""

import contextlib
import inspect
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from attncheck._arrays import Arrays, Unavailable, is_array, is_plain, pack
from attncheck._autograd import Detached, Tensors
from attncheck._channel import Header, Parcel
from attncheck._garbage import Garbage
from attncheck._gpu_faults import GpuFaults
from attncheck._memory import CallMemory
from attncheck._mods import NAMES as MODS
from attncheck._stragglers import Stragglers


class Unsupported(Exception):
    """Raise it in a kernel to skip the case. Skips are counted and shown."""


class BadResult(Exception):
    """The function returned something that is no result."""


class LateWork(Exception):
    """The function returned before its work was done."""


class Kernel:
    def __init__(self, function: Callable[..., Any], arrays: Arrays, setup: Header) -> None:
        self._function = function
        self._arrays = arrays
        self._memory = CallMemory(arrays)
        self._garbage = Garbage(in_numpy=setup["arrays"] == "numpy") if setup["poison"] else None
        self._stragglers = Stragglers() if setup.get("untrusted") else None
        self._gpu_faults = GpuFaults()
        self._parameters = _keyword_parameters(function)

    def declaration(self) -> Header:
        names = list(self._parameters)
        return {
            "arguments": names,
            "needs": [p.name for p in self._parameters.values() if p.default is p.empty],
            "outputs": names,
            "strided": self._arrays.strided,
            "spreads": True,
            "autograd": self._arrays.with_gradients is not None,
        }

    def answer(self, request: Header, memory: memoryview) -> tuple[Header, list[memoryview]]:
        reply, payload = self._attempt(request, memory)
        exception = reply["message"] if reply["status"] == "failed" else ""
        skipped = reply["status"] in ("unavailable", "unsupported")
        fault = self._gpu_faults.after_call(exception, skipped=skipped)
        if fault is None:
            return reply, payload
        if fault.kind == "unavailable":
            return {"status": "unavailable", "message": fault.message}, []
        poisoned = fault.kind == "broken context" or reply.get("poisoned", False)
        return {"status": "failed", **fault._asdict(), "poisoned": poisoned}, []

    def _attempt(self, request: Header, memory: memoryview) -> tuple[Header, list[memoryview]]:
        try:
            with self._arrays.ordinary_mode():
                tensors = self._memory.load(request, memory)
            return self._call(request, tensors)
        except Unavailable as lack:
            return {"status": "unavailable", "message": str(lack)}, []
        except Unsupported as skip:
            return {"status": "unsupported", "message": str(skip) or "it does not say"}, []
        except (BadResult, Detached) as error:
            return {"status": "failed", "kind": "result", "message": str(error)}, []
        except LateWork as error:
            return {"status": "failed", "kind": "late work", "message": str(error)}, []
        except (Exception, SystemExit) as error:
            kind, message = describe_exception(error)
            poisoned = not self._device_works()
            return {"status": "failed", "kind": kind, "message": message, "poisoned": poisoned}, []
        finally:
            self._memory.release()

    def _call(self, request: Header, tensors: Tensors) -> tuple[Header, list[memoryview]]:
        self._arrays.wait(tensors)
        before = self._memory.earlier_calls()
        if self._stragglers:
            self._stragglers.before_call()
        with self._garbage.in_new_memory() if self._garbage else contextlib.nullcontext():
            start = time.perf_counter()
            outputs = self._outputs(request, tensors)
            if self._stragglers:
                names = [slot["name"] for slot in request["outputs"]] + _updated_in_place(request)
                given = {name: tensors[name] for name in names}
                self._require_finished(given | outputs, self._stragglers)
            self._arrays.wait(outputs)
            seconds = time.perf_counter() - start

        with self._arrays.ordinary_mode():
            parcel = Parcel(self._memory.read())
        for name, array in outputs.items():
            parcel.add(name, pack(array))
        for entry in parcel.entries:
            # A pool may have 8 bits. The program checks its type against the case's.
            is_pool = entry["name"] in _updated_in_place(request)
            if entry["dtype"] not in ("f64", "f32", "f16", "bf16") and not is_pool:
                raise BadResult(f"'{entry['name']}' has dtype {entry['dtype']}")
        reply = {"status": "done", "seconds": seconds, "returned": parcel.entries}
        for (complaint, old), (_, new) in zip(before, self._memory.earlier_calls(), strict=True):
            if old != new:
                reply["stray"] = complaint
        self._memory.keep({name: outputs[name] for name in outputs if name not in tensors})
        return reply, parcel.parts

    def _require_finished(self, outputs: Tensors, stragglers: Stragglers) -> None:
        for name, array in outputs.items():
            if not is_plain(array):
                raise BadResult(
                    f"'{name}' is a {type(array).__name__}, which may put its work off until it "
                    "is read. Under --untrusted, return a plain tensor or array"
                )
        # A copy from a GPU waits for the current stream alone.
        at_return = {name: pack(array) for name, array in outputs.items()}
        stragglers.wait()
        self._arrays.wait(outputs)
        for name, array in outputs.items():
            if pack(array) != at_return[name]:
                raise LateWork(
                    f"'{name}' changed after it had returned: it leaves work on another thread, "
                    "or on a stream that the current one does not wait for"
                )

    def _outputs(self, request: Header, tensors: Tensors) -> Tensors:
        weights = [slot["name"] for slot in request["inputs"] if slot["weight"]]

        def forward(replaced: Tensors) -> Tensors:
            offered = dict.fromkeys([*request["absent"], "grad_out"]) | request["params"]
            offered |= tensors | replaced
            if weights:
                offered["weights"] = {name: offered[name] for name in weights}
            arguments = {name: offered[name] for name in self._parameters if name in offered}
            result = self._function(**arguments)
            if updated := _updated_in_place(request):
                return _new_contents_in(result, updated)
            return _outputs_in(result, in_place=arguments.get("out"))

        if "grad_out" not in tensors or "grad_out" in self._parameters:
            return forward({})
        if self._arrays.with_gradients is None:
            raise Unsupported("the case asks for gradients, and NumPy has no autograd")
        inputs = {name: tensors[name] for name in request["differentiated"]}
        weights_among = [name for name in weights if name in inputs]
        # Another forward pass would write to the memory that it is given for this one's outputs.
        interleaved = request.get("interleaved", False) and not request["outputs"]
        with self._arrays.ordinary_mode():
            return self._arrays.with_gradients(
                forward, inputs, weights_among, tensors["grad_out"], interleaved
            )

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
        if p.name in MODS and p.default is p.empty:
            raise ValueError(
                f"it needs '{p.name}', and only a call in Python can hand it a function. Pass the "
                f"kernel itself and {p.name}=FUNCTION, or give the argument a default"
            )
    by_keyword = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    return {p.name: p for p in by_keyword if p.name not in MODS}


def _updated_in_place(request: Header) -> list[str]:
    return [slot["name"] for slot in request["inputs"] if slot.get("in_place")]


def _new_contents_in(result: Any, names: list[str]) -> Tensors:
    """Those that a function returned. The program reads the others from their own memory."""
    if isinstance(result, (tuple, list)) and len(result) == len(names):
        result = dict(zip(names, result, strict=True))
    if result is not None and not isinstance(result, Mapping):
        raise BadResult(
            f"it returned a {type(result).__name__}. Write to {' and '.join(names)} and return "
            "None, or return their new contents as a tuple or a dict"
        )
    return _outputs_in(result or {}, in_place=None)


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
    package = Path(__file__).parent
    outside = [frame for frame in frames if not Path(frame.filename).is_relative_to(package)]
    own = [frame for frame in outside if "site-packages" not in frame.filename] or outside
    own = [frame for frame in own if not frame.filename.startswith("<frozen")]
    if not own:
        return name, message
    place = f"{own[-1].filename}:{own[-1].lineno}"
    return f"{name} at line {own[-1].lineno}", f"{message}\nat {place}: {own[-1].line}"
