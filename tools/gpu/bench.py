"""Time `cuda` beside eager PyTorch, in bf16. tools/gpu/run calls this; see docs/cuda.md."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peers
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

Form = Callable[[], Tensor]
Inputs = dict[str, Tensor]

REPEATS = 11
AXIAL_LAYERS = 3


@dataclass
class Workload:
    name: str
    variant: str
    params: dict[str, Any]
    inputs: Inputs
    # The speed-up to reach over the fastest of `rivals`. `beside` is only shown.
    target: float
    rivals: dict[str, Form]
    beside: dict[str, Form]


def sdpa_on(backend: SDPBackend, inputs: Inputs) -> Tensor:
    with sdpa_kernel(backend):
        return peers.sdpa(inputs["q"], inputs["k"], inputs["v"], causal=True)


def axial_inputs(side: int, channels: int) -> Inputs:
    inputs = {"x": torch.randn(1, side, side, side, channels)}
    for index in range(3 * AXIAL_LAYERS):
        inputs[f"bias.{index}"] = torch.randn(side, side)
        for name in "qk":
            inputs[f"{name}.{index}.weight"] = torch.randn(channels, channels) / channels**0.5
    for layer in range(AXIAL_LAYERS):
        inputs[f"out.{layer}.weight"] = torch.randn(channels, channels) / channels**0.5
        inputs[f"norms.{layer}.weight"] = 1 + torch.randn(channels) / 10
        for name in ("out", "norms"):
            inputs[f"{name}.{layer}.bias"] = torch.randn(channels) / 10
    rounded = {name: tensor.bfloat16() for name, tensor in inputs.items()}
    return rounded | {"valid": torch.rand(side, side, side) < 0.7}


def workloads(rehearse: bool) -> Iterator[Workload]:
    shape = (1, 2, 128, 64) if rehearse else (4, 32, 4096, 128)
    qkv = {name: torch.randn(shape).bfloat16() for name in "qkv"}
    flash: Form = partial(sdpa_on, SDPBackend.FLASH_ATTENTION, qkv)
    cudnn: Form = partial(sdpa_on, SDPBackend.CUDNN_ATTENTION, qkv)
    causal = {"causal": True}
    yield Workload("softmax", "softmax", causal, qkv, 1, {"flash": flash}, {"cuDNN": cudnn})

    chunked: dict[str, Form] = {
        sums.__name__: partial(peers.chunked_linear, qkv["q"], qkv["k"], qkv["v"], sums)
        for sums in (peers.sums_at_once, peers.sums_in_turn)
    }
    yield Workload("linear", "linear", causal, qkv, 3, chunked, {})

    block = axial_inputs(4, 16) if rehearse else axial_inputs(32, 64)
    for name, per_line in (("axial, per line", True), ("axial, pooled", False)):
        params = {"layers": AXIAL_LAYERS, "per_line": per_line}
        eager = partial(peers.axial, block["x"], block["valid"], block, AXIAL_LAYERS, per_line)
        yield Workload(name, "axial", params, block, 2, {"eager": eager}, {})


def save_case(path: Path, work: Workload) -> None:
    """Write the safetensors file directly, since the machine may have nothing but PyTorch."""
    entry = {"format": 1, "variant": work.variant, "params": work.params}
    header: dict[str, Any] = {"__metadata__": {"attncheck": json.dumps(entry)}}
    data = bytearray(sum(tensor.nbytes for tensor in work.inputs.values()))
    start = 0
    for name, tensor in work.inputs.items():
        end = start + tensor.nbytes
        dtype = "BOOL" if tensor.dtype == torch.bool else "BF16"
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        torch.frombuffer(data, dtype=torch.uint8)[start:end] = tensor.flatten().view(torch.uint8)
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def time_once(form: Form) -> float:
    if torch.get_default_device().type == "cpu":
        begun = time.perf_counter()
        form()
        return time.perf_counter() - begun
    start, stop = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    form()
    stop.record()
    stop.synchronize()
    return float(start.elapsed_time(stop) / 1e3)


def time_form(form: Form) -> float:
    time_once(form)
    return statistics.median(time_once(form) for _ in range(REPEATS))


def time_if_available(form: Form) -> float | None:
    try:
        return time_form(form)
    except RuntimeError as error:
        print(f"  not timed: {str(error).splitlines()[0]}")
        return None


def attncheck(command: list[str], report: Path) -> dict[str, Any]:
    report.unlink(missing_ok=True)
    done = subprocess.run([*command, "--report", report], capture_output=True, text=True)
    if not report.exists():
        sys.exit(done.stdout + done.stderr)
    parsed: dict[str, Any] = json.loads(report.read_text())
    return parsed


def measure(program: str, impl: str, work: Workload, folder: Path) -> dict[str, Any]:
    case, report = folder / "case.safetensors", folder / "report.json"
    save_case(case, work)
    # The oracle needs minutes for all the heads of a core.
    part = [] if work.variant == "axial" else ["--heads", "0:1"]
    verdict = attncheck([program, "compare", str(case), "--impl", impl, *part], report)["verdict"]
    timing = [program, "bench", str(case), "--impl", impl, "--repeats", str(REPEATS)]
    ours = attncheck([*timing, "--unverified"], report)["bench"]["results"][0]["median_seconds"]
    rivals = {name: time_form(form) for name, form in work.rivals.items()}
    return {
        "workload": work.name,
        "verdict": verdict,
        "seconds": ours,
        "pytorch_seconds": rivals
        | {name: time_if_available(form) for name, form in work.beside.items()},
        "ratio": min(rivals.values()) / ours,
        "target": work.target,
    }


def describe(result: dict[str, Any]) -> str:
    times = {"attncheck": result["seconds"]} | result["pytorch_seconds"]
    shown = ", ".join(f"{name} {value * 1e3:.3f} ms" for name, value in times.items() if value)
    met = "met" if result["ratio"] >= result["target"] else "missed"
    ratio = f"{result['ratio']:.2f}x (target {result['target']}x, {met})"
    return f"{result['workload']}: {ratio}; {shown}; verdict {result['verdict']}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the attncheck program")
    parser.add_argument("report", type=Path, help="the JSON file to write")
    parser.add_argument("--rehearse", action="store_true", help="cuda-host, on tiny shapes")
    options = parser.parse_args()
    torch.set_default_device("cpu" if options.rehearse else "cuda")
    torch.manual_seed(0)
    impl = "cuda-host" if options.rehearse else "cuda"
    device = "cpu, as a rehearsal" if options.rehearse else torch.cuda.get_device_name()
    print(f"{impl} and PyTorch {torch.__version__} on {device}")

    results = []
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        for work in workloads(options.rehearse):
            results.append(measure(options.program, impl, work, Path(folder)))
            print(describe(results[-1]), flush=True)
            # Saved as it grows, in case time runs out.
            saved = {"impl": impl, "device": device, "torch": torch.__version__, "results": results}
            options.report.write_text(json.dumps(saved, indent=2))
    return 0 if all(result["verdict"] == "pass" for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
