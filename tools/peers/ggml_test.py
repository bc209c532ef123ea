"""ggml's flash attention on a CPU, through examples/ggml.c. GGML_PREFIX is where it lies."""

import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
PREFIX = Path(os.environ.get("GGML_PREFIX", ""))
pytestmark = [
    pytest.mark.peer,
    pytest.mark.skipif("GGML_PREFIX" not in os.environ, reason="see docs/peers.md for GGML_PREFIX"),
]
GGML_TYPES = {np.float32: 0, np.float16: 1}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("ggml") / "ggml.so"
    headers = ["-I", ROOT / "tools" / "adapters" / "include", "-isystem", PREFIX / "include"]
    linked = ["-L", PREFIX / "lib", f"-Wl,-rpath,{PREFIX / 'lib'}", "-lggml-cpu", "-lggml-base"]
    options = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", *headers]
    subprocess.run(["cc", *options, ROOT / "examples" / "ggml.c", "-o", path, *linked], check=True)
    return path


@pytest.fixture
def check_cache(attncheck_cli, library):
    def run(cache, *options, cases=64):
        types = ["--dtype", f"k={cache}", "--dtype", f"v={cache}", "--cases", str(cases)]
        result = attncheck_cli("check", "--impl", f"lib:{library}", *types, *options)
        print(result.stdout, result.stderr)
        return result.returncode

    return run


class InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def direct_call(q, k, v, softcap=0):
    """One head on one thread, with nothing of attncheck in between."""
    ggml = ctypes.CDLL(str(PREFIX / "lib" / "libggml-cpu.so"))

    def call(name, *arguments):
        function = getattr(ggml, f"ggml_{name}")
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    def tensor_of(array):
        sizes = map(ctypes.c_int64, array.shape[::-1])
        tensor = call("new_tensor_2d", context, GGML_TYPES[array.dtype.type], *sizes)
        ctypes.memmove(call("get_data", tensor), array.tobytes(), array.nbytes)
        return tensor

    context = call("init", InitParams(2**24, None, False))
    scale_bias_and_softcap = map(ctypes.c_float, (1, 0, softcap))
    out = call("flash_attn_ext", context, *map(tensor_of, (q, k, v)), None, *scale_bias_and_softcap)
    graph = call("new_graph", context)
    call("build_forward_expand", graph, out)
    call("graph_compute_with_ctx", context, graph, 1)
    result = ctypes.string_at(call("get_data", out), 4 * len(q) * v.shape[1])
    call("free", context)
    return np.frombuffer(result, np.float32)


@pytest.mark.parametrize("cache", ["q8_0", "q4_0"])
def test_a_quantized_cache_passes(check_cache, cache):
    assert check_cache(cache) == 0


def test_an_f32_cache_passes_only_without_softcap(check_cache):
    assert check_cache("f32", cases=16) == 1
    assert check_cache("f32", "--without", "softcap") == 0


def test_an_f16_cache_passes_only_if_it_may_sum_in_f16(check_cache):
    assert check_cache("f16", cases=8) == 1
    assert check_cache("f16", "--precision", "strict,ggml,values=f16", "--without", "softcap") == 0


def test_a_quantized_cache_fails_if_q_may_not_be_rounded(check_cache):
    assert check_cache("q8_0", "--precision", "strict", cases=2) == 1


@pytest.mark.parametrize(("cache", "mean"), [(np.float32, 1), (np.float16, 0.5)])
def test_the_mean_of_4096_ones_stalls_in_an_f16_cache(cache, mean):
    q, k = np.zeros((1, 32), np.float32), np.zeros((4096, 32), cache)
    assert (direct_call(q, k, np.ones_like(k)) == mean).all()


@pytest.mark.parametrize(("queries", "padding"), [(63, 0), (64, 63)])
def test_softcap_gives_weight_to_the_padding_of_a_tile(queries, padding):
    q, k = np.zeros((queries, 32), np.float32), np.zeros((1, 32), np.float32)
    out = direct_call(q, k, np.ones_like(k), softcap=1.5)
    assert np.allclose(out, 1 / (1 + padding * np.exp(-1.5)))
