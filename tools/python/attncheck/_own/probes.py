"""The user's floating inputs, redrawn so that faults show, and kept inside their domains.

Nothing states a domain, so it is read from the inputs and from what the function does with them.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from attncheck._own.operations import Kind, factor_positions
from attncheck._own.tape import Step, Tape, is_outer_product

Inputs = dict[str, Any]

# Additive masks use -1e4 or less, and no activation is that large.
MASKING_SIZE = 1e4
# A tensor with so few values is a mask, a code or a constant.
MOST_LEVELS = 4
# Enough elements to tell.
SAMPLE = 1 << 16
# Rows whose lengths or sums agree this closely were normalized, even in 8 bits. The lengths of
# Gaussian rows differ by more up to a width of about 5,000.
NORMALIZED_WITHIN = 0.02
# Scores of this spread put most of a row's weight on one or two keys.
PEAK = 8
# Around scores of this size, an exponential without its maximum leaves f32 either way.
FAR_SCORE = 128
# The mean that gives those with 64 channels. Wider inputs get it too, since they may be projected.
LEAST_FAR_MEAN = 4

# Their arguments have a domain, or are exponents, as those of gates are.
_OF_GATES = {"log", "log2", "log1p", "sqrt", "rsqrt", "cumprod", "cumsum", "logit", "reciprocal"}
_OF_SCORES = {"_log_softmax", "logsumexp", "logcumsumexp", "amax", "max"}


@dataclass(frozen=True)
class Domains:
    """Which floating inputs may be redrawn, and why the others may not."""

    free: list[str]
    kept: dict[str, str]
    constant: list[str]  # masks and tables, of which no gradient is expected
    normalized: list[str]  # whose rows have length 1, or get it in the function
    scores: list[str]  # that a softmax takes directly, in a function without a product of inputs


def floating(inputs: Inputs) -> dict[str, torch.Tensor]:
    return {
        name: value
        for name, value in inputs.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point()
    }


def find_domains(inputs: Inputs, other_draw: Inputs, tape: Tape) -> Domains:
    tensors, others = floating(inputs), floating(other_draw)
    samples = {name: _sample_of(tensor) for name, tensor in tensors.items()}
    masks = {name for name, sample in samples.items() if _is_mask(sample, tensors[name])}
    fixed = {n for n in tensors.keys() & others.keys() if _same(samples[n], _sample_of(others[n]))}
    # Then `inputs` ignores its seed.
    if fixed | masks == tensors.keys():
        fixed = set()
    varying = [name for name in tensors if name not in masks | fixed]
    kept = dict.fromkeys(fixed, "the same for every seed") | dict.fromkeys(masks, "a mask")
    for name in varying:
        if reason := _reason_to_keep(name, tensors[name], samples[name], tape, len(varying) == 1):
            kept[name] = reason
    free = [name for name in tensors if name not in kept]
    normalized = [
        name for name in free if _row_length(tensors[name]) or _uses_of(tape, name).is_measured
    ]
    uses = {name: _uses_of(tape, name) for name in free}
    has_products = any(use.is_factor for use in uses.values())
    scores = [name for name, use in uses.items() if use.is_score and not has_products]
    return Domains(free, kept, [n for n in tensors if n not in varying], normalized, scores)


def _sample_of(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    # An odd step meets every channel.
    return flat[:: flat.numel() // SAMPLE | 1].double()


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch.equal(a.nan_to_num(), b.nan_to_num()))


def _is_special(values: torch.Tensor) -> torch.Tensor:
    """Zeros and what masks: they stay in their places, as padding and triangles must."""
    return (values == 0) | ~(values.abs() < MASKING_SIZE * 0.99)


def _is_mask(sample: torch.Tensor, tensor: torch.Tensor) -> bool:
    levels = sample[~_is_special(sample)].unique().numel()
    return bool(levels == 0 or (levels <= MOST_LEVELS and tensor.numel() > MOST_LEVELS**2))


def _reason_to_keep(
    name: str, tensor: torch.Tensor, sample: torch.Tensor, tape: Tape, is_only: bool
) -> str | None:
    if tensor.ndim < 2 and not is_only:
        return "a scalar or a vector"
    values = sample[~_is_special(sample)]
    uses = _uses_of(tape, name)
    if (values < 0).all():
        return "negative"
    if (values > 0).all():
        if uses.is_gate or not (uses.is_factor or is_only):
            return "positive, and no plain factor of a product"
        if _is_constant(tensor.detach().double().sum(-1), near=1):
            return "rows that sum to 1"
    if uses.is_gate and values.abs().max() <= 1 and _row_length(tensor) is None:
        return "within ±1, and used as a gate or a table"
    return None


@dataclass
class _Uses:
    """What the function does with an input, after any steps that go element by element."""

    is_factor: bool = False  # of a product
    is_gate: bool = False
    is_measured: bool = False  # for the length of its rows
    is_score: bool = False  # of a softmax, or of the maximum with which one is spelt out


def _uses_of(tape: Tape, name: str) -> _Uses:
    reached = {tape.inputs[name].buffer}
    uses = _Uses()
    for step in tape.steps:
        views = [view for view in step.reads if view.buffer in reached]
        result = step.results[0]
        if not views or result is None:
            continue
        squares = step.name == "pow" or (step.name == "mul" and views == views[:1] * 2)
        uses.is_measured |= squares or step.name in ("linalg_vector_norm", "norm")
        uses.is_score |= step.kind is Kind.SOFTMAX or step.name in _OF_SCORES
        if step.kind is Kind.PRODUCT or is_outer_product(step):
            factors = [step.args[position] for position in factor_positions(step.name)]
            uses.is_factor |= any(view in factors for view in views)
        elif _treats_as_gate(step, max(view.size for view in views), result.size):
            uses.is_gate = True
        elif _keeps_elements(step) and tape.is_float(result):
            reached.add(result.buffer)
    return uses


def _treats_as_gate(step: Step, read: int, written: int) -> bool:
    """It has a domain, or spreads each of the elements that it reads over many."""
    return (step.name in _OF_GATES and read > 1) or (step.kind is Kind.POINTWISE and read < written)


def _keeps_elements(step: Step) -> bool:
    if step.name in ("amax", "amin", "max", "min") or step.name.endswith("_like"):
        return False
    by_element = step.kind in (Kind.EXACT, Kind.CAST, Kind.POINTWISE)
    return by_element or step.name.endswith(("layer_norm", "rms_norm", "batch_norm", "group_norm"))


def _is_constant(values: torch.Tensor, near: float) -> bool:
    values = values[values != 0]
    return values.numel() > 1 and bool(((values / near - 1).abs() < NORMALIZED_WITHIN / 2).all())


def _row_length(tensor: torch.Tensor) -> float | None:
    """1, if the rows were normalized, as the delta rule needs its keys to be."""
    rows = tensor.detach().reshape(-1, tensor.shape[-1])[:SAMPLE].double()
    return 1 if _is_constant(rows.norm(dim=-1), near=1) else None


class Redrawer:
    """The probes of one draw. After `signed`, each differs from that in as little as it can."""

    def __init__(self, given: Inputs, domains: Domains, seed: int, turn: int) -> None:
        self._given = given
        self._free = domains.free
        self._normalized = domains.normalized
        self._scores = domains.scores
        self._turn = turn
        self._generator = torch.Generator().manual_seed(seed)
        self._sizes = {name: _size_of(given[name]) for name in domains.free}

    def signed(self) -> Iterator[Inputs]:
        """Gaussian inputs. If those leave the domain, the last input alone is tried: the values."""
        yield self._gaussian(self._free)
        if len(self._free) > 1:
            yield self._gaussian(self._free[-1:])

    def one_hot(self, base: Inputs) -> Inputs:
        """One-hot values show each attention weight by itself."""
        name = self._free[-1 - self._turn % len(self._free)]
        shape = base[name].shape
        hot = torch.randint(shape[-1], (*shape[:-1], 1), generator=self._generator)
        return base | {name: self._like(name, torch.zeros(shape).scatter_(-1, hot, 1.0))}

    def peaked(self, base: Inputs) -> Inputs:
        """One input in turn is loud. Every other time, small inputs are first raised to size 1."""
        gains = dict.fromkeys(self._free, 1.0)
        if self._turn % 2 == 1:
            gains = {name: max(1 / self._sizes[name], 1) for name in self._free}
        gains[self._free[self._turn // 2 % len(self._free)]] *= PEAK
        louder = {
            n: self._like(n, base[n].float() * gain) for n, gain in gains.items() if gain != 1
        }
        return base | louder

    def offset(self, base: Inputs) -> Inputs:
        """In turn: scores far below 0, far above, and inputs with a moderate mean."""
        shifted = {}
        for position, name in enumerate(self._free):
            # Its scores would not grow. Its rows would only become alike, and on those a chunked
            # delta rule rounds far more than the recurrence that defines it.
            if name in self._normalized:
                continue
            values = base[name].float()
            # Two rows with the mean m in D channels have the score m²·√D.
            far = max(LEAST_FAR_MEAN, (FAR_SCORE / values.shape[-1] ** 0.5) ** 0.5)
            if name in self._scores:
                # The later turns allow for a temperature.
                far = FAR_SCORE * PEAK ** (self._turn // 3 % 2)
            size = self._sizes[name]
            mean = size if self._turn % 3 == 2 else far * max(size, 1)
            flips = self._turn % 3 == 0 and position == 0 and bool((values < 0).any())
            shifted[name] = self._like(name, values + (-mean if flips else mean))
        return base | shifted

    def _gaussian(self, names: Collection[str]) -> Inputs:
        drawn = {}
        for name in names:
            values = torch.randn(self._given[name].shape, generator=self._generator)
            was_signed = bool((_sample_of(self._given[name]) < 0).any())
            # Uniform inputs are how benchmarks say "any", and at size 1 a softmax is not flat.
            size = self._sizes[name] if was_signed else max(self._sizes[name], 1)
            drawn[name] = self._like(name, values * size)
        return self._given | drawn

    def _like(self, name: str, values: torch.Tensor) -> torch.Tensor:
        """With the given tensor's type, strides, row length, zeros and masked places."""
        given = self._given[name].detach()
        values = values.to(given.device)
        if _row_length(given) is not None:
            values = torch.nn.functional.normalize(values, dim=-1)
        largest = torch.finfo(given.dtype).max
        values = values.double().clamp(-largest, largest)
        values = torch.where(_is_special(given.double()), given.double(), values)
        if 0 in given.stride():
            # It was expanded, and its copies stay copies.
            first = tuple(slice(None if stride else 1) for stride in given.stride())
            return values[first].to(given.dtype).expand(given.shape)
        return torch.empty_like(given).copy_(values)


def _size_of(tensor: torch.Tensor) -> float:
    sample = _sample_of(tensor)
    return float(sample[~_is_special(sample)].square().mean().sqrt())
