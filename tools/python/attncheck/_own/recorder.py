"""Writes a tape while the user's function runs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from attncheck._own import limits
from attncheck._own.evaluation import Evaluation
from attncheck._own.operations import REWRITES, Kind, Unknown, factor_positions, kind_of, name_of
from attncheck._own.tape import Buffer, Step, Tape, View, map_leaves, tensors_in

Tensors = dict[str, torch.Tensor]

_MOVES = (Kind.EXACT, Kind.UNSET, Kind.CAST)
_ESCAPES = ("numpy", "tolist", "__array__", "__dlpack__")


def record(
    function: Callable[[], Tensors], inputs: Tensors, storage: torch.dtype, limited: bool = True
) -> Tape:
    """`function` reads `inputs`, and may write to them. If `limited`, it may raise TooLarge."""
    recorder = _Recorder(limited)
    tape = recorder.tape
    for name, tensor in inputs.items():
        view = tape.inputs[name] = recorder.view_of(tensor)
        is_narrow = tensor.is_floating_point() and tensor.element_size() <= storage.itemsize
        tape.buffers[view.buffer].narrow = is_narrow
    with _without_fused_attention(), _NoEscape(recorder), recorder:
        outputs = function()
    tape.outputs = {name: recorder.view_of(tensor) for name, tensor in outputs.items()}
    return tape


@contextlib.contextmanager
def _without_fused_attention() -> Iterator[None]:
    """So that attention shows as its products and its softmax."""
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)


class _NoEscape(TorchFunctionMode):
    """What another library computes would come back as a constant, without its rounding."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in _ESCAPES and args[0].is_floating_point() and args[0].numel() > 1:
            view = self._recorder.view_of(args[0])
            if self._recorder.tape.buffers[view.buffer].narrow:
                raise Unknown(
                    f"Tensor.{name} takes values outside PyTorch, where their rounding is not known"
                )
        return function(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Skipping it means importing it, which takes seconds."""
        return False

    def __init__(self, limited: bool) -> None:
        super().__init__()
        self._limited = limited
        self._device = torch.device("cpu")
        self.tape = Tape()
        # A weak reference keeps a freed storage's address from being given to another.
        self._numbers: dict[StorageWeakRef, int] = {}
        self._so_far = Evaluation(self.tape)

    def __torch_dispatch__(
        self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(operation)
        rewritten = self._rewrite(operation, name, args, kwargs)
        if rewritten is not NotImplemented:
            return rewritten
        if operation.is_view or torch.Tag.inplace_view in operation.tags or name == "_unsafe_view":
            return operation(*args, **kwargs)
        if name == "_local_scalar_dense" and args[0].is_floating_point():
            return self._wide_value(args[0])

        written = _written_by(operation, args, kwargs)
        for tensor in written:
            self._keep_contents(self.view_of(tensor))
        size, terms = _size_and_terms(name, args, kwargs)
        self._charge(size, terms, tensors_in(args))
        result = operation(*args, **kwargs)
        if tensors_in(result) or written:
            self._add_step(operation, args, kwargs, result, bool(written), terms)
        return result

    def view_of(self, tensor: torch.Tensor, is_new: bool = False) -> View:
        if tensor.is_complex() or tensor.layout != torch.strided or tensor.is_nested:
            raise Unknown("the rounding of complex, sparse and nested tensors is not known")
        storage = tensor.untyped_storage()
        key = StorageWeakRef(storage)
        if key not in self._numbers:
            self._numbers[key] = len(self.tape.buffers)
            size = storage.nbytes() // tensor.element_size()
            contents = None if is_new else tensor.detach().as_strided((size,), (1,), 0)
            self.tape.buffers.append(Buffer(tensor.dtype, size, tensor.device, contents))
        number = self._numbers[key]
        if self.tape.buffers[number].dtype != tensor.dtype:
            raise Unknown(
                f"aten.view.dtype reads the bits of {self.tape.buffers[number].dtype} as "
                f"{tensor.dtype}, which has no meaning in a wider type"
            )
        return View(number, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    def _rewrite(self, operation: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in REWRITES:
            with self:
                return REWRITES[name](*args)
        # Only in this mode do operations such as einsum arrive whole.
        if torch.is_inference_mode_enabled():
            with self:
                return operation.decompose(*args, **kwargs)
        return NotImplemented

    def _wide_value(self, tensor: torch.Tensor) -> Any:
        """What `.item()` gives the function, so that its own type rounds nothing there."""
        view = self.view_of(tensor)
        if not self.tape.buffers[view.buffer].computed:
            return tensor.item()
        self._so_far.catch_up()
        return self._so_far.read(view).item()

    def _keep_contents(self, view: View) -> None:
        buffer = self.tape.buffers[view.buffer]
        if buffer.contents is not None and not buffer.written:
            buffer.contents = buffer.contents.clone()
        buffer.written = True

    def _charge(self, size: int, terms: int, tensors: list[torch.Tensor]) -> None:
        passes = limits.PASSES_PER_ROUNDING + terms / limits.PRODUCTS_PER_PASS
        self.tape.work += limits.WORK_PER_STEP + size * passes
        # Beside a GPU's tensors, some indices and scalars stay on the CPU.
        self._device = next((t.device for t in tensors if not t.is_cpu), self._device)
        if self._limited:
            needed = size * limits.PASSES_PER_ROUNDING * torch.float64.itemsize
            limits.require_memory(needed, self._device)
            limits.require_time(self.tape.work, self._device)

    def _add_step(
        self, operation: Any, args: Any, kwargs: Any, result: Any, in_place: bool, terms: int
    ) -> None:
        if any(tensor.is_complex() for tensor in tensors_in(result)):
            raise Unknown(f"the rounding of {operation}, which is complex, is not known")
        reads: list[View] = []

        def to_view(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            reads.append(self.view_of(value))
            return reads[-1]

        viewed_args, viewed_kwargs = map_leaves(to_view, [args, kwargs])
        tensors = result if isinstance(result, list | tuple) else [result]
        results = [
            self.view_of(tensor, is_new=True) if isinstance(tensor, torch.Tensor) else None
            for tensor in tensors
        ]
        sources = [self.tape.buffers[view.buffer] for view in reads]
        targets = [self.tape.buffers[view.buffer] for view in results if view]
        has_floats = any(buffer.dtype.is_floating_point for buffer in sources + targets)
        kind = kind_of(operation, args, kwargs, has_floats)
        if kind is Kind.CAST and _quantizes(sources, targets):
            kind = Kind.STEPWISE
        name = name_of(operation)
        # Such as zeros_like, which takes only a shape from its argument.
        if name.endswith("_like") or name.startswith("new_"):
            narrow = computed = False
        else:
            narrow = any(buffer.narrow for buffer in sources)
            computed = kind not in _MOVES or any(buffer.computed for buffer in sources)
        step = Step(
            operation=operation,
            name=name,
            kind=kind,
            args=viewed_args,
            kwargs=viewed_kwargs,
            reads=reads,
            results=results,
            in_place=in_place,
            narrow=narrow,
            computed_reads=[buffer.computed for buffer in sources],
            terms=terms,
        )
        self.tape.steps.append(step)
        for buffer in targets:
            buffer.narrow |= narrow and buffer.dtype.is_floating_point
            buffer.computed |= computed


def _quantizes(sources: list[Buffer], targets: list[Buffer]) -> bool:
    """A cast to 8 bits is part of the definition, and so is carried out."""
    dtype = targets[0].dtype
    is_small_float = dtype.is_floating_point and dtype.itemsize == 1
    return is_small_float and any(buffer.dtype != dtype for buffer in sources)


def _written_by(operation: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    written = []
    for position, argument in enumerate(operation._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            written += tensors_in(value)
    return written


def _size_and_terms(name: str, args: Any, kwargs: Any) -> tuple[int, int]:
    """Before it runs: about how many elements an operation passes over, and a product's depth."""
    if name in ("mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv"):
        left, right = (args[position] for position in factor_positions(name))
        return prod(left.shape[:-1]) * (right.shape[-1] if right.ndim > 1 else 1), left.shape[-1]
    if name == "convolution":
        x, weight = args[:2]
        return x.numel() // max(x.shape[1], 1) * weight.shape[0], prod(weight.shape[1:])
    if name in ("index", "index_select"):
        return _gathered_size(name, args), 0
    if args and isinstance(args[0], list) and all(isinstance(size, int) for size in args[0]):
        return prod(args[0]), 0
    shapes = [tensor.shape for tensor in tensors_in([args, kwargs])]
    if name in ("add", "sub", "mul", "div", "where", "masked_fill"):
        return prod(torch.broadcast_shapes(*shapes)), 0
    return max(map(prod, shapes), default=1), 0


def _gathered_size(name: str, args: Any) -> int:
    """A few rows of a big cache cost little."""
    table = args[0]
    indices = dict(enumerate(args[1])) if name == "index" else {args[1]: args[2]}
    indices = {axis: index for axis, index in indices.items() if index is not None}
    if table.ndim == 0 or any(index.dtype == torch.bool for index in indices.values()):
        return int(table.numel())
    picked = prod(torch.broadcast_shapes(*(index.shape for index in indices.values())))
    return int(table.numel() // max(prod(table.shape[axis] for axis in indices), 1) * picked)
