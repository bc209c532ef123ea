"""Files as users save them: each gives the clean form's result, or a message with the cause."""

import gzip
import io
import json
import os
import struct
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

TESTDATA = Path(__file__).parents[2] / "testdata"
INPUTS = TESTDATA / "inputs"
Q, K, V, OUT = (np.load(INPUTS / f"{name}.npy") for name in ("q", "k", "v", "out"))
CAUSAL = ["--param", "causal=true"]
KV = ["--input", f"k={INPUTS}/k.npy", "--input", f"v={INPUTS}/v.npy"]
QKV = ["--input", f"q={INPUTS}/q.npy", *KV]
RESULT = ["--output", f"out={INPUTS}/out.npy"]


@pytest.fixture
def compare(attncheck_cli):
    return lambda *arguments: attncheck_cli("compare", "--variant", "softmax", *arguments)


@pytest.fixture
def scores(compare, tmp_path):
    def run(*arguments):
        result = compare(*arguments, "--report", "r.json")
        assert result.returncode == 0, result.stderr + result.stdout
        (out,) = json.loads((tmp_path / "r.json").read_text())["comparisons"][0]["results"]
        return [out["outputs"][0][key] for key in ("max_error", "elements")]

    return run


@pytest.fixture
def clean(scores):
    return scores(*CAUSAL, *QKV, *RESULT)


@pytest.fixture
def reference(attncheck_cli, tmp_path):
    def run(*arguments, variant="softmax"):
        arguments = ["--variant", variant, "--impl", "reference", "-o", "ref.npy", *arguments]
        result = attncheck_cli("run", *arguments)
        assert result.returncode == 0, result.stderr
        return np.load(tmp_path / "ref.npy")

    return run


def assert_refused(result, *causes):
    assert result.returncode == 2, result.stdout
    for cause in causes:
        assert cause in result.stderr


def npy_bytes(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npy_with_header(header, data=b""):
    return b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode() + data


def header_for(shape, descr="<f4"):
    return f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}"


@pytest.mark.parametrize(
    "arguments",
    [
        *(
            [*CAUSAL, "--input", f"q={INPUTS}/q-{form}.npy", *KV, *RESULT]
            for form in ("fortran", "big-endian", "version2")
        ),
        *(
            [*CAUSAL, "--input", INPUTS / f"qkv{form}.npz", *RESULT]
            for form in ("", "-compressed", "-upper-case", "-long-names")
        ),
        [*CAUSAL, "--input", INPUTS / "qkv-bshd.safetensors", "--layout", "bshd"]
        + ["--output", INPUTS / "out-bshd.npy"],
        [*CAUSAL, *QKV, "--layout", "out=bshd", "--output", INPUTS / "out-bshd.npy"],
        [*QKV, "--input", f"mask={INPUTS}/mask-bool.npy", *RESULT],
        [*QKV, "--input", f"mask={INPUTS}/mask-int64.npy", *RESULT],
        [*QKV, "--input", f"bias={INPUTS}/mask-additive.npy", *RESULT],
        [*CAUSAL, *(word for name in "qkv" for word in ("--input", INPUTS / f"{name}.npy"))]
        + RESULT,
    ],
)
def test_a_saved_form_gives_the_clean_result(scores, clean, arguments):
    assert scores(*arguments) == clean


@pytest.mark.parametrize(
    "arguments",
    [
        ["--input", INPUTS / "qkv-bf16.safetensors"],
        ["--input", f"q={INPUTS}/q-bf16-void.npy", *KV, "--dtype", "bf16"],
    ],
)
def test_bf16_gives_the_same_reference_values(reference, arguments):
    np.testing.assert_array_equal(reference(*CAUSAL, *arguments), reference(*CAUSAL, *QKV))


@pytest.mark.parametrize(
    ("arguments", "causes"),
    [
        ([*QKV, "--input", f"mask={INPUTS}/mask-additive.npy"], ["additive mask", "`bias`"]),
        (["--input", f"q={INPUTS}/q-bf16-void.npy", *KV], ["q-bf16-void.npy", "--dtype bf16"]),
        (["--input", INPUTS / "qkv.pt"], ["qkv.pt", "python -m attncheck"]),
        (["--input", INPUTS / "qkv-unnamed.npz"], ["arr_0, arr_1, arr_2", "q, k, v"]),
        (["--input", f"q={INPUTS}/q-truncated.npy", *KV], ["q-truncated.npy: truncated"]),
        (["--input", INPUTS / "lfs-pointer.safetensors"], ["lfs-pointer.safetensors", "Git LFS"]),
        (["--input", INPUTS / "qkv-bshd.safetensors"], ["--layout"]),
        (["--input", INPUTS / "qkv.npz", *KV], ["'k' is given twice"]),
        (["--input", INPUTS], ["inputs", "directory"]),
        (["--input", "q=absent.npy", *KV], ["absent.npy", "No such file"]),
    ],
)
def test_an_unusable_form_is_refused_with_its_cause(compare, monkeypatch, arguments, causes):
    monkeypatch.delenv("ATTNCHECK_PYTHON")
    assert_refused(compare(*arguments, *RESULT), *causes)


def test_one_nan_in_a_result_is_pointed_to(compare):
    result = compare(*CAUSAL, *QKV, "--output", INPUTS / "out-one-nan.npy")
    assert result.returncode == 1
    assert "out[0,1,3,2] is nan" in result.stdout


@pytest.mark.parametrize("dtype", ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_every_float_type_byte_order_and_memory_order(reference, tmp_path, dtype, order):
    arrays = {name: np.asarray(x, dtype, order) for name, x in zip("qkv", (Q, K, V), strict=True)}
    np.savez_compressed(tmp_path / "qkv.npz", **arrays)
    np.testing.assert_array_equal(reference("--input", "qkv.npz"), reference(*QKV))


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", ">i2", "u4", ">i8", "f2", "f8"])
def test_a_mask_of_any_type(scores, clean, tmp_path, dtype):
    np.save(tmp_path / "mask.npy", np.asfortranarray(np.tri(5, dtype=dtype)))
    assert scores(*QKV, "--input", "mask.npy", *RESULT) == clean


@pytest.mark.parametrize("name", ["a b.npy", "lr=0.1/q.npy", "q=1.npy", "запрос 注意.npy", "q.bin"])
def test_a_path_may_hold_anything(scores, clean, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(npy_bytes(Q))
    assert scores(*CAUSAL, "--input", f"q={name}", *KV, *RESULT) == clean
    (tmp_path / name).write_bytes((INPUTS / "qkv.npz").read_bytes())
    assert scores(*CAUSAL, "--input", name, *RESULT) == clean


def test_one_dump_may_hold_inputs_parameters_and_the_result(scores, clean, tmp_path):
    np.savez(tmp_path / "call.npz", query=Q, key=K, value=V, causal=True, scale=0.5, output=OUT)
    assert scores("--input", "call.npz", "--output", "call.npz") == clean


def test_parameters_under_other_libraries_names(scores, clean, tmp_path):
    np.savez(tmp_path / "call.npz", q=Q, k=K, v=V, is_causal=True, sm_scale=0.5)
    assert scores("--input", "call.npz", *RESULT) == clean


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"attn_mask": np.tri(5, dtype=bool)}, "`mask` if true means visible"),
        ({"mask": None}, "None"),
        ({"mask": np.zeros((5, 5), np.float32)}, "ambiguous"),
        ({"mask": -np.zeros((1, 5), np.float16)}, "As an additive mask it hides no key"),
        ({"q": np.zeros(Q.shape, np.int16)}, "--dtype bf16"),
        ({"q": Q[0]}, "expected shape [B,Hq,Lq,D], found [2,5,4]"),
    ],
)
def test_an_ambiguous_array_is_refused_with_its_cause(compare, tmp_path, arrays, cause):
    np.savez(tmp_path / "call.npz", **{"q": Q, "k": K, "v": V, **arrays})
    assert_refused(compare("--input", "call.npz", *RESULT), cause)


def test_a_forgotten_layout_is_named(compare):
    files = ["--input", INPUTS / "qkv-bshd.safetensors", "--output", INPUTS / "out-bshd.npy"]
    result = compare(*CAUSAL, *files)
    assert result.returncode == 1
    assert "try --layout bshd" in result.stdout


@pytest.mark.parametrize(
    ("inputs", "output", "layout", "advice"),
    [
        ("qkv.npz", "out.npy", ["bshd"], "leave out --layout bshd"),
        ("qkv.npz", "out.npy", ["out=bshd"], "leave out --layout out=bshd"),
        ("qkv-bshd.safetensors", "out.npy", ["bshd"], "try --layout out=bhsd"),
        ("qkv-bshd.safetensors", "out-bshd.npy", ["bshd", "out=bhsd"], "try --layout bshd in"),
        ("qkv.npz", "out-bshd.npy", ["bhsd"], "try --layout out=bshd"),
    ],
)
def test_advice_on_a_layout_fits_the_one_that_was_given(compare, inputs, output, layout, advice):
    files = ["--input", INPUTS / inputs, "--output", INPUTS / output]
    result = compare(*CAUSAL, *files, *(word for item in layout for word in ("--layout", item)))
    assert result.returncode != 0
    assert advice in result.stdout + result.stderr


def test_a_forgotten_layout_is_not_blamed_on_lse(compare, tmp_path):
    zeros = np.zeros((1, 6, 2, 4), np.float32)
    lse = np.log(np.full((1, 2, 6), 6, np.float32))
    np.savez(tmp_path / "call.npz", q=zeros, k=zeros, v=zeros, out=zeros, lse=lse)
    files = ["--input", "call.npz", "--output", "call.npz"]
    assert_refused(compare(*files), "exchanged: try --layout bshd")
    assert compare(*files, "--layout", "bshd").returncode == 0


def test_shapes_that_fit_only_without_the_layout_say_so(compare, tmp_path):
    np.savez(tmp_path / "call.npz", q=Q[:, :, :3], k=K, v=V)
    assert_refused(compare("--input", "call.npz", "--layout", "bshd"), "leave out --layout bshd")


def test_a_boolean_mask_may_hide_every_key(reference, tmp_path):
    np.save(tmp_path / "mask.npy", np.zeros((5, 5), bool))
    assert not reference(*QKV, "--input", "mask.npy").any()


@pytest.mark.parametrize("shape", [(2**30, 1, 0, 4), (2**15, 2**15, 0, 4), (0, 2**30, 1, 4)])
def test_a_huge_empty_case_is_refused_at_once(compare, tmp_path, shape):
    np.savez(tmp_path / "call.npz", **{name: np.zeros(shape, np.float32) for name in "qkv"})
    assert_refused(compare("--input", "call.npz"), "is empty", "past the limit")


def test_a_parameter_in_a_dump_may_not_conflict(compare, tmp_path):
    np.savez(tmp_path / "call.npz", q=Q, k=K, v=V, causal=False)
    assert_refused(compare("--input", "call.npz", *CAUSAL, *RESULT), "conflicts")


def test_a_zipped_folder_of_arrays(scores, clean, tmp_path):
    with zipfile.ZipFile(tmp_path / "dump.zip", "w") as archive:
        archive.writestr("dump/", b"")
        archive.writestr("__MACOSX/dump/._q.npy", b"shadow")
        for name in "qkv":
            archive.write(INPUTS / f"{name}.npy", f"dump/{name}.npy")
    assert scores(*CAUSAL, "--input", "dump.zip", "--prefix", "dump/", *RESULT) == clean


def test_bf16_saved_as_its_bits(reference, tmp_path):
    np.save(tmp_path / "q.npy", (Q.view(np.uint32) >> 16).astype(np.uint16))
    bits = reference("--input", "q.npy", *KV, "--dtype", "bf16")
    np.testing.assert_array_equal(bits, reference(*QKV))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"0.5,0.25\n1.0,2.0\n", "np.save"),
        (Q.tobytes(), "np.save"),
        (gzip.compress(npy_bytes(Q)), "gzip"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b'{"metadata": {}, "weight_map": {}}', "index"),
        (npy_bytes(Q) * 2, "follow the array"),
        (npy_bytes(np.array({"q": Q})), "np.savez"),
        (npy_bytes(Q.astype(np.complex64)), "not supported"),
        (npy_bytes(np.zeros(2, "f4,f4")), "structured"),
        ((INPUTS / "qkv.npz").read_bytes()[:-30], "truncated"),
        (npy_with_header(header_for((1,) * 17), b"1234"), "limit"),
        (npy_with_header(header_for((2**20, 2**20))), "limit"),
        (npy_with_header(header_for((2**70,))), "whole numbers"),
        (npy_with_header(" " * 70_000), "limit"),
        (struct.pack("<Q", 2**40) + b"{}", "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_is_named(compare, tmp_path, content, cause):
    (tmp_path / "the file").write_bytes(content)
    assert_refused(compare("--input", "q=the file", *KV, *RESULT), "the file", cause)


def test_a_flipped_bit_in_an_archive_is_noticed(compare, tmp_path):
    content = bytearray((INPUTS / "qkv.npz").read_bytes())
    content[content.index(Q.tobytes())] ^= 1
    (tmp_path / "qkv.npz").write_bytes(content)
    assert_refused(compare("--input", "qkv.npz", *RESULT), "qkv.npz", "'q'", "CRC")


def test_an_archive_that_expands_past_the_limit_is_not_unpacked(compare, tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        for name in ("q.npy", "k.npy", "v.npy"):
            archive.writestr(name, npy_bytes(Q))
            archive.getinfo(name).file_size = 8 << 30
    assert_refused(compare("--input", "bomb.npz", *RESULT), "bomb.npz", "past the limit")


@pytest.mark.parametrize("save", [save_file, lambda arrays, path: np.savez(path, **arrays)])
def test_a_prefix_takes_one_layer_of_a_checkpoint(attncheck_cli, reference, tmp_path, save):
    case = load_file(TESTDATA / "vectors" / "swiglu.safetensors")
    weights = {name: array for name, array in case.items() if name.endswith(".weight")}
    # Reading this one would be refused, as would a second set of weights.
    model = {"model.embedding": np.zeros(4, np.complex64)}
    for layer, factor in ((1, 1), (10, 2)):
        model |= {f"model.{layer}.mlp.{name}": w * factor for name, w in weights.items()}
    save(model, tmp_path / "model.npz")
    np.save(tmp_path / "x.npy", case["x"])
    inputs = ["--input", "model.npz", "--input", "x.npy"]

    out = reference(*inputs, "--prefix", "model.1.mlp", variant="swiglu")
    np.testing.assert_allclose(out, case["expected.out"], rtol=1e-11)
    compare = ["compare", "--variant", "swiglu", *inputs]
    assert_refused(attncheck_cli(*compare, "--prefix", "model.2"), "model.1.mlp.up_proj.weight")
    del model["model.embedding"]
    save(model, tmp_path / "model.npz")
    assert_refused(attncheck_cli(*compare), "--prefix model.1.mlp.")


@pytest.mark.parametrize("dtype", ["f64", "f32", "f16", "bf16"])
def test_numpy_and_safetensors_open_the_results(attncheck_cli, compare, tmp_path, dtype):
    torch_files = pytest.importorskip("safetensors.torch")
    case = [*CAUSAL, *QKV, "--dtype", dtype]
    for name in ("r.safetensors", "r.npz", "r.npy"):
        run = attncheck_cli("run", "--variant", "softmax", *case, "--impl", "loop", "-o", name)
        assert run.returncode == 0
        assert compare(*case, "--output", name).returncode == 0
    tensors = torch_files.load_file(tmp_path / "r.safetensors")
    with np.load(tmp_path / "r.npz") as arrays:
        assert set(arrays) == set(tensors) == {"out", "lse"}
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(arrays[name], tensor.double().numpy())
        np.testing.assert_array_equal(np.load(tmp_path / "r.npy"), arrays["out"])
        np.testing.assert_allclose(arrays["out"], OUT, atol=0.02)


# Explaining a failure must not copy the dump either. The last two have a big cache of keys that
# four heads share, and whole numbers look like widened bf16.
@pytest.mark.parametrize(
    ("queries", "keys", "error"),
    [
        ((1, 256, 4096, 128), (1, 256, 4096, 128), 0),
        ((1, 256, 4096, 128), (1, 256, 4096, 128), 0.1),
        ((1, 2048, 64, 128), (1, 512, 4096, 128), 0.1),
        ((1, 2048, 64, 128), (1, 512, 4096, 128), 1),
    ],
)
def test_part_of_a_big_dump_needs_little_memory(attncheck_program, tmp_path, queries, keys, error):
    # 2 GiB that take no room on disk: all zeros, but for the head that is judged.
    for name, shape in {"q": queries, "k": keys, "v": keys, "out": queries}.items():
        array = np.lib.format.open_memmap(tmp_path / f"{name}.npy", "w+", "f4", shape)
        if name == "v":
            array[0, 200 * keys[1] // queries[1]] = np.arange(128)
        if name == "out":
            array[0, 200] = np.arange(128) + error
        del array
    inputs = ["--input", "q.npy", "--input", "k.npy", "--input", "v.npy", "--output", "out.npy"]
    part = ["--heads", "200", "--rows", "32..63"]
    command = [attncheck_program, "compare", "--variant", "softmax", *inputs, *part]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        text = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == (1 if error else 0)
    assert "judged only rows 32..63, heads 200..200" in text
    assert usage.ru_maxrss * 1024 < 2**31 + 2**30


def test_a_packed_backward_dump_is_read_by_its_usual_names(compare, attncheck_cli, tmp_path):
    q, k, v = (x[:1] for x in (Q, K, V))
    offsets = {"cu_seqlens_q": [0, 2, q.shape[2]], "cu_seqlens_kv": [0, 2, k.shape[2]]}
    np.savez(tmp_path / "dump.npz", q=q, k=k, v=v, dout=OUT[:1], **offsets)
    run = ["run", "--variant", "softmax", "--input", "dump.npz", "--impl", "loop", "-o", "r.npz"]
    assert attncheck_cli(*run).returncode == 0
    right = np.load(tmp_path / "r.npz")
    for factor, status in [(1, 0), (2, 1)]:
        gradients = {"dq": right["grad.q"], "grad_k": factor * right["grad.k"]}
        np.savez(tmp_path / "mine.npz", out=right["out"], **gradients)
        assert compare("--input", "dump.npz", "--output", "mine.npz").returncode == status


def test_a_packed_dump_without_its_batch_axis_says_so(compare, tmp_path):
    np.save(tmp_path / "q.npy", Q[0])
    result = compare("--input", "q.npy", *KV, *RESULT, "--layout", "bshd")
    assert result.returncode == 2
    assert "need a batch axis" in result.stderr
