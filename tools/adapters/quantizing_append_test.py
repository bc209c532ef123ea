"""cache_append into pools of 8 bits, through each adapter and command."""

import re
import shlex
from pathlib import Path

import attncheck
import ml_dtypes
import numpy as np
import pytest
import torch

TESTING = Path(__file__).parent / "testing"
E4M3 = ["bf16", "k_cache=e4m3", "v_cache=e4m3"]
TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}


def appending(encode, returns=False):
    def kernel(k, v, k_cache, v_cache, slot_mapping, k_descale, v_descale):
        kept = slot_mapping >= 0
        slots, size = slot_mapping[kept], k_cache.shape[2]
        pools = (k_cache.clone(), v_cache.clone()) if returns else (k_cache, v_cache)
        for tokens, pool, descale in zip((k, v), pools, (k_descale, v_descale), strict=True):
            codes = encode(tokens[kept].float(), descale).to(pool.dtype)
            pool.view(torch.uint8)[slots // size, :, slots % size] = codes.view(torch.uint8)
        return pools if returns else None

    return kernel


def divide(x, descale):
    return (x / descale).clamp(-448, 448)


def times_reciprocal(x, descale):
    return (x * (1 / descale)).clamp(-448, 448)


def one_row(values, pool_type, descale=None):
    row = np.asarray(values, np.float32).reshape(1, 1, -1)
    pool = np.zeros((1, 1, 1, row.size), pool_type)
    case = {"k": row, "v": row, "k_cache": pool, "v_cache": pool, "slot_mapping": np.array([0])}
    if descale is not None:
        case["k_descale"] = case["v_descale"] = np.array([descale], np.float32)
    return case


def passes(case, codes):
    pool = np.asarray(codes, np.float32).astype(case["k_cache"].dtype).reshape(1, 1, 1, -1)
    return attncheck.compare("cache_append", case, {"k_cache": pool, "v_cache": pool}).passed


@pytest.mark.parametrize("impl", ["reference", "loop", "simd"])
@pytest.mark.parametrize("name", TYPES)
def test_every_f16_gets_the_code_of_ml_dtypes(impl, name):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    values = values[~np.isnan(values)].astype(np.float32)
    largest = float(ml_dtypes.finfo(TYPES[name]).max)
    wanted = (values / 0.5).clip(-largest, largest).astype(TYPES[name])
    result = attncheck.run("cache_append", one_row(values, TYPES[name], 0.5), impl=impl)
    # The reference answers in f64.
    assert result["k_cache"].astype(np.float32).tobytes() == wanted.astype(np.float32).tobytes()


@pytest.mark.parametrize(
    ("pool", "value", "descale", "right", "wrong"),
    [
        (TYPES["e4m3"], 1.5625 * 7, 7, [1.5, 1.625], [1.375, 1.75]),
        (TYPES["e4m3"], 1.5625 * 7.00001, 7, [1.625], [1.5]),
        (TYPES["e4m3"], 1.5625 * 4, 4, [1.5], [1.625]),
        (TYPES["e4m3"], -1e-9, None, [-0.0], [0.0]),
        (TYPES["e4m3"], np.inf, None, [448], [np.nan]),
        (TYPES["e4m3"], np.nan, None, [np.nan, -np.nan], [448]),
        (TYPES["e5m2"], np.inf, None, [57344, np.inf], [np.nan]),
        (TYPES["e5m2"], 1e6, None, [57344], [np.inf]),
        (np.int8, 2.5, None, [2, 3], [1]),
        (np.int8, -300, None, [-128, -127], [-126, -44]),
    ],
)
def test_which_codes_are_right(pool, value, descale, right, wrong):
    case = one_row([value], pool, descale)
    assert [code for code in right + wrong if passes(case, [code])] == right


@pytest.mark.parametrize(("encode", "returns"), [(divide, False), (times_reciprocal, True)])
def test_a_pytorch_function_passes(encode, returns):
    report = attncheck.check(appending(encode, returns), dtype=E4M3, cases=16)
    assert report.passed, report


def test_a_misread_descale_is_named():
    kernel = appending(lambda x, descale: (x * descale).clamp(-448, 448))
    report = attncheck.check(kernel, dtype=E4M3, cases=2)
    assert not report.passed
    assert "the pools match tokens multiplied by their descale" in str(report)


def test_a_library_passes_the_gate_and_golden_vectors(attncheck_cli, compile_library, tmp_path):
    library = f"lib:{compile_library(TESTING / 'append_int8.c', tmp_path / 'append.so')}"
    result = attncheck_cli("check", "--impl", library, "--cases", "16")
    assert result.returncode == 0, result.stdout
    assert re.search(r"with: .*k_descale", result.stdout)

    options = shlex.split(
        "--variant cache_append --dtype f32 --dtype k_cache=int8 --dtype v_cache=int8 "
        "--always k_descale --always v_descale --dim P=1..99"
    )
    assert attncheck_cli("golden", "generate", "suite", *options).returncode == 0
    assert attncheck_cli("golden", "verify", "suite", "--impl", library).returncode == 0
    wrong = attncheck_cli("golden", "verify", "suite", "--impl", "append-unsaturated")
    assert wrong.returncode == 1


def test_compare_reads_a_servers_bytes(attncheck_cli):
    case = one_row([3, -1000], np.uint8)
    np.savez("before.npz", **case, k_scale=0.5, v_scale=2.0)
    pools = {"k_cache": [[[[6, -448]]]], "v_cache": [[[[1.5, -448]]]]}
    after = {name: np.array(codes, TYPES["e4m3"]).view(np.uint8) for name, codes in pools.items()}
    np.savez("after.npz", **after)
    files = shlex.split("compare --variant cache_append --input before.npz --output after.npz")
    result = attncheck_cli(*files, "--dtype", "k_cache=e4m3", "--dtype", "v_cache=e4m3")
    assert result.returncode == 0, result.stdout + result.stderr
    unnamed = attncheck_cli(*files)
    assert unnamed.returncode == 2
    assert "--dtype k_cache=e4m3" in unnamed.stderr


@pytest.mark.parametrize(
    ("pool", "descale", "message"),
    [
        (np.int8, [1, 2], "'k_descale': expected one element"),
        (np.int8, [0], r"'k_descale': expected a number from 2\^-126"),
        (np.float32, [2], "Only a pool of 8 bits has a descale"),
    ],
)
def test_a_bad_descale_is_refused(pool, descale, message):
    case = one_row([1], pool) | {"k_descale": np.array(descale, np.float32)}
    with pytest.raises(ValueError, match=message):
        attncheck.run("cache_append", case)
