"""Makes every check that needs a GPU, in under nine minutes."""

import argparse
import fnmatch
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from .scheduler import Scheduler, Step
from .steps import Plan
from .summary import Summary

PACK = Path(__file__).parents[1]
# A quarter of a minute short of nine, for the summary and for cleaning up.
SECONDS = 525
GRACE_SECONDS = 4
SECONDS_TO_NAME_GPU = 30


def name_gpu() -> str:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=SECONDS_TO_NAME_GPU).strip()
    except (OSError, subprocess.SubprocessError):
        raise OSError("found no GPU. --rehearse tries every step without one") from None


def unpack_programs(pack: Path) -> None:
    if (programs := pack / "programs.tar.xz").exists():
        with tarfile.open(programs) as archive:
            # It is our own. The default warns, and differs between versions of Python.
            archive.extraction_filter = lambda member, _path: member
            archive.extractall(pack)
        programs.unlink()
    if not (pack / "bin").is_dir():
        raise OSError("this runs from an unpacked archive. Make one with tools/gpu/pack")


def chosen(steps: list[Step], patterns: list[str]) -> list[Step]:
    names = [step.name for step in steps]
    for pattern in patterns:
        if not fnmatch.filter(names, pattern):
            raise ValueError(f"--only {pattern} names no step. There are: {', '.join(names)}")
    return [step for step in steps if any(fnmatch.fnmatch(step.name, one) for one in patterns)]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="run", description=__doc__)
    parser.add_argument("reports", type=Path, help="the folder for the results")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with few tiny cases")
    parser.add_argument("--only", action="append", metavar="STEP", help="repeatable; * matches")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for the whole visit")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    return options


def main() -> int:
    start = time.monotonic()
    options = parse_options()
    try:
        gpu = None if options.rehearse else name_gpu()
        unpack_programs(PACK)
        plan = Plan(PACK, options.rehearse)
        steps = chosen(plan.steps(), options.only or ["*"])
        options.reports.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        print(f"run: {error}", file=sys.stderr)
        return 2
    share = options.seconds / SECONDS
    steps = [replace(step, seconds=step.seconds * share) for step in steps]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as work:
        summary = Summary(options.reports, Path(work), gpu, steps)
        cores = len(os.sched_getaffinity(0))
        end = start + options.seconds
        scheduler = Scheduler(Path(work), cores, end, GRACE_SECONDS, summary.record)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: setattr(scheduler, "interrupted", True))
        scheduler.run(steps)
    print(f"\n{summary.text()}", end="")
    return summary.exit_status()


if __name__ == "__main__":
    sys.exit(main())
