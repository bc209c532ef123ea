"""The steps of a visit, the most valuable first."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from . import outcomes
from .outcomes import REPORT, Reader
from .scheduler import Step

# In seconds. The steps that run side by side have about 290 in all.
LONG = 280
SHORT = 120
FOR_VERDICT = 70
FOR_BENCH = 150
# It starts the CUDA runtime.
FOR_LISTING = 30

# They have the most kernels. A process for each variant keeps a broken context from the others.
FIRST_VARIANTS = ("softmax", "linear", "gated_delta")
# What the fused kernels of other projects have in common.
FUSED = (
    "--variant softmax --param align=top_left --dim B=1n --dim Lq=1n --dim Dv=D "
    "--without negative-scale"
)
SDPA = f"{FUSED} --dtype bf16 --dtype f16 --gradients"
# A rehearsal's cases take no time on an interpreter.
TINY = "--dim Lq=1..40 --dim Lk=2..40 --dim D=32"


class Plan:
    def __init__(self, pack: Path, rehearse: bool) -> None:
        self._pack, self._rehearse = pack, rehearse
        self._program = str(pack / "bin" / "attncheck")
        self._impl = "cuda-host" if rehearse else "cuda"
        self._oracle = "gpu-host" if rehearse else "gpu"
        listing = subprocess.run(
            [self._program, "list"], capture_output=True, text=True, timeout=FOR_LISTING
        )
        if listing.returncode != 0:
            raise OSError(listing.stderr.strip())
        self._variants = variants_with_cuda(listing.stdout)
        # Without a usable GPU, the kernels' tests would pass on the CPU alone.
        lack = re.search(rf"^  {self._impl} .* unavailable: (.*)", listing.stdout, re.MULTILINE)
        self._obstacle = lack[1] if lack else ""

    def steps(self) -> list[Step]:
        tests = self._tests("tests", "cuda_host_test", "*CudaKernels*")
        oracle_tests = self._tests("oracle-tests", "gpu_oracle_test", "*GpuOracle*")
        # The tests have neither pages nor every variant.
        short_gate = self._own_gate("gate", "--dtype bf16 --cases " + self._either("12", "4"))
        return [
            tests,
            oracle_tests,
            *map(self._variant_gate, FIRST_VARIANTS),
            self._sdpa("flash", "--dim D=32,64,96,128,256 --dim Lk=1n --cases 400"),
            self._oracle_gate(),
            self._sanitized("memcheck", tests),
            self._sanitized("racecheck", tests),
            # It builds a plan for every shape.
            self._sdpa("cudnn", "--dim D=64,128 --dim Lk=2..8192 --cases 80"),
            self._sdpa("efficient", "--dim D=32,64,128 --dim Lk=1n --dim Hq=Hkv --cases 300"),
            self._flex(),
            self._library(
                "library", "library", f"--cases {self._either('200', '8')}", outcomes.read_gate
            ),
            self._triton(),
            self._jax(),
            self._planted("refused-launch", "shared memory", "a launch was refused"),
            self._planted("broken-context", "trap", "it broke its CUDA context"),
            *(self._variant_gate(name) for name in self._variants if name not in FIRST_VARIANTS),
            self._sanitized("memcheck", short_gate),
            self._sanitized("memcheck", oracle_tests),
            self._timed("verdict", FOR_VERDICT),
            self._timed("bench", FOR_BENCH),
        ]

    def _either(self, on_gpu: str, in_rehearsal: str) -> str:
        return in_rehearsal if self._rehearse else on_gpu

    def _tests(self, name: str, program: str, pattern: str) -> Step:
        command = [str(self._pack / "bin" / program), f"--gtest_filter={pattern}"]
        variables = {"OMP_NUM_THREADS": "1"}
        # A few tests show that the step works.
        sample = {"GTEST_TOTAL_SHARDS": "12", "GTEST_SHARD_INDEX": "1"}
        variables |= sample if self._rehearse else {"ATTNCHECK_REQUIRE_GPU": "1"}
        step = Step(name, command, outcomes.read_tests, LONG, environment=variables)
        return replace(step, obstacle=self._obstacle)

    def _check(self, name: str, impl: str, options: str, cores: int = 1) -> Step:
        """By the CPU's oracle, unless `options` say otherwise: the GPU's is on trial itself."""
        words = shlex.split(options if "--oracle" in options else f"{options} --oracle cpu")
        command = [self._program, "check", "--impl", impl, *words, "--report", REPORT]
        command += ["--threads", str(cores)]
        variables = {"OMP_NUM_THREADS": str(cores), "ATTNCHECK_PYTHON": sys.executable}
        return Step(name, command, outcomes.read_gate, LONG, cores, environment=variables)

    def _own_gate(self, name: str, options: str, cores: int = 1) -> Step:
        return replace(self._check(name, self._impl, options, cores), obstacle=self._obstacle)

    def _variant_gate(self, variant: str) -> Step:
        options = f"--variant {variant} " + self._either("", "--dtype bf16 --cases 4")
        cores = 2 if variant == "softmax" and not self._rehearse else 1
        step = self._own_gate(f"gate-{variant}", options, cores)
        return step if variant in FIRST_VARIANTS else replace(step, seconds=SHORT)

    def _oracle_gate(self) -> Step:
        """`simd` is known to be right, so a failure is the oracle's."""
        options = f"--variant softmax --oracle {self._oracle} "
        options += self._either("--dtype bf16 --dtype f32", f"--dtype bf16 --cases 6 {TINY}")
        step = self._check("oracle-gate", "simd", options)
        return replace(step, read=outcomes.read_gate_on_gpu_oracle, obstacle=self._obstacle)

    def _sanitized(self, tool: str, step: Step) -> Step:
        name = f"{tool}-{step.name}"
        if self._rehearse:
            # The sanitizer needs a GPU. The shim checks accesses and barriers in its place.
            return replace(step, name=name)
        # The programs check each call to CUDA themselves.
        sanitizer = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no"]
        command = [*sanitizer, "--print-limit", "20", *step.command]
        return replace(step, name=name, command=command, read=outcomes.sanitized(step.read))

    def _function(self, name: str, function: str, options: str, **variables: str) -> Step:
        device = self._either("cuda", "cpu")
        step = self._check(name, f"py:visit.kernels.{function}", f"{options} --device {device}")
        return replace(step, environment={**step.environment, **variables})

    def _sdpa(self, backend: str, limits: str) -> Step:
        options = self._either(f"{SDPA} {limits}", f"{SDPA} {TINY} --cases 4")
        return self._function(f"sdpa-{backend}", f"sdpa:{backend}", options)

    def _flex(self) -> Step:
        # Each shape takes seconds to compile. Both lengths end inside a block of 128.
        shapes = "--dim B=2 --dim Hq=4 --dim Hkv=2 --dim Lk=331 --dim D=64 --dim Dv=64"
        options = f"--variant softmax --param align=top_left --dtype bf16 {shapes} "
        options += self._either("--dim Lq=1,200 --cases 60", "--dim Lq=200 --cases 4")
        # By default it would start a compiler on every core.
        return self._function("flex", "flex:compiled", options, TORCHINDUCTOR_COMPILE_THREADS="1")

    def _triton(self) -> Step:
        # The interpreter has no bf16.
        options = f"{FUSED} --dtype f16 " + self._either(
            "--dtype bf16 --dim D=32,64,128 --dim Lk=1n --cases 300", f"{TINY} --cases 4"
        )
        interpret = self._either("0", "1")
        return self._function(
            "triton", "triton_tiles:attention", options, TRITON_INTERPRET=interpret
        )

    def _jax(self) -> Step:
        # It compiles for every shape, and by default would take most of the GPU's memory.
        options = f"{FUSED} --arrays jax --layout bshd --dtype bf16 "
        options += self._either("--dim Lk=1n --cases 40 --gradients", f"{TINY} --cases 4")
        return self._function(
            "jax", "jax_xla:attention", options, XLA_PYTHON_CLIENT_PREALLOCATE="false"
        )

    def _library(self, name: str, library: str, options: str, read: Reader, **more: str) -> Step:
        path = self._pack / "kernels" / self._either("gpu", "host") / f"{library}.so"
        step = self._check(name, f"lib:{path}", options)
        if self._rehearse:
            more["LD_LIBRARY_PATH"] = str(self._pack / "stand-ins")
        return replace(step, read=read, environment={**step.environment, **more})

    def _planted(self, name: str, fault: str, phrase: str) -> Step:
        """Shows that a real driver fails as the stand-in does."""
        # With this seed, three of the cases have the even width, at which it is right.
        options = "--property agreement --seed 1 --cases 6"
        read = outcomes.planted(phrase, right_cases=3)
        step = self._library(name, "faulty_launch", options, read, FAULT=fault)
        return replace(step, seconds=SHORT)

    def _timed(self, name: str, seconds: float) -> Step:
        command = [sys.executable, "-u", "-m", f"visit.{name}", self._program]
        command += ["--rehearse"] if self._rehearse else []
        step = Step(name, command, outcomes.read_measurements, seconds, timed=True)
        return replace(step, obstacle=self._obstacle)


def variants_with_cuda(listing: str) -> list[str]:
    """From the output of `attncheck list`."""
    section = listing.partition("Variants\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^  (\w+):(.*(?:\n    .*)*)", section, re.MULTILINE)
    return [name for name, text in entries if not re.search(r"absent: .*\bcuda\b", text)]
