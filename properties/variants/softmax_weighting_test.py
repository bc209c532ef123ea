"""Dropout and sigmoid weights."""

import re
import runpy
import shlex
from pathlib import Path

import attncheck
import pytest
import torch
from cli_results import assert_exit, judged_features
from safetensors.numpy import load_file

KERNELS = Path(__file__).parent / "testing" / "weighting_kernel.py"
EXAMPLE = Path(__file__).parents[2] / "examples" / "sdpa_dropout.py"
SMALL = "--variant softmax --dtype f32 --dim Lq=0..20 --dim Lk=0..40 --dim D=4,8 --dim Hq=2"
SEEDED = {"dropout_p": 0.25, "dropout_seed": 3}


def random_inputs(batch=2, queries=9, keys=21, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = {"q": (batch, 2, queries, 8), "k": (batch, 2, keys, 8), "v": (batch, 2, keys, 6)}
    return {name: torch.randn(shape, dtype=dtype) for name, shape in shapes.items()}


def by_pytorch(q, k, v, bias, keep, weight, rate):
    scores = q @ k.mT / q.shape[3] ** 0.5 + bias
    weights = scores.sigmoid() if weight == "sigmoid" else scores.softmax(-1)
    return weights * keep / (1 - rate) @ v


def check_numpy(attncheck_cli, function, *more, cases=30):
    options = f"--arrays numpy {SMALL} --cases {cases}".split()
    return attncheck_cli("check", "--impl", f"py:{KERNELS}:{function}", *options, *more)


@pytest.mark.parametrize("weight", ["softmax", "sigmoid"])
@pytest.mark.parametrize("impl", ["reference", "loop"])
def test_outputs_and_gradients_match_pytorch(impl, weight):
    leaves = random_inputs() | {"bias": torch.randn(9, 21, dtype=torch.float64)}
    for leaf in leaves.values():
        leaf.requires_grad_()
    keep, grad_out = torch.rand(2, 2, 9, 21) > 0.3, torch.randn(2, 2, 9, 6, dtype=torch.float64)
    out = by_pytorch(**leaves, keep=keep, weight=weight, rate=0.3)
    out.backward(grad_out)
    inputs = leaves | {"keep": keep, "grad_out": grad_out}
    got = attncheck.run("softmax", inputs, {"weight": weight, "dropout_p": 0.3}, impl=impl)
    assert ("lse" in got) == (weight == "softmax")
    torch.testing.assert_close(got["out"], out)
    for name, leaf in leaves.items():
        torch.testing.assert_close(got[f"grad.{name}"], leaf.grad)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("impl", ["reference", "loop"])
def test_a_packs_pattern_has_all_queries_and_all_keys(impl, paged):
    inputs = random_inputs(batch=1) | {"keep": torch.rand(1, 2, 9, 21) > 0.5}
    bias = torch.block_diag(torch.ones(4, 8), torch.ones(5, 13)).log()
    out = by_pytorch(**inputs, bias=bias, weight="sigmoid", rate=0.5)
    inputs |= {"cu_seqlens": torch.tensor([0, 4, 9]), "cu_seqlens_k": torch.tensor([0, 8, 21])}
    params, always = {"weight": "sigmoid", "dropout_p": 0.5}, ["block_table"] if paged else []
    got = attncheck.run("softmax", inputs, params, impl=impl, always=always)
    torch.testing.assert_close(got["out"], out)


@pytest.mark.parametrize(
    ("more", "params", "pattern"),
    [
        ({}, {"dropout_p": 1}, "below 1, found 1"),
        ({}, {"dropout_p": -0.1}, "dropout_p"),
        ({}, {"dropout_p": 0.1}, "'keep' is missing"),
        ({"keep": torch.zeros(2, 2, 9, 21, dtype=torch.bool)}, {}, "but dropout_p is 0"),
        ({"keep": torch.ones(9, 21, dtype=torch.bool)}, {"dropout_p": 0.1}, "expected shape"),
        ({"sinks": torch.ones(2)}, {"weight": "sigmoid"}, "no sum for a sink"),
        ({}, {"weight": "relu"}, "one of softmax, sigmoid"),
    ],
)
def test_bad_input_is_refused(more, params, pattern):
    with pytest.raises(ValueError, match=pattern):
        attncheck.run("softmax", random_inputs() | more, params, impl="reference")


def test_a_saved_result_needs_its_pattern():
    inputs = random_inputs(dtype=torch.float32)
    keep = torch.rand(2, 2, 9, 21) > 0.25
    out = by_pytorch(**inputs, bias=0, keep=keep, weight="softmax", rate=0.25)
    assert attncheck.compare("softmax", inputs | {"keep": keep}, out, SEEDED).passed
    report = attncheck.compare("softmax", inputs | {"keep": ~keep}, out, SEEDED)
    assert "`keep` inverted" in str(report)
    with pytest.raises(ValueError, match="'keep' is missing"):
        attncheck.compare("softmax", inputs, out, SEEDED)


@pytest.mark.parametrize(
    ("impl", "pattern"),
    [
        ("loop", None),
        ("dropout-same-in-heads", r"repeats itself: .* \(head \+1\) from a dropped one"),
        ("dropout-same-in-items", r"\(batch item \+1\) from a dropped one, it drops 100%"),
        ("dropout-rate-is-keep", "as if that were the share to keep"),
        ("dropout-seed-ignored", "dropout_seed=3 and dropout_seed=2 share their draws"),
        ("dropout-before-normalizing", "matches dropout before normalizing"),
        ("dropout-gain-twice", "divides by 1 - dropout_p twice"),
        ("eigen", "does not implement dropout_seed"),
    ],
)
def test_compare_reads_a_kernels_pattern_out(impl, pattern):
    inputs = random_inputs(queries=20, dtype=torch.float32)
    report = attncheck.compare("softmax", inputs, params=SEEDED, impl=impl)
    assert report.passed == (pattern is None)
    assert re.search(pattern or "", str(report)), report


def test_a_softmax_in_place_of_sigmoids_is_named():
    inputs = random_inputs(dtype=torch.float32)
    out = attncheck.run("softmax", inputs, impl="loop")["out"]
    report = attncheck.compare("softmax", inputs, out, {"weight": "sigmoid"})
    assert "matches weight=softmax" in str(report)


@pytest.mark.parametrize(
    ("function", "features"),
    [
        ("seeded", {"dropout_p", "dropout_seed"}),
        ("given", {"dropout_p", "keep"}),
        ("either_weight", {"weight"}),
    ],
)
def test_a_function_gets_what_it_names(attncheck_cli, function, features):
    assert_exit(check_numpy(attncheck_cli, function), 0)
    assert judged_features() == features


def test_a_function_without_a_seed_gets_no_dropout_and_is_told(attncheck_cli):
    assert_exit(check_numpy(attncheck_cli, "older"), 0, "never judged: .*dropout_p")


@pytest.mark.parametrize(
    ("fault", "pattern"),
    [
        ("no gain", "does not divide by 1 - dropout_p"),
        ("one head", "repeats itself"),
        ("unseeded", "One dropout_seed has to give one pattern"),
    ],
)
def test_a_counterexample_holds_the_pattern_and_replays(attncheck_cli, monkeypatch, fault, pattern):
    monkeypatch.setenv("FAULT", fault)
    limits = "--always dropout_seed --dim B=1 --dim Dv=16 --param dropout_p=0.25"
    result = check_numpy(attncheck_cli, "seeded", *limits.split(), cases=12)
    assert_exit(result, 1, pattern)
    replay = shlex.split(re.search("replay: attncheck (.*)", result.stdout)[1])
    assert "keep" in load_file(replay[1])
    # An unseeded kernel may draw the few weights of the smallest case alike twice.
    if fault != "unseeded":
        assert_exit(attncheck_cli(*replay), 1)
    monkeypatch.delenv("FAULT")
    assert_exit(attncheck_cli(*replay), 0)
    assert_exit(attncheck_cli("run", replay[1], "--impl", "reference", "--output", "out.npz"), 0)


@pytest.mark.parametrize("stored", ["--dtype k=e4m3 --dtype v=q8_0", "--always value_dim"])
def test_a_pattern_is_read_out_of_a_stored_cache(attncheck_cli, stored):
    options = f"--variant softmax --dtype bf16 --always dropout_seed --cases 8 {stored}"
    assert_exit(attncheck_cli("check", "--impl", "loop", *options.split()), 0)
    assert "dropout_seed" in judged_features()


def test_a_library_with_both(attncheck_cli, compile_library, tmp_path):
    library = compile_library(KERNELS.with_suffix(".c"), tmp_path / "weighting.so")
    assert_exit(attncheck_cli("check", "--impl", f"lib:{library}", "--cases", "30"), 0)
    assert judged_features() == {"weight", "dropout_p", "dropout_seed"}


@pytest.mark.parametrize(
    ("asked", "seen"),
    [
        ("", set()),
        ("--param dropout_p=0.5", {"dropout_p", "dropout_seed"}),
        ("--always keep", {"dropout_p", "keep"}),
    ],
)
def test_a_program_gets_dropout_only_on_request(attncheck_cli, attncheck_program, asked, seen):
    Path("program.sh").write_text(
        'grep -ao -e keep -e dropout_p -e dropout_seed -e weight "$1" >> seen\n'
        f'{shlex.quote(str(attncheck_program))} run "$1" --impl loop --output "$2"\n'
    )
    options = [*SMALL.split(), *asked.split(), "--cases", "4", "--property", "agreement"]
    assert_exit(attncheck_cli("check", "--impl", "exec:sh program.sh", *options), 0)
    assert set(Path("seen").read_text().split()) == seen


@pytest.mark.parametrize(
    ("asked", "fault"),
    [("dropout_p", "keep-without-key-offset"), ("weight", "sigmoid-scores-clamped")],
)
def test_golden_vectors(attncheck_cli, asked, fault):
    options = ["--variant", "softmax", "--dtype", "f32", "--always", asked]
    assert_exit(attncheck_cli("golden", "generate", "suite", *options), 0)
    assert any("grad_out" in load_file(path) for path in Path("suite").glob("*.safetensors"))
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", "loop"), 0)
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", fault), 1)


def test_pytorchs_sdpa_passes_forward_and_backward():
    report = runpy.run_path(str(EXAMPLE))["check"](cases=12)
    assert report.passed, report
    assert len(re.findall("with: .*dropout_seed", str(report))) == 2, report
