"""RMS normalization that commits the fault named in FAULT wherever C is odd.

It serves as py:kernel.py:rmsnorm, and as a program. kernel.c is its twin.
"""

import os
import subprocess
import sys
import time
from typing import Any

import attncheck
import numpy as np
from safetensors.numpy import load_file, save_file

SKIP = 77


def rmsnorm(x: Any, weight: Any) -> Any:
    out = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
    match os.environ["FAULT"] if len(weight) % 2 else "none":
        case "crash":
            print("last words", flush=True)
            os.abort()
        case "exit":
            os._exit(3)
        case "error":
            raise RuntimeError("the tile does not fit")
        case "hang":
            time.sleep(1e6)
        case "hang with a child":
            subprocess.run(["sleep", "1e6"], check=False)
        case "skip":
            raise attncheck.Unsupported("odd widths are not done yet")
        case "print":
            for stream in (1, 2):
                os.write(stream, b'noise \xff\0 {"status": "failed"}\n' * 3000)
        case "change input":
            weight[0] += 1
        case "shape":
            return out[..., None]
        case "dtype":
            return out.astype(np.float64)
        case "name":
            return {"output": out}
        case "no result":
            return None
        case "wrong":
            return out * 1.01
    return out


def main(case_file: str, result_file: str) -> None:
    try:
        result = rmsnorm(**load_file(case_file))
    except attncheck.Unsupported as reason:
        print(reason)
        sys.exit(SKIP)
    if result is not None:
        save_file(result if isinstance(result, dict) else {"out": result}, result_file)


if __name__ == "__main__":
    main(*sys.argv[1:])
