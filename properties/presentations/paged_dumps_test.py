"""`compare` and `run` on a server's dump of a paged cache."""

import json
import os
import subprocess
from pathlib import Path

import attncheck
import numpy as np
import pytest
from safetensors.numpy import save_file

PAGE = 16
TABLE = np.array([[5, 2, 7, -1], [5, 0, -1, -1]], "i4")
LENGTHS = np.array([40, 17], "i4")


def dump():
    random = np.random.default_rng(0)
    q = random.normal(size=(2, 4, 1, 32)).astype("f2")
    k, v = random.normal(size=(2, 8, 2, PAGE, 32)).astype("f2")
    return {"q": q, "k": k, "v": v, "block_table": TABLE.copy(), "kv_len": LENGTHS.copy()}


def decode(case, lengths=LENGTHS):
    rows = []
    for q, pages, count in zip(case["q"].astype("f8"), TABLE, lengths, strict=True):
        k, v = (np.concatenate(case[name][pages], axis=1)[:, :count].repeat(2, 0) for name in "kv")
        weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(32))
        rows.append(weights @ v / weights.sum(-1, keepdims=True))
    return np.array(rows, "f2")


def as_csr(case):
    csr = {"kv_indptr": [0, 3, 5], "kv_indices": [5, 2, 7, 5, 0], "kv_last_page_len": [8, 1]}
    return {name: case[name] for name in "qkv"} | {name: np.array(x) for name, x in csr.items()}


def as_a_server_names_them(case):
    names = {"k": "k_cache", "v": "value_cache", "block_table": "page_table", "kv_len": "seq_lens"}
    return {names.get(name, name): tensor for name, tensor in case.items()}


@pytest.mark.parametrize("spell", [dict, as_csr, as_a_server_names_them])
def test_either_spelling_is_judged_whatever_the_unused_slots_hold(spell):
    case = dump()
    out = decode(case)
    case["k"][[1, 3, 4, 6]] = case["v"][7, :, 8:] = np.nan
    assert attncheck.compare("softmax", spell(case), out, impl=["loop", "eigen"]).passed
    assert attncheck.compare("softmax", case, attncheck.run("softmax", spell(case))).passed


def test_a_last_page_that_is_read_whole_is_named():
    report = attncheck.compare("softmax", dump(), decode(dump(), [48, 32]))
    assert report.verdict == "fail"
    assert "each last page read to its end" in str(report)
    assert "sequence 0, at block_table[0,2]: page 7, slot 8" in str(report)


@pytest.mark.parametrize(
    ("spell", "name", "index", "value", "phrase"),
    [
        (dict, "block_table", (1, 1), 8, "block_table[1,1] is 8, outside the pool of 8 pages"),
        (dict, "kv_len", 1, 33, "block_table[1,2] is -1, outside the pool"),
        (dict, "kv_len", 0, 65, "kv_len[0] is 65, past its table"),
        (dict, "kv_len", 0, -1, "kv_len[0] is -1"),
        (as_csr, "kv_indices", 4, 1 << 40, "kv_indices[4] is 1099511627776, outside the pool"),
        (as_csr, "kv_indptr", 2, 6, "kv_indptr[2] is 6"),
        (as_csr, "kv_last_page_len", 1, 0, "kv_last_page_len[1] is 0"),
    ],
)
def test_a_bad_entry_is_named(attncheck_cli, spell, name, index, value, phrase):
    case = spell(dump())
    case[name][index] = value
    save_file(case, "dump.safetensors")
    result = attncheck_cli("compare", "--variant", "softmax", "--input", "dump.safetensors")
    assert result.returncode == 2
    assert phrase in result.stderr


def save_with_sparse_pools(path, case, pages):
    """The case's eight pages become the last of each pool. The rest is a hole in the file."""
    case = case | {"block_table": np.where(TABLE < 0, 0, TABLE + pages - 8).astype("i4")}
    header, end = {}, 0
    for name, tensor in case.items():
        shape = [pages, *tensor.shape[1:]] if name in ("k", "v") else list(tensor.shape)
        start, end = end, end + int(np.prod(shape)) * tensor.itemsize
        dtype = {"float16": "F16", "int32": "I32"}[tensor.dtype.name]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode().ljust(4088)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in case.items():
            file.seek(4096 + header[name]["data_offsets"][1] - tensor.nbytes)
            file.write(tensor.tobytes())


@pytest.mark.parametrize(("lengths", "status"), [(LENGTHS, 0), ([48, 32], 1)])
def test_of_16_gib_only_the_pages_in_use_are_touched(attncheck_program, lengths, status):
    case = dump()
    path = Path("dump.safetensors")
    save_with_sparse_pools(path, case | {"out": decode(case, lengths)}, pages=1 << 22)
    assert path.stat().st_size > 16 << 30
    options = ["--variant=softmax", f"--input={path}", f"--output={path}", "--impl=simd"]
    with subprocess.Popen([attncheck_program, "compare", *options]) as process:
        _, ending, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(ending) == status
    # In KiB. It starts at the size of this Python, which may have loaded PyTorch.
    assert usage.ru_maxrss < 2 << 20
