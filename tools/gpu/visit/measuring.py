"""What the two timed steps share: the clock, case files, and a ledger of results."""

import argparse
import json
import statistics
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .outcomes import REPORT, Status

Form = Callable[[], object]
Inputs = dict[str, Tensor]

REPEATS = 11
TYPE_NAMES = {torch.bool: "BOOL", torch.int32: "I32", torch.bfloat16: "BF16", torch.float32: "F32"}
# The workers of a step that was stopped take a moment to give the GPU up.
SECONDS_FOR_OTHERS = 5


@dataclass
class Result:
    status: Status
    text: str
    figures: dict[str, Any] = field(default_factory=dict)


class Ledger:
    """Saved as it grows, in case time runs out. Making it chooses PyTorch's device."""

    def __init__(self) -> None:
        parser = argparse.ArgumentParser()
        parser.add_argument("program")
        parser.add_argument("--rehearse", action="store_true")
        options = parser.parse_args()
        self.program: str = options.program
        self.rehearse: bool = options.rehearse
        self._others = 0 if self.rehearse else _other_processes()
        torch.set_default_device("cpu" if self.rehearse else "cuda")
        torch.manual_seed(0)

    def fill(self, measurements: Mapping[str, Callable[[], Result]]) -> None:
        results = dict.fromkeys(measurements, Result(Status.NOT_RUN, "not reached"))
        self._save(results)
        for name, measure in measurements.items():
            try:
                results[name] = measure()
            except Exception as error:
                traceback.print_exc()
                results[name] = Result(Status.FAILED, f"{type(error).__name__}: {error}")
            self._save(results)
            torch.cuda.empty_cache()

    def timing(self, text: str, figures: dict[str, Any], meets_target: bool) -> Result:
        if self.rehearse:
            return Result(Status.REHEARSED, f"(CPU, tiny) {text}", figures)
        if self._others:
            return Result(Status.NO_VERDICT, f"(the GPU was not idle) {text}", figures)
        if meets_target:
            return Result(Status.PASSED, text, figures)
        return Result(Status.MISSED, f"MISSED: {text}", figures)

    def attncheck(self, *arguments: str) -> Any:
        report = Path("attncheck.json")
        report.unlink(missing_ok=True)
        command = [self.program, *arguments, "--report", str(report)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        print(done.stdout, done.stderr)
        if not report.exists():
            raise RuntimeError(f"attncheck exited with {done.returncode}: {done.stderr}")
        return json.loads(report.read_text())

    def _save(self, results: Mapping[str, Result]) -> None:
        saved = {
            "gpu": None if self.rehearse else torch.cuda.get_device_name(),
            "torch": torch.__version__,
            "results": [{"name": name, **asdict(result)} for name, result in results.items()],
        }
        draft = Path(f"{REPORT}.new")
        draft.write_text(json.dumps(saved, indent=2))
        draft.replace(REPORT)


def _other_processes() -> int:
    """On the GPU, which this one has not opened yet."""
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    deadline = time.monotonic() + SECONDS_FOR_OTHERS
    while (pids := subprocess.check_output(query).splitlines()) and time.monotonic() < deadline:
        time.sleep(0.5)
    return len(pids)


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


def time_form(form: Form, repeats: int = REPEATS) -> float:
    time_once(form)
    return statistics.median(time_once(form) for _ in range(repeats))


def save_case(path: str, variant: str, params: Mapping[str, Any], inputs: Inputs) -> None:
    """Writes safetensors directly, since the machine may have nothing but PyTorch."""
    entry = {"format": 1, "variant": variant, "params": params}
    header: dict[str, Any] = {"__metadata__": {"attncheck": json.dumps(entry)}}
    data = bytearray(sum(tensor.nbytes for tensor in inputs.values()))
    start = 0
    for name, tensor in inputs.items():
        end = start + tensor.nbytes
        dtype = TYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [start, end]}
        torch.frombuffer(data, dtype=torch.uint8)[start:end] = tensor.flatten().view(torch.uint8)
        start = end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with Path(path).open("wb") as file:
        file.writelines([len(text).to_bytes(8, "little"), text, data])
