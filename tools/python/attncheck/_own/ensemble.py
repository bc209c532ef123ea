"""A case's answers, and budgets from the spread of its members, as in reference/ensemble.cpp."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch

from attncheck._own.evaluation import Evaluation, Member
from attncheck._own.native import cpp, type_name, verdict
from attncheck._own.rounding import Precision, Rounder
from attncheck._own.tape import Tape

Tensors = dict[str, torch.Tensor]

# A row whose error has one source gets one sample per member. With 12, Student's t passes 10 once
# in 3 million rows. Narrow rows are such rows more often.
MEMBERS = 12
MEMBERS_FOR_NARROW_ROWS = 32
NARROW_ROW = 8
SIGMAS = 10
# A decision that a kernel takes the other way at 2σ is missed by one pair of runs with errors
# of ±8σ in a fifth of the cases, and by six pairs in 6 of 100,000.
LOUD_GAIN = 8
LOUD_PAIRS = 6
# Those runs show only some of the ways in which a row's decisions can fall.
ROOM_FOR_OTHER_DECISIONS = 4
# Its multiples fall evenly on [0, 1), and none is a fraction with few bits.
GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


@dataclass
class Allowance:
    """For one output. The tensors are f64, on the CPU."""

    expected: torch.Tensor
    budget: torch.Tensor  # NaN allows anything
    sigma: torch.Tensor  # 0 leaves an element out of the grade
    magnitude: torch.Tensor
    independent_rows: float


Allowances = dict[str, Allowance]


def judge(got: Tensors, allowances: Allowances, graded: bool) -> Any:
    if all(allowance.expected.isnan().all() for allowance in allowances.values()):
        return verdict("uninformative", "the reference gives no element that is a number")
    outputs = []
    for name, one in allowances.items():
        dtype = got[name].dtype if got[name].is_floating_point() else torch.float64
        tensors = (got[name].double(), one.expected, one.budget, one.sigma, one.magnitude)
        arrays = [tensor.contiguous() for tensor in tensors]
        outputs.append((name, type_name(dtype), *arrays, one.independent_rows))
    return cpp.judge_sampled(outputs, graded)


class Expectation:
    def __init__(self, tape: Tape, storage: torch.dtype) -> None:
        self.tape = tape
        self._storage = storage
        self._exact_run = Evaluation(tape)
        self.exact = self._exact_run.run()
        self._known: dict[Any, Allowances] = {}

    @property
    def divisor_changes_sign(self) -> bool:
        return self._exact_run.divisor_changes_sign

    def names(self) -> list[str]:
        return list(self.exact)

    def allowances(self, contract: str, dtypes: dict[str, torch.dtype]) -> Allowances:
        """For a kernel whose outputs have these types."""
        key = (contract, *(dtypes[name] for name in self.exact))
        if key not in self._known:
            self._known[key] = self._sample(Precision(contract, self._storage), dtypes)
        return self._known[key]

    def _sample(self, precision: Precision, dtypes: dict[str, torch.dtype]) -> Allowances:
        first = next(iter(self.exact.values()))
        count = MEMBERS if first.ndim and first.shape[-1] >= NARROW_ROW else MEMBERS_FOR_NARROW_ROWS
        deviations: dict[str, list[torch.Tensor]] = {name: [] for name in self.exact}
        for member in range(count):
            rounder = Rounder(precision, _stretch(member), watches_range=member == 0)
            for name, values in Member(self.tape, rounder).run().items():
                if dtypes[name].is_floating_point:
                    values = rounder.if_inexact(values, precision.of_type(dtypes[name]))
                deviations[name].append(_difference(values, self.exact[name]).cpu())
        jumps = self._jumps(precision)
        allowances = {}
        for name, exact in self.exact.items():
            allowance = _allowance(exact.cpu(), deviations.pop(name), name.startswith("grad."))
            if dtypes[name].is_floating_point:
                output = precision.of_type(dtypes[name])
                allowance.budget += output.unit * allowance.expected.abs().nan_to_num(0, 0, 0)
                allowance.budget += output.tiny
            if name in jumps:
                _allow_jumps(allowance, jumps[name].cpu())
            allowance.sigma.masked_fill_(~(allowance.budget < allowance.magnitude), 0)
            allowances[name] = allowance
        return allowances

    def _jumps(self, precision: Precision) -> Tensors:
        """How far each element moves if decisions that are within rounding fall the other way."""
        jumps: Tensors = {}
        if not self.tape.decisions:
            return jumps
        own = self._exact_run.decisions
        for pair in range(LOUD_PAIRS):
            for gain in (LOUD_GAIN, -LOUD_GAIN):
                loud = Member(self.tape, Rounder(precision, _stretch(pair), gain))
                loud.run()
                if all(torch.equal(own[key], taken) for key, taken in loud.decisions.items()):
                    continue
                for name, values in Evaluation(self.tape, loud.decisions).run().items():
                    jump = _difference(values, self.exact[name]).abs()
                    jumps[name] = torch.maximum(jumps.get(name, jump), jump)
        return jumps


def _stretch(member: int) -> float:
    return float(2 ** ((member + 1) * GOLDEN_RATIO % 1))


def _difference(values: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """0 where both are the same infinity, and NaN where only one is not finite."""
    difference = (values - exact).nan_to_num(math.nan, math.nan, math.nan)
    return difference.masked_fill_(values == exact, 0)


def _mean_over(squares: torch.Tensor, axes: int) -> torch.Tensor:
    """Over that many last axes, with 0 for what is not finite."""
    finite = squares.nan_to_num(0, 0, 0)
    last = tuple(range(-min(axes, squares.ndim), 0))
    return finite.mean(last, keepdim=True) if last else finite


def _allowance(exact: torch.Tensor, deviations: list[torch.Tensor], is_gradient: bool) -> Allowance:
    variance = sum(deviation.square() for deviation in deviations) / len(deviations)
    variance = torch.maximum(variance, _mean_over(variance, 1))
    if is_gradient:
        # A flash backward has one error for a whole row, from grad_out·out. Where the members
        # do not find that output they sum over the keys, which may cancel by chance. So a row gets
        # at least the usual error.
        variance = torch.maximum(variance, _mean_over(variance, 2))
    sigma = variance.sqrt()
    size = _mean_over(exact.square(), 2 if is_gradient else 1).sqrt()
    return Allowance(
        expected=exact,
        budget=SIGMAS * sigma,
        sigma=sigma.nan_to_num(0, 0, 0),
        magnitude=torch.maximum(exact.abs(), size),
        independent_rows=_independent_rows(deviations, sigma),
    )


def _independent_rows(deviations: list[torch.Tensor], sigma: torch.Tensor) -> float:
    """The mean square of N independent standard errors has the variance 2/N."""
    grades = torch.stack([(one / sigma).nan_to_num(0, 0, 0).square().sum() for one in deviations])
    relative_variance = float(grades.var() / grades.mean().square())
    return max(1.0, 2 / relative_variance) if relative_variance > 0 else 1.0


def _allow_jumps(allowance: Allowance, jump: torch.Tensor) -> None:
    if jump.ndim and jump.numel():
        jump = jump.amax(-1, keepdim=True)
    allowance.budget += ROOM_FOR_OTHER_DECISIONS * jump
    allowance.sigma.masked_fill_(~(jump <= allowance.sigma), 0)
