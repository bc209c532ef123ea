"""transformers' RoPE for Llama 3.1, for YaRN and for Qwen2.5-VL. No weights are needed.

python transformers_rope.py
"""

import sys
from typing import Any

import attncheck
from torch import Tensor, nn
from transformers import GptOssConfig, LlamaConfig, Qwen2_5_VLTextConfig
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

LLAMA_3_1 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
QWEN_2_5_VL = {"rope_type": "default", "rope_theta": 1000000.0, "mrope_section": [16, 24, 24]}


def check(embedding: nn.Module, rotate: Any, **options: Any) -> attncheck.Report:
    def rope(x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = embedding(x, positions)
        return rotate(x, x, cos, sin)[0]

    return attncheck.check(
        rope,
        variant="rope",
        params={"scaling": embedding.config.rope_parameters},
        dims={"D": 2 * len(embedding.inv_freq), "B": "1n", "L": "1n"},
        always=["positions"],
        # It rounds its tables, and each product, to the type of x.
        precision="eager",
        **options,
    )


def check_llama(**options: Any) -> attncheck.Report:
    config = LlamaConfig(rope_parameters=LLAMA_3_1, max_position_embeddings=131072)
    return check(llama.LlamaRotaryEmbedding(config), llama.apply_rotary_pos_emb, **options)


def check_yarn(**options: Any) -> attncheck.Report:
    embedding = gpt_oss.GptOssRotaryEmbedding(GptOssConfig())
    return check(embedding, gpt_oss.apply_rotary_pos_emb, **options)


def check_qwen_vl(**options: Any) -> attncheck.Report:
    embedding = qwen.Qwen2_5_VLRotaryEmbedding(Qwen2_5_VLTextConfig(rope_parameters=QWEN_2_5_VL))
    return check(embedding, qwen.apply_rotary_pos_emb, **options)


if __name__ == "__main__":
    models = (check_llama, check_yarn, check_qwen_vl)
    reports = [model(dtype=["f32", "bf16"]) for model in models]
    print(*reports, sep="\n\n")
    sys.exit(0 if all(reports) else 1)
