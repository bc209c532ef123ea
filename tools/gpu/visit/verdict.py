"""Times a whole verdict on one causal bf16 layer by the GPU oracle, beside PyTorch's f64 answer."""

import functools
import time
from collections.abc import Callable
from typing import Any

import peers
from torch import Tensor
from torch.nn.attention import SDPBackend

from .measuring import Ledger, Result, save_case, time_form
from .outcomes import GPU_ORACLE, Status
from .workloads import LAYER, TINY, gaussian, on_backend

TARGET_SECONDS = 2
PARAMS = {"causal": True}
# The last row of such a layer holds values near 0.03.
PLANTED_ERROR = 0.25

# Gives the report on an output, and the seconds that it took.
Judge = Callable[[Tensor], tuple[Any, float]]


class Layer:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._oracle = "gpu-host" if ledger.rehearse else "gpu"
        self._inputs = gaussian(TINY if ledger.rehearse else LAYER, "q", "k", "v")
        self._out = peers.sdpa(causal=True, **self._inputs)

    @functools.cached_property
    def _pytorch_seconds(self) -> float:
        def answer() -> None:
            # The scores of one batch item take 4 GiB, several times over.
            for q, k, v in zip(*(x.split(1) for x in self._inputs.values()), strict=True):
                peers.sdpa(q.double(), k.double(), v.double(), causal=True)

        return time_form(lambda: on_backend(SDPBackend.MATH, answer), repeats=3)

    def on_device(self) -> Result:
        try:
            import attncheck
            import attncheck._native
        except ImportError as error:
            return Result(Status.NOT_RUN, f"the archive has no package for this Python: {error}")

        def judge(out: Tensor) -> tuple[Any, float]:
            begun = time.perf_counter()
            report = attncheck.compare("softmax", self._inputs, out, PARAMS, oracle=self._oracle)
            seconds = time.perf_counter() - begun
            print(report)
            return report.data, seconds

        return self._measure(judge, has_target=True)

    def from_files(self) -> Result:
        """Needs no Python package, and includes the copies to the device."""
        save_case("case.safetensors", "softmax", PARAMS, self._inputs)

        def judge(out: Tensor) -> tuple[Any, float]:
            save_case("out.safetensors", "softmax", PARAMS, {"out": out})
            files = ["case.safetensors", "--output", "out.safetensors"]
            report = self._ledger.attncheck("compare", *files, "--oracle", self._oracle)
            return report, report["comparisons"][0]["verdict_seconds"]

        return self._measure(judge, has_target=False)

    def _measure(self, judge: Judge, has_target: bool) -> Result:
        _, first = judge(self._out)
        report, seconds = judge(self._out)
        oracle = report["comparisons"][0]["oracle"]
        if report["verdict"] != "pass" or not oracle.startswith(GPU_ORACLE):
            return Result(Status.FAILED, f"SDPA's verdict is {report['verdict']}, by {oracle}")
        # A verdict is whole only if it sees the last element too.
        wrong = self._out.clone()
        wrong[-1, -1, -1, -1] += PLANTED_ERROR
        if judge(wrong)[0]["verdict"] != "fail":
            return Result(Status.FAILED, "a wrong element did not fail")
        theirs = self._pytorch_seconds
        aim = f"target {TARGET_SECONDS} s and faster than PyTorch" if has_target else "no target"
        text = f"{seconds:.2f} s ({aim}); first call {first:.2f} s, PyTorch's f64 {theirs:.2f} s"
        figures = {"seconds": seconds, "first_seconds": first, "pytorch_seconds": theirs}
        met = not has_target or seconds <= min(TARGET_SECONDS, theirs)
        return self._ledger.timing(text, figures | {"oracle": oracle}, met)


def main() -> None:
    ledger = Ledger()
    layer = Layer(ledger)
    ledger.fill({"on the device": layer.on_device, "from files": layer.from_files})


if __name__ == "__main__":
    main()
