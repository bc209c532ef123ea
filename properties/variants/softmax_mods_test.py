"""score_mod and mask_mod: tracing, the oracle, the gate and stored cases."""

import math
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import attncheck
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_results import assert_exit
from safetensors.numpy import load_file
from torch.nn.attention.flex_attention import and_masks

FILE = Path(__file__).parent / "testing" / "mods.py"
MODS = runpy.run_path(str(FILE))
eager = MODS["eager"]
SMALL = {"variant": "softmax", "dims": {"Lq": "0..40", "Lk": "0..40", "D": [4, 8]}, "cases": 12}
SMALL_WORDS = "--variant softmax --dim Lq=0..40 --dim Lk=0..70 --dim D=4,8 --dim Hq=1..4"

SLOPES = torch.tensor([0.5, 0.25, 0.3, 0.1])
NARROW_SLOPES = SLOPES.bfloat16()
ADDED = torch.tensor([0, -math.inf, 0.5]).repeat(20)


def in_place(score, b, h, q_idx, kv_idx):
    score = score * 2
    score += SLOPES[h] * SLOPES[0]
    return score.masked_fill(kv_idx > q_idx + 3, -math.inf)


SCORE_MODS = {
    "t5": MODS["t5_buckets"](),
    "in place": in_place,
    "functions": lambda s, b, h, i, j: (
        F.silu(s) + F.softplus(s) - torch.log1p(s * s) + torch.rsqrt(s**2 + 1) + torch.expm1(s / 9)
    ),
    "more functions": lambda s, b, h, i, j: (
        s.sin() * (j / 3).cos() + (s.abs() + 1).log2() + (s.abs() + 2).log10() + 2 ** -s.sigmoid()
    ),
    "kinks": lambda s, b, h, i, j: s.clamp(-1, 0.5) + s.relu() + torch.where(s > 1, s**3, s.sign()),
    "integers": lambda s, b, h, i, j: (
        s * (1 + (i - j) % 3) + (i - j) // 4 + torch.fmod(j - i, 5) + ((i ^ j) & 3) + (b << 1) * j
    ),
    "divisions": lambda s, b, h, i, j: (
        torch.sub(s, torch.div(j - i, 3, rounding_mode="trunc"), alpha=0.5) + (j / 4).round()
    ),
    "a table that hides": lambda s, b, h, i, j: s + ADDED[j + i] + torch.arange(4.0).exp()[h] * j,
    "a threshold": lambda s, b, h, i, j: torch.where((s > -0.5) | (j == 0), s, -math.inf),
}


def random_inputs(dtype=torch.float64):
    torch.manual_seed(0)
    shapes = {"q": (2, 4, 20, 4), "k": (2, 2, 37, 4), "v": (2, 2, 37, 3)}
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", SCORE_MODS)
def test_answers_and_gradients_match_pytorch(name):
    score_mod = SCORE_MODS[name]
    mask_mod = and_masks(MODS["prefix"](), lambda b, h, i, j: (i + j + h) % 7 != 3)
    leaves = {key: tensor.requires_grad_() for key, tensor in random_inputs().items()}

    def by_pair(score, *position):
        return torch.where(mask_mod(*position), score_mod(score, *position), -math.inf)

    out = eager(by_pair)(**leaves, scale=0.5)
    grad_out = torch.randn_like(out)
    out.backward(grad_out)
    wanted = {"out": out} | {f"grad.{key}": leaf.grad for key, leaf in leaves.items()}
    leaves["grad_out"] = grad_out
    for impl, dtype in ("reference", "f64"), ("reference", "f32"), ("loop", "f64"):
        mods = {"score_mod": score_mod, "mask_mod": mask_mod}
        got = attncheck.run("softmax", leaves, impl=impl, dtype=dtype, **mods)
        for key, tensor in wanted.items():
            torch.testing.assert_close(got[key], tensor, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("name", MODS["USUAL"])
def test_an_eager_kernel_passes_and_an_off_by_one_fails(name):
    keyword, make = MODS["USUAL"][name]
    options = SMALL | {keyword: make(), "dtype": "f32"}
    report = attncheck.check(eager(**{keyword: make()}), gradients=True, **options)
    assert report.passed, report
    faulty = eager(**{keyword: make(1)})
    report = attncheck.check(faulty, property="agreement", **options)
    assert report.verdict == "fail"
    assert keyword in str(report.data["gate"]["failures"][0]["diagnosis"]) or name == "softcap"
    saved = next(Path("failures").iterdir())
    assert attncheck.replay(saved, faulty).verdict == "fail"
    assert attncheck.replay(saved, eager(**{keyword: make()})).passed


def test_a_wrong_slope_fails_only_the_gradients():
    def straight_through(score, *position):
        return score + (MODS["softcap"]()(score, *position) - score).detach()

    options = SMALL | {"score_mod": MODS["softcap"](), "dtype": "f32", "gradients": True}
    report = attncheck.check(eager(straight_through), **options)
    assert {failure["property"] for failure in report.data["gate"]["failures"]} == {"gradients"}


def test_only_a_function_that_rounds_to_16_bits_allows_that():
    inputs = random_inputs(torch.float32)
    wide_slopes = NARROW_SLOPES.float()

    def narrow(score, b, h, q_idx, kv_idx):
        return score + NARROW_SLOPES[h] * (kv_idx - q_idx)

    def wide(score, b, h, q_idx, kv_idx):
        return score + wide_slopes[h] * (kv_idx - q_idx)

    out = eager(narrow)(**inputs, scale=0.5)
    assert attncheck.compare("softmax", inputs, out, score_mod=narrow).passed
    assert attncheck.compare("softmax", inputs, out, score_mod=wide).verdict == "fail"


def test_rows_and_heads_keep_their_places():
    inputs = random_inputs(torch.float32)
    mods = {"score_mod": MODS["relative"](), "mask_mod": MODS["prefix"]()}
    out = eager(**mods)(**inputs, scale=0.5)
    assert attncheck.compare("softmax", inputs, out, rows="9..19", heads=3, **mods).passed


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("impl", ["reference", "loop"])
def test_packed_sequences_are_batch_items(impl, paged):
    inputs = random_inputs()
    mods = {"score_mod": MODS["relative"](), "mask_mod": MODS["prefix"]()}
    packed = {name: torch.cat(list(tensor), 1)[None] for name, tensor in inputs.items()}
    packed |= {"cu_seqlens": torch.tensor([0, 20, 40]), "cu_seqlens_k": torch.tensor([0, 37, 74])}
    got = attncheck.run("softmax", packed, impl=impl, always=["block_table"] * paged, **mods)
    torch.testing.assert_close(
        got["out"][0], torch.cat(list(eager(**mods)(**inputs, scale=0.5)), 1)
    )


def test_a_kernel_gets_the_function_only_if_it_has_none():
    def needs_one(q, k, v, scale, score_mod):
        return eager(score_mod)(q, k, v, scale)

    wrong = MODS["alibi"](1)

    def has_its_own(q, k, v, scale, score_mod=wrong):
        return eager(score_mod)(q, k, v, scale)

    inputs, right = random_inputs(), MODS["alibi"]()
    assert attncheck.compare("softmax", inputs, impl=needs_one, score_mod=right).passed
    assert attncheck.compare("softmax", inputs, impl=has_its_own, score_mod=right).verdict == "fail"
    with pytest.raises(ValueError, match="it needs 'score_mod'"):
        attncheck.compare("softmax", inputs, impl=needs_one)


@pytest.mark.parametrize(
    ("score_mod", "pattern"),
    [
        (lambda s, b, h, i, j: torch.erf(s), "the operation aten.erf is not known"),
        (lambda s, b, h, i, j: s + torch.rand(()), "aten.rand is random"),
        (lambda s, b, h, i, j: s - s.detach(), "aten.detach is not known"),
        (lambda s, b, h, i, j: s if i > j else -s, "Use torch.where"),
        (lambda s, b, h, i, j: s.floor(), "'floor'.*depends on the score"),
        (lambda s, b, h, i, j: (s * SLOPES)[h], "aten.mul works on several elements"),
        (lambda s, b, h, i, j: s + SLOPES[j], r"kv_idx=4, the index 4 is outside.*'SLOPES' \[4\]"),
        (lambda s, b, h, i, j: s + i.to(torch.uint8), "may wrap around"),
        (lambda s, b, h, i, j: i > j, "That is for a mask_mod"),
        (lambda b, h, i, j: i > j, r"score_mod\(score, b, h, q_idx, kv_idx\) could not be traced"),
    ],
)
def test_what_cannot_be_stated_is_refused(score_mod, pattern):
    with pytest.raises(ValueError, match=pattern):
        attncheck.run("softmax", random_inputs(), impl="reference", score_mod=score_mod)


def test_loop_meets_its_budgets_with_every_other_option(attncheck_cli):
    np.save("Ends.npy", np.array([3, 50, 17]))
    options = [
        *("--param", "score_mod=where(kv_idx % 5 == 4, -inf, 3 * sin(score) + max(score, h / 3))"),
        *("--param", "mask_mod=(kv_idx < Ends[b]) | (abs(q_idx - kv_idx) < 9)"),
        *("--captured", "Ends.npy", "--dtype", "f32", "--cases", "30"),
    ]
    assert_exit(
        attncheck_cli("check", "--impl", "loop", *SMALL_WORDS.split(), *options), 0, "B=3 N=3"
    )
    assert_exit(
        attncheck_cli("check", "--impl", "eigen", *SMALL_WORDS.split(), *options), 2, "score_mod"
    )


def test_traced_options_serve_programs_and_golden_vectors(attncheck_cli, attncheck_program):
    functions = ["--score-mod", f"{FILE}:relative_mod", "--mask-mod", f"{FILE}:documents_mod"]
    command = [sys.executable, "-m", "attncheck", "trace", *functions]
    options = shlex.split(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout
    )
    assert "mask_mod=document[q_idx] == document[kv_idx + 0]" in options
    options += ["--variant", "softmax", "--dtype", "f32"]
    short = ["--dim", "Lq=1..12", "--dim", "Lk=1..12", "--dim", "D=4", "--dim", "Dv=4"]
    assert_exit(attncheck_cli("golden", "generate", "suite", *options, *short), 0)
    vectors = sorted(Path("suite").glob("*.safetensors"))
    assert all(load_file(path)["captured.table"].shape == (4, 680) for path in vectors)
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", "loop"), 0)
    assert_exit(attncheck_cli("golden", "verify", "suite", "--impl", "eigen"), 2, "score_mod")
    Path("program.sh").write_text(
        f'{shlex.quote(str(attncheck_program))} run "$1" -o "$2" --impl loop'
    )
    assert_exit(attncheck_cli("compare", vectors[0], "--impl", "exec:sh program.sh"), 0)
    refusal = attncheck_cli("check", "--impl", "loop", *options, "--dim", "Hq=8")
    assert_exit(refusal, 2, "no case fits score_mod: at b=0 h=4")
