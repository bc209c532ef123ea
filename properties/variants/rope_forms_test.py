"""RoPE with a scaling, on several axes, from frequencies and from tables."""

import json
import math
import shlex
from pathlib import Path

import attncheck
import numpy as np
import pytest
import torch

TRAINED = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3[TRAINED] = 64
YARN = {"rope_type": "yarn", "factor": 4, TRAINED: 64}
LONGROPE = {"type": "su", "short_factor": [1] * 4, "long_factor": [2] * 4, TRAINED: 64}
CONFIG = {"num_attention_heads": 2, "head_dim": 8, "rope_theta": 500, "rope_scaling": YARN}
QUICK = {"variant": "rope", "dtype": "f32", "cases": 12, "arrays": "numpy"}

RNG = np.random.default_rng(0)
X = RNG.standard_normal((2, 2, 12, 8)).astype(np.float32)
POSITIONS = RNG.integers(300, size=(2, 12))
AXES = RNG.integers(300, size=(3, 2, 12))


def frequencies(base=10000, pairs=4):
    return base ** (-np.arange(pairs) / pairs)


def turned(x, angles, gain=1):
    """As complex numbers, with `angles` for each item, token and pair."""
    first, second = np.split(x.astype(np.float64), 2, -1)
    points = (first + 1j * second) * gain * np.exp(1j * angles[:, None])
    return np.concatenate([points.real, points.imag], -1).astype(x.dtype)


def tables(angles):
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


PLAIN = POSITIONS[..., None] * frequencies()
FULL = tables(np.concatenate([PLAIN, PLAIN], -1))
BY_POSITION = tables(np.arange(300)[:, None] * frequencies())


def on_axes(axes, own_frequencies):
    return np.moveaxis(AXES[axes], 0, -1) * own_frequencies


def at_positions(divisors):
    return POSITIONS[..., None] * frequencies() / divisors


@pytest.mark.parametrize("impl", ["reference", "loop"])
@pytest.mark.parametrize(
    ("inputs", "params", "angles", "gain"),
    [
        (FULL, {}, PLAIN, 1),
        (tables(PLAIN), {}, PLAIN, 1),
        (BY_POSITION | {"positions": POSITIONS}, {}, PLAIN, 1),
        ({"inv_freq": frequencies() / 3}, {"attention_factor": 1.5}, at_positions(3), 1.5),
        ({}, {"scaling": {"type": "linear", "factor": 2}}, at_positions(2), 1),
        # Over 64 tokens the pairs turn 10.2, 1.02, 0.1 and 0.01 times.
        (
            {},
            {"scaling": LLAMA3},
            at_positions([1, 8 / (1 + 7 * (3.2 / math.pi - 1) / 3), 8, 8]),
            1,
        ),
        ({}, {"scaling": YARN}, at_positions([1, 1.6, 4, 4]), 1 + 0.1 * math.log(4)),
        ({}, {"scaling": LONGROPE | {"factor": 8}}, at_positions(2), math.sqrt(1.5)),
        ({"positions": AXES}, {"sections": [2, 1, 1]}, on_axes([0, 0, 1, 2], frequencies()), 1),
        (
            {"positions": AXES},
            {"sections": [2, 1, 1], "section_layout": "interleaved"},
            on_axes([0, 1, 2, 0], frequencies()),
            1,
        ),
        (
            {"positions": AXES},
            {"sections": [2, 1, 1], "section_layout": "separate"},
            on_axes([0, 0, 1, 2], [1, 0.01, 1, 1]),
            1,
        ),
    ],
)
def test_each_form_turns_by_its_angles(impl, inputs, params, angles, gain):
    x = X.astype(np.float64)
    usual = {"x": x} if "cos" in inputs else {"x": x, "positions": POSITIONS}
    got = attncheck.run("rope", usual | inputs, params, impl=impl)
    np.testing.assert_allclose(got["out"], turned(x, angles, gain), atol=1e-12)


def test_a_gradient_may_round_each_of_its_products_with_a_table():
    # Both exact results are bf16 numbers, and none of the four products is.
    numbers = (129 / 128, 127 / 128, [17 / 16, -17 / 16])
    cos, sin, grad_out = (torch.tensor(x).bfloat16() for x in numbers)
    x = torch.ones(1, 1, 1, 2, dtype=torch.bfloat16, requires_grad=True)
    out = x * cos + torch.stack([-x[..., 1], x[..., 0]], -1) * sin
    out.backward(grad_out.expand_as(out))
    inputs = {"x": x, "cos": cos.view(1, 1), "sin": sin.view(1, 1), "grad_out": grad_out.view_as(x)}
    assert attncheck.compare(
        "rope", inputs, {"out": out, "grad.x": x.grad}, precision="eager"
    ).passed
    assert not attncheck.compare("rope", inputs, {"out": out, "grad.x": x.grad}).passed


def test_only_x_has_a_gradient():
    got = attncheck.run("rope", {"x": X, "grad_out": X} | FULL, impl="reference")
    assert got.keys() == {"out", "grad.x"}
    np.testing.assert_allclose(got["grad.x"], turned(X, -PLAIN), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "params", "pattern"),
    [
        ({}, {"scaling": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'.*inv_freq"),
        ({}, {"scaling": {"factor": 2}}, "needs a 'rope_type'"),
        ({}, {"scaling": YARN | {"beta_fats": 8}}, "beta_fats.*beta_fast"),
        ({}, {"scaling": {"rope_type": "yarn", "factor": 4}}, TRAINED),
        ({}, {"scaling": {"full_attention": YARN}}, "each kind of layer"),
        ({}, {"scaling": LONGROPE}, "needs a 'factor'"),
        ({}, {"scaling": LONGROPE | {"factor": 2, "long_factor": [2]}}, "has 1 numbers"),
        ({}, {"scaling": YARN | {"rope_theta": 5}, "base": 7}, "'base' is 7, but 'scaling'"),
        ({"positions": AXES}, {}, "need 'sections'"),
        ({"positions": AXES}, {"sections": [4, 2, 2]}, "sum of 4"),
        ({"positions": AXES}, {"sections": [2, 2]}, r"axes=2"),
        ({"inv_freq": frequencies()}, {"scaling": YARN}, "no effect beside 'inv_freq'"),
        ({"inv_freq": frequencies(pairs=8)}, {}, "up to D=8, found 16"),
        ({"cos": FULL["cos"]}, {}, "'sin' is missing"),
        (FULL, {"attention_factor": 2}, "no effect beside 'cos'"),
        (FULL | {"positions": POSITIONS}, {}, "'positions' has no effect"),
        (tables(PLAIN[..., :3]), {}, "neither rotary_dim=8 nor half"),
        (BY_POSITION, {"position_offset": 290}, "position 301 is past the 300 rows"),
    ],
)
def test_bad_input_is_refused(inputs, params, pattern):
    with pytest.raises(ValueError, match=pattern):
        attncheck.run("rope", {"x": X} | inputs, params, impl="reference")


@pytest.mark.parametrize("impl", ["eigen", "simd"])
def test_other_kernels_skip_it(impl):
    with pytest.raises((ValueError, RuntimeError), match="does not implement scaling"):
        attncheck.run("rope", {"x": X}, {"scaling": YARN}, impl=impl)


@pytest.mark.parametrize(
    ("stated", "computed", "phrase"),
    [
        ({"scaling": LLAMA3}, {}, "it ignores the scaling"),
        ({"scaling": YARN}, {"scaling": YARN, "attention_factor": 1}, "the attention factor"),
        ({"scaling": LLAMA3 | {"rope_theta": 5e5}}, {"scaling": LLAMA3, "base": 2e4}, "base=20000"),
        ({"inv_freq": frequencies(100)}, {"base": 5000}, "base=5000, not the frequencies"),
    ],
)
def test_the_diagnosis_names_what_was_computed(stated, computed, phrase):
    inputs = {"x": X, "positions": POSITIONS}
    out = attncheck.run("rope", inputs, computed, impl="loop")["out"]
    tensors = {name: value for name, value in stated.items() if name == "inv_freq"}
    report = attncheck.compare("rope", inputs | tensors, out, {} if tensors else stated)
    assert phrase in str(report)


def test_a_partial_table_that_was_taken_for_a_half_one_is_named():
    angles = POSITIONS[..., None] * frequencies(pairs=2)
    inputs = {"x": X} | tables(np.concatenate([angles, angles], -1))
    out = np.concatenate([turned(X[..., :4], angles), X[..., 4:]], -1)
    assert "table_width=full" in str(attncheck.compare("rope", inputs, out))
    assert attncheck.compare("rope", inputs, out, {"table_width": "full"}).passed


def from_tables(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return x * cos[:, None] + np.concatenate([-second, first], -1) * sin[:, None]


def from_frequencies(x, positions, inv_freq, attention_factor):
    return turned(x, positions[..., None] * inv_freq.astype(np.float64), attention_factor)


def plain(x, base):
    return turned(x, np.arange(x.shape[2])[None, :, None] * frequencies(base, x.shape[3] // 2))


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return "config.json"


@pytest.mark.parametrize("config", [None, CONFIG])
def test_a_kernel_without_a_base_gets_its_tensors_in_every_case(config):
    options = QUICK | ({"model": saved(config)} if config else {})
    assert attncheck.check(from_tables, **options).passed
    assert attncheck.check(from_frequencies, always=["positions"], **options).passed


def test_a_models_frequencies_reach_a_kernel_within_inv_freq():
    seen = set()

    def rope(x, inv_freq, attention_factor):
        seen.add((*inv_freq.tolist(), attention_factor))
        raise attncheck.Unsupported("it only records")

    attncheck.check(rope, model=saved(CONFIG), property="agreement", **QUICK)
    wanted = [*(frequencies(500) / [1, 1.6, 4, 4]), 1 + 0.1 * math.log(4)]
    np.testing.assert_allclose(list(seen), [wanted], rtol=1e-6)


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        (CONFIG, "rope-scaling-ignored"),
        (CONFIG | {"rope_local_base_freq": 100}, "rope-attention-factor-ignored"),
        (
            {"num_attention_heads": 2, "head_dim": 8, "rope_parameters": YARN | {"rope_theta": 50}},
            "rope-yarn-ramp-ends-early",
        ),
        (
            CONFIG | {"rope_scaling": LONGROPE, "max_position_embeddings": 256},
            "rope-longrope-switch-by-tokens",
        ),
        (
            CONFIG | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}},
            "rope-first-axis-only",
        ),
    ],
)
def test_a_config_gives_its_rope(attncheck_cli, config, fault):
    usual = ["--model", saved(config), "--variant", "rope", "--dtype", "f32", "--cases", "16"]
    assert attncheck_cli("check", "--impl", "loop", *usual).returncode == 0
    assert attncheck_cli("check", "--impl", fault, *usual).returncode == 1


def test_a_kernel_without_the_models_scaling_is_refused_or_checked_on_the_rest(attncheck_cli):
    with pytest.raises(ValueError, match="uses scaling"):
        attncheck.check(plain, model="llama-3.1-8b", **QUICK)
    assert attncheck.check(plain, model=saved(CONFIG), without=["scaling"], **QUICK).passed
    usual = ["--model", "config.json", "--dtype", "f32", "--cases", "4"]
    result = attncheck_cli("check", "--impl", "simd", *usual)
    assert result.returncode == 0
    assert "leaves out rope" in result.stderr
    saved(CONFIG | {"rope_scaling": {"type": "dynamic", "factor": 2}})
    assert "'dynamic'" in attncheck_cli("check", "--impl", "loop", *usual).stderr


def test_a_fixed_scaling_keeps_its_gradients_and_f64():
    seen = set()

    def rope(x):
        seen.add((x.dtype, x.requires_grad))
        raise attncheck.Unsupported("it only records")

    params = {"scaling": {"rope_type": "linear", "factor": 2}}
    attncheck.check(rope, variant="rope", params=params, cases=6, gradients=True)
    assert {(torch.float32, True), (torch.float64, False)} <= seen


def test_a_program_gets_a_form_only_on_request(attncheck_cli, attncheck_program):
    Path("program.sh").write_text(
        'grep -ac -e \'"cos"\' -e inv_freq -e scaling -e section -e table_ "$1" >> seen\n'
        f'{shlex.quote(str(attncheck_program))} run "$1" --impl loop --output "$2"\n'
    )
    usual = ["--variant", "rope", "--dtype", "f32", "--cases", "4", "--property", "agreement"]
    for always, seen in ([], {"0"}), (["--always", "cos"], {"1"}), (["--always", "scaling"], {"1"}):
        Path("seen").write_text("")
        result = attncheck_cli("check", "--impl", "exec:sh program.sh", *usual, *always)
        assert result.returncode == 0, result.stdout + result.stderr
        assert set(Path("seen").read_text().split()) == seen
    result = attncheck_cli("check", "--impl", "exec:true", "--model", "gpt-oss", *usual)
    assert "only under --always scaling" in result.stderr
