"""A KernelBench problem's file, run with other sizes, types or devices than it names."""

from __future__ import annotations

import ast
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from attncheck._kernel import describe_exception

_REQUIRED = ("Model", "get_inputs", "get_init_inputs")


@dataclass
class Setup:
    """Plain data, since the solution's process gets it too."""

    problem: str
    sizes: dict[str, int]  # that replace the problem's
    dtype: str | None
    device: str
    weights_seed: int


class Problem:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        path = Path(setup.problem)
        torch.manual_seed(setup.weights_seed)
        try:
            with _OnDevice(setup.device):
                self.names = run_module(path, "kernelbench_problem", setup.sizes, {})
        except (Exception, SystemExit) as error:
            raise ValueError(f"{path.name} did not load: {describe_exception(error)[1]}") from None
        if missing := [name for name in _REQUIRED if not callable(self.names.get(name))]:
            raise ValueError(
                f"{path.name} has no {' or '.join(missing)}. A KernelBench problem comes first, "
                "and then its solution"
            )
        self.model_class = self.names["Model"]
        self.sizes = {name: value for name, value in self.names.items() if type(value) is int}
        for name in setup.sizes.keys() - self.sizes.keys():
            raise ValueError(
                f"--dim: {path.name} has no size '{name}'. It has: {', '.join(self.sizes)}"
            )

    def build(self, model_class: Any) -> Any:
        """As in KernelBench, two models get the same weights by drawing them from one seed."""
        torch.manual_seed(self.setup.weights_seed)
        arguments = self._call("get_init_inputs")
        torch.manual_seed(self.setup.weights_seed)
        with torch.no_grad():
            model = model_class(*arguments).to(self.setup.device)
            return model.to(getattr(torch, self.setup.dtype)) if self.setup.dtype else model

    def draw_inputs(self) -> list[Any]:
        return self._call("get_inputs")

    def _call(self, name: str) -> list[Any]:
        with _OnDevice(self.setup.device):
            values = self.names[name]()
        if not isinstance(values, list | tuple):
            raise ValueError(f"{name}() returned a {type(values).__name__}, and not a list")
        return [self._converted(value) for value in values]

    def _converted(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if self.setup.dtype and value.is_floating_point():
            value = value.to(getattr(torch, self.setup.dtype))
        return value.to(self.setup.device)


class _OnDevice(TorchFunctionMode):
    """Some problems make their inputs on a GPU by name."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0].to(self._device)
        if kwargs and kwargs.get("device") is not None:
            kwargs = kwargs | {"device": self._device}
        return function(*args, **(kwargs or {}))


def run_module(
    path: Path, name: str, sizes: dict[str, int], inherited: dict[str, Any]
) -> dict[str, Any]:
    """Each assignment to one of `sizes` is overruled at once, so derived sizes follow."""
    tree = ast.parse(path.read_bytes(), str(path))
    statements: list[ast.stmt] = []
    for statement in tree.body:
        statements.append(statement)
        for size in sorted(_assigned_by(statement) & sizes.keys()):
            statements += ast.parse(f"{size} = {sizes[size]}").body
    tree.body = statements
    # Triton reads a kernel's source by way of its module's file.
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(inherited, __file__=str(path))
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(tree, path, "exec", dont_inherit=True), vars(module))
    return vars(module)


def _assigned_by(statement: ast.stmt) -> set[str]:
    if not isinstance(statement, ast.Assign | ast.AnnAssign):
        return set()
    names = (node for node in ast.walk(statement) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, ast.Store)}
