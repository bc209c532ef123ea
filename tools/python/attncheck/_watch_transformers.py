"""What a model of transformers means by a call to its AttentionInterface."""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from attncheck._watch_cases import Case, NotInterpreted, autocast_type, on_host, refuse_dropout

LEADING = ("module", "query", "key", "value", "attention_mask")
UNDERSTOOD = {
    *LEADING,
    *("scaling", "dropout", "is_causal", "sliding_window", "softcap", "position_bias"),
    *("s_aux", "sinks"),
}
# These select or weigh keys in some models, whether or not the eager function names them.
NOT_UNDERSTOOD = {"indices", "block_indices", "head_mask", "alibi", "block_table", "read_index"}


@dataclass
class BackEnd:
    name: str
    function: Callable[..., Any]
    eager: Callable[..., Any] | None = None  # the model's own function, where it is known

    @property
    def is_eager(self) -> bool:
        return self.name == "eager"

    @property
    def mask_function(self) -> Any:
        masking = sys.modules["transformers.masking_utils"]
        return masking.ALL_MASK_ATTENTION_FUNCTIONS.get(self.name)

    @property
    def is_flash(self) -> bool:
        masking = sys.modules["transformers.masking_utils"]
        return self.mask_function is masking.flash_attention_mask


def read_interface_call(
    back_end: BackEnd,
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    model_arguments: Callable[[], Mapping[str, Any]],
) -> Case:
    """`model_arguments` gives those of the innermost running PreTrainedModel."""
    given = _by_name(back_end, arguments, keywords)
    module = given["module"]
    # Only training drops weights, whatever a back end is passed.
    refuse_dropout((given.get("dropout") or 0) if getattr(module, "training", True) else 0)
    case = _operands(given)
    if given.get("scaling") is not None:
        case.params["scale"] = float(given["scaling"])
    if given.get("softcap"):
        case.params["softcap"] = float(given["softcap"])
    if (sinks := given.get("s_aux", given.get("sinks"))) is not None:
        case.inputs["sinks"] = on_host(sinks).flatten().double()
    if (bias := given.get("position_bias")) is not None:
        case.add_bias(on_host(bias, case.autocast))

    mask = given.get("attention_mask")
    if mask is not None and len(mask.shape) != 2:
        # It holds causality, the window and the padding.
        window = given.get("sliding_window")
        case.add_mask(_dense(mask, case), window if isinstance(window, int) else None)
    elif not back_end.is_eager:
        _ImpliedMask(case, back_end, given).state(mask, model_arguments)
    elif mask is not None:
        case.add_mask(on_host(mask))
    return case


def _by_name(
    back_end: BackEnd, arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    names = list(LEADING)
    if len(arguments) > len(names):
        names += list(inspect.signature(back_end.function).parameters)[len(names) :]
    given = dict(zip(names[: len(arguments)], arguments, strict=True)) | dict(keywords)
    given = {name: value for name, value in given.items() if value is not None}
    # Most keywords only pass through on their way from `generate`.
    defining = set(inspect.signature(back_end.eager).parameters) if back_end.eager else set()
    for name in sorted(given.keys() & (defining | NOT_UNDERSTOOD) - UNDERSTOOD):
        if not isinstance(given[name], bool):
            raise NotInterpreted(f"the meaning of its argument '{name}' is not known")
    if "Paged" in type(given.get("cache")).__name__:
        raise NotInterpreted("its keys are in the paged cache of continuous batching")
    return given


def _operands(given: Mapping[str, Any]) -> Case:
    case = Case((), autocast_type(given["query"]), sequence_first=True)
    q, k, v = (case.operand(given[name]) for name in ("query", "key", "value"))
    if not q.dim() == k.dim() == v.dim() == 4:
        raise NotInterpreted("its query, key and value do not each have four axes")
    case.set_operands(q, k, v)
    batch, heads = case.inputs["q"].shape[:2]
    case.out_shape = (batch, case.queries, heads, v.shape[3])
    return case


def _dense(mask: Any, case: Case) -> Any:
    if hasattr(mask, "mask_mod"):
        from torch.nn.attention.flex_attention import create_mask

        batch, heads = mask.shape[:2]
        mask = create_mask(
            mask.mask_mod, batch, heads, case.queries, case.keys, mask.kv_indices.device
        )
    return on_host(mask)[..., : case.keys]


class _ImpliedMask:
    """What a back end has to work out itself when it gets no mask, or only the padding."""

    def __init__(self, case: Case, back_end: BackEnd, given: Mapping[str, Any]) -> None:
        self._case = case
        self._back_end = back_end
        self._given = given
        self._causal = bool(given.get("is_causal", getattr(given["module"], "is_causal", True)))
        # Any other mask function leaves a mask out only where causality is all that it would hold.
        self._mask_is_partial = back_end.mask_function is None or back_end.is_flash

    def state(self, padding: Any, model_arguments: Callable[[], Mapping[str, Any]]) -> None:
        self._state_positions()
        if padding is None and self._back_end.mask_function is None:
            padding = self._lost_padding(model_arguments())
        if padding is not None:
            self._state_padding(on_host(padding) != 0)
        elif not self._state_packing() and self._causal:
            self._use_keys(self._keys_in_use())

    def _state_positions(self) -> None:
        params = self._case.params
        params |= {"causal": self._causal, "align": "bottom_right"}
        window = self._given.get("sliding_window")
        if window is not None:
            if not isinstance(window, int):
                raise NotInterpreted(f"its sliding_window is {window!r}, not a number of keys")
            # It counts the query itself.
            params["window_left"] = window - 1
            if not self._causal:
                params["window_right"] = window - 1

    def _lost_padding(self, model_arguments: Mapping[str, Any]) -> Any:
        """The model was given it, and builds no mask for a back end without a mask function."""
        is_cross = not self._causal and model_arguments.get("encoder_hidden_states") is not None
        padding = model_arguments.get("encoder_attention_mask" if is_cross else "attention_mask")
        if not isinstance(padding, torch.Tensor) or padding.dim() != 2 or padding.all():
            return None
        # A speech encoder is given one for its frames, and means nothing by it.
        fits = self._causal or padding.shape[1] == self._case.keys
        if not fits or padding.shape[0] != self._case.out_shape[0]:
            return None
        name = self._back_end.name
        self._case.hints.append(
            f"the batch is padded, but '{name}' got no mask, because it has no mask function: "
            f"call AttentionMaskInterface.register({name!r}, sdpa_mask)"
        )
        return padding

    def _state_padding(self, present: Any) -> None:
        """A sliding cache holds the last of these tokens, and a static one has slots to spare."""
        case = self._case
        present = present[:, -case.keys :]
        used = present.shape[1]
        self._use_keys(used)
        mask = torch.nn.functional.pad(present, (0, case.keys - used))[:, None, None, :]
        if self._causal or case.queries == used:
            # Such back ends leave out the queries that are padding too.
            mask = mask & present[:, None, -case.queries :, None]
        case.add_mask(mask)

    def _state_packing(self) -> bool:
        case = self._case
        offsets = self._given.get("cu_seq_lens_q")
        key_offsets = self._given.get("cu_seq_lens_k", offsets)
        positions = self._positions()
        is_one_whole_row = case.out_shape[0] == 1 and case.queries == case.keys
        if offsets is None and self._mask_is_partial and is_one_whole_row and positions is not None:
            starts = (positions[0, 1:] == positions[0].min()).nonzero().flatten() + 1
            if len(starts) > 0:
                offsets = key_offsets = torch.tensor([0, *starts, case.queries], device="cpu")
        if offsets is None:
            return False
        case.inputs |= {"cu_seqlens": on_host(offsets), "cu_seqlens_k": on_host(key_offsets)}
        return True

    def _positions(self) -> Any:
        """[batch, queries], if the call has them in that form."""
        positions = self._given.get("position_ids")
        is_usual = positions is not None and positions.shape[1:] == (self._case.queries,)
        return on_host(positions) if is_usual else None

    def _keys_in_use(self) -> int:
        case = self._case
        if not self._mask_is_partial:
            # More keys than queries are then the empty slots of a static cache.
            return case.queries if case.queries > 1 else case.keys
        # Nothing says so outright, but such slots lie past the last position and hold zeros.
        positions = self._positions()
        used = case.queries if positions is None else max(int(positions.max()) + 1, case.queries)
        return case.keys if case.inputs["k"][:, :, used:].any() else min(used, case.keys)

    def _use_keys(self, used: int) -> None:
        case = self._case
        if used < case.keys:
            case.inputs["kv_len"] = torch.full(case.out_shape[:1], used, device="cpu")
        elif used > case.keys:
            case.params["align"] = "top_left"
