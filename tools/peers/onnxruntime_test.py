"""The Attention operator of ONNX opset 23, on ONNX Runtime's CPU provider."""

import numpy as np
import pytest

pytestmark = pytest.mark.peer
OPTIONS = {
    "arrays": "numpy",
    "dims": {"B": "1n", "Lq": "1n", "Lk": "1n"},
    "without": "negative-scale",
    "cases": 300,
}


def attention(q, k, v, mask=None, bias=None, causal=False, scale=1.0, softcap=0.0):
    import onnxruntime
    from onnx import helper

    def describe(name, array):
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), None
        )

    feeds = {"Q": q, "K": k, "V": v}
    if bias is not None:
        mask = bias if mask is None else np.where(mask, bias, -np.inf)
    if mask is not None:
        whole = np.broadcast_shapes(mask.shape, (q.shape[2], k.shape[2]))
        feeds["attn_mask"] = np.broadcast_to(mask, whole)
    node = helper.make_node(
        "Attention", feeds, ["Y"], is_causal=int(causal), scale=scale, softcap=softcap
    )
    inputs = [describe(name, array) for name, array in feeds.items()]
    graph = helper.make_graph([node], "attention", inputs, [describe("Y", q)])
    model = helper.make_model_gen_version(graph, opset_imports=[helper.make_opsetid("", 23)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)[0]


def test_f32_passes(gate):
    assert gate(attention, dtype="f32", **OPTIONS).passed


def test_f16_passes_as_eager(gate):
    assert gate(attention, dtype="f16", precision="eager", **OPTIONS).passed


def test_f16_scores_overflow():
    q = np.full((1, 1, 1, 1), 256, np.float16)
    assert np.isnan(attention(q, q, np.ones_like(q))).all()


def test_an_empty_sequence_is_refused():
    one = np.ones((1, 1, 1, 1), np.float32)
    with pytest.raises(Exception, match="sequence_length > 0"):
        attention(one[:, :, :0], one, one)


def test_a_negative_scale_is_refused():
    one = np.ones((1, 1, 1, 1), np.float32)
    with pytest.raises(Exception, match="scale must be greater than 0"):
        attention(one, one, one, scale=-1.0)
