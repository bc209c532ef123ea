"""What the benchmark runs, in bf16, and the same work in PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import peers
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from .measuring import Form, Inputs

AXIAL_LAYERS = 3
PAGE_SLOTS = 16
CHUNK = 64


class Size(NamedTuple):
    batch: int
    heads: int
    length: int
    width: int


LAYER = Size(4, 32, 4096, 128)
# What the CPU's oracle judges in seconds. No choice between our kernels looks at batch or heads.
SAMPLE = Size(1, 1, 4096, 128)
TINY = Size(1, 1, 128, 32)


@dataclass
class Workload:
    variant: str
    params: dict[str, Any]
    inputs: Inputs
    # The speed-up to reach over the fastest of `rivals`. `beside` is only shown.
    target: float | None
    rivals: dict[str, Form]
    beside: dict[str, Form] = field(default_factory=dict)


def gaussian(size: tuple[int, ...], *names: str) -> Inputs:
    return {name: torch.randn(size, dtype=torch.bfloat16) for name in names}


def on_backend(backend: SDPBackend, form: Form) -> object:
    with sdpa_kernel(backend):
        return form()


def _against_sdpa(inputs: Inputs, form: Form, target: float | None) -> Workload:
    flash: Form = partial(on_backend, SDPBackend.FLASH_ATTENTION, form)
    cudnn: Form = partial(on_backend, SDPBackend.CUDNN_ATTENTION, form)
    return Workload("softmax", {"causal": True}, inputs, target, {"flash": flash}, {"cuDNN": cudnn})


def softmax(size: Size) -> Workload:
    inputs = gaussian(size, "q", "k", "v")
    return _against_sdpa(inputs, partial(peers.sdpa, causal=True, **inputs), 1)


def softmax_backward(size: Size) -> Workload:
    inputs = gaussian(size, "q", "k", "v", "grad_out")
    return _against_sdpa(inputs, partial(peers.causal_sdpa_with_gradients, **inputs), None)


def paged_decode(size: Size) -> Workload:
    """At LAYER, 64 sequences read 1 GiB of shuffled pages, 20 times an H100's cache.

    The rival copies half as many bytes, and so moves as many. The ratio to it is then the share of
    the memory's bandwidth.
    """
    sequences, key_heads = (64, 8) if size == LAYER else (2, 1)
    pages = sequences * size.length // PAGE_SLOTS
    inputs = gaussian((sequences, 4 * key_heads, 1, size.width), "q")
    inputs |= gaussian((pages, key_heads, PAGE_SLOTS, size.width), "k", "v")
    inputs["block_table"] = torch.randperm(pages, dtype=torch.int32).view(sequences, -1)
    inputs["kv_len"] = torch.full((sequences,), size.length, dtype=torch.int32)
    copy: Form = partial(torch.empty_like(inputs["k"]).copy_, inputs["k"])
    return Workload("softmax", {}, inputs, 0.8, {"a copy of as many bytes": copy})


def linear(size: Size) -> Workload:
    inputs = gaussian(size, "q", "k", "v")
    chunked: dict[str, Form] = {
        sums.__name__: partial(peers.chunked_linear, sums=sums, **inputs)
        for sums in (peers.sums_at_once, peers.sums_in_turn)
    }
    return Workload("linear", {"causal": True}, inputs, 3, chunked)


def chunked_delta(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    """Products are in the inputs' type. Decays and the triangular solve are in f32."""
    q, k, v, sums, beta = (x.unflatten(2, (-1, CHUNK)) for x in (q, k, v, log_decay, beta))
    sums, beta = sums.cumsum(-1).unsqueeze(-1), beta.unsqueeze(-1)
    between = (sums - sums.mT).tril().exp().tril().to(q.dtype)
    from_start, to_end = sums.exp().to(q.dtype), (sums[..., -1:, :] - sums).exp().to(q.dtype)
    overlaps = (k * beta @ k.mT * between).float()
    inverse = torch.linalg.solve_triangular(
        overlaps, torch.eye(CHUNK), upper=False, unitriangular=True
    ).to(q.dtype)
    fresh, reads = inverse @ (v * beta), inverse @ (k * beta * from_start)
    weights, queries, keys = q @ k.mT * between, q * from_start, k * to_end
    state = v.new_zeros(*v.shape[:2], k.shape[-1], v.shape[-1])
    outputs = []
    for n in range(q.shape[2]):
        updates = fresh[:, :, n] - reads[:, :, n] @ state
        outputs.append(queries[:, :, n] @ state + weights[:, :, n] @ updates)
        state = state * from_start[:, :, n, -1:] + keys[:, :, n].mT @ updates
    return torch.cat(outputs, 2) * q.shape[-1] ** -0.5


def delta_rule(size: Size) -> Workload:
    inputs = gaussian(size, "q", "k", "v")
    inputs["k"] = functional.normalize(inputs["k"], dim=-1)
    inputs["log_decay"] = -torch.rand(size[:3]) / 10
    inputs["beta"] = torch.rand(size[:3], dtype=torch.bfloat16)
    return Workload("gated_delta", {}, inputs, None, {"chunked": partial(chunked_delta, **inputs)})


def axial(size: Size, per_line: bool) -> Workload:
    side, channels = {LAYER: (32, 64), SAMPLE: (16, 64), TINY: (4, 16)}[size]
    block = {"x": torch.randn(1, side, side, side, channels)}
    for index in range(3 * AXIAL_LAYERS):
        block[f"bias.{index}"] = torch.randn(side, side)
        for name in "qk":
            block[f"{name}.{index}.weight"] = torch.randn(channels, channels) / channels**0.5
    for layer in range(AXIAL_LAYERS):
        block[f"out.{layer}.weight"] = torch.randn(channels, channels) / channels**0.5
        block[f"norms.{layer}.weight"] = 1 + torch.randn(channels) / 10
        for name in ("out", "norms"):
            block[f"{name}.{layer}.bias"] = torch.randn(channels) / 10
    block = {name: tensor.bfloat16() for name, tensor in block.items()}
    block["valid"] = torch.rand(side, side, side) < 0.7
    eager = partial(peers.axial, block["x"], block["valid"], block, AXIAL_LAYERS, per_line)
    params = {"layers": AXIAL_LAYERS, "per_line": per_line}
    return Workload("axial", params, block, 2, {"eager": eager})


WORKLOADS: dict[str, Callable[[Size], Workload]] = {
    "softmax": softmax,
    "paged decode": paged_decode,
    "softmax with backward": softmax_backward,
    "delta rule": delta_rule,
    "linear": linear,
    "axial, per line": partial(axial, per_line=True),
    "axial, pooled": partial(axial, per_line=False),
}
