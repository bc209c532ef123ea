"""Time a whole verdict beside PyTorch's f64 answer alone, in one process.

Needs torch and the attncheck package. Prints a Markdown table. See docs/performance.md.
"""

import argparse
import statistics
import time
from dataclasses import dataclass
from functools import partial

import attncheck
import peers
import torch
from against_pytorch import against, keep_freed_memory, print_header, print_row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

CHANNELS = 64
# The math back end holds every score several times. Past this many it goes head by head.
MOST_SCORES = 2**29
# Long enough for the other side's idle threads to stop spinning.
SECONDS_BETWEEN_TURNS = 0.1


@dataclass
class Work:
    name: str
    heads: int
    queries: int
    keys: int
    turns: int
    target: float | None = None
    precision: str = "fused"


WORK = [
    Work("prefill", 8, 2048, 2048, turns=7, target=2),
    Work("prefill-strict", 8, 2048, 2048, turns=7, target=2, precision="strict"),
    Work("prefill-long", 8, 20480, 20480, turns=1),
    Work("prefill-heads", 80, 2048, 2048, turns=3),
    Work("decode", 9, 1, 500, turns=101, target=0.25),
    Work("decode-long", 9, 1, 5000, turns=15),
    Work("decode-heads", 90, 1, 500, turns=15),
]


def time_answer(inputs: dict[str, Tensor], causal: bool, warm: bool) -> float:
    q, k, v = (inputs[name].double() for name in "qkv")
    step = q.shape[1] if q.shape[1] * q.shape[2] * k.shape[2] <= MOST_SCORES else 1
    parts = list(zip(q.split(step, 1), k.split(step, 1), v.split(step, 1), strict=True))
    with sdpa_kernel(SDPBackend.MATH):
        for _ in range(1 + warm):
            start = time.perf_counter()
            for part in parts:
                peers.sdpa(*part, causal=causal)
    return time.perf_counter() - start


def race(work: Work, threads: int) -> None:
    lengths = {"q": work.queries, "k": work.keys, "v": work.keys}
    inputs = {
        name: torch.randn(1, work.heads, length, CHANNELS).bfloat16()
        for name, length in lengths.items()
    }
    causal = work.queries > 1
    out = peers.sdpa(**inputs, causal=causal)
    compare = partial(attncheck.compare, "softmax", inputs, out, {"causal": causal})
    # A turn that is this short would mostly time the waking of threads and caches.
    warm = work.queries == 1
    verdicts, calls, answers = [], [], []
    for _ in range(work.turns):
        time.sleep(SECONDS_BETWEEN_TURNS)
        for _ in range(1 + warm):
            start = time.perf_counter()
            report = compare(precision=work.precision, threads=threads)
        calls.append(time.perf_counter() - start)
        if not report.passed:
            raise SystemExit(report)
        verdicts.append(report.data["comparisons"][0]["verdict_seconds"])
        time.sleep(SECONDS_BETWEEN_TURNS)
        answers.append(time_answer(inputs, causal, warm))
    verdict, call, answer = map(statistics.median, (verdicts, calls, answers))
    target = against(f"{work.target}x", answer / verdict >= work.target) if work.target else ""
    times = (f"{seconds * 1e3:.2f} ms" for seconds in (verdict, call, answer))
    print_row(work.name, *times, f"{answer / verdict:.2f}x", target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=[work.name for work in WORK])
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {options.threads} threads")
    print_header("work", "verdict", "whole call", "PyTorch", "ratio", "target")
    for work in WORK:
        if not options.only or work.name in options.only:
            race(work, options.threads)


if __name__ == "__main__":
    main()
