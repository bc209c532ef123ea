"""The user's function as the definition of an operation."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from attncheck._autograd import with_torch_gradients
from attncheck._kernel import BadResult, describe_exception
from attncheck._own import limits
from attncheck._own.ensemble import Expectation
from attncheck._own.operations import Unknown
from attncheck._own.probes import Inputs, floating
from attncheck._own.recorder import record
from attncheck._own.results import named_outputs
from attncheck._own.tape import Tape

Tensors = dict[str, torch.Tensor]


class Raised(ValueError):
    """The function raised. On a probe, that is how it states its domain."""


@dataclass
class Backward:
    names: list[str]  # of the inputs that are differentiated
    grad_out: torch.Tensor  # of the first output


@dataclass
class Definition:
    function: Callable[[Inputs], Any]
    # Where a benchmark states them. Else the function's result gives the names and the types.
    output_types: dict[str, torch.dtype] = field(default_factory=dict)
    # An input that the function writes to is an output too. A benchmark looks only at results.
    judges_writes: bool = True
    # A kernel's output may have the storage type, or f32, where the function's has another.
    loose_types: bool = True

    def expect(self, inputs: Inputs, backward: Backward | None = None) -> Expectation:
        storage = storage_type(inputs)
        given = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        device = next(iter(given.values())).device if given else torch.device("cpu")
        held = limits.BYTES_PER_INPUT_ELEMENT * sum(tensor.numel() for tensor in given.values())
        limits.require_memory(held, device)
        tensors = {name: tensor.detach().clone() for name, tensor in given.items()}
        try:
            tape = record(lambda: self._call(inputs | tensors, backward), tensors, storage)
        except limits.TooLarge:
            raise
        except (Unknown, BadResult) as error:
            raise ValueError(f"the reference cannot be used: {_with_place(error)}") from None
        except Exception as error:
            raise Raised(f"the reference raised {describe_exception(error)[1]}") from None
        if backward is None and self.judges_writes:
            tape.outputs = tape.outputs | {
                name: tape.inputs[name] for name in written_inputs(tape) if name not in tape.outputs
            }
        _require_outputs(tape)
        limits.require_memory(held + limits.bytes_to_run(tape), device)
        return Expectation(tape, storage)

    def _call(self, inputs: Inputs, backward: Backward | None) -> Tensors:
        if backward is None:
            with torch.no_grad():
                return self._outputs(inputs)
        return gradients_of(lambda leaves: self._outputs(inputs | leaves), inputs, backward)

    def _outputs(self, inputs: Inputs) -> Tensors:
        names = list(self.output_types) or None
        outputs = named_outputs(self.function(inputs), names)
        for name in names or ():
            if name not in outputs:
                raise BadResult(f"its result has no '{name}'")
        return {name: outputs[name] for name in names or outputs}


def gradients_of(
    forward: Callable[[Tensors], Tensors],
    inputs: Inputs,
    backward: Backward,
    interleaved: bool = False,
) -> Tensors:
    """Of the first output, by autograd. An input that it does not reach is left out."""

    def first_output(leaves: Tensors) -> Tensors:
        return {"out": next(iter(forward(leaves).values())).to(backward.grad_out.dtype)}

    differentiated = {name: inputs[name] for name in backward.names}
    found = with_torch_gradients(first_output, differentiated, [], backward.grad_out, interleaved)
    return {f"grad.{n}": found[f"grad.{n}"] for n in backward.names if f"grad.{n}" in found}


def storage_type(inputs: Inputs) -> torch.dtype:
    """The narrowest type of 16 bits or more. Beside it, gates and states often have f32."""
    tensors = [tensor for tensor in floating(inputs).values() if tensor.ndim > 0]
    dtypes = [tensor.dtype for tensor in tensors or floating(inputs).values()]
    sizes = {dtype.itemsize for dtype in dtypes}
    if 1 in sizes and 2 not in sizes:
        return torch.bfloat16
    wide_enough = [dtype for dtype in dtypes if dtype.itemsize > 1]
    return min(wide_enough, key=lambda dtype: dtype.itemsize, default=torch.float32)


def written_inputs(tape: Tape) -> list[str]:
    return [name for name, view in tape.inputs.items() if tape.buffers[view.buffer].written]


def _with_place(error: Exception) -> str:
    return describe_exception(error)[1].removeprefix(f"{type(error).__name__}: ")


def _require_outputs(tape: Tape) -> None:
    if not tape.outputs:
        raise ValueError("the reference gives no tensor")
    for name, view in tape.outputs.items():
        if tape.is_float(view) and tape.dtype_of(view).itemsize == 1:
            raise ValueError(
                f"the reference's '{name}' has 8 bits, and such outputs are not judged"
            )
