"""Runs a tape in f64: exactly, or with the roundings of one member. See docs/own-variants.md."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from attncheck._own.deltas import Deltas
from attncheck._own.mixtures import Mixtures
from attncheck._own.operations import RANKINGS, Kind, Unknown, factor_positions
from attncheck._own.rounding import Format, Rounder, coarsest
from attncheck._own.tape import Step, Tape, View, is_outer_product, map_leaves

# By step and result.
Decisions = dict[tuple[int, int], torch.Tensor]

# A chunked kernel takes a decay from the difference of two running sums of up to 128 log-decays,
# which are on average 64 times as large. Past 4, a term has too little weight to matter.
TERMS_OF_RUNNING_SUM = 64
LARGEST_TELLING_EXPONENT = 4
# Enough to order equal values, and far below any rounding.
TIE_BREAK = 2.0**-40


@contextlib.contextmanager
def _in_f64() -> Iterator[None]:
    """For results whose type no argument gives, such as an integer times 0.5."""
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            yield
    finally:
        torch.set_default_dtype(default)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype.is_floating_point else dtype


class Evaluation:
    """An exact run. With `forced`, it takes those decisions in place of its own."""

    def __init__(self, tape: Tape, forced: Decisions | None = None) -> None:
        self.tape = tape
        self.decisions: Decisions = {}
        # Some divisor has both signs, so it may come near 0.
        self.divisor_changes_sign = False
        self._forced = forced or {}
        self._buffers: dict[int, torch.Tensor] = {}
        self._done = 0

    def run(self) -> dict[str, torch.Tensor]:
        """The outputs, all as f64."""
        with _in_f64():
            for index, step in enumerate(self.tape.steps):
                self._take(index, step, self.tape.decisions.get(index, []))
                for buffer in self.tape.last_uses.get(index, ()):
                    self._buffers.pop(buffer, None)
        outputs = {name: self.read(view).double() for name, view in self.tape.outputs.items()}
        self._buffers.clear()
        return outputs

    def catch_up(self) -> None:
        """With a tape that is still being written."""
        with _in_f64():
            for index in range(self._done, len(self.tape.steps)):
                self._take(index, self.tape.steps[index], [])
        self._done = len(self.tape.steps)

    def read(self, view: View) -> torch.Tensor:
        if view.buffer not in self._buffers:
            buffer = self.tape.buffers[view.buffer]
            assert buffer.contents is not None
            self._buffers[view.buffer] = buffer.contents.to(_wide(buffer.dtype), copy=True)
        return self._buffers[view.buffer].as_strided(view.shape, view.strides, view.offset)

    def _take(self, index: int, step: Step, deciding: list[int]) -> None:
        args, kwargs = map_leaves(self._argument, [step.args, step.kwargs])
        try:
            result = self._compute(step, args, kwargs)
        except NotImplementedError as error:
            raise Unknown(
                f"the reference's {step.operation} does not run in f64: {error}"
            ) from None
        results = list(result) if isinstance(result, list | tuple) else [result]
        for position in deciding:
            results[position] = self._forced.get((index, position), results[position])
            self.decisions[index, position] = results[position].clone()
        for view, tensor in zip(step.results, results, strict=True):
            if view is not None:
                self._store(step, view, tensor)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, View):
            return self.read(value)
        return _wide(value) if isinstance(value, torch.dtype) else value

    def _compute(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if step.narrow and step.name in ("div", "reciprocal"):
            self._note_divisor(args[1] if step.name == "div" else args[0])
        return self._plain(step, args, kwargs)

    def _note_divisor(self, divisor: Any) -> None:
        if isinstance(divisor, torch.Tensor) and (divisor < 0).any() and (divisor > 0).any():
            self.divisor_changes_sign = True

    def _plain(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if step.kind is Kind.SOFTMAX:
            # Without its argument for a wider result.
            args = args[:2] if step.name == "_safe_softmax" else [*args[:2], False]
        result = step.operation(*args, **kwargs)
        view = step.results[0]
        if step.kind is Kind.UNSET:
            return result.fill_(math.nan if result.is_floating_point() else 0)
        if step.kind is Kind.STEPWISE and view is not None and self.tape.is_float(view):
            dtype = self.tape.dtype_of(view)
            return result.to(dtype).double() if dtype.itemsize == 1 else result
        return result

    def _store(self, step: Step, view: View, tensor: torch.Tensor) -> None:
        if tuple(tensor.shape) != view.shape:
            raise Unknown(
                f"the shape of the result of {step.operation} depends on rounding. Keep the shape, "
                "and mask with torch.where"
            )
        if not step.in_place:
            buffer = self.tape.buffers[view.buffer]
            dtype = _wide(buffer.dtype)
            layout = (tensor.dtype, tensor.stride(), tensor.storage_offset(), tensor.numel())
            if layout == (dtype, view.strides, 0, buffer.size) and not self._forced:
                self._buffers[view.buffer] = tensor
                return
            self._buffers[view.buffer] = torch.empty(buffer.size, dtype=dtype, device=buffer.device)
        self.read(view).copy_(tensor)


class Member(Evaluation):
    """A run that rounds wherever a contract lets a kernel."""

    def __init__(self, tape: Tape, rounder: Rounder) -> None:
        super().__init__(tape)
        self._round = rounder
        self._precision = rounder.precision
        self._mixtures = Mixtures(tape, self.read)
        self._deltas = Deltas(self.read)

    def _take(self, index: int, step: Step, deciding: list[int]) -> None:
        super()._take(index, step, deciding)
        self._mixtures.follow(step)
        self._deltas.follow(step)
        for buffer in self.tape.last_uses.get(index, ()):
            self._mixtures.forget(buffer)
            self._deltas.forget(buffer)

    def _compute(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        view = step.results[0]
        if step.name in RANKINGS and self._round.gain != 1 and args[0].is_floating_point():
            args[0] = self._with_ties_broken(args[0])
        if view is None or not self.tape.is_float(view):
            return self._plain(step, args, kwargs)
        dtype = self.tape.dtype_of(view)
        if step.kind in (Kind.EXACT, Kind.UNSET, Kind.STEPWISE) or dtype.itemsize == 1:
            return self._plain(step, args, kwargs)
        if step.kind is Kind.CAST:
            return self._cast(step, self._plain(step, args, kwargs), dtype)
        if not step.narrow:
            return self._constant(step, self._plain(step, args, kwargs), dtype)
        between = self._between_steps(dtype)
        if step.kind is Kind.SOFTMAX:
            return self._softmax(args[0], args[1], between, step.name == "_safe_softmax")
        if step.kind is Kind.SOFTMAX_BACKWARD:
            return self._softmax_backward(step, args, between)
        if step.kind is Kind.PRODUCT or is_outer_product(step):
            return self._product(step, args, kwargs, between)
        if step.kind is Kind.POINTWISE:
            return self._pointwise(step, args, kwargs, between)
        return self._reduction(step, args, kwargs, between)

    def _between_steps(self, dtype: torch.dtype) -> Format:
        """A type narrower than the kernel's is the function's own choice, and is allowed."""
        precision = self._precision
        if dtype.itemsize < precision.storage.itemsize:
            return coarsest(precision.of_type(dtype), precision.intermediate)
        return coarsest(precision.arithmetic, precision.intermediate)

    def _each(self, result: Any, to: Format, always: bool = True) -> Any:
        rounding = self._round.always if always else self._round.if_inexact

        def round_if_float(value: Any) -> Any:
            is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
            return rounding(value, to) if is_float else value

        return map_leaves(round_if_float, result)

    def _cast(self, step: Step, result: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A kernel may round where the function does."""
        to = self._precision.of_type(dtype)
        if step.name in ("_to_copy", "copy") and step.reads:
            source = self.tape.dtype_of(step.reads[-1])
            widens = source.is_floating_point and source.itemsize < dtype.itemsize
            if source == dtype or widens:
                return result
        return self._round.if_inexact(result, to)

    def _constant(self, step: Step, result: Any, dtype: torch.dtype) -> Any:
        """Positions and masks stay exact, since they may be compared."""
        terms = step.terms if step.kind is Kind.POINTWISE else _terms_of(step)
        to = coarsest(self._precision.of_type(dtype), self._precision.of_sum(terms))
        return self._each(result, to, always=False)

    def _pointwise(self, step: Step, args: list[Any], kwargs: Any, between: Format) -> Any:
        precision = self._precision
        if step.name in ("exp", "exp2") and not step.in_place:
            typical = args[0].clamp(-LARGEST_TELLING_EXPONENT, LARGEST_TELLING_EXPONENT)
            running_sum = precision.accumulator.times(TERMS_OF_RUNNING_SUM)
            error = self._round.always(typical, running_sum) - typical
            args[0] = self._round.if_inexact(args[0], precision.score) + error
        own = {"exp": precision.exp, "exp2": precision.exp, "tanh": precision.tanh}
        own["add"] = precision.state
        to = coarsest(between, own.get(step.name, between))
        # In 16 bits a power of two scales exactly. In f32 that is not worth looking for.
        return self._each(self._plain(step, args, kwargs), to, always=to == precision.arithmetic)

    def _product(self, step: Step, args: list[Any], kwargs: Any, between: Format) -> Any:
        precision = self._precision
        positions = factor_positions(step.name)
        views = [step.args[position] for position in positions]
        computed = [step.computed_reads[step.reads.index(view)] for view in views]
        for position, view, is_computed in zip(positions, views, computed, strict=True):
            if not self.tape.is_float(view):
                continue
            factor = args[position]
            to = precision.of_terms(step.terms)
            # Of two stored factors, a kernel may scale either before it multiplies them.
            if is_computed or not any(computed):
                to = coarsest(to, precision.query)
            if to.unit < precision.operand.unit:
                factor = self._round.if_inexact(factor, precision.operand)
            args[position] = self._round.always(factor, to)
        to = coarsest(between, precision.of_sum(step.terms))
        if precision.values.unit > precision.accumulator.unit:
            to = coarsest(to, precision.values.times(math.sqrt(step.terms)))
        result = self._plain(step, args, kwargs)
        if (
            step.name in ("mm", "bmm")
            and (term := self._mixtures.second_term(views[0])) is not None
        ):
            second = term @ args[1]
            result = sum(
                self._round.always(x, precision.summand) for x in (result - second, second)
            )
        return self._round.always(result, to)

    def _reduction(self, step: Step, args: list[Any], kwargs: Any, between: Format) -> Any:
        precision = self._precision
        terms = _terms_of(step)
        of_terms, of_result = precision.of_terms(terms), coarsest(between, precision.of_sum(terms))
        if step.kind is Kind.SUM:
            of_terms = coarsest(of_terms, precision.summand)
            of_result = coarsest(of_result, precision.summand)
        if step.in_place:
            # Only the elements that it adds to are rounded.
            before = args[0].clone()
            result = self._plain(step, [args[0], *self._each(args[1:], of_terms)], kwargs)
            return torch.where(result == before, result, self._round.always(result, of_result))
        return self._each(self._plain(step, self._each(args, of_terms), kwargs), of_result)

    def _softmax(
        self, scores: torch.Tensor, axis: int, between: Format, safe: bool
    ) -> torch.Tensor:
        if scores.numel() == 0:
            return scores.clone()
        precision, always = self._precision, self._round.always
        scores = self._round.if_inexact(scores, precision.score)
        top = scores.amax(axis, keepdim=True)
        terms = always(always(scores - top, between).exp_(), coarsest(between, precision.exp))
        of_sum = coarsest(between, precision.summand, precision.of_sum(scores.shape[axis]))
        total = always(terms.sum(axis, keepdim=True), of_sum)
        # Split kernels and backward passes divide by way of lse, and nothing undoes its rounding.
        total = (always(top + total.log(), precision.arithmetic) - top).exp_()
        weights = always(terms.div_(total), between)
        return weights.masked_fill_(top == -math.inf, 0) if safe else weights

    def _softmax_backward(self, step: Step, args: list[Any], between: Format) -> torch.Tensor:
        gradient, weights, axis = args[:3]
        precision, always = self._precision, self._round.always
        # A flash backward takes this sum from the rounded output, under any contract.
        of_sum = coarsest(between, precision.of_type(precision.storage), precision.of_sum(1))
        delta = always(always(weights * gradient, of_sum).sum(axis, keepdim=True), of_sum)
        if axis in (-1, weights.ndim - 1):
            error = self._deltas.error(step.args[0], weights, lambda out: always(out, of_sum))
            delta = delta if error is None else delta + error
        return always(weights * always(gradient - delta, between), between)

    def _with_ties_broken(self, x: torch.Tensor) -> torch.Tensor:
        generator = torch.Generator().manual_seed(hash(self._round.stretch))
        noise = (torch.rand(x.shape, generator=generator).to(x.device) - 0.5) * self._round.gain
        return torch.where(x.isfinite(), x + TIE_BREAK * noise * (x.abs() + TIE_BREAK), x)


def _terms_of(step: Step) -> int:
    """How many values go into each element of a step's result."""
    if step.terms or not step.reads or step.results[0] is None:
        return step.terms
    source, result = step.reads[0], step.results[0]
    if source.size > result.size:
        return source.size // max(result.size, 1)
    # A scan or a norm keeps the shape. Its axis is the last, or its second argument.
    axis = step.args[1] if len(step.args) > 1 and type(step.args[1]) is int else -1
    return source.shape[axis] if -len(source.shape) <= axis < len(source.shape) else 1
