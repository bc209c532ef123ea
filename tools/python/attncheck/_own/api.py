"""check and replay, for a kernel whose definition is the user's own function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from attncheck._gate import Selection
from attncheck._loading import load_function
from attncheck._options import ViewOptions, to_words
from attncheck._own import case as files
from attncheck._own.calls import Entry, Kernel, LocalKernel, by_keywords, signature_of
from attncheck._own.definition import Definition, storage_type
from attncheck._own.drawing import Drawing, Source
from attncheck._own.gate import Gate
from attncheck._own.isolation import IsolatedKernel, NotLoaded
from attncheck._own.native import type_name
from attncheck._own.probes import Inputs
from attncheck._own.settings import Settings, usable_device
from attncheck._report import Report

_REPLAY_OPTIONS = [
    *ViewOptions.__annotations__,
    "precision",
    "untrusted",
    "timeout",
    "threads",
    "device",
]
_CHECK_OPTIONS = [
    *_REPLAY_OPTIONS,
    "dtype",
    "gradients",
    "property",
    "require",
    "seed",
    "cases",
    "failures",
]


def check(impl: Any, reference: Any, inputs: Any, options: Mapping[str, Any]) -> Report:
    if not callable(reference) or not callable(inputs):
        raise ValueError(
            "reference= and inputs= go together: a PyTorch function, and a function from a seed to "
            "a dict of its arguments"
        )
    selection = _select(impl)
    settings = _settings("check", selection, reference, _words(options, _CHECK_OPTIONS), "fused")
    gate = Gate(settings)
    named_device = settings.last("device")
    device = None if named_device is None else usable_device(named_device)

    def draw(seed: int) -> Any:
        drawn = inputs(seed)
        if not isinstance(drawn, Mapping):
            return drawn
        return {name: _moved(value, device) for name, value in drawn.items()}

    def require_usable(given: Inputs) -> None:
        _require_signatures(given, reference, selection.function)
        _require_type(given, settings.words.get("dtype", []))
        tensors = [value for value in given.values() if isinstance(value, torch.Tensor)]
        settings.device = str(tensors[0].device) if tensors else "cpu"

    drawing = Drawing(_definition(reference), gate.seed, gate.cases, gate.gradients)
    with _opened(selection, settings) as kernel:
        gate.run(kernel, drawing, [Source(draw, require=require_usable)])
    return gate.finish()


def replay(path: Path, impl: Any, reference: Any, options: Mapping[str, Any]) -> Report:
    """With `reference`, the answers and budgets are made anew, and else they are the file's."""
    words = _words(options, _REPLAY_OPTIONS)
    device = usable_device(words.get("device", ["cpu"])[-1])
    example, selection = files.load(path, device), _select(impl)
    settings = _settings("replay", selection, reference, words, example.contract)
    settings.arguments.insert(1, str(path))
    settings.device = str(device)
    words["input"] = [str(path)]
    gate = Gate(settings)
    with _opened(selection, settings) as kernel:
        gate.replay(kernel, example, None if reference is None else _definition(reference))
    return gate.finish()


def load_by_name(target: str) -> Entry:
    """In the kernel's own process."""
    try:
        return by_keywords(load_function(target))
    except ValueError as error:
        raise NotLoaded(str(error)) from None


def _words(options: Mapping[str, Any], known: list[str]) -> dict[str, list[str]]:
    given = {name: v for name, v in options.items() if v is not None and v is not False}
    if given.get("arrays") == "torch":
        del given["arrays"]
    for name in sorted(given.keys() - set(known)):
        raise ValueError(
            f"{name}= does not apply with reference=, where inputs(seed) gives the shapes and the "
            f"parameters. Known: {', '.join(sorted(known))}"
        )
    return to_words(given, known)


def _select(impl: Any) -> Selection:
    selection = Selection(impl)
    if len(selection.names) != 1 or not selection.names[0].startswith("py:"):
        raise ValueError(
            'reference= checks one PyTorch function, or its name as "py:FILE:FUNCTION"'
        )
    return selection


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _definition(reference: Callable[..., Any]) -> Definition:
    entry = by_keywords(reference)
    return Definition(lambda inputs: entry.function(inputs, {}))


def _settings(
    command: str, selection: Selection, reference: Any, words: dict[str, list[str]], contract: str
) -> Settings:
    name = selection.names[0]
    spelt = repr(name) if selection.function is None else _name_of(selection.function)
    typed = [word for option in words for value in words[option] for word in (f"--{option}", value)]
    return Settings(
        command=command,
        arguments=[command, "--impl", name, *typed],
        words=words,
        variant="reference" if reference is None else _name_of(reference),
        implementation=name,
        default_contract=contract,
        replay_line=lambda file, _seed: (
            f"attncheck.replay({file!r}, {spelt if spelt != '<lambda>' else 'function'})"
        ),
    )


@contextlib.contextmanager
def _opened(selection: Selection, settings: Settings) -> Iterator[Kernel]:
    untrusted = settings.flag("untrusted")
    if untrusted and selection.function is not None:
        selection.move_to_own_process()
    with settings.threads_limited():
        if selection.function is None:
            target = selection.names[0].removeprefix("py:")
            with IsolatedKernel(load_by_name, [target], untrusted) as kernel:
                yield kernel
        else:
            yield LocalKernel(by_keywords(selection.function))


def _moved(value: Any, device: torch.device | None) -> Any:
    return value.to(device) if device and isinstance(value, torch.Tensor) else value


def _require_signatures(given: Inputs, reference: Any, kernel: Any) -> None:
    """A kernel may also name `grad_out`, and outputs, which are not known yet."""
    parameters = signature_of(reference).parameters.values()
    for p in parameters:
        if p.kind is p.POSITIONAL_ONLY:
            raise ValueError(f"the reference's argument '{p.name}' cannot be passed by keyword")
        is_named = p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if is_named and p.default is p.empty and p.name not in given:
            raise ValueError(f"the reference needs '{p.name}', which inputs(seed) does not give")
    if kernel is None:
        return
    both = [*parameters, *signature_of(kernel).parameters.values()]
    if not any(p.kind is p.VAR_KEYWORD for p in both):
        for name in sorted(given.keys() - {p.name for p in both}):
            raise ValueError(f"neither the kernel nor the reference takes the input '{name}'")


def _require_type(given: Inputs, asked: list[str]) -> None:
    storage = storage_type(given)
    for name in asked:
        if name not in (type_name(storage), str(storage).removeprefix("torch.")):
            raise ValueError(
                f"dtype={name}, but inputs(seed) gives {type_name(storage)}. With reference=, the "
                "inputs decide the types"
            )
