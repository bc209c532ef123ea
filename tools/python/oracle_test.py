"""The choice of oracle. gpu-host runs the GPU oracle on the CPU, with tensors left in place."""

import attncheck
import pytest
import torch
import torch.nn.functional as F

IMITATED = "GPU f64 (imitated on the CPU)"
CAUSAL = {"causal": True}
HAS_GPU = torch.cuda.is_available()


def sdpa(q, k, v, causal=True, scale=None):
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=True)


def judged(inputs, outputs, params=CAUSAL, **options):
    report = attncheck.compare("softmax", inputs, outputs, params, **options)
    return report.verdict, report.data["comparisons"][0]["oracle"]


@pytest.fixture
def qkv():
    """Views of one fused projection."""
    fused = torch.randn(2, 40, 3, 2, 16, generator=torch.Generator().manual_seed(0))
    return dict(zip("qkv", fused.bfloat16().permute(2, 0, 3, 1, 4), strict=True))


def test_host_tensors_are_judged_by_the_cpu_unless_asked(qkv):
    assert "GPU" not in judged(qkv, sdpa(**qkv))[1]
    assert judged(qkv, sdpa(**qkv), oracle="gpu-host") == ("pass", IMITATED)


def test_a_failure_reads_the_same_from_either_oracle(qkv):
    wrong = sdpa(**qkv, scale=0.3)
    results = [
        attncheck.compare("softmax", qkv, wrong, CAUSAL, oracle=oracle).data["comparisons"][0]
        for oracle in ("cpu", "gpu-host")
    ]
    assert results[1]["oracle"] == IMITATED
    on_cpu, on_gpu = (result["results"][0] for result in results)
    assert "a scale" in " ".join(on_cpu["diagnosis"])
    assert on_gpu["diagnosis"] == on_cpu["diagnosis"]


def test_gradients_and_layouts_are_judged_in_place(qkv):
    leaves = {name: tensor.float().requires_grad_() for name, tensor in qkv.items()}
    grad_out = qkv["v"].float().flip(2)
    out = sdpa(**leaves)
    out.backward(grad_out)
    outputs = {"out": out} | {f"grad.{name}": leaf.grad for name, leaf in leaves.items()}
    assert judged(leaves | {"grad_out": grad_out}, outputs, oracle="gpu-host") == ("pass", IMITATED)

    bshd = {name: tensor.transpose(1, 2) for name, tensor in leaves.items()}
    options = {"oracle": "gpu-host", "layout": "bshd", "heads": 1, "rows": range(5, 30)}
    assert judged(bshd, out.transpose(1, 2), **options) == ("pass", IMITATED)


def test_cases_that_the_host_must_read_first_are_judged_too(qkv):
    on_gpu = {"oracle": "gpu-host"}
    assert judged(qkv, None, impl=["loop", sdpa], dtype="f16", **on_gpu) == ("pass", IMITATED)
    assert judged(qkv, None, impl="loop", always="block_table", **on_gpu) == ("pass", IMITATED)
    latent = {"q": qkv["q"], "k": qkv["k"]}
    out = sdpa(**latent, v=qkv["k"][..., :8])
    assert judged(latent, out, CAUSAL | {"value_dim": 8}, **on_gpu) == ("pass", IMITATED)

    qkv["v"][0, 0, 0, 0] = torch.nan
    verdict, oracle = judged(qkv, sdpa(**qkv), **on_gpu)
    assert verdict == "pass"
    assert oracle.endswith("; not on the GPU: it does not cover NaN, Inf or huge inputs")


def test_the_gate_takes_its_budgets_from_it():
    options = {"variant": "softmax", "dtype": "bf16", "cases": 12, "oracle": "gpu-host"}
    options |= {"dims": {"Lq": "20..40", "Lk": "20..40"}, "params": {"align": "top_left"}}
    gate = attncheck.check(sdpa, **options).data["gate"]
    assert gate["oracles"][IMITATED] > 0
    assert not gate.get("notes")
    assert not [failure for failure in gate["failures"] if failure["fails_gate"]]

    def too_sharp(q, k, v, causal, scale):
        return sdpa(q, k, v, causal, 1.1 * scale)

    assert attncheck.check(too_sharp, **options).verdict == "fail"


@pytest.mark.parametrize("factor", [1, 1.2])
def test_watch_names_the_wrong_head(qkv, monkeypatch, factor):
    class Attention(torch.nn.Module):
        def forward(self, q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def planted(q, k, v, **options):
        factors = torch.tensor([1, factor], dtype=q.dtype)[:, None, None]
        return right(q * factors, k, v, **options)

    right, model = F.scaled_dot_product_attention, Attention()
    monkeypatch.setattr(F, "scaled_dot_product_attention", planted)
    with attncheck.watch(model, oracle="gpu-host") as seen:
        model(**qkv)
    assert seen.report.data["watch"]["oracles"] == [IMITATED]
    assert seen.calls[0].verdict == ("pass" if factor == 1 else "fail")
    assert seen.calls[0].wrong_heads == ([] if factor == 1 else [1])


def test_a_misspelled_oracle_is_refused(qkv, attncheck_cli):
    with pytest.raises(ValueError, match="unknown oracle 'gpu_host'"):
        judged(qkv, sdpa(**qkv), oracle="gpu_host")
    refusal = attncheck_cli("check", "--oracle", "cuda")
    assert refusal.returncode == 2
    assert "unknown oracle 'cuda'" in refusal.stderr


@pytest.mark.skipif(HAS_GPU, reason="it needs a machine without a GPU")
def test_asking_for_a_missing_gpu_is_refused(qkv):
    with pytest.raises(ValueError, match="--oracle gpu: "):
        judged(qkv, sdpa(**qkv), oracle="gpu")


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
def test_tensors_on_a_gpu_are_judged_there(qkv):
    on_gpu = {name: tensor.cuda() for name, tensor in qkv.items()}
    name = f"GPU f64 ({torch.cuda.get_device_name()})"
    assert judged(on_gpu, sdpa(**on_gpu)) == ("pass", name)
    assert judged(on_gpu, sdpa(**on_gpu, scale=0.3)) == ("fail", name)
