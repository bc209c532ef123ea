"""Python's keywords, and the command line's options that they stand for."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypedDict

File = str | os.PathLike[str]
OneOrMore = str | Iterable[str]
Impl = str | Callable[..., Any]
Params = Mapping[str, Any] | OneOrMore
Dims = Mapping[str, int | str | Iterable[int | str]] | OneOrMore


class KernelOptions(TypedDict, total=False):
    threads: int | None
    timeout: float | None
    device: object
    arrays: str | None
    score_mod: Callable[..., Any] | None
    mask_mod: Callable[..., Any] | None


class ViewOptions(TypedDict, total=False):
    report: File | None
    junit: File | None
    markdown: File | None
    html: File | None


class JudgeOptions(KernelOptions, ViewOptions, total=False):
    precision: str | None


class WatchOptions(ViewOptions, total=False):
    precision: str | None
    oracle: str | None
    failures: File | None


class ReplayOptions(JudgeOptions, total=False):
    untrusted: bool
    reference: Callable[..., Any] | None


class RunOptions(KernelOptions, total=False):
    dtype: object
    always: OneOrMore | None
    dim: Dims | None
    dims: Dims | None
    layout: Mapping[str, str] | OneOrMore | None


class CompareOptions(RunOptions, JudgeOptions, total=False):
    rows: int | str | range | None
    heads: int | str | range | None
    oracle: str | None


class CheckOptions(RunOptions, ReplayOptions, total=False):
    variant: OneOrMore | None
    property: OneOrMore | None
    require: OneOrMore | None
    param: Params | None
    params: Params | None
    captured: File | Iterable[File] | None
    without: OneOrMore | None
    model: File | None
    gradients: bool
    large: bool
    oracle: str | None
    seed: int | None
    cases: int | None
    shard: str | None
    inputs: Callable[[int], Mapping[str, Any]] | None
    failures: File | None


def to_words(given: Mapping[str, Any], known: Iterable[str]) -> dict[str, list[str]]:
    """The values of each option, as they would be typed."""
    words: dict[str, list[str]] = {}
    for keyword, value in given.items():
        if keyword not in known:
            raise TypeError(f"unknown keyword '{keyword}'. Known: {', '.join(sorted(known))}")
        option = {"params": "param", "dims": "dim"}.get(keyword, keyword)
        if value is not None:
            words.setdefault(option, []).extend(_words_of(option, value))
    return words


def _words_of(option: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{name}={_assigned_text(option, item)}" for name, item in value.items()]
    if isinstance(value, list | tuple | set | frozenset):
        return [word for item in value for word in _words_of(option, item)]
    return [_text(option, value)]


def _assigned_text(option: str, value: Any) -> str:
    if option == "param":
        return json.dumps(value, default=_plain)
    return ",".join(_words_of(option, value))


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"a parameter is a number, a word, a list or None, not {value!r}")
    return value.tolist()


def _text(option: str, value: Any) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, range):
        if value.step == 1:
            return f"{value.start}..{value.stop - 1}"
        return ",".join(map(str, value))
    if option == "dtype":
        # torch.bfloat16, numpy.float16 and jax.numpy.float32 all end in a name that is known.
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    return str(value)
