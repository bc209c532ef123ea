"""From one of FlexAttention's functions to the text of an expression, through PyTorch's make_fx."""

import ast
import inspect
import keyword
import math
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from attncheck._aten import FILLS, form_of, known_names
from attncheck._kernel import describe_exception

POSITION = ("b", "h", "q_idx", "kv_idx")
RESERVED = (*POSITION, "score", "inf", "true", "false")
CASTS = {torch.float64: "f64", torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
# Longer terms get names, which keeps an expression readable and well inside the limit on depth.
LONGEST_TERM = 100
STEP_NAME = re.compile(r"\b_\d+\b")


class Untraceable(Exception):
    """The function does something that no expression states."""


@dataclass
class Term:
    """A number that depends on the arguments."""

    name: str
    dtype: torch.dtype


@dataclass
class Row:
    """A captured tensor that has been indexed along its first axes only."""

    tensor: torch.Tensor
    indices: list[str]


class _GatherByIndex(TorchFunctionMode):
    """Otherwise table[q_idx] would ask the index for its value, as it does a Python number."""

    def __torch_function__(
        self, func: Any, _types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is torch.Tensor.__getitem__:
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if indices and all(isinstance(index, torch.Tensor | int) for index in indices):
                return torch.ops.aten.index(args[0], [torch.as_tensor(i) for i in indices])
        # The graph would not show it.
        is_detach = func in (torch.detach, torch.Tensor.detach)
        if is_detach and args[0].requires_grad and args[0].dim() == 0:
            raise Untraceable("the operation aten.detach is not known")
        return func(*args, **(kwargs or {}))


def expression_of(name: str, function: Callable[..., Any], captured: dict[str, Any]) -> str:
    """Adds the tensors that it reads to `captured`."""
    variables = ("score", *POSITION) if name == "score_mod" else POSITION
    try:
        graph = _graph_of(function, variables)
    except Exception as error:
        raise ValueError(_complaint(name, variables, error)) from error
    try:
        with torch.no_grad():
            return _Writer(_names_in(function), captured).write(graph, variables)
    except Untraceable as error:
        raise ValueError(f"{name}: {error}") from None


def _graph_of(function: Callable[..., Any], variables: tuple[str, ...]) -> Any:
    def call(*arguments: torch.Tensor) -> Any:
        # Copies, which the function may change in place.
        copies = [x.clone() if x.requires_grad else x for x in arguments]
        with _GatherByIndex():
            return function(*copies)

    with torch.inference_mode(False), torch.enable_grad():
        score = [torch.zeros((), dtype=torch.float32, requires_grad=True)] * ("score" in variables)
        return make_fx(call)(*score, *(torch.zeros((), dtype=torch.int64) for _ in POSITION))


def _complaint(name: str, variables: tuple[str, ...], error: Exception) -> str:
    if isinstance(error, Untraceable):
        return f"{name}: {error}"
    if "_local_scalar_dense" in str(error):
        return (
            f"{name} asks for the value of an argument, as `if`, `and`, `or`, min(), max(), item() "
            "and the module math do. Use torch.where, & and |, and PyTorch's own functions"
        )
    return f"{name}({', '.join(variables)}) could not be traced: {describe_exception(error)[1]}"


def _names_in(function: Callable[..., Any], depth: int = 3) -> dict[int, str]:
    """What the user calls each tensor, also in the functions that and_masks and the like wrap."""
    if not inspect.isfunction(function) or depth == 0:
        return {}
    scope = inspect.getclosurevars(function)
    names: dict[int, str] = {}
    for name, value in {**scope.globals, **scope.nonlocals}.items():
        if isinstance(value, torch.Tensor):
            names[id(value)] = name
        for inner in value if isinstance(value, tuple) else (value,):
            names = _names_in(inner, depth - 1) | names
    return names


def _literal(value: Any) -> str:
    if isinstance(value, float) and math.isnan(value):
        raise Untraceable("it holds the constant NaN")
    return f"({value!r})"


def _arguments_of(node: Any, values: dict[Any, Any]) -> dict[str, Any]:
    given, keywords = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
    return {
        argument.name: given[i]
        if i < len(given)
        else keywords.get(argument.name, argument.default_value)
        for i, argument in enumerate(node.target._schema.arguments)
    }


class _Writer:
    def __init__(self, own_names: dict[int, str], captured: dict[str, Any]) -> None:
        self._own_names = own_names
        self._captured = captured
        self._steps: dict[str, str] = {}

    def write(self, module: Any, variables: tuple[str, ...]) -> str:
        values: dict[Any, Any] = {}
        unnamed = iter(variables)
        *nodes, output = module.graph.nodes
        for node in nodes:
            if node.op == "placeholder":
                values[node] = Term(next(unnamed), node.meta["val"].dtype)
            elif node.op == "get_attr":
                values[node] = getattr(module, node.target)
            else:
                values[node] = self._value_of(node, values)
        result = torch.fx.node.map_arg(output.args[0], values.__getitem__)
        if not isinstance(result, Term | Row | torch.Tensor | int | float):
            raise Untraceable(f"it returns a {type(result).__name__}, not one number")
        return _statements(self._steps, self._text_of(result, "its result"))

    def _step(self, text: str, dtype: torch.dtype) -> Term:
        name = f"_{len(self._steps)}"
        self._steps[name] = text
        return Term(name, dtype)

    def _value_of(self, node: Any, values: dict[Any, Any]) -> Any:
        if not hasattr(node.target, "_schema"):
            raise Untraceable(f"the operation {node.target.__name__} is not known")
        operation = node.target._schema.name.replace("::", ".")
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            raise Untraceable(f"the operation {operation} is random")
        name = operation.removeprefix("aten.").strip("_")
        name = name.removeprefix("i") if name in ("ilshift", "irshift") else name
        arguments = _arguments_of(node, values)
        if not any(isinstance(values[source], Term | Row) for source in node.all_input_nodes):
            if node.target._schema.is_mutable:
                arguments["self"] = arguments["self"].clone()
            return node.target(**arguments)
        if name in ("clone", "detach"):
            return arguments["self"]
        if name == "index":
            return self._indexed(arguments["self"], arguments["indices"])
        form = form_of(name, arguments, is_truth=False)
        if form is None and name not in (*FILLS, "to_copy"):
            raise Untraceable(
                f"the operation {operation} is not known. Known: {', '.join(known_names())}"
            )
        dtype = node.meta["val"].dtype
        if name in FILLS:
            fill = arguments.get("fill_value", FILLS[name])
            return torch.full(node.meta["val"].shape, fill, dtype=dtype)
        if not dtype.is_floating_point and dtype not in (torch.bool, torch.int32, torch.int64):
            raise Untraceable(f"{operation} gives {dtype}, which may wrap around. Use int64")
        if form is None:
            return self._converted(arguments["self"], dtype, operation)
        return self._computed(name, arguments, dtype, operation)

    def _computed(
        self, name: str, arguments: dict[str, Any], dtype: torch.dtype, operation: str
    ) -> Term:
        is_narrow = dtype in (torch.float16, torch.bfloat16)
        texts = []
        for value in arguments.values():
            is_operand = isinstance(value, Term | Row | torch.Tensor | int | float)
            text = self._text_of(value, operation) if is_operand else ""
            # PyTorch converts a tensor to the result's type first, and keeps a Python number.
            if is_narrow and getattr(value, "dtype", dtype) not in (dtype, torch.bool):
                text = self._step(f"{CASTS[dtype]}({text})", dtype).name
            texts.append(text)
        text = (form_of(name, arguments, is_truth=dtype == torch.bool) or "").format(*texts)
        return self._step(f"{CASTS[dtype]}({text})" if is_narrow else text, dtype)

    def _converted(self, value: Term | Row, dtype: torch.dtype, operation: str) -> Term:
        text = self._text_of(value, operation)
        if isinstance(value, Term) and value.dtype == dtype:
            return value
        if dtype == torch.bool:
            return self._step(f"{text} != 0", dtype)
        if dtype.is_floating_point and dtype not in CASTS:
            raise Untraceable(f"{operation} gives {dtype}, whose rounding is not known")
        return self._step(f"{CASTS.get(dtype, 'int')}({text})", dtype)

    def _indexed(self, source: Any, indices: list[Any]) -> Term | Row:
        if isinstance(source, Term) or any(index is None for index in indices):
            raise Untraceable("aten.index takes a captured tensor, and an integer for each axis")
        row = source if isinstance(source, Row) else Row(source, [])
        row = Row(row.tensor, row.indices + [self._text_of(i, "an index") for i in indices])
        if len(row.indices) < row.tensor.dim():
            return row
        return self._step(
            f"{self._name_of(row.tensor)}[{', '.join(row.indices)}]", row.tensor.dtype
        )

    def _text_of(self, value: Any, user: str) -> str:
        if isinstance(value, Term):
            return value.name
        if isinstance(value, Row) or (isinstance(value, torch.Tensor) and value.numel() != 1):
            raise Untraceable(
                f"{user} works on several elements of a captured tensor. Index it along every axis"
            )
        if isinstance(value, torch.Tensor):
            text = _literal(value.item())
            return f"f64{text}" if value.dtype == torch.float64 else text
        return _literal(value)

    def _name_of(self, tensor: torch.Tensor) -> str:
        for name, known in self._captured.items():
            if known is tensor:
                return name
        stem = self._own_names.get(id(tensor), "table").lstrip("_")
        if not (stem.isascii() and stem.isidentifier()) or keyword.iskeyword(stem):
            stem = "table"
        name, count = stem, 1
        while name in self._captured or name in RESERVED:
            count += 1
            name = f"{stem}{count}"
        self._captured[name] = tensor
        return name


def _statements(steps: dict[str, str], result: str) -> str:
    """Without the steps that nothing uses, and with those that are used once in their places."""
    uses = Counter(STEP_NAME.findall(result))
    for name, text in reversed(steps.items()):
        if uses[name]:
            uses.update(STEP_NAME.findall(text))
    spelled: dict[str, str] = {}
    statements: list[str] = []

    def in_full(text: str) -> str:
        return ast.unparse(ast.parse(STEP_NAME.sub(lambda step: spelled[step[0]], text)))

    for name, text in steps.items():
        if not uses[name]:
            continue
        text = in_full(text)
        if name == result or (uses[name] == 1 and len(text) <= LONGEST_TERM):
            spelled[name] = f"({text})"
        else:
            spelled[name] = f"_t{len(statements)}"
            statements.append(f"{spelled[name]} = {text}")
    return "; ".join([*statements, in_full(result)])
