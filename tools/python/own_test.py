"""reference= and inputs=: what is checked beside values, what is refused, and replays."""

import json
import time
from pathlib import Path

import attncheck
import jsonschema
import pytest
import torch
import torch.nn.functional as F
from attncheck import __main__

SCHEMA = json.loads((Path(__file__).parents[2] / "reports" / "report.schema.json").read_text())


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def inputs(seed):
    return {name: torch.randn(2, 2, 12, 16) for name in "qkv"}


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def check(kernel, reference=plain, inputs=inputs, **options):
    options = {"cases": 5, "threads": 1} | options
    return attncheck.check(kernel, reference=reference, inputs=inputs, **options)


def failure_of(report):
    assert report.verdict == "fail", report
    return next(failure for failure in report.data["gate"]["failures"] if failure["fails_gate"])


def test_a_few_draws_span_the_lengths_that_the_seed_gives():
    def of_many_lengths(seed):
        return {name: torch.randn(1, 1, 50 + seed % 100, 16) for name in "qkv"}

    def one_tile(q, k, v):
        return sdpa(q, k[:, :, :64], v[:, :, :64])

    assert "shapes judged: q=[1,1,50..1" in str(check(sdpa, inputs=of_many_lengths, cases=10))
    assert check(one_tile, inputs=of_many_lengths, cases=10).verdict == "fail"


def test_a_pass_has_every_probe_and_says_that_budgets_are_statistical():
    report = check(sdpa, html="report.html")
    assert report.passed, report
    assert "budgets are statistical" in report
    assert "budgets are statistical" in Path("report.html").read_text()
    probes = report.data["gate"]["exercised"]["plain"]
    assert probes.keys() == {"given", "signed", "one-hot", "peaked", "offset"}
    jsonschema.validate(report.data, SCHEMA)


def test_the_mean_of_v_on_uniform_inputs_fails():
    def uniform(seed):
        return {name: torch.rand(1, 1, 256, 64).half() for name in "qkv"}

    def mean(q, k, v):
        return v.mean(-2, keepdim=True).expand_as(v).contiguous()

    given = uniform(torch.manual_seed(0))
    assert torch.allclose(mean(**given), sdpa(**given), atol=1e-2, rtol=1e-2)
    assert failure_of(check(mean, sdpa, uniform))["property"] == "agreement"


def changes_q(q, k, v):
    return (q.mul_(0.25) @ k.mT).softmax(-1) @ v


def writes_past_out(q, k, v, out):
    out.copy_(sdpa(q, k, v))
    out.as_strided((1,), (1,), out.numel()).zero_()


def leaves_a_row(q, k, v, out):
    out[..., 1:, :] = sdpa(q, k, v)[..., 1:, :]


def assumes_dense(q, k, v):
    return sdpa(q, k, v.as_strided(v.shape, torch.empty(v.shape).stride()))


def caching_by_address():
    known = {}
    return lambda q, k, v: sdpa(q, known.setdefault(k.data_ptr(), k.clone()), v)


def reusing_its_output():
    out = torch.empty(2, 2, 12, 16)
    return lambda q, k, v: out.copy_(sdpa(q, k, v))


def detaches_k(q, k, v):
    return sdpa(q, k.detach() + (k - k.detach()) * 1.01, v)


@pytest.mark.parametrize(
    ("make", "broken", "words"),
    [
        (lambda: changes_q, "inputs-unchanged", "changed its input 'q'"),
        (lambda: writes_past_out, "outputs-written", "wrote beside 'out'"),
        (lambda: leaves_a_row, "agreement", "never written"),
        (lambda: assumes_dense, "strides", "elements are wrong"),
        (caching_by_address, "reuse", "elements are wrong"),
        (reusing_its_output, "reuse", "an earlier call returned"),
        (lambda: detaches_k, "gradients", "grad.k is about 1.01 times"),
        (lambda: lambda q, k, v: sdpa(q, k, v)[0], "agreement", "has the shape [2, 12, 16]"),
        (lambda: lambda q, k, v: sdpa(q, k, v).half(), "agreement", "has the type f16"),
        (lambda: lambda q, k, v: 1 / 0, "agreement", "ZeroDivisionError"),
    ],
)
def test_a_fault_is_named_and_replays_until_it_is_mended(make, broken, words):
    report = check(make(), gradients=broken == "gradients")
    failure = failure_of(report)
    assert (failure["property"], words in report) == (broken, True), report
    assert failure_of(attncheck.replay(failure["file"], make()))["property"] == broken
    assert attncheck.replay(failure["file"], sdpa).passed


def test_a_replay_under_another_contract_needs_the_reference():
    def narrow(seed):
        return {name: tensor.bfloat16() for name, tensor in inputs(seed).items()}

    failure = failure_of(check(plain, inputs=narrow))
    assert failure["advised_contract"] == "eager"
    with pytest.raises(ValueError, match="pass reference= too"):
        attncheck.replay(failure["file"], plain, precision="eager")
    assert attncheck.replay(failure["file"], plain, precision="eager", reference=plain).passed


def test_a_crash_in_its_own_process_fails_and_replays_on_the_command_line(monkeypatch, capsys):
    Path("kernel.py").write_text("import os\ndef crash(q, k, v):\n    os.abort()\n")
    failure = failure_of(check("py:kernel.py:crash", untrusted=True))
    assert "crashed with signal 6" in failure["message"]
    monkeypatch.setattr("sys.argv", ["", "replay", failure["file"], "--impl", "py:kernel.py:crash"])
    with pytest.raises(SystemExit, match="1"):
        __main__.main()
    assert "crashed with signal 6" in capsys.readouterr().out


def test_an_fp8_cache_is_judged_and_replays():
    def with_fp8_v(seed):
        given = {name: tensor.bfloat16() for name, tensor in inputs(seed).items()}
        return given | {"v": given["v"].to(torch.float8_e4m3fn)}

    def dequantizing(function, descale):
        return lambda q, k, v: function(q, k, v.bfloat16() * descale)

    right, wrong = dequantizing(sdpa, 0.5), dequantizing(sdpa, 0.51)
    assert check(right, dequantizing(plain, 0.5), with_fp8_v).passed
    file = failure_of(check(wrong, dequantizing(plain, 0.5), with_fp8_v))["file"]
    assert (attncheck.replay(file, wrong).verdict, attncheck.replay(file, right).verdict) == (
        "fail",
        "pass",
    )


def test_a_damaged_counterexample_is_refused():
    file = Path(failure_of(check(changes_q))["file"])
    file.write_bytes(file.read_bytes().replace(b"may_alias", b"may_alibi"))
    with pytest.raises(ValueError, match="damaged"):
        attncheck.replay(file, sdpa)


def test_other_bits_on_a_rerun_fail_only_if_that_is_required():
    def jitters(q, k, v):
        return sdpa(q, k, v) * (1 + 2**-23 * torch.randint(2, v.shape))

    report = check(jitters)
    assert report.passed and "a second run gives other bits" in report
    assert failure_of(check(jitters, require="determinism"))["property"] == "determinism"


def test_a_kernel_may_refuse_strides_unless_they_are_required():
    def dense_only(q, k, v):
        return sdpa(q, k, v.view(-1).view(v.shape))

    report = check(dense_only)
    assert report.passed and "it refuses strided inputs" in report, report
    assert failure_of(check(dense_only, require="strides"))["property"] == "strides"


def test_a_hang_fails():
    calls = iter([0])

    def hangs(q, k, v):
        time.sleep(next(calls, 60))
        return sdpa(q, k, v)

    assert "no answer in 0.2 s" in failure_of(check(hangs, timeout=0.2))["message"]


def test_a_broken_context_is_one_failure_even_on_strided_inputs():
    broken = []

    def dense_only(q, k, v):
        if broken or not q.is_contiguous():
            broken.append(True)
            raise RuntimeError("CUDA error: misaligned address")
        return sdpa(q, k, v)

    (failure,) = check(dense_only).data["gate"]["failures"]
    assert (failure["property"], failure["fails_gate"]) == ("strides", True)
    assert "it broke its CUDA context" in failure["message"]


def test_a_cache_that_the_reference_writes_to_is_an_output():
    def decode(q, k, v, new, slot=-1):
        k[..., slot, :] = new
        return plain(q, k, v)

    def with_new(seed):
        return inputs(seed) | {"new": torch.randn(2, 2, 16)}

    assert check(decode, decode, with_new).passed
    forgets = check(lambda q, k, v, new: decode(q, k.clone(), v, new), decode, with_new)
    assert "the reference writes to 'k'" in forgets and forgets.verdict == "fail"


def test_masks_and_lengths_are_not_redrawn():
    def masked(q, k, v, mask, length, scale):
        return (q @ k.mT * scale + mask)[..., :length].softmax(-1) @ v[..., :length, :]

    def with_mask(seed):
        mask = torch.full((12, 12), -torch.inf).triu(1)
        return inputs(seed) | {"mask": mask, "length": torch.tensor(9), "scale": 0.3}

    report = check(masked, masked, with_mask, gradients=True)
    assert report.passed and "not redrawn by the probes: mask (a mask)" in report, report


def test_a_skip_or_an_answer_of_nan_is_no_pass():
    def skips(q, k, v):
        raise attncheck.Unsupported("only width 64")

    def undefined(q, k, v):
        return plain(q, k, v) * torch.nan

    report = check(skips)
    assert report.verdict == "inconclusive" and "only width 64" in report
    assert check(undefined, undefined).verdict == "inconclusive"


def stateful(q, k, v, calls=[]):  # noqa: B006
    calls.append(None)
    return plain(q, k, v) * len(calls)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"reference": lambda q, k, v: torch.fft.rfft(v).real}, "aten._fft_r2c"),
        ({"reference": lambda q, k, v: torch.linalg.inv(q @ k.mT) @ v}, "aten.linalg_inv_ex"),
        ({"reference": lambda q, k, v: F.dropout(v, 0.1)}, "draws random numbers"),
        ({"reference": lambda q, k, v: torch.from_numpy(v.numpy() * 2)}, "outside PyTorch"),
        ({"reference": lambda q, k, v: torch.tensor(v.tolist())}, "outside PyTorch"),
        ({"reference": stateful}, "when it is called again"),
        ({"reference": lambda q, k, v, w: v}, "needs 'w'"),
        ({"reference": lambda q, k, v: q @ k}, "the reference raised RuntimeError"),
        ({"reference": None}, "go together"),
        ({"inputs": lambda seed: list(inputs(seed).values())}, "not a dict"),
        ({"inputs": lambda seed: inputs(seed) | {"casual": True}}, "takes the input 'casual'"),
        ({"variant": "softmax"}, "variant= does not apply"),
        ({"dtype": "bf16"}, "inputs decide the types"),
        ({"cases": 0}, "cases: expected a number"),
        ({"precision": "fuzzy"}, "fuzzy"),
        ({"device": "nowhere"}, "cannot use the device"),
        ({"property": "linearity"}, "does not apply here"),
    ],
)
def test_bad_usage_is_refused_with_its_cause(options, words):
    with pytest.raises(ValueError, match=words):
        check(sdpa, **options)


def test_a_case_that_is_too_large_is_not_computed():
    report = check(sdpa, inputs=lambda seed: {name: torch.randn(1 << 20, 1) for name in "qkv"})
    assert report.verdict == "inconclusive" and "too large to judge here" in report
