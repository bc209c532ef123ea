"""watch, which judges the attention calls of a running PyTorch model."""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from attncheck._cases import _lend
from attncheck._options import File, WatchOptions, to_words
from attncheck._program import find_program
from attncheck._report import Report, make_report
from attncheck._venue import Venue, keeping_current_gpu

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from attncheck._watch_cases import Case


class Call:
    """One attention call. It holds a few figures, and none of its tensors."""

    __slots__ = ("_job", "_summary", "module")

    def __init__(self, module: str, job: Any, summary: Any) -> None:
        self.module = module  # its name in named_modules
        self._job = job
        self._summary = summary

    @property
    def verdict(self) -> Literal["pass", "fail", "inconclusive"]:
        verdict: Literal["pass", "fail", "inconclusive"] = self._summary.verdict()
        return verdict

    @property
    def report(self) -> Report:
        """On this call alone."""
        return make_report(*self._job.report_on(self._summary))

    @property
    def wrong_heads(self) -> list[int]:
        return [h for wrong in self.report.data["watch"]["failures"] for h in wrong["heads"]]

    def __repr__(self) -> str:
        return f"<attncheck call in {self.module!r}: {self.verdict}>"


class Watch:
    """What `watch` returns. Its calls and its report can be read at any time."""

    def __init__(
        self,
        model: Any,
        options: WatchOptions,
        arguments: Sequence[str] = (),
        on_call: Callable[[Call], object] | None = None,
    ) -> None:
        if "torch" not in sys.modules or not isinstance(model, sys.modules["torch"].nn.Module):
            raise TypeError(f"watch takes a torch.nn.Module, not a {type(model).__name__}")
        words = to_words(options, WatchOptions.__annotations__)
        folder: File = options.get("failures") or "failures"
        title = getattr(model, "name_or_path", "") or type(model).__name__
        find_program()
        self._native = importlib.import_module("attncheck._native")
        self._job = self._native.WatchJob(
            words, str(title), os.fsdecode(folder), list(arguments or ["watch", str(title)])
        )
        self._model = model
        self._precision = options.get("precision")
        self._oracle = options.get("oracle")
        # A wrong choice is refused before the model runs.
        Venue(self._oracle, model.parameters())
        self._on_call = on_call
        self._names: dict[int, tuple[str, Any]] = {}
        self._lock = threading.Lock()
        self._tapped = contextlib.ExitStack()
        self.calls: list[Call] = []

    @property
    def report(self) -> Report:
        with self._lock:
            return make_report(*self._job.report())

    def __enter__(self) -> Watch:
        from attncheck._watch_taps import tapped

        if self._model is None:
            raise RuntimeError("a watch serves one `with`. Call attncheck.watch again")
        # Holding each module keeps its id from passing to another.
        self._names = {id(module): (name, module) for name, module in self._model.named_modules()}
        self._model = None
        self._tapped.enter_context(tapped(self))
        return self

    def __exit__(self, exception: type[BaseException] | None, *_details: object) -> None:
        self._tapped.close()
        self._names = {}
        with self._lock:
            self._job.finish("" if exception is None else exception.__name__)

    def _name_among(self, modules: Iterable[Any]) -> str | None:
        """That of the first that belongs to the model."""
        for module in modules:
            if known := self._names.get(id(module)):
                return known[0]
        return None

    def _judge(self, module: str, back_end: str, case: Case, out: Any, contract: str) -> None:
        site = self._native.CallSite(module, back_end, case.hints)
        venue = Venue(self._oracle, [out])
        try:
            tensors = (_lend(case.inputs, venue), _lend({"out": out}, venue, staying=["out"]))
            terms = (json.dumps(case.params), self._precision or contract, venue.native)
            with keeping_current_gpu():
                self._add(module, lambda: self._job.judge_call(site, *tensors, *terms))
        except (ValueError, MemoryError) as error:
            self._list(module, back_end, str(error))

    def _list(self, module: str, back_end: str, reason: str) -> None:
        site = self._native.CallSite(module, back_end, [])
        self._add(module, lambda: self._job.list_call(site, reason))

    def _add(self, module: str, count: Callable[[], Any]) -> None:
        with self._lock:
            call = Call(module, self._job, count())
            self.calls.append(call)
        if self._on_call is not None:
            self._on_call(call)


def watch(model: Any, **options: Unpack[WatchOptions]) -> Watch:
    """Judges every attention call that `model` makes inside a `with`, on its real inputs.

    with attncheck.watch(model) as seen:
        model.generate(ids, max_new_tokens=8)
    assert seen.report.passed, seen.report

    `precision` names a contract in place of the one that the back end claims. Wrong calls are
    saved in `failures`, and the report's files are written at the end of the `with`.
    """
    return Watch(model, options)
