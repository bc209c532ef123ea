"""Lists of keys, block masks, chunks, slopes for each sequence, and an lse without the sink."""

import json
import shlex
from pathlib import Path

import attncheck
import pytest
import torch
import torch.nn.functional as F
from cli_results import assert_exit, judged_features
from safetensors.numpy import load_file

KERNELS = Path(__file__).parent / "testing" / "sparse_kernel.py"
SMALL = "--variant softmax --dtype f32 --dim Lq=0..9 --dim Lk=0..70 --dim D=4,8 --dim Hq=1..2"
END = {"align": "bottom_right"}


def random_inputs(batch=2, queries=5, keys=11):
    torch.manual_seed(0)
    shapes = {"q": (batch, 4, queries, 8), "k": (batch, 2, keys, 8), "v": (batch, 2, keys, 3)}
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


def untidy_lists(batch, queries, keys, width):
    lists = torch.rand(batch, queries, keys).argsort()[..., :width]
    lists[torch.rand(lists.shape) < 0.3] = -1
    lists[:, 0] = -7
    return lists


def by_pytorch(inputs, chunk, block):
    """One sequence or a plain batch, as SDPA with one additive mask."""
    q, k, v = (inputs[name] for name in "qkv")
    rows, keys = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
    position = rows + k.shape[2] - q.shape[2]
    visible = (inputs["indices"][..., None] == keys).any(-2)[:, None]
    visible = visible & inputs["block_mask"][..., rows // block[0], keys // block[1]]
    visible = visible & (position // chunk == keys // chunk)
    bias = -inputs["alibi_slopes"][..., None, None] * (position - keys).abs()
    mask = bias.masked_fill(~visible, -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize("impl", ["reference", "loop"])
def test_all_together_and_their_gradients_match_pytorch(impl):
    inputs = random_inputs() | {"alibi_slopes": torch.rand(2, 4, dtype=torch.float64)}
    leaves = {name: tensor.requires_grad_() for name, tensor in inputs.items()}
    inputs |= {"indices": untidy_lists(2, 5, 11, 9), "block_mask": torch.rand(2, 4, 3, 4) < 0.8}
    inputs["grad_out"] = torch.randn(2, 4, 5, 3, dtype=torch.float64)
    out = by_pytorch(inputs, chunk=8, block=(2, 3))
    out.backward(inputs["grad_out"])
    params = END | {"attention_chunk": 8, "block_size": [2, 3]}
    got = attncheck.run("softmax", inputs, params, impl=impl)
    assert out.count_nonzero() > out.numel() / 2
    torch.testing.assert_close(got["out"], out)
    for name, leaf in leaves.items():
        torch.testing.assert_close(got[f"grad.{name}"], leaf.grad)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("impl", ["reference", "loop"])
def test_each_packed_sequence_counts_from_its_own_start(impl, paged):
    queries, keys = [0, 3, 8], [0, 7, 16]
    inputs = random_inputs(1, 8, 16) | {
        "cu_seqlens": torch.tensor(queries),
        "cu_seqlens_k": torch.tensor(keys),
        "indices": torch.cat([untidy_lists(1, 3, 7, 6), untidy_lists(1, 5, 9, 6)], 1),
        "block_mask": torch.rand(2, 1, 4, 5) < 0.8,
        "alibi_slopes": torch.rand(2, 4, dtype=torch.float64),
    }
    parts = []
    for n in range(2):
        own = {name: inputs[name][:, :, keys[n] : keys[n + 1]] for name in "kv"}
        own |= {name: inputs[name][n : n + 1] for name in ("block_mask", "alibi_slopes")}
        own["q"] = inputs["q"][:, :, queries[n] : queries[n + 1]]
        own["indices"] = inputs["indices"][:, queries[n] : queries[n + 1]]
        parts.append(by_pytorch(own, chunk=6, block=(2, 2)))
    params = END | {"attention_chunk": 6, "block_size": 2}
    always = ["block_table"] if paged else []
    got = attncheck.run("softmax", inputs, params, impl=impl, always=always)
    torch.testing.assert_close(got["out"], torch.cat(parts, 2))


def test_lse_may_leave_the_sink_out():
    inputs = random_inputs(queries=4, keys=3)
    with_sinks = inputs | {"sinks": torch.ones(4, dtype=torch.float64)}
    params = END | {"causal": True, "lse_empty": "inf"}
    run = attncheck.run
    got = run("softmax", with_sinks, params | {"lse_sinks": False}, impl="reference")
    assert torch.equal(got["out"], run("softmax", with_sinks, params, impl="reference")["out"])
    assert torch.equal(got["lse"], run("softmax", inputs, params, impl="reference")["lse"])
    assert "lse_sinks=false" in str(attncheck.compare("softmax", with_sinks, got, params))


@pytest.mark.parametrize(
    ("more", "params", "pattern"),
    [
        ({"indices": [[[0, 11]] * 5] * 2}, {}, r"entry \[0,0,1\] is 11, past the 11 keys"),
        ({"indices": [[[2**40]] * 5] * 2}, {}, "is 1099511627776, past"),
        ({"indices": [[[6]] * 5] * 2, "kv_len": [11, 6]}, {}, "6 keys of batch item 1"),
        ({"indices": [[[3, -1, -1, 3]] * 5] * 2}, {}, r"\[0,0,0\] and \[0,0,3\] both list key 3"),
        ({"indices": [[[0.0]] * 5] * 2}, {}, "expected integers"),
        ({"block_mask": [[True] * 3] * 2}, {}, "needs the parameter 'block_size'"),
        ({"block_mask": [[True] * 3] * 2}, {"block_size": 2}, r"Mq=3,Mk=6\], found \[2,3\]"),
        ({}, {"block_size": [2, 0]}, "a whole number from 1, or two"),
        ({}, {"attention_chunk": 4}, "'align' is needed"),
        ({"alibi_slopes": [[1.0] * 4] * 3}, END, r"expected shape \[B=2,Hq=4\]"),
    ],
)
def test_bad_input_is_refused(more, params, pattern):
    inputs = random_inputs() | {name: torch.tensor(value) for name, value in more.items()}
    with pytest.raises(ValueError, match=pattern):
        attncheck.run("softmax", inputs, params, impl="reference")


def test_a_kernel_without_a_specialty_skips_it():
    inputs = random_inputs() | {"indices": untidy_lists(2, 5, 11, 4)}
    with pytest.raises((ValueError, RuntimeError), match="does not implement indices"):
        attncheck.run("softmax", inputs, impl="eigen")


@pytest.mark.parametrize(
    ("fault", "status", "pattern"),
    [
        ("none", 0, ""),
        ("negative wraps", 1, "which its list in indices hides"),
        ("stops at a negative", 1, "lists that end at their first negative entry"),
        ("indices are slots", 1, "block_table"),
    ],
)
def test_a_gathering_kernel(attncheck_cli, monkeypatch, fault, status, pattern):
    monkeypatch.setenv("FAULT", fault)
    options = f"--arrays numpy {SMALL} --always indices --cases 30".split()
    assert_exit(attncheck_cli("check", "--impl", f"py:{KERNELS}:listed", *options), status, pattern)


def test_a_library_gets_the_specialties_that_it_names(attncheck_cli, compile_library, tmp_path):
    library = compile_library(KERNELS.with_suffix(".c"), tmp_path / "sparse.so")
    assert_exit(attncheck_cli("check", "--impl", f"lib:{library}", "--cases", "30"), 0)
    assert judged_features() == {"block_mask", "block_size", "attention_chunk"}


def test_an_older_kernel_gets_none(attncheck_cli):
    options = f"--arrays numpy {SMALL} --param align=top_left --cases 40".split()
    result = attncheck_cli("check", "--impl", f"py:{KERNELS}:tiled", *options)
    assert_exit(result, 1)
    assert "AssertionError" not in result.stdout


def test_a_program_gets_one_only_on_request(attncheck_cli, attncheck_program):
    Path("program.sh").write_text(
        'grep -ac -e \'"indices"\' -e attention_chunk -e lse_sinks "$1" >> seen\n'
        f'{shlex.quote(str(attncheck_program))} run "$1" --impl loop --output "$2"\n'
    )
    for always, seen in ([], {"0"}), (["--always", "indices"], {"1"}):
        Path("seen").write_text("")
        options = [*SMALL.split(), *always, "--cases", "6", "--property", "agreement"]
        assert_exit(attncheck_cli("check", "--impl", "exec:sh program.sh", *options), 0)
        assert set(Path("seen").read_text().split()) == seen


def test_llama_4_has_chunks(attncheck_cli):
    text = {"model_type": "llama4_text", "num_attention_heads": 2, "head_dim": 4}
    text |= {"attention_chunk_size": 100, "max_position_embeddings": 300, "attn_scale": 0.1}
    Path("config.json").write_text(json.dumps({"model_type": "llama4", "text_config": text}))
    usual = ["--model", "config.json", "--variant", "softmax", "--dtype", "f32", "--cases", "40"]
    result = attncheck_cli("check", "--impl", "loop", *usual)
    assert_exit(result, 0)
    assert "warning" not in result.stderr
    assert "attention_chunk" in judged_features()
    assert_exit(attncheck_cli("check", "--impl", "chunk-as-window", *usual), 1, "chunk=100")
    older = ["--impl", f"py:{KERNELS}:tiled", "--arrays", "numpy"]
    assert_exit(attncheck_cli("check", *older, *usual), 2, "uses attention_chunk")


@pytest.mark.parametrize(
    ("specialty", "fault"),
    [
        ("indices", "index-last-of-2048-dropped"),
        ("block_mask", "blocks-of-first-head"),
        ("attention_chunk", "chunk-counted-in-pack"),
        ("batched_slopes", "slopes-of-first-sequence"),
        ("lse_sinks", "lse-sinks-ignored"),
    ],
)
def test_golden_vectors(attncheck_cli, specialty, fault):
    options = ["--variant", "softmax", "--dtype", "f32", "--always", specialty]
    assert_exit(attncheck_cli("golden", "generate", "suite", *options), 0)
    vectors = [load_file(path) for path in Path("suite").glob("*.safetensors")]
    assert any("grad_out" in vector for vector in vectors)
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", "loop"), 0)
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", fault), 1)


@pytest.mark.peer
def test_chunks_match_transformers():
    masking = pytest.importorskip("transformers.masking_utils")
    inputs = random_inputs(queries=11)
    rule = masking.chunked_causal_mask_function(4, torch.zeros(2, dtype=torch.long))
    visible = rule(0, 0, torch.arange(11)[:, None], torch.arange(11))
    out = F.scaled_dot_product_attention(*inputs.values(), visible, enable_gqa=True)
    assert attncheck.compare("softmax", inputs, out, {"causal": True, "attention_chunk": 4}).passed
