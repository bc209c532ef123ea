"""Where attention calls are overheard. All watches share these taps, so none hears a call twice.

Nothing is set on a model. Hooks there would be copied with it, would miss an interrupt, and would
turn off the fast path of torch.nn.TransformerEncoderLayer, which changes its results.
"""

import contextlib
import functools
import inspect
import math
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import (
    TorchFunctionMode,
    _get_current_function_mode,
    _get_current_function_mode_stack,
    _pop_mode_temporarily,
)

from attncheck._watch import Watch
from attncheck._watch_cases import Case, NotInterpreted, read_sdpa
from attncheck._watch_steps import ATTENTION_CLASS, Claim, Step, WrittenOut, step_named
from attncheck._watch_transformers import BackEnd, read_interface_call

Function = Callable[..., Any]
SDPA = torch._C._nn.scaled_dot_product_attention
FLEX = torch.ops.higher_order.flex_attention

FAST_PATH = (
    "PyTorch's fast path hides the attention inside one operator. Turn it off with "
    "torch.backends.mha.set_fastpath_enabled(False)"
)
WRITTEN_OUT = (
    "the attention is written out in the module, so no call states what is meant. For "
    "nn.MultiheadAttention, pass need_weights=False"
)
UNSEEN = "it ran without a call to the AttentionInterface or to scaled_dot_product_attention"
COMPILED = "attention ran inside torch.compile. Watch the model uncompiled"
DIRECT_FLEX = "flex_attention is judged only as a back end of the AttentionInterface"


@dataclass
class _Running:
    module: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    attended: bool = False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.running: list[_Running] = []  # watched modules, outermost first
        self.claim: Claim | None = None  # of the back end that is running, if one is
        self.written_out = WrittenOut()


class _Shared:
    def __init__(self) -> None:
        self.watches: tuple[Watch, ...] = ()
        self.lock = threading.RLock()
        self.patches = contextlib.ExitStack()
        self.tapped_sdpa: Function | None = None
        # Compiled code cannot be judged, but whenever it runs it does assign the reason to this.
        self.compiled_call = ""


_thread = _Thread()
_shared = _Shared()


@contextlib.contextmanager
def tapped(watch: Watch) -> Iterator[None]:
    try:
        with _shared.lock:
            _shared.watches += (watch,)
            if len(_shared.watches) == 1:
                _install()
        with _listening():
            yield
    finally:
        with _shared.lock:
            if _shared.compiled_call:
                watch._list("", "compiled", _shared.compiled_call)
            _shared.watches = tuple(other for other in _shared.watches if other is not watch)
            if not _shared.watches:
                _shared.compiled_call = ""
                _shared.patches.close()


def _install() -> None:
    _patch(torch.nn.Module, "__call__", _tap_module_call)
    _patch(torch.overrides, "has_torch_function", _tap_has_torch_function)
    _tap_replaced_sdpa()
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _patch(modeling.AttentionInterface, "__getitem__", _tap_lookup)
        # Before version 5, a model calls its eager function directly.
        if hasattr(modeling.AttentionInterface, "get_interface"):
            _patch(modeling.AttentionInterface, "get_interface", _tap_get_interface)


def _patch(owner: Any, name: str, tap: Callable[[Function], Function]) -> Function:
    original = getattr(owner, name)
    was_inherited = name not in vars(owner)
    tapped_function = tap(original)

    def restore() -> None:
        # What someone has put there since is theirs to remove. Around it, a tap only passes on.
        if vars(owner).get(name) is not tapped_function:
            return
        if was_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)

    _shared.patches.callback(restore)
    setattr(owner, name, tapped_function)
    return tapped_function


class _Mode(TorchFunctionMode):
    """It sees an operator under any name that a model has for it."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if torch.compiler.is_compiling():
            if function is SDPA:
                _shared.compiled_call = COMPILED
            elif function is FLEX:
                _shared.compiled_call = DIRECT_FLEX
            return function(*arguments, **keywords)
        step = step_named(getattr(function, "__name__", ""))
        if step is Step.OTHER:
            return function(*arguments, **keywords)
        if step is Step.MULTI_HEAD:
            with self:
                return torch.overrides.redispatch_function(function, types, arguments, keywords)
        if step is Step.SDPA and _thread.claim is None:
            return _overhear_sdpa("sdpa", function, arguments, keywords)
        result = function(*arguments, **keywords)
        if _thread.claim is not None:
            _thread.claim.note(step, result)
        elif step is Step.FAST_PATH:
            _list(_callers(), "fast path", FAST_PATH)
        elif step is Step.KERNEL:
            _list(_callers(), function.__name__, "the arguments of that operator are not known")
        elif _thread.written_out.ends_with(step, arguments, result):
            _list(_callers(), "written out", WRITTEN_OUT)
        return result


_MODE = _Mode()


def _listening() -> Any:
    """A mode belongs to one thread, and is off inside what it has passed on, such as `backward`."""
    return contextlib.nullcontext() if _MODE in _get_current_function_mode_stack() else _MODE


def _not_listening() -> Any:
    is_on_top = _get_current_function_mode() is _MODE
    return _pop_mode_temporarily() if is_on_top else contextlib.nullcontext()


def _tap_has_torch_function(original: Function) -> Function:
    """torch.nn asks this before it takes a fast path, which it would leave for the mode's sake."""

    def has_torch_function(tensors: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(tensors)
        with _not_listening():
            return original(tensors)

    return has_torch_function


def _tap_module_call(original: Function) -> Function:
    def call(module: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or not _hearers([module]):
            return original(module, *arguments, **keywords)
        _tap_replaced_sdpa()
        running = _Running(module, arguments, keywords)
        try:
            _thread.running.append(running)
            with _listening():
                result = original(module, *arguments, **keywords)
            if _thread.claim is None:
                _list_what_was_hidden(running)
            return result
        finally:
            _thread.running.pop()

    return call


def _list_what_was_hidden(running: _Running) -> None:
    if _shared.compiled_call:
        _list(_callers(), "compiled", _shared.compiled_call)
        _shared.compiled_call = ""
    elif not running.attended and ATTENTION_CLASS.search(type(running.module).__name__):
        _list(_callers(), "unknown", UNSEEN)


def _tap_replaced_sdpa() -> None:
    """Kernels are tried out by assigning them to that name, at any time."""

    def tap(replacement: Function) -> Function:
        @functools.wraps(replacement)
        def sdpa(*arguments: Any, **keywords: Any) -> Any:
            if torch.compiler.is_compiling() or _thread.claim is not None:
                return replacement(*arguments, **keywords)
            return _overhear_sdpa("replaced sdpa", replacement, arguments, keywords)

        return sdpa

    if F.scaled_dot_product_attention not in (SDPA, _shared.tapped_sdpa):
        with _shared.lock:
            _shared.tapped_sdpa = _patch(F, "scaled_dot_product_attention", tap)


def _tap_get_interface(original: Function) -> Function:
    def get_interface(interface: Any, attn_implementation: str, default: Function) -> Any:
        function = original(interface, attn_implementation, default)
        if torch.compiler.is_compiling():
            _shared.compiled_call = COMPILED
            return function
        return _tap_back_end(BackEnd(attn_implementation or "eager", function, default))

    return get_interface


def _tap_lookup(original: Function) -> Function:
    def lookup(interface: Any, name: str) -> Any:
        function = original(interface, name)
        # Outside the model, someone may be fetching it to register it again later.
        if torch.compiler.is_compiling() or not _thread.running:
            return function
        return _tap_back_end(BackEnd(name, function))

    return lookup


def _tap_back_end(back_end: BackEnd) -> Function:
    @functools.wraps(back_end.function)
    def attend(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling() or _thread.claim is not None:
            return back_end.function(*arguments, **keywords)
        return _overhear(
            [*arguments[:1], *_callers()],
            back_end.name,
            Claim(back_end.is_eager, back_end.is_flash),
            read=lambda: read_interface_call(back_end, arguments, keywords, _model_arguments),
            run=lambda: back_end.function(*arguments, **keywords),
        )

    return attend


def _model_arguments() -> Mapping[str, Any]:
    model_class = sys.modules["transformers.modeling_utils"].PreTrainedModel
    for running in reversed(_thread.running):
        if isinstance(running.module, model_class):
            names = inspect.signature(running.module.forward).parameters
            return dict(zip(names, running.arguments, strict=False)) | running.keywords
    return {}


def _overhear_sdpa(name: str, function: Function, arguments: Any, keywords: Any) -> Any:
    return _overhear(
        _callers(),
        name,
        Claim(is_fused=function is SDPA),
        read=lambda: read_sdpa(*arguments, **keywords),
        run=lambda: function(*arguments, **keywords),
    )


def _overhear(
    callers: list[Any], back_end: str, claim: Claim, read: Callable[[], Case], run: Function
) -> Any:
    """Whatever goes wrong in reading a call, the model gets what it would have got."""
    hearers = _hearers(callers)
    if not hearers:
        return run()
    case: Case | Exception
    try:
        with _not_listening():
            case = read()
    except Exception as error:
        case = error

    compiled_before = _shared.compiled_call
    try:
        _thread.claim = claim
        result = run()
    finally:
        _thread.claim = None
        # A back end that is compiled inside is judged like any other.
        _shared.compiled_call = compiled_before

    with _not_listening():
        try:
            if isinstance(case, Exception):
                raise case
            _mark_attended()
            if math.prod(case.out_shape) == 0:
                return result
            returned = result[0] if isinstance(result, tuple | list) else result
            out = case.read_result(returned)
        except Exception as error:
            reason = str(error) if isinstance(error, NotInterpreted) else repr(error)
            _list(callers, back_end, reason)
            return result
        contract = claim.contract(case, returned.device)
        for watch, module in hearers:
            watch._judge(module, back_end, case, out, contract)
    return result


def _list(callers: list[Any], back_end: str, reason: str) -> None:
    _mark_attended()
    for watch, module in _hearers(callers):
        watch._list(module, back_end, reason)


def _mark_attended() -> None:
    for running in _thread.running:
        running.attended = True


def _hearers(callers: list[Any]) -> list[tuple[Watch, str]]:
    """Each watch whose model has one of these modules, and its name for the first."""
    named = ((watch, watch._name_among(callers)) for watch in _shared.watches)
    return [(watch, name) for watch, name in named if name is not None]


def _callers() -> list[Any]:
    """The running modules, innermost first."""
    if _thread.running:
        return [running.module for running in reversed(_thread.running)]
    # `forward`, or another method, was called directly.
    callers = []
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            callers.append(frame.f_locals.get("self"))
        frame = frame.f_back
    return callers
