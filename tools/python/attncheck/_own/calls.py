"""Calling a kernel, and watching what it does to memory. It runs wherever the kernel does."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch

from attncheck._arrays import is_plain
from attncheck._autograd import Detached
from attncheck._garbage import Garbage
from attncheck._gpu_faults import GpuFaults
from attncheck._kernel import BadResult, LateWork, Unsupported, describe_exception
from attncheck._overseer import Overseer, TimedOut, interval_for, stop_after
from attncheck._own.absent import what_is_absent
from attncheck._own.definition import Backward, gradients_of
from attncheck._own.placement import Placed, dense_strides, same_bits, untidy_strides
from attncheck._own.probes import Inputs
from attncheck._own.results import named_outputs
from attncheck._stragglers import Stragglers

Tensors = dict[str, torch.Tensor]


@dataclass
class Entry:
    """A kernel, as a function of its inputs and of the memory for the outputs that it `writes`."""

    function: Callable[[Inputs, Tensors], Any]
    writes: Collection[str] = ()
    takes_grad_out: bool = False


@dataclass
class Request:
    inputs: Inputs
    outputs: dict[str, tuple[tuple[int, ...], torch.dtype]]  # their shapes and types
    may_write: list[str]  # inputs that the reference writes to
    may_alias: bool  # the reference's own outputs share memory with its inputs, or each other
    # "same" is the memory of the last "fresh" call, and is skipped if the shapes differ.
    memory: Literal["fresh", "same", "strided"] = "fresh"
    turn: int = 0
    backward: Backward | None = None


@dataclass
class Reply:
    # "absent" is for a kernel that needs what this machine lacks, and "lost" for a crash, a hang
    # or a broken CUDA context.
    status: Literal["done", "failed", "raised", "lost", "skipped", "absent", "no such memory"]
    outputs: Tensors = field(default_factory=dict)
    kind: str = ""
    message: str = ""
    complaints: dict[str, str] = field(default_factory=dict)  # by the property that is broken


class Kernel(Protocol):
    def call(self, request: Request, seconds: float) -> Reply: ...


def hang(seconds: float) -> Reply:
    return Reply("lost", kind="hang", message=f"it gave no answer in {seconds:g} s")


def by_keywords(function: Callable[..., Any]) -> Entry:
    """It gets the inputs that it names, and all of them if it has **kwargs."""
    parameters = signature_of(function).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())

    def call(inputs: Inputs, outputs: Tensors) -> Any:
        named = {name: value for name, value in inputs.items() if takes_all or name in parameters}
        return function(**named, **outputs)

    return Entry(call, list(parameters), "grad_out" in parameters)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        # An nn.Module takes anything, and hands it to forward.
        return inspect.signature(getattr(function, "forward", function))
    except ValueError:
        raise ValueError(
            f"Python cannot read the signature of {function!r}. Call it from a function of your own"
        ) from None


class LocalKernel:
    def __init__(self, entry: Entry, untrusted: bool = False) -> None:
        self._entry = entry
        self._garbage = Garbage(in_numpy=False)
        self._stragglers = Stragglers() if untrusted else None
        self._gpu_faults = GpuFaults()
        self._is_broken = False
        self._kept: dict[str, Placed] = {}
        # What the last call returned, each with a copy.
        self._earlier: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, request: Request, seconds: float) -> Reply:
        try:
            with (
                Overseer() as overseer,
                overseer.over_call(stop_after(seconds), interval_for(seconds)),
            ):
                return self.answer(request)
        except TimedOut:
            return hang(seconds)

    def answer(self, request: Request) -> Reply:
        if self._is_broken:
            return Reply("skipped", message="an earlier call broke this process's CUDA context")
        reply = self._attempt(request)
        skipped = reply.status == "skipped"
        fault = self._gpu_faults.after_call("" if skipped else reply.message, skipped=skipped)
        if fault is None:
            return reply
        if fault.kind == "unavailable":
            return Reply("absent", message=fault.message)
        self._is_broken = fault.kind == "broken context"
        status: Literal["lost", "raised"] = "lost" if self._is_broken else "raised"
        return Reply(status, kind=fault.kind, message=fault.message)

    def _attempt(self, request: Request) -> Reply:
        places = self._place_inputs(request)
        if places is None:
            return Reply("no such memory")
        try:
            return self._call_at(places, request)
        except Unsupported as skip:
            return Reply("skipped", message=str(skip) or "it does not say why")
        except (BadResult, Detached) as error:
            return Reply("failed", kind="result", message=str(error))
        except LateWork as error:
            return Reply("failed", kind="late work", message=str(error))
        except (Exception, SystemExit) as error:
            kind, message = describe_exception(error)
            if absent := what_is_absent(error):
                return Reply("absent", message=f"{absent}: {message}")
            return Reply("raised", kind=kind, message=message)

    def _place_inputs(self, request: Request) -> dict[str, Placed] | None:
        tensors = {n: v for n, v in request.inputs.items() if isinstance(v, torch.Tensor)}
        if request.memory == "strided":
            return {
                name: Placed.holding(tensor, untidy_strides(tensor, request.turn + position))
                for position, (name, tensor) in enumerate(tensors.items())
            }
        if request.memory == "fresh":
            places = {name: Placed.holding(tensor) for name, tensor in tensors.items()}
            if request.backward is None:
                self._kept = places
            return places
        if tensors.keys() != self._kept.keys():
            return None
        if not all(self._kept[name].fits(tensor) for name, tensor in tensors.items()):
            return None
        if request.may_alias:
            self._earlier = {}
        for name, tensor in tensors.items():
            self._kept[name].refill(tensor)
        return self._kept

    def _call_at(self, places: dict[str, Placed], request: Request) -> Reply:
        inputs = request.inputs | {name: place.tensor for name, place in places.items()}
        device = next(iter(places.values())).tensor.device if places else torch.device("cpu")
        destinations = {
            name: Placed(shape, dense_strides(shape), dtype, device)
            for name, (shape, dtype) in request.outputs.items()
            if name in self._entry.writes and name not in inputs
        }
        if self._stragglers:
            self._stragglers.before_call()
        # Triton and extensions launch on the current device, wherever their tensors are.
        current = torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()
        with current, self._garbage.in_new_memory():
            written = {name: place.tensor for name, place in destinations.items()}
            outputs = self._outputs(inputs, written, request)
            copies = self._read_when_finished(outputs, device)

        complaints = _complaints(places, destinations, outputs, request)
        for name, (tensor, copy) in self._earlier.items():
            if not same_bits(tensor, copy):
                complaints["reuse"] = (
                    f"it overwrote the '{name}' that an earlier call returned. Return new memory, "
                    "or take the output as an argument and write to that"
                )
        self._earlier = {
            name: (tensor, copies[name])
            for name, tensor in outputs.items()
            if not any(place.holds(tensor) for place in places.values())
        }
        return Reply(
            "done", {name: copy.cpu() for name, copy in copies.items()}, "", "", complaints
        )

    def _outputs(self, inputs: Inputs, written: Tensors, request: Request) -> Tensors:
        function, backward = self._entry.function, request.backward
        names = [name for name in request.outputs if name not in request.may_write]
        if self._entry.takes_grad_out and "grad_out" not in inputs:
            inputs = inputs | {"grad_out": backward and backward.grad_out.clone()}
            if backward is not None:
                return named_outputs(function(inputs, written))

        def forward(leaves: Tensors) -> Tensors:
            result = function(inputs | leaves, written)
            if len(written) == len(names):
                return written
            if isinstance(result, dict) or len(named_outputs(result)) == len(names):
                return named_outputs(result, names) | written
            return named_outputs(result, [name for name in names if name not in written]) | written

        if backward is not None:
            # Another forward pass would write to the memory that is given for this one's outputs.
            interleaved = request.turn % 2 == 1 and not written
            return gradients_of(forward, inputs, backward, interleaved)
        with torch.no_grad():
            updated = {name: inputs[name] for name in request.outputs if name in request.may_write}
            return forward({}) | updated

    def _read_when_finished(self, outputs: Tensors, device: torch.device) -> Tensors:
        if self._stragglers is None:
            _synchronize(device)
            return _copies_of(outputs)
        for name, tensor in outputs.items():
            if not is_plain(tensor):
                raise BadResult(
                    f"'{name}' is a {type(tensor).__name__}, which may put its work off until it "
                    "is read. Under --untrusted, return a plain tensor"
                )
        # A copy on a GPU waits for the current stream alone.
        at_return = _copies_of(outputs)
        self._stragglers.wait()
        _synchronize(device)
        for name, tensor in outputs.items():
            if not same_bits(tensor, at_return[name]):
                raise LateWork(
                    f"'{name}' changed after it had returned: it leaves work on another thread, "
                    "or on a stream that the current one does not wait for"
                )
        return at_return


def _copies_of(outputs: Tensors) -> Tensors:
    return {
        name: tensor.detach().as_subclass(torch.Tensor).clone(memory_format=torch.contiguous_format)
        for name, tensor in outputs.items()
    }


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize(device)


def _complaints(
    inputs: dict[str, Placed], destinations: dict[str, Placed], outputs: Tensors, request: Request
) -> dict[str, str]:
    complaints = {}
    for name, place in inputs.items():
        if name not in request.may_write and not place.is_unchanged():
            complaints["inputs-unchanged"] = f"it changed its input '{name}'"
    for name, place in (inputs | destinations).items():
        if not place.guards_are_intact():
            complaints["outputs-written"] = f"it wrote beside '{name}'"
    if request.backward is not None:
        return complaints
    for name, tensor in outputs.items():
        if name in request.may_write or request.may_alias:
            continue
        for other, place in inputs.items():
            if place.holds(tensor):
                complaints["outputs-written"] = f"'{name}' is the memory of the input '{other}'"
    addresses = [tensor.data_ptr() for tensor in outputs.values() if tensor.numel() > 0]
    if len(set(addresses)) < len(addresses) and not request.may_alias:
        complaints["outputs-written"] = "two of its outputs are the same memory"
    return complaints
