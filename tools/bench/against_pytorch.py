"""Time `simd` beside eager PyTorch on the workloads of `attncheck bench`.

Needs torch and safetensors. Prints Markdown tables. See docs/performance.md for the method.
"""

import argparse
import ctypes
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

Inputs = dict[str, Tensor]
Form = Callable[[], Tensor | Inputs]
Report = dict[str, Any]

HAS_BF16_DOT_PRODUCTS = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
# The speed-up that each workload is meant to reach.
TARGETS = {
    "softmax-f32": 1.2,
    "softmax-bf16": 2.0 if HAS_BF16_DOT_PRODUCTS else 1.5,
    "softmax-long": 1.2,
    "softmax-decode": 1.2,
    "softmax-paged-decode": 2.0,
    "softmax-backward": 1.2,
    "linear": 3.0,
    "fractal": 1.5,
    "hybrid": 1.5,
    "axial-per-line": 2.0,
    "axial-pooled": 2.0,
}
# A workload at ten times the size: the inputs that are repeated, and along which axis.
GROWN = {
    "softmax-bf16-long": ("softmax-bf16", "qkv", 2),
    "softmax-bf16-heads": ("softmax-bf16", "qkv", 1),
    "hybrid-long": ("hybrid", "x", 1),
    "axial-pooled-batch": ("axial-pooled", "x", 0),
}
PAGING_LIMIT = 1.15
MEMORY_LIMIT = 2**30
SCALING_LIMIT = 12
RUNS_PER_ROUND = 5
MIB = 2**20


def peer_forms(workload: str, inputs: Inputs) -> list[Form]:
    """The ways to write a workload in PyTorch. The fastest one counts."""
    chunkings = (peers.sums_at_once, peers.sums_in_turn)
    if workload == "softmax-decode":
        plain = partial(peers.sdpa, causal=False, **inputs)
        return [plain, partial(peers.sdpa_folded_decode, **inputs)]
    if workload == "softmax-paged-decode":
        gathers = (peers.gather_pages, peers.gather_head_pages)
        return [partial(peers.paged_decode, gather=gather, **inputs) for gather in gathers]
    if workload == "softmax-backward":
        return [partial(peers.causal_sdpa_with_gradients, **inputs)]
    if workload.startswith("softmax"):
        return [partial(peers.sdpa, causal=True, **inputs)]
    if workload == "linear":
        return [partial(peers.chunked_linear, sums=sums, **inputs) for sums in chunkings]
    if workload == "fractal":
        return [partial(peers.fractal, inputs["x"], inputs, 8, sums) for sums in chunkings]
    if workload == "hybrid":
        return [partial(peers.hybrid, inputs["x"], inputs, sums) for sums in chunkings]
    per_line = workload == "axial-per-line"
    return [partial(peers.axial, inputs["x"], inputs["valid"], inputs, 3, per_line)]


def time_form(form: Form, runs: int) -> list[float]:
    form()
    seconds = []
    for _ in range(runs):
        start = time.perf_counter()
        form()
        seconds.append(time.perf_counter() - start)
    return seconds


def keep_freed_memory() -> None:
    """Spare PyTorch the page faults of its temporaries, as a caching allocator would."""
    trim_threshold, mmap_max = -1, -4  # from glibc's malloc.h
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
    ctypes.CDLL(None).mallopt(mmap_max, 0)


def print_row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def print_header(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))


def against(target: str, met: bool) -> str:
    return target if met else f"{target}, missed"


def print_ratio(work: str, ours: list[float], peer: list[float], target: float, rate: str) -> None:
    mine, theirs = statistics.median(ours), statistics.median(peer)
    ratio = theirs / mine
    times = (f"{mine * 1e3:.1f} ms", f"{theirs * 1e3:.1f} ms")
    print_row(work, *times, f"{ratio:.1f}x", against(f"{target:g}x", ratio >= target), rate)


@dataclass
class Runner:
    program: Path
    folder: Path
    threads: int
    rounds: int

    def attncheck(self, *arguments: str | Path, verdict: str = "pass") -> Report:
        path = self.folder / "report.json"
        path.unlink(missing_ok=True)
        common = ["--impl", "simd", "--threads", str(self.threads), "--report", str(path)]
        command = [self.program, *arguments, *common]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        report: Report = json.loads(path.read_text()) if path.exists() else {}
        if report.get("verdict") != verdict:
            sys.exit(done.stdout + done.stderr)
        return report

    def time_simd(self, case: Path, runs: int = RUNS_PER_ROUND) -> Report:
        options = ("--unverified", "--repeats", str(runs))
        bench: Report = self.attncheck("bench", case, *options, verdict="inconclusive")["bench"]
        return bench

    def load(self, workload: str) -> tuple[Path, Inputs]:
        command = [str(self.program), "bench", "--workload", workload, "--save", str(self.folder)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        case = self.folder / f"{workload}.safetensors"
        return case, {name: tensor.clone() for name, tensor in load_file(case).items()}

    def causal_case(self, variant: str, shape: tuple[int, ...]) -> Path:
        entry = {"format": 1, "variant": variant, "params": {"causal": True}}
        case = self.folder / f"{variant}-{shape[2]}.safetensors"
        tensors = {name: torch.randn(shape) for name in "qkv"}
        save_file(tensors, case, {"attncheck": json.dumps(entry)})
        return case

    def verify(self, case: Path, forms: list[Form]) -> None:
        """Judge `simd` and every form of the peer against one run of the oracle."""
        outputs: list[str | Path] = []
        for index, form in enumerate(forms):
            result = self.folder / f"peer{index}.safetensors"
            returned = form()
            named = returned if isinstance(returned, dict) else {"out": returned}
            save_file({name: tensor.contiguous() for name, tensor in named.items()}, result)
            outputs += ["--output", result]
        self.attncheck("compare", case, *outputs)

    def race_kernels(self, workload: str, verify: bool) -> None:
        case, inputs = self.load(workload)
        forms = peer_forms(workload, inputs)
        if verify:
            self.verify(case, forms)
        self.race(workload, case, forms, TARGETS[workload], self.rounds, RUNS_PER_ROUND)

    def race_grown(self, name: str) -> None:
        """A run takes up to seconds, so there are fewer. The smaller size has been judged."""
        workload, grown, axis = GROWN[name]
        case, inputs = self.load(workload)
        with safe_open(case, "pt") as file:
            metadata = file.metadata()
        inputs |= {tensor: torch.cat([inputs[tensor]] * 10, axis) for tensor in grown}
        save_file(inputs, case, metadata)
        self.race(name, case, peer_forms(workload, inputs), TARGETS[workload], rounds=1, runs=2)

    def race(
        self, name: str, case: Path, forms: list[Form], target: float, rounds: int, runs: int
    ) -> None:
        benches = []
        theirs: list[list[float]] = [[] for _ in forms]
        for _ in range(rounds):
            benches.append(self.time_simd(case, runs))
            for form, seconds in zip(forms, theirs, strict=True):
                seconds += time_form(form, runs)
        ours = [seconds for bench in benches for seconds in bench["results"][0]["seconds"]]
        gflops = statistics.median(bench["results"][0]["gflops"] for bench in benches)
        rate = f"{gflops:.0f} ({gflops / max(bench['peak_gflops'] for bench in benches):.0%})"
        print_ratio(name, ours, min(theirs, key=statistics.median), target, rate)

    def measure_paging(self) -> None:
        """The least time of each counts, because noise only adds and the two are close."""
        cases = [self.load(name)[0] for name in ("softmax-decode", "softmax-paged-decode")]
        seconds: list[list[float]] = [[], []]
        for _ in range(self.rounds):
            for case, own in zip(cases, seconds, strict=True):
                own += self.time_simd(case)["results"][0]["seconds"]
        plain, paged = (min(own) for own in seconds)
        measured = f"{paged / plain:.2f}x ({paged * 1e3:.1f} ms, {plain * 1e3:.1f} ms)"
        limit = against(f"{PAGING_LIMIT}x", paged / plain <= PAGING_LIMIT)
        print_header("check", "measured", "limit")
        print_row("paged decoding's time over contiguous", measured, limit)

    def measure_limits(self) -> None:
        print_header("check", "measured", "limit")
        long_head = self.causal_case("softmax", (1, 1, 32768, 128))
        held = self.attncheck("bench", long_head, "--repeats", "1")["bench"]["peak_resident_bytes"]
        limit = against(f"{MEMORY_LIMIT // MIB} MiB", held < MEMORY_LIMIT)
        print_row("memory to judge one causal head, L=32768 D=128", f"{held // MIB} MiB", limit)

        cases = [self.causal_case("linear", (1, 8, length, 64)) for length in (4096, 40960)]
        rounds = [[self.time_simd(case) for case in cases] for _ in range(self.rounds)]
        figures: dict[str, Callable[[Report], float]] = {
            "time": lambda bench: bench["results"][0]["median_seconds"],
            "memory": lambda bench: bench["peak_resident_bytes"],
        }
        for name, figure in figures.items():
            growth = statistics.median(figure(long) / figure(short) for short, long in rounds)
            limit = against(f"{SCALING_LIMIT}x", growth <= SCALING_LIMIT)
            print_row(f"linear {name}, L=40960 over L=4096", f"{growth:.1f}x", limit)


def main() -> None:
    parts = [*TARGETS, *GROWN, "paging", "limits"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, default=Path("build/attncheck"))
    parser.add_argument("--only", action="append", choices=parts, help="repeatable")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5, help="turns that each side takes")
    parser.add_argument("--unverified", action="store_true", help="judge neither side first")
    options = parser.parse_args()
    if not options.program.is_file():
        parser.error(f"{options.program} does not exist; build it, or pass --program")
    if options.threads < 1 or options.rounds < 1:
        parser.error("--threads and --rounds must be at least 1")
    chosen = options.only or parts

    keep_freed_memory()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    print(f"PyTorch {torch.__version__}, {options.threads} threads")
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        runner = Runner(options.program.resolve(), Path(folder), options.threads, options.rounds)
        if set(chosen) - {"paging", "limits"}:
            print_header("work", "attncheck", "PyTorch", "ratio", "target", "GFLOP/s (of peak)")
        for workload in TARGETS:
            if workload in chosen:
                runner.race_kernels(workload, verify=not options.unverified)
        for name in GROWN:
            if name in chosen:
                runner.race_grown(name)
        if "paging" in chosen:
            runner.measure_paging()
        if "limits" in chosen:
            runner.measure_limits()


if __name__ == "__main__":
    main()
