"""RoPE and the gated delta rule against transformers' own."""

import runpy
from pathlib import Path

import attncheck
import pytest
import torch

pytestmark = pytest.mark.peer

EXAMPLES = Path(__file__).parent
TRAINED = {"original_max_position_embeddings": 64}
LONGROPE = {"short_factor": [1 + i / 16 for i in range(16)], "long_factor": [*range(1, 17)]}


@pytest.fixture(scope="module")
def rope():
    return runpy.run_path(str(EXAMPLES / "transformers_rope.py"))


@pytest.fixture(scope="module")
def delta():
    return runpy.run_path(str(EXAMPLES / "transformers_gated_delta.py"))


@pytest.mark.parametrize("model", ["check_llama", "check_yarn", "check_qwen_vl"])
def test_a_models_rope_passes(rope, model):
    report = rope[model](dtype=["f32", "f16", "bf16"], cases=48, gradients=True)
    print(report)
    assert report.passed, report


def test_a_model_cast_whole_to_bf16_fails(rope):
    config = rope["LlamaConfig"](rope_parameters=rope["LLAMA_3_1"], max_position_embeddings=131072)
    embedding = rope["llama"].LlamaRotaryEmbedding(config).to(torch.bfloat16)
    report = rope["check"](embedding, rope["llama"].apply_rotary_pos_emb, dtype="bf16", cases=16)
    assert report.verdict == "fail"


@pytest.mark.parametrize("last_position", [63, 64, 5000])
@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "linear", "factor": 2.5},
        {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 0.5, "high_freq_factor": 8.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "truncate": False, "beta_fast": 8, "beta_slow": 0.5},
        {"rope_type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.707},
        {"rope_type": "yarn", "factor": 4.0, "attention_factor": 0.875},
        {"rope_type": "longrope", "factor": 4.0} | LONGROPE,
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_each_scaling_in_each_spelling(rope, scaling, last_position):
    settings = scaling | {"rope_theta": 5e4} | ({} if scaling["rope_type"] == "linear" else TRAINED)
    config = rope["LlamaConfig"](rope_parameters=settings, head_dim=32, max_position_embeddings=256)
    embedding = rope["llama"].LlamaRotaryEmbedding(config)
    torch.manual_seed(0)
    x, positions = torch.randn(2, 2, 9, 32), torch.randint(last_position, (2, 9))
    positions[0, 4] = last_position
    cos, sin = embedding(x, positions)
    out = rope["llama"].apply_rotary_pos_emb(x, x, cos, sin)[0]
    factor = {"attention_factor": embedding.attention_scaling}
    for inputs, params in [
        ({"positions": positions}, {"scaling": settings}),
        ({"positions": positions, "inv_freq": embedding.inv_freq}, factor),
        ({"cos": cos, "sin": sin}, {}),
    ]:
        report = attncheck.compare("rope", {"x": x} | inputs, out, params, precision="strict")
        assert report.passed, report


def test_qwen3_vl_interleaves_its_sections():
    from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

    settings = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [24, 20, 20]}
    embedding = qwen.Qwen3VLTextRotaryEmbedding(qwen.Qwen3VLTextConfig(rope_parameters=settings))
    torch.manual_seed(0)
    inputs = {"x": torch.randn(2, 2, 9, 128), "positions": torch.randint(300, (3, 2, 9))}
    out = qwen.apply_rotary_pos_emb(inputs["x"], inputs["x"], *embedding(*inputs.values()))[0]
    stated = {"scaling": settings | {"mrope_interleaved": True}}
    assert attncheck.compare("rope", inputs, out, stated).passed
    unstated = attncheck.compare("rope", inputs, out, {"scaling": settings})
    assert "section_layout=interleaved" in str(unstated)


def test_tables_pass_as_transformers_applies_them(rope):
    def rotate(x, cos, sin):
        return rope["llama"].apply_rotary_pos_emb(x, x, cos, sin)[0]

    options = {"dtype": ["f32", "bf16"], "precision": "eager", "gradients": True}
    report = attncheck.check(rotate, cases=48, **options)
    assert report.passed, report


@pytest.mark.parametrize("form", ["CHUNKED", "RECURRENT"])
def test_qwen3_nexts_delta_rule_passes(delta, form):
    options = {"dtype": ["f32", "bf16"], "precision": "strict", "gradients": True}
    report = delta["check"](delta[form], cases=40, **options)
    print(report)
    assert report.passed, report
