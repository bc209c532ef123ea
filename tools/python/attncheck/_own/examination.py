"""The properties of one kernel, case after case."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from attncheck._own.calls import Kernel, Reply, Request
from attncheck._own.case import Answers, Case, describe_types
from attncheck._own.ensemble import Allowances, judge
from attncheck._own.native import type_name, verdict
from attncheck._own.placement import same_bits

Tensors = dict[str, torch.Tensor]

MEMORY_PROPERTIES = ("inputs-unchanged", "outputs-written")
PROPERTIES = ("agreement", *MEMORY_PROPERTIES, "strides", "reuse", "gradients", "determinism")
# The first call may compile. As for the program's kernels, it gets five times the time-out, and at
# least 20 seconds extra.
FIRST_CALL_FACTOR = 5
FIRST_CALL_EXTRA = 20


class Absent(Exception):
    """The kernel needs what this machine lacks."""


@dataclass
class Result:
    """Of one property on one case."""

    property: str
    judgement: Any
    # Where values were judged.
    outputs: Tensors = field(default_factory=dict)
    answers: Answers | None = None
    allowances: Allowances = field(default_factory=dict)


class Examination:
    def __init__(
        self,
        kernel: Kernel,
        contract: str,
        properties: Collection[str],
        untrusted: bool,
        timeout: float,
    ) -> None:
        self._kernel = kernel
        self._contract = contract
        self._properties = properties
        self._untrusted = untrusted
        self._timeout = timeout
        self._has_answered: set[bool] = set()  # forward, and backward
        self.earlier: Request | None = None
        self._earlier_outputs: Tensors = {}

    def prime(self, request: Request) -> None:
        """Makes the call that came before a replayed case."""
        self.earlier, self._earlier_outputs = request, self._call(request).outputs

    def results_of(self, case: Case) -> Iterator[Result]:
        """While they are read, `earlier` is still the case before. Raises Absent."""
        request = case.request
        # First, so that it directly follows the last call at those addresses.
        reused = Reply("no such memory")
        if self.earlier is not None and "reuse" in self._properties:
            reused = self._call(replace(request, memory="same"))
        first = reused if reused.status == "lost" else self._call(request)
        agreement = self._judge("agreement", first, case)
        if agreement.judgement.outcome == "fail" and _same_outputs(first, self._earlier_outputs):
            reason = "it returned the result of the call before, for other inputs"
            agreement = replace(agreement, property="reuse", judgement=verdict("fail", reason))
        yield agreement
        if first.status != "done":
            return
        replies = [reused, first]
        if agreement.judgement.outcome != "fail":
            if reused.status != "no such memory":
                yield self._judge_again("reuse", reused, first, agreement, case)
            yield from self._further_calls(case, first, agreement, replies)
        yield from self._memory_results(replies)
        self.earlier, self._earlier_outputs = request, first.outputs

    def _gradient_results(self, case: Case, replies: list[Reply]) -> Iterator[Result]:
        if case.gradients is None or "gradients" not in self._properties:
            return
        replies.append(self._call(replace(case.request, backward=case.backward)))
        yield self._judge("gradients", replies[-1], case)

    def _further_calls(
        self, case: Case, first: Reply, agreement: Result, replies: list[Reply]
    ) -> Iterator[Result]:
        yield from self._gradient_results(case, replies)
        if "strides" in self._properties and case.graded:
            replies.append(self._call(replace(case.request, memory="strided")))
            if replies[-1].status == "raised":
                # The user's inputs have no such strides, and a refusal misleads nobody.
                reason = f"it refuses strided inputs: {replies[-1].message}"
                yield Result("strides", verdict("finding", reason))
            else:
                yield self._judge_again("strides", replies[-1], first, agreement, case)
        # Last, so that a cache of one entry holds this case when the next one reuses its memory.
        again = self._call(replace(case.request, memory="same"))
        if again.status == "no such memory":
            return
        replies.append(again)
        result = self._judge_again("reuse", again, first, agreement, case)
        if result.judgement.outcome == "fail":
            yield result
        elif again.status == "done":
            repeats = _same_outputs(again, first.outputs)
            broken = verdict("finding", "a second run gives other bits")
            yield Result("determinism", verdict("pass") if repeats else broken)

    def _memory_results(self, replies: list[Reply]) -> Iterator[Result]:
        complaints = {name: text for reply in replies for name, text in reply.complaints.items()}
        for name in MEMORY_PROPERTIES:
            yield Result(
                name, verdict("fail", complaints[name]) if name in complaints else verdict("pass")
            )
        if "reuse" in complaints:
            yield Result("reuse", verdict("fail", complaints["reuse"]))

    def _call(self, request: Request) -> Reply:
        seconds, is_backward = self._timeout, request.backward is not None
        if is_backward not in self._has_answered:
            seconds = max(FIRST_CALL_FACTOR * seconds, seconds + FIRST_CALL_EXTRA)
        reply = self._kernel.call(request, seconds)
        if reply.status == "absent":
            raise Absent(reply.message)
        if reply.status == "done":
            self._has_answered.add(is_backward)
        return reply

    def _judge_again(
        self, name: str, reply: Reply, first: Reply, agreement: Result, case: Case
    ) -> Result:
        if _same_outputs(reply, first.outputs):
            return Result(name, verdict(agreement.judgement.outcome, agreement.judgement.reason))
        return self._judge(name, reply, case)

    def _judge(self, name: str, reply: Reply, case: Case) -> Result:
        if reply.status == "skipped" and not self._untrusted:
            return Result(name, verdict("skipped", reply.message))
        if reply.status == "skipped":
            reason = f"it skipped the case, which --untrusted does not allow: {reply.message}"
            return Result(name, verdict("fail", reason, "skip"))
        if reply.status != "done":
            return Result(name, verdict("fail", reply.message, reply.kind))
        is_backward = name == "gradients"
        answers = case.gradients if is_backward else case.answers
        assert answers is not None
        outputs = reply.outputs
        wanted = _wanted_gradients(case, answers) if is_backward else _wanted_outputs(case)
        if misfit := _misfit(outputs, wanted):
            return Result(name, verdict("fail", misfit, "result"))
        allowances = answers.allowances(self._contract, {n: t.dtype for n, t in outputs.items()})
        return Result(name, judge(outputs, allowances, case.graded), outputs, answers, allowances)


# The shape of each result, and the types that it may have.
Wanted = dict[str, tuple[tuple[int, ...], list[torch.dtype]]]


def _wanted_outputs(case: Case) -> Wanted:
    return {name: (shape, case.types[name]) for name, (shape, _) in case.request.outputs.items()}


def _wanted_gradients(case: Case, answers: Answers) -> Wanted:
    inputs = {name: case.request.inputs[name.removeprefix("grad.")] for name in answers.names()}
    return {name: (tuple(x.shape), [x.dtype, torch.float32]) for name, x in inputs.items()}


def _misfit(outputs: Tensors, wanted: Wanted) -> str | None:
    for name, (shape, types) in wanted.items():
        if name not in outputs and name.startswith("grad."):
            return (
                f"it gives no {name}. If only some inputs have gradients, return those from "
                "inputs(seed) with requires_grad"
            )
        if name not in outputs:
            return f"its result has no '{name}', but {', '.join(outputs) or 'nothing'}"
        got = outputs[name]
        if tuple(got.shape) != shape:
            return f"'{name}' has the shape {list(got.shape)}, and not {list(shape)}"
        if got.dtype not in types:
            return f"'{name}' has the type {type_name(got.dtype)}, and not {describe_types(types)}"
    return None


def _same_outputs(reply: Reply, others: Tensors) -> bool:
    if reply.status != "done" or reply.outputs.keys() != others.keys():
        return False
    return all(same_bits(tensor, others[name]) for name, tensor in reply.outputs.items())
