"""How each of PyTorch's operations rounds. One that is not here is refused."""

import enum
from typing import Any

import torch


class Kind(enum.Enum):
    EXACT = enum.auto()  # moves, selects or compares values
    UNSET = enum.auto()  # allocates
    CAST = enum.auto()  # rounds only to the type of its result
    STEPWISE = enum.auto()  # is exact, but jumps
    POINTWISE = enum.auto()
    PRODUCT = enum.auto()  # a matrix product
    SUM = enum.auto()
    REDUCTION = enum.auto()  # any other function of many values
    SOFTMAX = enum.auto()
    SOFTMAX_BACKWARD = enum.auto()


_NAMES = {
    Kind.EXACT: """
        clone cat stack repeat repeat_interleave flip roll tril triu constant_pad_nd diag_embed
        reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d block_diag
        index _unsafe_index index_select index_copy index_fill gather take embedding
        masked_fill masked_select masked_scatter where fill zero nan_to_num
        slice_scatter select_scatter diagonal_scatter slice_backward select_backward
        diagonal_backward pixel_shuffle pixel_unshuffle im2col
        neg abs relu threshold hardtanh clamp clamp_min clamp_max maximum minimum fmax fmin
        max min amax amin aminmax cummax cummin topk sort argsort argmax argmin kthvalue
        max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
        eq ne lt le gt ge isnan isinf isposinf isneginf signbit any all nonzero count_nonzero
        logical_not logical_and logical_or logical_xor searchsorted bucketize
    """,
    Kind.UNSET: "empty empty_like empty_strided empty_permuted new_empty new_empty_strided",
    Kind.CAST: """
        _to_copy copy lift_fresh_copy scalar_tensor arange linspace logspace eye
        zeros ones full zeros_like ones_like full_like new_zeros new_ones new_full
    """,
    Kind.STEPWISE: "floor ceil round trunc sign sgn floor_divide heaviside",
    # Beside those that PyTorch itself tags as pointwise.
    Kind.POINTWISE: """
        gelu gelu_backward silu silu_backward mish mish_backward elu elu_backward celu glu
        glu_backward leaky_relu softplus softplus_backward log_sigmoid_forward
        log_sigmoid_backward hardsigmoid hardswish _prelu_kernel rsub
    """,
    Kind.PRODUCT: "mm bmm mv dot addmm baddbmm addmv convolution",
    Kind.SUM: "sum nansum mean",
    Kind.REDUCTION: """
        cumsum cumprod prod logsumexp logcumsumexp _log_softmax _log_softmax_backward_data trace
        linalg_vector_norm norm var std var_mean std_mean
        native_layer_norm native_layer_norm_backward native_group_norm native_group_norm_backward
        native_batch_norm native_batch_norm_backward _native_batch_norm_legit
        _native_batch_norm_legit_no_training _fused_rms_norm _fused_rms_norm_backward
        avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d_backward
        index_add scatter_add scatter_reduce embedding_dense_backward unfold_backward col2im
        convolution_backward
    """,
    Kind.SOFTMAX: "_softmax _safe_softmax",
    Kind.SOFTMAX_BACKWARD: "_softmax_backward_data",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}

# Their order among equal values is not defined.
RANKINGS = {"topk", "sort", "argsort", "argmax", "argmin", "max", "min", "kthvalue"}
# They write values as they are, unless an argument makes them add.
_SCATTERS = {"index_put", "_index_put_impl", "_unsafe_index_put", "scatter"}


class Unknown(ValueError):
    """The function does something whose rounding is not known."""


def name_of(operation: Any) -> str:
    """The same for its overloads and its in-place form."""
    name: str = operation.overloadpacket.__name__
    return name.removesuffix("_")


def kind_of(operation: Any, args: Any, kwargs: Any, has_floats: bool) -> Kind:
    name = name_of(operation)
    if torch.Tag.nondeterministic_seeded in operation.tags:
        raise Unknown(
            f"{operation} draws random numbers, so it defines no answer. For dropout, set p to 0 "
            "or call eval()"
        )
    if operation.namespace == "aten":
        if name in _SCATTERS:
            adds = any(
                value is True or isinstance(value, str) for value in (*args, *kwargs.values())
            )
            return Kind.REDUCTION if adds else Kind.EXACT
        if kwargs.get("rounding_mode"):
            return Kind.STEPWISE
        if name in _KINDS:
            return _KINDS[name]
        if torch.Tag.pointwise in operation.tags:
            return Kind.POINTWISE
    if not has_floats:
        return Kind.EXACT
    raise Unknown(
        f"the rounding of {operation} is not known. Write it with matrix products, sums and "
        "elementwise operations"
    )


def factor_positions(name: str) -> tuple[int, int]:
    """Which arguments of a product are multiplied."""
    return (1, 2) if name in ("addmm", "baddbmm", "addmv") else (0, 1)


def _threshold_backward(gradient: Any, x: Any, threshold: float) -> Any:
    return gradient.masked_fill(x <= threshold, 0)


def _hardtanh_backward(gradient: Any, x: Any, low: float, high: float) -> Any:
    return gradient.masked_fill((x <= low) | (x >= high), 0)


def _leaky_relu_backward(gradient: Any, x: Any, slope: float, _is_result: bool) -> Any:
    return torch.where(x > 0, gradient, gradient * slope)


# A gradient jumps at a kink. Spelt with a comparison, the jump shows as a decision.
REWRITES: dict[str, Any] = {
    "threshold_backward": _threshold_backward,
    "hardtanh_backward": _hardtanh_backward,
    "leaky_relu_backward": _leaky_relu_backward,
}
