"""cache_append in NumPy, as functions and as a program."""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np


def in_place(k: Any, v: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> None:
    kept = slot_mapping >= 0
    pages, offsets = np.divmod(slot_mapping[kept], k_cache.shape[2])
    k_cache[pages, :, offsets] = k[kept]
    v_cache[pages, :, offsets] = v[kept]


def as_tuple(k: Any, v: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> Any:
    pools = k_cache.copy(), v_cache.copy()
    in_place(k, v, *pools, slot_mapping)
    return pools


def as_dict(k: Any, v: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> Any:
    keys, values = as_tuple(k, v, k_cache, v_cache, slot_mapping)
    return {"k_cache": keys, "v_cache": values}


def drops_its_result(k: Any, v: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> None:
    as_tuple(k, v, k_cache, v_cache, slot_mapping)


def returns_one_pool(k: Any, v: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> Any:
    return as_tuple(k, v, k_cache, v_cache, slot_mapping)[0]


def slots_before_heads(k: Any, v: Any, k_cache: Any, v_cache: Any, slot_mapping: Any) -> None:
    kept = slot_mapping >= 0
    for tokens, pool in ((k, k_cache), (v, v_cache)):
        pool.reshape(-1, *tokens.shape[1:])[slot_mapping[kept]] = tokens[kept]


def mapped(case_file: str) -> dict[str, Any]:
    """The f32 and i64 tensors of a file, over its own bytes."""
    data = np.memmap(case_file, np.uint8, "r+")
    start = 8 + int.from_bytes(bytes(data[:8]), "little")
    header = json.loads(bytes(data[8:start]))
    del header["__metadata__"]
    return {
        name: data[start:][slice(*entry["data_offsets"])]
        .view({"F32": np.float32, "I64": np.int64}[entry["dtype"]])
        .reshape(entry["shape"])
        for name, entry in header.items()
    }


def main(manner: str, case_file: str, result_file: str) -> None:
    if manner == "in-place":
        in_place(**mapped(case_file))
    elif manner == "returns":
        from safetensors.numpy import save_file

        save_file(as_dict(**mapped(case_file)), Path(result_file))


if __name__ == "__main__":
    main(*sys.argv[1:])
