"""Gradients of a user's function, by its own library's autograd."""

import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

Tensors = dict[str, Any]
# From the inputs that are differentiated to the function's outputs.
Forward = Callable[[Tensors], Tensors]

NEVER_CONSTANT = {"q", "k", "v", "x"}


class Detached(Exception):
    """Autograd finds no way from `out` back to the inputs."""


def with_torch_gradients(
    forward: Forward, inputs: Tensors, weights: Sequence[str], grad_out: Any, interleaved: bool
) -> Tensors:
    torch = sys.modules["torch"]
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    # load_state_dict(assign=True) keeps a Parameter as it is.
    leaves |= {name: torch.nn.Parameter(inputs[name]) for name in weights}
    copies: list[tuple[str, Any]] = []
    watch = _watch_copies(torch, leaves, copies) if weights else contextlib.nullcontext()
    with torch.enable_grad(), watch:
        outputs = forward(leaves)
    if not _fits(outputs, grad_out):
        return outputs
    # Loading weights into a module again would spoil those that autograd has saved.
    if interleaved and not copies:
        # As the next layer or micro-batch does. It must leave what was saved for backward alone.
        others = {name: (inputs[name] / 2).requires_grad_() for name in inputs.keys() - {*weights}}
        with torch.enable_grad():
            forward(leaves | others)

    # What autograd never reaches is a constant of the kernel, but these have to be right as 0.
    gradients = {name: torch.zeros_like(inputs[name]) for name in NEVER_CONSTANT & inputs.keys()}
    if getattr(outputs["out"], "requires_grad", False):
        names, sources = zip(*leaves.items(), *copies, strict=True)
        found = _gradients_of(outputs["out"], sources, grad_out)
        for name, gradient in zip(names, found, strict=True):
            if gradient is not None:
                gradients[name] = gradients.get(name, 0) + gradient.to(inputs[name].dtype)
    elif all(tensor.numel() > 0 for tensor in inputs.values()):
        raise Detached(_why_detached(outputs["out"]))
    return outputs | _named(gradients)


def _why_detached(out: Any) -> str:
    if hasattr(out, "is_inference") and out.is_inference():
        return (
            "'out' was made under torch.inference_mode(), which records nothing for autograd. "
            "Take that away, or leave out --gradients"
        )
    return (
        "'out' has no grad_fn, as under torch.no_grad() or after a kernel that autograd does not "
        "know. Wrap the kernel in a torch.autograd.Function, or take grad_out and return the "
        "gradients"
    )


def _gradients_of(out: Any, sources: Sequence[Any], grad_out: Any) -> Sequence[Any]:
    """None for a source that `out` does not depend on."""
    if not _has_reentrant_checkpoint(out):
        torch = sys.modules["torch"]
        found: Sequence[Any] = torch.autograd.grad(out, sources, grad_out, allow_unused=True)
        return found
    # It works only under backward(), which also adds to the gradients of the user's parameters.
    for source in sources:
        source.grad = None
    out.backward(grad_out)
    return [source.grad for source in sources]


def _has_reentrant_checkpoint(out: Any) -> bool:
    waiting = [out.grad_fn]
    seen: set[Any] = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            if node.name() == "CheckpointFunctionBackward":
                return True
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return False


def with_jax_gradients(
    forward: Forward, inputs: Tensors, _weights: Sequence[str], grad_out: Any, _interleaved: bool
) -> Tensors:
    def out_and_all(primals: Tensors) -> tuple[Any, Tensors]:
        outputs = forward(primals)
        return outputs.get("out"), outputs

    _, pull_back, outputs = sys.modules["jax"].vjp(out_and_all, inputs, has_aux=True)
    gradients = pull_back(grad_out)[0] if _fits(outputs, grad_out) else {}
    return dict(outputs) | _named(gradients)


def _fits(outputs: Tensors, grad_out: Any) -> bool:
    """If not, the program says what is wrong with `out`, and more clearly than autograd."""
    out = outputs.get("out")
    return out is not None and out.shape == grad_out.shape and out.dtype == grad_out.dtype


def _named(gradients: Mapping[str, Any]) -> Tensors:
    return {f"grad.{name}": gradient for name, gradient in gradients.items()}


def _watch_copies(torch: Any, leaves: Tensors, copies: list[tuple[str, Any]]) -> Any:
    """load_state_dict copies a weight behind autograd's back, so the copy stands for it."""
    names = {id(leaf): name for name, leaf in leaves.items()}

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(
            self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            if (
                function is torch.Tensor.copy_
                and len(arguments) > 1
                and not torch.is_grad_enabled()
            ):
                target, source = arguments[:2]
                known = any(target is copy for _, copy in copies)
                if target.requires_grad and id(source) in names and not known:
                    copies.append((names[id(source)], target))
            return function(*arguments, **(keywords or {}))

    return Watch()
