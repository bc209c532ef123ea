"""compare and run, which work in this process on the caller's own memory."""

from __future__ import annotations

import importlib
import math
import socket
import sys
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from attncheck import _runner
from attncheck._arrays import (
    FOREIGN_TO_NUMPY,
    SHORT_NAMES,
    Arrays,
    JaxArrays,
    TorchArrays,
    is_array,
    is_jax,
    is_torch,
    to_numpy,
)
from attncheck._gate import Selection
from attncheck._mods import Functions, take_functions, trace
from attncheck._options import CompareOptions, Impl, Params, RunOptions, to_words
from attncheck._program import environment, find_program
from attncheck._report import Report, make_report
from attncheck._venue import LARGE_INPUTS, Venue

if TYPE_CHECKING:
    from typing_extensions import Unpack

Result = TypeVar("Result")
DLPACK_CPU = 1


def compare(
    variant: str,
    inputs: Mapping[str, Any],
    outputs: Any = None,
    params: Params | None = None,
    *,
    impl: Impl | Iterable[Impl] = (),
    **options: Unpack[CompareOptions],
) -> Report:
    """Judges `outputs` (a dict, or just `out`) and any `impl` against the reference.

    The keywords are the options of `attncheck compare`. Bad input raises ValueError.
    """
    named = {"out": outputs} if is_array(outputs) else outputs
    arrays = [x for group in (inputs, named) if isinstance(group, Mapping) for x in group.values()]
    venue = Venue(options.get("oracle"), arrays)
    words, given, mods = _request(inputs, options, CompareOptions.__annotations__, venue)
    results = None if named is None else _lend(named, venue, staying=named)
    # For arrays on the host, it depends on where the implementations run.
    chosen = venue.native if venue.gpu is not None or venue.native.has_device else None
    text, json_text = _in_background(
        variant, params, impl, words, mods, lambda job: job.compare(given, results, chosen)
    )
    return _runner.current.note(make_report(text, json_text))


def run(
    variant: str,
    inputs: Mapping[str, Any],
    params: Params | None = None,
    impl: Impl = "simd",
    **options: Unpack[RunOptions],
) -> dict[str, Any]:
    """Computes the outputs, as arrays like the first input. With impl="reference" they are f64.

    Bad input raises ValueError, and an implementation that fails raises RuntimeError.
    """
    words, given, mods = _request(inputs, options, RunOptions.__annotations__)
    outputs = _in_background(variant, params, impl, words, mods, lambda job: job.run(given))
    model = next(inputs[name] for name in ("q", "x", "k") if name in inputs)
    return {name: _array_like(model, *output) for name, output in outputs.items()}


def _request(
    inputs: Mapping[str, Any],
    options: Mapping[str, Any],
    known: Iterable[str],
    venue: Venue | None = None,
) -> tuple[dict[str, list[str]], dict[str, tuple[Any, str]], Functions]:
    """The options' words and the tensors, with those of score_mod and mask_mod, and these two."""
    options = dict(options)
    mods = take_functions(options)
    words = to_words(options, known)
    given = _lend_inputs(inputs, venue)
    traced = trace(mods)
    given |= _lend({f"captured.{name}": tensor for name, tensor in traced.captured.items()})
    return words | {"param": traced.assignments()}, given, mods


def _in_background(
    variant: str,
    params: Params | None,
    impl: Impl | Iterable[Impl],
    words: dict[str, list[str]],
    mods: Functions,
    work: Callable[[Any], Result],
) -> Result:
    """Leaves this thread free for Ctrl-C, and for calls to a function."""
    program = find_program()
    native = importlib.import_module("attncheck._native")
    selection = Selection(impl, mods)
    words["param"] += to_words({"param": params}, ["param"]).get("param", [])
    words |= {"variant": [variant], "impl": selection.names}
    ours, theirs = socket.socketpair()
    ours.setblocking(True)
    theirs.setblocking(True)
    caller = None if selection.function is None else theirs.fileno()

    def work_and_hang_up(job: Any) -> Result:
        with theirs:
            return work(job)

    with ours:
        job = native.Job(words, program, environment()["ATTNCHECK_PYTHON"], caller)
        pool = ThreadPoolExecutor(1)
        try:
            future = pool.submit(work_and_hang_up, job)
            selection.serve(ours)
            return future.result()
        finally:
            job.cancel()
            pool.shutdown(wait=False)


def _lend_inputs(inputs: Mapping[str, Any], venue: Venue | None) -> dict[str, tuple[Any, str]]:
    """A layer's weights may be there by their own names, or together as a function gets them."""
    if isinstance(inputs, Mapping) and isinstance(inputs.get("weights"), Mapping):
        inputs = {**inputs, **inputs["weights"], "weights": None}
    return _lend(inputs, venue)


def _lend(
    arrays: Mapping[str, Any], venue: Venue | None = None, staying: Container[str] = LARGE_INPUTS
) -> dict[str, tuple[Any, str]]:
    """Those that are `staying` are not moved if they are on the venue's device."""
    if not isinstance(arrays, Mapping):
        raise TypeError(f"expected a dict of arrays by name, found a {type(arrays).__name__}")
    loans = {}
    for name, array in arrays.items():
        if array is not None:
            in_place = venue.lend_in_place(array) if venue and name in staying else None
            loans[name] = in_place or _on_host(name, array)
    return loans


def _on_host(name: str, array: Any) -> tuple[Any, str]:
    """Something that DLPack can lend, and the type that its bits stand for, if another one."""
    if isinstance(array, float) and name.endswith("scale"):
        array = importlib.import_module("numpy").array(array)
    if not is_array(array):
        raise TypeError(f"'{name}' is a {type(array).__name__}, not an array")
    if is_torch(array):
        tensor = array.detach().to("cpu").resolve_neg()
        if tensor.is_floating_point() and tensor.element_size() == 1:
            kind = str(tensor.dtype).removeprefix("torch.")
            return tensor.view(sys.modules["torch"].uint8), SHORT_NAMES.get(kind, kind)
        return tensor, ""
    is_numpy = "numpy" in sys.modules and isinstance(array, sys.modules["numpy"].ndarray)
    lends = not is_numpy and not is_jax(array) and hasattr(array, "__dlpack_device__")
    if lends and array.__dlpack_device__()[0] == DLPACK_CPU:
        return array, ""
    host = to_numpy(array)
    # NumPy's DLPack does not know the types of ml_dtypes.
    kind = SHORT_NAMES.get(host.dtype.name, "")
    if kind in FOREIGN_TO_NUMPY or host.dtype.name == "float8_e8m0fnu":
        return host.view(f"u{host.itemsize}"), kind
    return host, ""


def _array_like(model: Any, dtype: str, shape: list[int], memory: memoryview) -> Any:
    if is_torch(model):
        arrays: Arrays = TorchArrays("cpu")
    else:
        arrays = JaxArrays("cpu") if is_jax(model) else Arrays("cpu")
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    array = arrays.view(arrays.upload(memory), dtype, shape, strides)
    if is_torch(model):
        return array.to(model.device)
    if is_jax(model):
        return sys.modules["jax"].device_put(array, next(iter(model.devices())))
    if hasattr(model, "__array_namespace__") and not isinstance(model, type(array)):
        return model.__array_namespace__().asarray(array)
    return array
