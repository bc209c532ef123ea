"""--model fixes the shapes and options of a known model, or of a config.json."""

import json
from pathlib import Path

import pytest

CONFIG = {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "hidden_size": 48,
    "max_position_embeddings": 700,
    "sliding_window": 20,
    "attn_logit_softcapping": 30.0,
    "query_pre_attn_scalar": 16,
    "rope_theta": 5000.0,
}
RECORDER = """
import json, attncheck
def attention(q, k, v, causal, scale, softcap, window_left):
    with open("calls.jsonl", "a") as calls:
        print(json.dumps([q.shape, k.shape, scale, softcap, window_left]), file=calls)
    raise attncheck.Unsupported("it only records")
def plain(q, k, v, causal, scale):
    raise attncheck.Unsupported("it only records")
"""


@pytest.fixture
def check(attncheck_cli, tmp_path):
    (tmp_path / "recorder.py").write_text(RECORDER)

    def run(model, options="--impl simd --variant softmax"):
        usual = ["--dtype", "f32", "--cases", "12", "--property", "agreement"]
        return attncheck_cli("check", "--model", model, *usual, *options.split())

    return run


def saved(config, encoding="utf-8"):
    Path("checkpoint").mkdir(exist_ok=True)
    Path("checkpoint/config.json").write_text(json.dumps(config, indent=2), encoding)
    return "checkpoint/config.json"


def largest(result):
    assert result.returncode == 0, result.stdout + result.stderr
    coverage = json.loads(Path("attncheck-report.json").read_text())["gate"]["coverage"]
    return {entry["variant"]: entry["largest"] for entry in coverage}


def test_a_kernel_gets_only_the_models_shapes_and_options(check):
    check(saved(CONFIG), "--impl py:recorder.py:attention --variant softmax --arrays numpy")
    calls = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    assert {(q[1], k[1], q[3], scale, cap) for q, k, scale, cap, _ in calls} == {
        (6, 2, 8, 0.25, 30)
    }
    assert {window for *_, window in calls} == {None, 19}
    assert 700 in {k[2] for _, k, *_ in calls}


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({"model_type": "modernbert", "local_attention": 128}, "--without window_right"),
        ({"model_type": "gpt_neo", "window_size": 20}, ""),
    ],
)
def test_other_families_name_their_windows_otherwise(check, keys, windows):
    config = {"num_attention_heads": 2, "hidden_size": 8} | keys
    check(
        saved(config), f"--impl py:recorder.py:attention --variant softmax --arrays numpy {windows}"
    )
    calls = [json.loads(line) for line in Path("calls.jsonl").read_text().splitlines()]
    assert {window for *_, window in calls} == {None, 64 if windows else 19}


def test_an_unknown_key_about_attention_is_warned_of(check):
    assert "local_window" in check(saved(CONFIG | {"local_window": 5})).stderr


def test_a_short_range_spares_the_context(check):
    sizes = largest(check("qwen3-next", "--impl simd --variant rope --dim L=1..9"))
    assert sizes["rope"]["L"] == 9


@pytest.mark.parametrize("nesting", [lambda keys: keys, lambda keys: {"text_config": keys}])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_folder_gives_each_layer_of_its_model(check, nesting, encoding):
    saved(nesting(CONFIG), encoding)
    sizes = largest(check("checkpoint", "--impl simd"))
    assert sizes.keys() == {"softmax", "rope"}
    assert (sizes["softmax"]["Hq"], sizes["rope"]["D"]) == (6, 8)


def test_a_known_name_is_matched_loosely_and_its_heads_can_be_split(check):
    options = "--impl simd --variant softmax --dim Hq=4 --dim Hkv=1"
    sizes = largest(check("Llama3_8B", options))["softmax"]
    assert (sizes["Hq"], sizes["D"], sizes["Lk"]) == (4, 128, 8192)


@pytest.mark.parametrize(
    ("model", "options", "phrase"),
    [
        ("llama-3-9b", "", "llama-3-8b"),
        ("llama-3-8b", "--dim D=64", "D=128"),
        ("falcon-7b", "--variant gated_delta", "has no layer"),
        ("mistral-7b", "--variant softmax --impl py:recorder.py:plain", "--without window_left"),
        ("absent.json", "", "absent.json"),
        ({"hidden_size": 64}, "", "num_attention_heads"),
        ({**CONFIG, "num_attention_heads": "6"}, "", "num_attention_heads"),
        ({**CONFIG, "num_key_value_heads": 0}, "", "num_key_value_heads"),
        ({**CONFIG, "num_key_value_heads": 4}, "", "no multiple"),
        ([CONFIG], "", "config.json"),
    ],
)
def test_what_cannot_be_checked_is_refused_with_its_cause(check, model, options, phrase):
    result = check(model if isinstance(model, str) else saved(model), options)
    assert result.returncode == 2
    assert phrase in result.stderr
