"""Problems are sized to keep a GPU busy. One that is too large is refused, with sizes that fit."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from typing import NamedTuple

import torch

from attncheck._benchmarks.kernelbench_problem import Problem
from attncheck._own import limits
from attncheck._own.drawing import DEFAULT_WORK
from attncheck._own.recorder import record
from attncheck._own.results import named_outputs
from attncheck._own.tape import tensors_in


class _Cost(NamedTuple):
    memory: float
    work: float  # 0 where it depends on the values


def require_fit(problem: Problem) -> None:
    """It allocates none of the problem's tensors."""
    device = torch.device(problem.setup.device)
    cost = _cost_with(problem, problem.setup.sizes)
    try:
        if cost is not None:
            limits.require_memory(cost.memory, device)
            limits.require_time(cost.work, device)
    except limits.TooLarge as error:
        options = " ".join(f"--dim {name}={size}" for name, size in _smaller_sizes(problem).items())
        advice = options or "--dim NAME=N"
        raise ValueError(
            f"the problem is too large to judge here: {error}. If the solution takes other sizes, "
            f"add {advice}"
        ) from None


def _cost_with(problem: Problem, sizes: dict[str, int]) -> _Cost | None:
    """From tensors without data. None if the problem cannot be made of those, or of these sizes."""
    with contextlib.suppress(Exception), torch.device("meta"), torch.no_grad():
        empty = Problem(replace(problem.setup, sizes=sizes, device="meta"))
        values, model = empty.draw_inputs(), empty.build(empty.model_class)
        held = [*tensors_in(values), *model.parameters()]
        memory = limits.BYTES_PER_INPUT_ELEMENT * sum(tensor.numel() for tensor in held)
        try:
            tape = record(lambda: named_outputs(model(*values)), {}, torch.float32, limited=False)
        except (RuntimeError, NotImplementedError) as error:
            # The model reads a value, which these tensors lack.
            if "meta" not in str(error).lower():
                raise
            return _Cost(memory, 0)
        return _Cost(memory + limits.bytes_to_run(tape), tape.work)
    return None


def _smaller_sizes(problem: Problem) -> dict[str, int]:
    """Quick ones. A solution is likeliest to take another batch, and then other counts."""
    sizes = dict(problem.setup.sizes)
    device = torch.device(problem.setup.device)
    for hint, least in (("batch", 1), ("head", 2), ("seq", 128), ("", 64)):
        while True:
            cost = _cost_with(problem, sizes)
            if cost is None or (cost.work <= DEFAULT_WORK and limits.fits(cost.memory, device)):
                return sizes
            current = problem.sizes | sizes
            halved = [
                sizes | {name: size // 2}
                for name, size in current.items()
                if hint in name.lower() and size // 2 >= least
            ]
            burdens = [_burden(_cost_with(problem, smaller)) for smaller in halved]
            # Halving a size such as the number of heads in a fixed width saves next to nothing.
            if not halved or min(burdens) > 0.75 * _burden(cost):
                break
            sizes = halved[burdens.index(min(burdens))]
    return sizes


def _burden(cost: _Cost | None) -> float:
    return math.inf if cost is None else cost.work or cost.memory
