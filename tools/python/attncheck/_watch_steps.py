"""What the operations that a model runs say about its attention."""

import collections
import enum
import functools
import re
from collections.abc import Iterable
from typing import Any

import torch

from attncheck._watch_cases import Case

# By its class's name, such a module is one that attends.
ATTENTION_CLASS = re.compile(r"(Attention|Attn|DeltaNet)\d*$")
# Attention with relative positions takes a few more products between its scores and its softmax.
PRODUCTS_REMEMBERED = 8


class Step(enum.Enum):
    OTHER = enum.auto()
    PRODUCT = enum.auto()
    SOFTMAX = enum.auto()
    SDPA = enum.auto()
    MULTI_HEAD = enum.auto()  # written in Python, around one of the others
    FAST_PATH = enum.auto()  # a whole layer of torch.nn in one operator
    KERNEL = enum.auto()  # any other operator for attention


STEPS = {
    **dict.fromkeys(("matmul", "__matmul__", "mm", "bmm", "baddbmm", "einsum"), Step.PRODUCT),
    "softmax": Step.SOFTMAX,
    "scaled_dot_product_attention": Step.SDPA,
    "multi_head_attention_forward": Step.MULTI_HEAD,
    "_native_multi_head_attention": Step.FAST_PATH,
    "_transformer_encoder_layer_fwd": Step.FAST_PATH,
}


@functools.cache
def step_named(name: str) -> Step:
    # An overload of an operator is called `NAME.default` or the like.
    operator = name.partition(".")[0]
    return STEPS.get(operator, Step.KERNEL if re.search("attention|attn", operator) else Step.OTHER)


class WrittenOut:
    """Notices a product, a softmax over it, and a product with that, by their sizes."""

    def __init__(self) -> None:
        self._products: collections.deque[int] = collections.deque(maxlen=PRODUCTS_REMEMBERED)
        self._weights: int | None = None

    def ends_with(self, step: Step, operands: Iterable[Any], result: Any) -> bool:
        if not isinstance(result, torch.Tensor):
            return False
        if step is Step.SOFTMAX:
            is_over_scores = result.dim() >= 3 and result.numel() in self._products
            self._weights = result.numel() if is_over_scores else None
            return False
        if any(isinstance(x, torch.Tensor) and x.numel() == self._weights for x in operands):
            self._weights = None
            self._products.clear()
            return True
        self._products.append(result.numel())
        return False


class Claim:
    """The contract that a back end claims by the way in which it works."""

    def __init__(self, is_eager: bool = False, is_fused: bool = False) -> None:
        self._stepwise = is_eager
        self._fused = is_fused

    def note(self, step: Step, result: Any) -> None:
        if step is Step.SDPA:
            self._fused = True
        elif step is Step.PRODUCT and isinstance(result, torch.Tensor):
            self._stepwise |= result.element_size() == 2

    def contract(self, case: Case, device: Any) -> str:
        # The reference has the operands as autocast rounds them. Other code may not round them.
        may_round_operands = case.autocast is not None and not self._fused
        contract = "eager" if self._stepwise or may_round_operands else "fused"
        if device.type == "cuda" and case.inputs["q"].dtype == torch.float32:
            if torch.backends.cuda.matmul.fp32_precision == "tf32":
                return "tf32"
            # That is how SDPA's memory-efficient kernel multiplies f32.
            return f"{contract},3xtf32" if self._fused else contract
        return contract
