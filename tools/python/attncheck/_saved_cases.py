"""The counterexamples that made a test fail, kept for its next run."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attncheck._options import ViewOptions

# A case stays a counterexample when one of these changes.
INCIDENTAL = {"seed", "cases", "shard", "threads", "failures", *ViewOptions.__annotations__}


def name_of_call(impl: Any, options: Mapping[str, Any]) -> str:
    """It changes with any limit or contract, which may rule a saved case out."""
    stated = {name: value for name, value in options.items() if name not in INCIDENTAL}
    return _digest(json.dumps([impl, stated], sort_keys=True, default=_lasting_form))


def _lasting_form(value: Any) -> Any:
    """The same in the next process, unlike an address or the order of a set."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if callable(value):
        return getattr(value, "__qualname__", type(value).__qualname__)
    return str(value)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class SavedCases:
    """Each test has a folder of its own, so that workers of pytest-xdist never share one."""

    def __init__(self, root: Path, test: str) -> None:
        self._folder = root / _digest(test)

    def of_call(self, call: str) -> list[Path]:
        return sorted((self._folder / call).glob("*.safetensors"))

    def keep(self, call: str, file: Path) -> None:
        copy = self._folder / call / file.name
        if file.is_file() and not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
