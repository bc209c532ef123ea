"""gated_delta with qk_norm, with more value heads than key heads, and with beta in f32."""

import json
from pathlib import Path

import attncheck
import pytest
import torch

NORM = {"qk_norm": True}


def random_inputs(dtype=torch.float64):
    torch.manual_seed(0)
    shapes = {"q": (2, 2, 7, 8), "k": (2, 2, 7, 8), "v": (2, 6, 7, 4), "state_s": (2, 6, 8, 4)}
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}
    inputs |= {"log_decay": -torch.rand(2, 6, 7), "beta": torch.rand(2, 6, 7)}
    inputs["q"][:, :, 2] *= 1e-3
    inputs["k"][:, :, 3] = 0
    return {name: tensor.to(dtype) for name, tensor in inputs.items()}


def unit_rows(x):
    return x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def interleaved(x):
    return x.repeat_interleave(3, 1)


def by_pytorch(q, k, v, state_s, log_decay, beta, normalize=unit_rows, spread=interleaved):
    q, k = (spread(normalize(x)) for x in (q, k))
    rows = []
    for t in range(q.shape[2]):
        state_s = state_s * log_decay[:, :, t, None, None].exp()
        missing = v[:, :, t] - torch.einsum("bhd,bhde->bhe", k[:, :, t], state_s)
        state_s = state_s + k[:, :, t, :, None] * (beta[:, :, t, None] * missing)[:, :, None]
        rows.append(torch.einsum("bhd,bhde->bhe", q[:, :, t], state_s) / q.shape[3] ** 0.5)
    return {"out": torch.stack(rows, 2), "final_s": state_s}


@pytest.mark.parametrize("impl", ["reference", "loop"])
def test_it_matches_pytorch(impl):
    inputs = random_inputs()
    got = attncheck.run("gated_delta", inputs, NORM, impl=impl)
    torch.testing.assert_close(got, by_pytorch(**inputs))


def test_its_gradients_match_pytorch():
    leaves = {name: tensor.requires_grad_() for name, tensor in random_inputs().items()}
    out = by_pytorch(**leaves)["out"]
    grad_out = torch.randn_like(out)
    out.backward(grad_out)
    got = attncheck.run("gated_delta", leaves | {"grad_out": grad_out}, NORM, impl="reference")
    for name, leaf in leaves.items():
        torch.testing.assert_close(got[f"grad.{name}"], leaf.grad)


def test_some_value_heads_can_be_judged_alone():
    inputs = random_inputs(torch.float32)
    got = by_pytorch(**inputs)
    got["out"][:, 1] *= 2
    assert attncheck.compare("gated_delta", inputs, got, NORM, heads="2..4").passed
    assert not attncheck.compare("gated_delta", inputs, got, NORM, heads="1..2").passed


@pytest.mark.parametrize(
    ("habit", "phrase"),
    [
        ({"spread": lambda x: x.repeat(1, 3, 1, 1)}, "reads key head h mod H"),
        ({"normalize": lambda x: torch.nn.functional.normalize(x, dim=-1)}, "without an epsilon"),
        ({"normalize": lambda x: x}, "qk_norm=false"),
    ],
)
def test_the_diagnosis_names_a_habit(habit, phrase):
    inputs = random_inputs(torch.float32)
    inputs["k"] /= 4
    got = by_pytorch(**inputs, **habit)
    assert phrase in str(attncheck.compare("gated_delta", inputs, got, NORM))


@pytest.mark.parametrize(
    ("name", "heads", "pattern"),
    [("v", 5, "Hq=2 does not divide Hv=5"), ("beta", 2, "Hv=6"), ("state_s", 2, "Hv=6")],
)
def test_heads_that_do_not_fit_are_refused(name, heads, pattern):
    inputs = random_inputs()
    inputs[name] = inputs[name][:, :heads]
    with pytest.raises(ValueError, match=pattern):
        attncheck.run("gated_delta", inputs, impl="reference")


def test_other_kernels_skip_value_heads():
    with pytest.raises((ValueError, RuntimeError), match="does not implement value_heads"):
        attncheck.run("gated_delta", random_inputs(), impl="simd")


def test_every_built_in_kernel_reads_an_f32_beta(attncheck_cli):
    options = (
        "--variant gated_delta --dtype bf16 --dtype beta=f32 --dim L=1..70 --dim D=8 --cases 6"
    )
    result = attncheck_cli("check", "--impl", "simd", "--impl", "eigen", *options.split())
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, {(False, torch.bfloat16)}),
        ({"always": ["value_heads", "wide_beta"]}, {(True, torch.float32)}),
        ({"dims": {"H": 2, "Hv": 4}}, {(True, torch.bfloat16)}),
    ],
)
def test_a_kernel_gets_shapes_and_types_only_on_request(options, wanted):
    seen = set()

    def kernel(q, k, v, beta, qk_norm):
        if beta is not None:
            seen.add((v.shape[1] > k.shape[1], beta.dtype))
        raise attncheck.Unsupported("it only records")

    attncheck.check(kernel, variant="gated_delta", dtype="bf16", cases=8, **options)
    assert seen == wanted


@pytest.mark.parametrize(("always", "heads"), [([], (6, 6)), (["value_heads"], (2, 6))])
def test_a_model_has_its_keys_repeated_unless_the_kernel_groups_them(always, heads):
    config = {"num_attention_heads": 1, "head_dim": 4, "linear_num_value_heads": 6}
    config |= {"linear_num_key_heads": 2, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    Path("config.json").write_text(json.dumps(config))
    seen = set()

    def kernel(q, k, v, log_decay, beta):
        seen.add((k.shape[1], v.shape[1]))
        raise attncheck.Unsupported("it only records")

    attncheck.check(kernel, model="config.json", always=always, dtype="f32", cases=6)
    assert seen == {heads}
