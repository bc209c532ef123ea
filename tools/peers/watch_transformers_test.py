"""attncheck.watch on small models of transformers, with random weights."""

import itertools
import json
import sys
from pathlib import Path

import attncheck
import pytest
import torch
import torch.nn.functional as F
from attncheck import _watch_command

pytestmark = pytest.mark.peer
transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")
AttentionInterface = transformers.AttentionInterface
AttentionMaskInterface = transformers.AttentionMaskInterface
sdpa_mask, flash_attention_mask = masking.sdpa_mask, masking.flash_attention_mask

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER
    | {"sliding_window": 4, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bloom": SIZES,
    "t5": {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 16, "num_layers": 2, "num_heads": 4}
    | {"decoder_start_token_id": 0},
}
NEW_TOKENS = 3


def build(kind, back_end, dtype=torch.float32, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | changes)
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation=back_end, dtype=dtype).eval()


def batch(padded=True):
    mask = torch.ones(2, 9, dtype=torch.long)
    mask[1, : 3 * padded] = 0
    ids = torch.randint(2, 50, (2, 9), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * mask, "attention_mask": mask}


def generate(model, padded=True, **options):
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    wanted = {"return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**batch(padded), **lengths, **wanted, **options).logits)


def watched(model, **options):
    with attncheck.watch(model) as seen:
        generate(model, **options)
    return seen


def attend(module, query, key, value, attention_mask, scaling, **options):
    """In f32. It takes any kind of mask, and works the rest out as FlashAttention does."""
    if attention_mask is not None and attention_mask.dim() == 2:
        key, value = (x[:, :, : attention_mask.shape[1]] for x in (key, value))
    k, v = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = scaling * query.float() @ k.mT
    if options.get("softcap"):
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if options.get("position_bias") is not None:
        scores = scores + options["position_bias"]
    visible = attention_mask
    if attention_mask is None or attention_mask.dim() == 2:
        keys = torch.arange(k.shape[2])
        back = keys[-query.shape[2] :, None] - keys if module.is_causal else 0 * keys
        visible = (back >= 0) & (back < (options.get("sliding_window") or len(keys)))
        if attention_mask is not None:
            visible = visible & attention_mask[:, None, None, :]
    scores = scores.masked_fill(~visible, -torch.inf)
    sinks = torch.tensor(-torch.inf) if options.get("s_aux") is None else options["s_aux"]
    total = torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks.view(-1, 1, 1))
    out = (scores - total).exp().nan_to_num() @ v
    return out.transpose(1, 2).to(query.dtype), None


@pytest.fixture
def register(monkeypatch):
    for interface in (AttentionInterface, AttentionMaskInterface):
        monkeypatch.setattr(interface, "_global_mapping", dict(interface._global_mapping))

    def add(function, mask=sdpa_mask):
        AttentionInterface.register("mine", function)
        if mask is not None:
            AttentionMaskInterface.register("mine", mask)
        return "mine"

    return add


OWN_BACK_ENDS = [
    *itertools.product(["llama", "mistral", "t5"], ["eager", "sdpa"]),
    *itertools.product(["gemma2", "gpt_oss"], ["eager"]),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("kind", "back_end"), OWN_BACK_ENDS)
def test_each_call_passes_once_and_the_results_stay(kind, back_end, dtype):
    model = build(kind, back_end, dtype)
    expected = generate(model)
    with attncheck.watch(model) as seen:
        assert torch.equal(generate(model), expected)
    assert seen.report.passed, seen.report
    assert len(seen.calls) == (2 + 4 * NEW_TOKENS if kind == "t5" else 2 * NEW_TOKENS)
    assert seen.report.data["contracts"] == ["eager" if back_end == "eager" else "fused"]
    assert "__getitem__" not in vars(AttentionInterface)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("back_end", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_static_caches_pass_under_autocast(kind, back_end, padded):
    with torch.autocast("cpu"):
        seen = watched(build(kind, back_end), padded=padded, cache_implementation="static")
    assert seen.report.passed, seen.report


@pytest.mark.parametrize(
    ("kind", "mask", "padded"),
    [
        *itertools.product(["gemma2", "gpt_oss"], [sdpa_mask, flash_attention_mask], [True]),
        *itertools.product(["gemma2", "gpt_oss", "t5"], [sdpa_mask, None], [False]),
    ],
)
def test_a_right_function_of_ones_own_passes_with_any_kind_of_mask(register, kind, mask, padded):
    seen = watched(build(kind, register(attend, mask), torch.bfloat16), padded=padded)
    assert seen.report.passed, seen.report
    assert seen.report.data["contracts"] == ["fused"]


@pytest.mark.parametrize(
    ("kind", "ignored", "verdicts"),
    [
        ("gemma2", "softcap", ["fail", "fail"]),
        ("gemma2", "sliding_window", ["fail", "pass"]),
        ("gpt_oss", "s_aux", ["fail", "fail"]),
        ("t5", "position_bias", ["fail", "fail"]),
    ],
)
def test_a_function_that_ignores_an_argument_fails(register, kind, ignored, verdicts):
    def careless(*arguments, **options):
        return attend(*arguments, **options | {ignored: None})

    seen = watched(build(kind, register(careless, mask=None)), padded=False)
    assert [call.verdict for call in seen.calls[:2]] == verdicts


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_padding_that_is_lost_for_want_of_a_mask_function_fails(register, kind):
    seen = watched(build(kind, register(attend, mask=None)))
    assert seen.calls[0].verdict == seen.calls[-1].verdict == "fail"
    assert "AttentionMaskInterface.register('mine', sdpa_mask)" in seen.report


def test_attending_to_the_empty_slots_of_a_static_cache_fails(register):
    model = build("llama", register(AttentionInterface()["sdpa"], mask=None))
    seen = watched(model, padded=False, cache_implementation="static", max_cache_len=16)
    assert [call.verdict for call in seen.calls] == ["pass"] * 2 + ["fail"] * 4


def test_a_second_chunk_of_a_prompt_stands_at_the_end_of_the_keys(register):
    ids = batch(padded=False)["input_ids"]
    for function, verdict in ((attend, "pass"), (AttentionInterface()["sdpa"], "fail")):
        model = build("llama", register(function, mask=None))
        cache = transformers.DynamicCache()
        model(ids[:, :5], cache=cache)
        with attncheck.watch(model) as seen:
            model(ids[:, 5:], cache=cache)
        assert seen.report.verdict == verdict


def test_packed_sequences_may_not_see_each_other(register):
    inputs = {"input_ids": torch.arange(2, 10)[None], "position_ids": torch.arange(8)[None] % 5}
    for mask, verdict in ((sdpa_mask, "pass"), (flash_attention_mask, "fail")):
        model = build("llama", register(attend, mask))
        with attncheck.watch(model) as seen:
            model(**inputs, use_cache=False)
        assert seen.report.verdict == verdict


def test_a_function_that_is_registered_during_the_watch_is_judged_in_its_layer(register):
    def wrong_in_decoding(module, query, *arguments, **options):
        out, _ = AttentionInterface()["sdpa"](module, query, *arguments, **options)
        if module.layer_idx == 1 and query.shape[2] == 1:
            out[:, :, 3] *= 1.05
        return out, None

    model = build("llama", "sdpa", torch.bfloat16)
    with attncheck.watch(model) as seen:
        model.set_attn_implementation(register(wrong_in_decoding))
        generate(model)
    assert [call.wrong_heads for call in seen.calls] == [[], [], [], [3], [], [3]]
    assert "call 3 · model.layers.1.self_attn · head 3 · mine" in seen.report
    assert AttentionInterface()["mine"] is wrong_in_decoding


def test_a_result_that_is_not_transposed_fails_as_the_model_reads_it(register):
    def untransposed(*arguments, **options):
        return attend(*arguments, **options)[0].transpose(1, 2), None

    seen = watched(build("llama", register(untransposed)))
    assert seen.calls[0].verdict == "fail"
    assert "the result has the shape [2, 4, 9, 8], and is read as [2, 9, 4, 8]" in seen.report


def test_dropout_is_listed_in_training_and_wrong_outside_it(register):
    def always_drops(*arguments, **options):
        return F.dropout(attend(*arguments, **options)[0], 0.5), None

    model = build("llama", register(always_drops), attention_dropout=0.5)
    with attncheck.watch(model) as seen:
        model.train()(**batch())
        model.eval()(**batch())
    assert [call.verdict for call in seen.calls] == ["inconclusive"] * 2 + ["fail"] * 2


def test_training_with_checkpoints_judges_the_recomputed_calls_too():
    model = build("llama", "sdpa").train()
    model.activation_checkpointing_enable()
    with attncheck.watch(model) as seen:
        model(**batch()).logits.sum().backward()
    assert [call.verdict for call in seen.calls] == ["pass"] * 4


def test_compiled_flex_attention_passes_on_its_block_mask():
    model = build("mistral", "flex_attention", head_dim=16)
    with torch.no_grad(), attncheck.watch(model) as seen:
        model(**batch())
    assert [call.verdict for call in seen.calls] == ["pass"] * 2


def test_what_cannot_be_read_is_listed():
    assert [c.verdict for c in watched(build("bloom", "eager")).calls] == ["inconclusive"] * 6
    model = build("llama", "sdpa")
    with attncheck.watch(model) as seen:
        model(**batch(), indices=torch.zeros(1))
    assert seen.report.verdict == "inconclusive"
    assert "'indices'" in seen.report


@pytest.mark.usefixtures("register")
def test_the_command(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setattr("sys.path", list(sys.path))
    build("llama", "sdpa").save_pretrained("a model")
    asked = ["a model", "--tokens", "9", "--new-tokens", "2", "--dtype", "bf16"]
    assert _watch_command.main([*asked, "--attn", "eager", "--report", "r.json"]) == 0
    assert "a model: 4 attention calls" in capsys.readouterr().out
    assert json.loads(Path("r.json").read_text())["contracts"] == ["eager"]

    Path("only_v.py").write_text(
        "def attend(module, q, k, v, mask, **options):\n"
        "    return v[:, :, -q.shape[2] :].repeat(1, 2, 1, 1).transpose(1, 2), None\n"
    )
    assert _watch_command.main([*asked, "--attn", "py:only_v.py:attend"]) == 1
    assert "FAIL  call 0 · model.layers.0.self_attn" in capsys.readouterr().out

    Path("breaks.py").write_text(
        "def attend(module, q, k, v, mask, **options):\n"
        "    assert module.layer_idx == 0\n"
        "    return q.transpose(1, 2), None\n"
    )
    assert _watch_command.main([*asked, "--attn", "py:breaks.py:attend"]) == 1
    assert "breaks.py:2" in capsys.readouterr().err

    with pytest.raises(ValueError, match="no folder ./absent"):
        _watch_command.main(["./absent"])
    with pytest.raises(ValueError, match="2048 positions, and 2049 tokens"):
        _watch_command.main(["a model", "--tokens", "2041"])
    with pytest.raises(ValueError, match="sdpaa"):
        _watch_command.main([*asked, "--attn", "sdpaa"])
    with pytest.raises(ValueError, match="no tokenizer"):
        _watch_command.main(["a model", "--prompt", "hello"])
