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
    forward: Forward, inputs: Tensors, weights: Sequence[str], grad_out: Any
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

    # What autograd never reaches is a constant of the kernel, but these have to be right as 0.
    gradients = {name: torch.zeros_like(inputs[name]) for name in NEVER_CONSTANT & inputs.keys()}
    if getattr(outputs["out"], "requires_grad", False):
        names, sources = zip(*leaves.items(), *copies, strict=True)
        found = torch.autograd.grad(outputs["out"], sources, grad_out, allow_unused=True)
        for name, gradient in zip(names, found, strict=True):
            if gradient is not None:
                gradients[name] = gradients.get(name, 0) + gradient.to(inputs[name].dtype)
    elif all(tensor.numel() > 0 for tensor in inputs.values()):
        raise Detached(
            "'out' has no grad_fn. Wrap the kernel in a torch.autograd.Function, or take "
            "grad_out and return the gradients"
        )
    return outputs | _named(gradients)


def with_jax_gradients(
    forward: Forward, inputs: Tensors, _weights: Sequence[str], grad_out: Any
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
