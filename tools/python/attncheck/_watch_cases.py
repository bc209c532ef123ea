"""From the arguments of an attention call to a case of `softmax`, and the reading of PyTorch's."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch

# A key under such a bias has no weight in any type. Reading it as hidden tells which rows are
# padding throughout, where back ends differ and no model reads the answer.
HIDING_BIAS = -1e9


class NotInterpreted(Exception):
    """A call whose meaning is not known. The message says why."""


def on_host(tensor: Any, dtype: Any = None) -> Any:
    return _copied(tensor, "cpu", dtype)


def _copied(tensor: Any, device: Any, dtype: Any) -> Any:
    """A copy, since the back end may overwrite what it is given."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain:
        raise NotInterpreted(f"it has a {type(tensor).__name__} in place of a tensor")
    if tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        raise NotInterpreted("it has a nested, sparse or meta tensor")
    return tensor.detach().to(device, dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass
class Case:
    out_shape: tuple[int, ...]  # as the caller reads the result
    autocast: Any  # the type that autocast gives the operands, or None
    sequence_first: bool = False  # in the result
    inputs: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=lambda: {"empty_rows": "any"})
    hints: list[str] = field(default_factory=list)  # shown if the call fails

    @property
    def queries(self) -> int:
        return int(self.inputs["q"].shape[2])

    @property
    def keys(self) -> int:
        return int(self.inputs["k"].shape[2])

    def operand(self, tensor: Any) -> Any:
        """As a matrix product gets it. One on a GPU stays there, for the GPU oracle."""
        is_on_gpu = isinstance(tensor, torch.Tensor) and tensor.is_cuda
        return _copied(tensor, tensor.device if is_on_gpu else "cpu", self.autocast)

    def set_operands(self, q: Any, k: Any, v: Any) -> None:
        """Each is [batch, heads, length, channels], where a batch or a head of one is shared."""
        batch = max(q.shape[0], k.shape[0], v.shape[0])
        key_heads = math.lcm(k.shape[1], v.shape[1])
        self.inputs["q"] = q.expand(batch, key_heads if q.shape[1] == 1 else -1, -1, -1)
        for name, tensor in (("k", k), ("v", v)):
            if tensor.shape[1] != key_heads:
                tensor = tensor.repeat_interleave(key_heads // tensor.shape[1], dim=1)
            self.inputs[name] = tensor.expand(batch, -1, -1, -1)

    def add_bias(self, bias: Any) -> None:
        if "bias" in self.inputs:
            bias = self.inputs["bias"].double() + bias
        self.inputs["bias"] = bias

    def add_mask(self, mask: Any, window: int | None = None) -> None:
        """True attends in a boolean one, and any other is added to the scores."""
        if mask.dtype != torch.bool:
            hidden = mask <= max(torch.finfo(mask.dtype).min / 2, HIDING_BIAS)
            bias = mask.masked_fill(hidden, 0)
            if bias.any():
                self.add_bias(self.operand(bias))
            mask = ~hidden
        if mask.all():
            return
        band = None if "causal" in self.params else self._state_band(mask, window)
        if band is None or not (mask == band).all():
            self.inputs["mask"] = mask

    def _state_band(self, mask: Any, window: int | None) -> Any:
        """Gives as parameters the causal band that holds a mask, if one does, and returns it.

        The oracle then skips what is outside, and a diagnosis can name the band's edge.
        """
        whole = torch.ones(self.queries, self.keys, dtype=torch.bool, device="cpu")
        for align, corner in (("bottom_right", self.keys - self.queries), ("top_left", 0)):
            band = whole.tril(corner)
            if self.queries > 1 and not (mask & ~band).any():
                self.params |= {"causal": True, "align": align}
                if window and not (mask & whole.tril(corner - window)).any():
                    self.params["window_left"] = window - 1
                    return band.triu(corner - window + 1)
                return band
        return None

    def read_result(self, out: Any) -> Any:
        """As [batch, heads, queries, channels]."""
        out = self.operand(out)
        if out.numel() != math.prod(self.out_shape):
            raise NotInterpreted(
                f"its result has the shape {list(out.shape)}, not {list(self.out_shape)}"
            )
        if out.shape != self.out_shape:
            self.hints.append(
                f"the result has the shape {list(out.shape)}, and is read as {list(self.out_shape)}"
            )
        batch, heads = self.inputs["q"].shape[:2]
        if self.sequence_first:
            return out.reshape(batch, self.queries, heads, -1).transpose(1, 2)
        return out.reshape(batch, heads, self.queries, -1)


def autocast_type(query: Any) -> Any:
    device = query.device.type
    is_on = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_on and query.dtype != torch.float64 else None


def refuse_dropout(probability: float) -> None:
    if probability > 0:
        raise NotInterpreted(
            f"it drops weights at random (p = {probability:g}). Call model.eval(), or set the "
            "attention dropout to 0"
        )


def read_sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Case:
    """Takes the arguments of F.scaled_dot_product_attention."""
    refuse_dropout(dropout_p)
    case = Case((), autocast_type(query))
    q, k, v = (case.operand(tensor) for tensor in (query, key, value))
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])

    def with_four_axes(tensor: Any) -> Any:
        tensor = tensor[(None,) * (4 - tensor.dim())]
        if math.prod(tensor.shape[:-3]) > 1:
            tensor = tensor.expand(*batch, -1, -1, -1)
        return tensor.flatten(0, -4)

    case.set_operands(with_four_axes(q), with_four_axes(k), with_four_axes(v))
    shape = (*batch, case.inputs["q"].shape[1], case.queries, v.shape[-1])
    case.out_shape = shape[-max(q.dim(), k.dim(), v.dim()) :]
    if scale is not None:
        case.params["scale"] = float(scale)
    # Importing that module takes seconds, and no call has its masks without it.
    biases = sys.modules.get("torch.nn.attention.bias")
    if biases is not None and isinstance(attn_mask, biases.CausalBias):
        from_end = attn_mask.variant == biases.CausalVariant.LOWER_RIGHT
        case.params |= {"causal": True, "align": "bottom_right" if from_end else "top_left"}
        return case
    if is_causal:
        case.params |= {"causal": True, "align": "top_left"}
    if attn_mask is not None:
        case.add_mask(with_four_axes(on_host(attn_mask)))
    return case
