"""The attention of each layer of DistilGPT2, captured at its full context of 1,024 tokens."""

from pathlib import Path

import attncheck
import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.peer
MODEL = "distilbert/distilgpt2"
TEXT = Path(__file__).parents[2] / "docs" / "passing.md"


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is F.scaled_dot_product_attention:
            assert keywords["is_causal"]
            inputs = dict(zip("qkv", arguments, strict=True))
            self.calls.append((inputs, result, {"causal": True, "scale": keywords["scale"]}))
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_layer_passes_and_a_scale_one_percent_off_does_not(dtype):
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(MODEL, dtype=dtype, attn_implementation="sdpa")
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT.read_text(), truncation=True).input_ids
    assert len(tokens) == model.config.n_positions
    with torch.no_grad(), Recorder() as recorder:
        model(torch.tensor([tokens]))
    assert len(recorder.calls) == model.config.n_layer

    for inputs, out, params in recorder.calls:
        print(report := attncheck.compare("softmax", inputs, out, params))
        assert report.passed

    wrong = F.scaled_dot_product_attention(
        *inputs.values(), is_causal=True, scale=1.01 * params["scale"]
    )
    print(report := attncheck.compare("softmax", inputs, wrong, params, heads=0))
    assert "a scale 1.01 times" in report
