"""Every attention layer of two pretrained models, on a padded batch and on a repetitive prompt.

With -s it prints the figures in docs/peers.md.
"""

import random
import re

import attncheck
import pytest
import torch
import torch.nn.functional as F

pytestmark = pytest.mark.peer
MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
STORY = (
    "The ferry left the harbour at six, an hour before the fog lifted. Most of the passengers "
    "slept, but a surveyor sat by the window and checked her figures for the new bridge: 412 "
    "metres of deck, two towers, and a riverbed that nobody had measured since 1931. The captain, "
    "who expected to lose his job to that bridge, brought her coffee anyway. They talked about "
    "tides, then about the price of diesel, and then about his daughter, who wrote compilers in "
    "Lisbon and phoned on Sundays. When the island came into view, she asked him where he would "
    "put the towers. He pointed at a place half a mile from the one on her map, and explained why "
    "the sand there never moved. She wrote it down."
)
PROMPTS = {"padded": [STORY, STORY[:200]], "repetitive": ["the cat sat on the mat. " * 22]}


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, function, _types, arguments=(), keywords=None):
        result = function(*arguments, **keywords or {})
        if function is F.scaled_dot_product_attention:
            self.calls.append(Layer(arguments, keywords, result))
        return result


class Layer:
    def __init__(self, arguments, keywords, out):
        self.arguments = arguments
        self.keywords = keywords
        self.out = out

    def judge(self, out, **options):
        inputs = dict(zip("qkv", self.arguments, strict=True))
        if self.keywords["attn_mask"] is not None:
            inputs["mask"] = self.keywords["attn_mask"]
        params = {"causal": self.keywords["is_causal"], "scale": self.keywords["scale"]}
        return attncheck.compare("softmax", inputs, out, params, **options)

    def with_scale_off(self, head):
        keywords = self.keywords | {"scale": 1.02 * self.keywords["scale"]}
        out = self.out.clone()
        out[:, head] = F.scaled_dot_product_attention(*self.arguments, **keywords)[:, head]
        return out

    def with_row_off(self, head, row):
        out = self.out.clone()
        out[0, head, row] = 1.08 * out[0, head, row].float()
        return out


def layers_of(name, dtype):
    from transformers import AutoModel, AutoTokenizer

    model = AutoModel.from_pretrained(name, dtype=dtype, attn_implementation="sdpa")
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    with torch.no_grad(), Recorder() as recorder:
        for prompts in PROMPTS.values():
            model(**tokenizer(prompts, return_tensors="pt", padding=True))
    assert len(recorder.calls) == len(PROMPTS) * model.config.num_hidden_layers
    return recorder.calls


def names_head(report, head):
    diagnosis = report.data["comparisons"][0]["results"][0]["diagnosis"]
    return report.verdict == "fail" and bool(
        re.search(rf"only .*head {head}\b", "\n".join(diagnosis))
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_right_layers_pass_and_one_wrong_head_or_row_fails(name, dtype):
    layers = layers_of(name, dtype)
    generator = random.Random(0)
    passed = heads_named = rows_failed = rows_failed_strict = 0
    for layer in layers:
        head = generator.randrange(layer.out.shape[1])
        row = generator.randrange(layer.out.shape[2])
        passed += layer.judge(layer.out).passed
        heads_named += names_head(layer.judge(layer.with_scale_off(head)), head)
        wrong_row = layer.with_row_off(head, row)
        rows_failed += layer.judge(wrong_row).verdict == "fail"
        rows_failed_strict += layer.judge(wrong_row, precision="strict").verdict == "fail"
    print(f"\n{name} {dtype}: of {len(layers)}, {passed=} {heads_named=} {rows_failed=}")
    assert passed == len(layers)
    assert heads_named >= 0.95 * len(layers)
    assert rows_failed_strict == len(layers)
    # Where scores are large, `fused` allows a row that much. Their number varies with the CPU.
    assert rows_failed >= 0.85 * len(layers)
