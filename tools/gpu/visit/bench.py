"""Times `cuda` beside PyTorch, once a smaller case of the same kind has passed."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .measuring import REPEATS, Form, Ledger, Result, save_case, time_form
from .outcomes import Status
from .workloads import LAYER, SAMPLE, TINY, WORKLOADS, Size, Workload

CASE = "case.safetensors"


def time_if_available(form: Form) -> float | None:
    try:
        return time_form(form)
    except RuntimeError as error:
        print(f"not timed: {error}")
        return None


def run_on(ledger: Ledger, work: Workload, command: str, *options: str) -> Any:
    save_case(CASE, work.variant, work.params, work.inputs)
    impl = "cuda-host" if ledger.rehearse else "cuda"
    return ledger.attncheck(command, CASE, "--impl", impl, *options)


def measure(ledger: Ledger, make: Callable[[Size], Workload]) -> Result:
    sample, size = (TINY, TINY) if ledger.rehearse else (SAMPLE, LAYER)
    verdict = run_on(ledger, make(sample), "compare", "--oracle", "cpu")["verdict"]
    if verdict != "pass":
        status = Status.FAILED if verdict == "fail" else Status.NO_VERDICT
        return Result(status, f"not timed, because the verdict on a small case is {verdict}")
    work = make(size)
    repeats = 1 if ledger.rehearse else REPEATS
    (row,) = run_on(ledger, work, "bench", "--unverified", f"--repeats={repeats}")["bench"][
        "results"
    ]
    if row["outcome"] != "unverified":
        status = Status.FAILED if row["outcome"] == "fail" else Status.NOT_RUN
        return Result(status, f"at full size its outcome is {row['outcome']}: see the log")

    ours = row["median_seconds"]
    rivals = {name: time_form(form) for name, form in work.rivals.items()}
    ratio = min(rivals.values()) / ours
    beside = {name: time_if_available(form) for name, form in work.beside.items()}
    times = {"attncheck": ours, **rivals, **beside}
    shown = ", ".join(f"{name} {value * 1e3:.3f} ms" for name, value in times.items() if value)
    aim = "no target" if work.target is None else f"target {work.target}x"
    figures = {"dims": row["dims"], "seconds": times, "ratio": ratio, "target": work.target}
    return ledger.timing(f"{ratio:.2f}x ({aim}); {shown}", figures, ratio >= (work.target or 0))


def main() -> None:
    ledger = Ledger()
    ledger.fill({name: partial(measure, ledger, make) for name, make in WORKLOADS.items()})


if __name__ == "__main__":
    main()
