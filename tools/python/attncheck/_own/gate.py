"""One run: cases are examined until the first failure, and what was found goes into a report."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from attncheck._own import case as files
from attncheck._own.calls import Kernel
from attncheck._own.case import Case, Counterexample
from attncheck._own.definition import Definition
from attncheck._own.diagnosis import describe_errors, picture_errors
from attncheck._own.drawing import GRADED, Drawing, Source
from attncheck._own.ensemble import MEMBERS, SIGMAS, judge
from attncheck._own.examination import Absent, Examination, Result
from attncheck._own.isolation import NotLoaded
from attncheck._own.limits import TooLarge
from attncheck._own.native import as_text, cpp, type_name, verdict
from attncheck._own.probes import floating
from attncheck._own.settings import Settings
from attncheck._report import Report, make_report

DEFAULT_TIMEOUT = 60
# What a kernel says is cut to this length.
LONGEST_MESSAGE = 2000

STATISTICAL = (
    f"budgets are statistical, not bounds: {SIGMAS}σ of {MEMBERS} or more runs of the reference "
    "with the roundings of {contract}"
)


@dataclass
class _Advice:
    """A looser contract, for as long as every failure passes under it."""

    contract: str
    failures: list[Any] = field(default_factory=list)


class Gate:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.untrusted = settings.flag("untrusted")
        self.contract = settings.last("precision") or settings.default_contract
        cpp.Precision(self.contract, "f32")
        seed = settings.number("seed", int, 0)
        self.seed: int = secrets.randbits(32) if seed is None and self.untrusted else seed or 0
        self.cases: int | None = settings.number("cases", int, 1)
        self.gradients = settings.flag("gradients") or "gradients" in settings.words.get(
            "property", ()
        )
        self._timeout = settings.number("timeout", float, 1e-3) or DEFAULT_TIMEOUT
        self._required = settings.choices("require", ["determinism", "strides"])
        self._asked = settings.choices("property", settings.properties)
        self.notes = [STATISTICAL.format(contract=self.contract)]
        self.gaps: list[str] = []  # why there can be no pass
        self._tally = cpp.Tally(
            settings.command,
            [as_text(word) for word in settings.arguments],
            self.seed,
            settings.words,
            as_text(settings.variant),
            as_text(settings.implementation),
        )
        self._failures: dict[str, Any] = {}
        self._outcomes: Counter[tuple[str, str]] = Counter()  # by property and outcome
        self._unjudged: dict[str, str] = {}  # the first reason, by property
        self._advice: _Advice | None = None
        self._case_count = 0
        self._shapes: dict[str, set[tuple[int, ...]]] = {}  # that were judged, by input

    @property
    def has_failed(self) -> bool:
        return any(failure.fails_gate for failure in self._failures.values())

    def _examination_of(self, kernel: Kernel) -> Examination:
        properties = self._asked or self.settings.properties
        return Examination(kernel, self.contract, properties, self.untrusted, self._timeout)

    def run(self, kernel: Kernel, drawing: Drawing, sources: Sequence[Source]) -> None:
        examination = self._examination_of(kernel)
        try:
            with torch.inference_mode(False):
                for position, source in enumerate(sources):
                    if not self._is_settled():
                        self._run_source(examination, drawing, source, position)
        except (Absent, NotLoaded) as lack:
            self.gaps.insert(0, f"{self.settings.implementation}: {lack}")
        if self._shapes:
            spans = (f"{name}={_span_of(shapes)}" for name, shapes in self._shapes.items())
            self.notes.append(f"shapes judged: {' '.join(spans)}"[:LONGEST_MESSAGE])
        if drawing.kept:
            reasons = (f"{name} ({reason})" for name, reason in sorted(drawing.kept.items()))
            self.notes.append(f"not redrawn by the probes: {', '.join(reasons)}")
        for probe, reason in drawing.left_out.items():
            self.notes.append(
                f"some {probe} probes seemed to leave the domain, and were left out: {reason}"
            )

    def replay(
        self, kernel: Kernel, example: Counterexample, definition: Definition | None
    ) -> None:
        """With a `definition`, the answers and budgets are made anew. Else they are the file's."""
        case = example.case
        self._required = [example.violated]
        examination = self._examination_of(kernel)
        try:
            with torch.inference_mode(False):
                if definition is not None:
                    case.answers = definition.expect(case.request.inputs)
                    if case.backward is not None:
                        case.gradients = definition.expect(case.request.inputs, case.backward)
                if example.earlier is not None:
                    examination.prime(example.earlier)
                results = self._record(case, examination, examination.results_of(case))
        except (Absent, NotLoaded) as lack:
            self.gaps.append(f"{self.settings.implementation}: {lack}")
            return
        for result in results:
            is_wanted = result.property in ("agreement", example.violated)
            if is_wanted and result.judgement.outcome != "pass":
                self.gaps.append(f"the case could not be judged: {result.judgement.reason}")

    def _run_source(
        self, examination: Examination, drawing: Drawing, source: Source, position: int
    ) -> None:
        place = f"{source.label}: " if source.label else ""
        judged = cases = 0
        has_random_case = False
        try:
            for case in drawing.cases_of(source, position):
                results = self._record(case, examination, examination.results_of(case))
                cases += 1
                if results[0].judgement.outcome == "pass":
                    judged += 1
                    has_random_case |= case.probe in GRADED
                    for name, tensor in floating(case.request.inputs).items():
                        self._shapes.setdefault(name, set()).add(tuple(tensor.shape))
                self._tally.show_progress(cases, drawing.planned)
                if self._is_settled():
                    return
        except TooLarge as error:
            self.gaps.append(f"{place}too large to judge here: {error}")
            return
        if 2 * judged < cases or not has_random_case:
            reason = self._unjudged.get("agreement", "")
            self.gaps.append(f"{place}only {judged} of {cases} cases could be judged: {reason}")

    def _record(
        self, case: Case, examination: Examination, results: Iterable[Result]
    ) -> list[Result]:
        seen: list[Result] = []
        for result in results:
            if not seen:
                self._tally.count_case(case.probe)
            seen.append(result)
            name, judgement = result.property, result.judgement
            if judgement.outcome == "finding" and name in self._required:
                judgement = verdict("fail", judgement.reason)
            # A wrong answer fails whichever property was asked for.
            if (
                self._asked
                and name not in self._asked
                and (name != "agreement" or judgement.outcome != "fail")
            ):
                continue
            self._tally.count(type_name(case.storage), name, judgement)
            self._outcomes[name, judgement.outcome] += 1
            if judgement.outcome in ("fail", "finding"):
                self._add_failure(case, result, judgement, examination)
            elif judgement.outcome != "pass":
                self._unjudged.setdefault(name, judgement.reason)
        self._case_count += 1
        return seen

    def finish(self) -> Report:
        for name in dict.fromkeys([*self._asked, *["gradients"] * self.gradients]):
            passed = self._outcomes[name, "pass"] + self._outcomes[name, "finding"]
            if not passed:
                reason = self._unjudged.get(name, "no case applied")
                self.gaps.append(f"nothing could be judged of '{name}': {reason}")
        if self._advice is not None:
            for failure in self._advice.failures:
                failure.advised_contract = self._advice.contract
                failure.diagnosis = [*failure.diagnosis, _advice_line(self._advice.contract)]
        for failure in self._failures.values():
            self._tally.add_failure(failure)
        outcome = "fail" if self.has_failed else "inconclusive" if self.gaps else "pass"
        reason = as_text(self.gaps[0][:LONGEST_MESSAGE]) if outcome == "inconclusive" else ""
        notes = [as_text(note) for note in self.notes + self.gaps[1:] * bool(reason)]
        device = self.settings.device
        return make_report(
            *self._tally.finish(cpp.Verdict[outcome], reason, notes, self.contract, device)
        )

    def _is_settled(self) -> bool:
        """After a failure, more cases only serve to test the advice."""
        return self.has_failed and self._advice is None

    def _add_failure(
        self, case: Case, result: Result, judgement: Any, examination: Examination
    ) -> None:
        is_first = not self.has_failed
        if result.property not in self._failures:
            self._failures[result.property] = self._describe(case, result, judgement, examination)
        failure = self._failures[result.property]
        failure.count += 1
        if failure.fails_gate:
            self._weigh_advice(case, result, failure, is_first)

    def _weigh_advice(self, case: Case, result: Result, failure: Any, is_first: bool) -> None:
        if is_first and self.settings.command != "replay":
            ladder = cpp.ladder(type_name(case.storage))
            if self.contract != ladder[-1] and "," not in self.contract:
                self._advice = _Advice(ladder[-1])
        if self._advice is None:
            return
        outcome = "fail"
        if result.answers is not None and result.property in ("agreement", "gradients"):
            dtypes = {name: tensor.dtype for name, tensor in result.outputs.items()}
            allowances = result.answers.allowances(self._advice.contract, dtypes)
            outcome = judge(result.outputs, allowances, case.graded).outcome
        if outcome == "fail" or (is_first and outcome != "pass"):
            self._advice = None
        elif failure not in self._advice.failures:
            self._advice.failures.append(failure)

    def _describe(
        self, case: Case, result: Result, judgement: Any, examination: Examination
    ) -> Any:
        failure = cpp.Failure()
        failure.fails_gate = judgement.outcome == "fail"
        failure.property, failure.probe = result.property, case.probe
        failure.dtype, failure.first_case = type_name(case.storage), self._case_count
        failure.message, failure.symptom = judgement.reason[:LONGEST_MESSAGE], judgement.symptom
        failure.smallest = as_text(case.describe())
        if (name := judgement.symptom) in result.allowances:
            evidence = (name, result.outputs[name], result.allowances[name])
            failure.diagnosis = describe_errors(*evidence)
            failure.pictures = picture_errors(*evidence)
            if name in case.request.may_write:
                failure.diagnosis = [f"the reference writes to '{name}', so that is an output"]
        if failure.fails_gate and self.settings.command != "replay":
            try:
                failure.file = as_text(str(self._save(case, result, examination)))
                failure.replay = as_text(self.settings.replay_line(failure.file, self.seed))
            except (OSError, ValueError, TypeError) as error:
                failure.warning = as_text(f"the case could not be saved: {error}")
        return failure

    def _save(self, case: Case, result: Result, examination: Examination) -> Path:
        # The narrowest types that it may give, so that any mended kernel passes the replay.
        dtypes = {name: min(types, key=lambda t: t.itemsize) for name, types in case.types.items()}
        allowances = case.answers.allowances(self.contract, dtypes)
        if case.gradients is not None:
            inputs = case.request.inputs
            dtypes = {n: inputs[n.removeprefix("grad.")].dtype for n in case.gradients.names()}
            allowances = allowances | case.gradients.allowances(self.contract, dtypes)
        example = Counterexample(
            case, result.property, self.contract, examination.earlier, allowances
        )
        return files.save(example, Path(self.settings.last("failures") or "failures"))


def _span_of(shapes: set[tuple[int, ...]]) -> str:
    """As in [2,4,50..137,64]."""
    axes = (sorted(set(sizes) - {-1}) for sizes in zip_longest(*shapes, fillvalue=-1))
    words = (f"{sizes[0]}..{sizes[-1]}" if len(sizes) > 1 else str(sizes[0]) for sizes in axes)
    return f"[{','.join(words)}]"


def _advice_line(contract: str) -> str:
    return (
        f"no case fails under --precision {contract}. Use that only if the kernel does round so: "
        "a small fault can hide there too"
    )
