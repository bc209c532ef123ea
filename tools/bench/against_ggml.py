"""Time `simd` beside ggml's flash attention, decoding from a q8_0 cache.

Needs numpy, safetensors and examples/ggml.c, compiled. See docs/performance.md for the method.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

# Query heads, key heads and keys. A key head with one query shares no work between queries.
SHAPES = [(32, 8, 2048), (8, 8, 2048)]
CHANNELS = 128
RUNS_PER_ROUND = 15
TARGET = 1.0


def save_case(path: Path, heads: int, key_heads: int, keys: int) -> None:
    random = np.random.default_rng(0)
    blocks = random.standard_normal((2, 1, key_heads, keys, CHANNELS // 32, 32), np.float32)
    scales = (np.abs(blocks).max(-1, keepdims=True) / 127).astype(np.float16)
    codes = np.rint(blocks / scales).astype(np.int8)
    rows = np.concatenate([scales.view(np.uint8), codes.view(np.uint8)], -1)
    k, v = rows.reshape(2, 1, key_heads, keys, -1)
    q = random.standard_normal((1, heads, 1, CHANNELS), np.float32)
    entry = {"format": 1, "variant": "softmax", "params": {"k_type": "q8_0", "v_type": "q8_0"}}
    save_file({"q": q, "k": k, "v": v}, path, {"attncheck": json.dumps(entry)})


def attncheck(options: argparse.Namespace, *arguments: str | Path) -> None:
    command = [options.program, *arguments, "--threads", str(options.threads)]
    environment = os.environ | {"GGML_THREADS": str(options.threads)}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if done.returncode != 0:
        sys.exit(done.stdout + done.stderr)


def race(options: argparse.Namespace, folder: Path, shape: tuple[int, int, int]) -> list[float]:
    """The least seconds of `simd` and of ggml, since noise only adds. Each round judges both."""
    case, report = folder / "case.safetensors", folder / "report.json"
    save_case(case, *shape)
    both = ["--impl", "simd", "--impl", f"lib:{options.library}", "--repeats", str(RUNS_PER_ROUND)]
    seconds: list[list[float]] = [[], []]
    for _ in range(options.rounds):
        attncheck(options, "bench", case, *both, "--report", report)
        results = json.loads(report.read_text())["bench"]["results"]
        for own, result in zip(seconds, results, strict=True):
            own += result["seconds"]
    return [min(own) for own in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", type=Path, help="examples/ggml.c, compiled")
    parser.add_argument("--program", type=Path, default=Path("build/attncheck"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="turns that each side takes")
    options = parser.parse_args()
    if options.threads < 1 or options.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")
    options.program, options.library = options.program.resolve(), options.library.resolve()

    print("| heads, key heads, keys | simd | ggml | ratio | target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for shape in SHAPES:
            ours, theirs = race(options, Path(folder), shape)
            target = f"{TARGET:g}x" + ("" if theirs / ours >= TARGET else ", missed")
            times = f"{ours * 1e3:.2f} ms | {theirs * 1e3:.2f} ms"
            print(f"| {shape} | {times} | {theirs / ours:.2f}x | {target} |", flush=True)


if __name__ == "__main__":
    main()
