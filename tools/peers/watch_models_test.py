"""attncheck.watch on pretrained models. With -s it prints what docs/models.md lists."""

import sys

import attncheck
import pytest
import torch
from attncheck._watch_samples import load_model, run_model, sample_inputs

pytestmark = pytest.mark.peer
NEW_TOKENS = 3
# The module and the head that get a wrong scale.
PLANTED = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": ("model.layers.17.self_attn", 4),
    "openai-community/gpt2": ("transformer.h.7.attn", 9),
    "google-bert/bert-base-uncased": ("bert.encoder.layer.5.attention.self", 2),
    "google-t5/t5-small": ("encoder.block.3.layer.0.SelfAttention", 6),
    "openai/whisper-tiny": ("model.decoder.layers.2.encoder_attn", 1),
}


def plant(monkeypatch, model, back_end, module_name, head):
    """Registers that back end under another name, with one head's scale a tenth too large."""
    from transformers import AttentionInterface, AttentionMaskInterface

    target = model.get_submodule(module_name)
    eager = sys.modules[type(target).__module__].eager_attention_forward
    right = AttentionInterface().get_interface(back_end, eager)

    def attend(module, *arguments, scaling, **options):
        out, _ = right(module, *arguments, scaling=scaling, **options)
        if module is target:
            wrong, _ = right(module, *arguments, scaling=1.1 * scaling, **options)
            out[:, :, head] = wrong[:, :, head]
        return out, None

    masks = AttentionMaskInterface._global_mapping
    monkeypatch.setitem(AttentionInterface._global_mapping, "planted", attend)
    monkeypatch.setitem(masks, "planted", masks[back_end])


def watched(model, inputs, back_end):
    for part in model.modules():
        if hasattr(part, "set_attn_implementation"):
            part.set_attn_implementation(back_end)
    with torch.no_grad(), attncheck.watch(model) as seen:
        run_model(model, inputs, NEW_TOKENS)
    return seen


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("name", PLANTED)
def test_right_back_ends_pass_and_a_planted_head_is_named(monkeypatch, name, dtype):
    model = load_model(name, dtype)
    inputs = sample_inputs(model, tokens=40 if model.main_input_name == "input_ids" else None)
    module, head = PLANTED[name]
    for back_end in ("eager", "sdpa"):
        seen = watched(model, inputs, back_end)
        layers = seen.report.data["watch"]["layers"]
        share = max(head["worst_share"] for layer in layers for head in layer["heads"])
        grade = max(layer["worst_grade"] for layer in layers)
        print(f"\n{name} {dtype} {back_end}: {len(seen.calls)} calls, {share=:.2f} {grade=:.2f}")
        assert seen.report.passed, seen.report
        assert {layer["implementation"] for layer in layers} == {back_end}

        plant(monkeypatch, model, back_end, module, head)
        seen = watched(model, inputs, "planted")
        failures = seen.report.data["watch"]["failures"]
        assert [(wrong["module"], wrong["heads"]) for wrong in failures] == [(module, [head])]
