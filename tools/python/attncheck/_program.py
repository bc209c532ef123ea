"""Finding the attncheck program, which does the generating and the judging."""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

# By the start of a library's file name. These packages pull in the right version on any release.
DEBIAN_PACKAGES = {
    "libboost_context": "libboost-context1.81-dev",
    "libcrypto": "libssl-dev",
    "libfmt": "libfmt-dev",
    "libgomp": "libgomp1",
    "libhwy": "libhwy-dev",
    "libzip": "libzip-dev",
}


def explain_missing_library(complaint: str) -> str:
    """The loader's complaint, with the command that installs what it lacks."""
    missing = re.search(r"(lib\w+)\.so[.\d]*: cannot open shared object", complaint)
    if missing is None or missing[1] not in DEBIAN_PACKAGES:
        return complaint
    return (
        f"{complaint}\nOn Debian or Ubuntu, install it with\n"
        f"  sudo apt-get install {DEBIAN_PACKAGES[missing[1]]}\n"
        "If it stays missing, this wheel is from another release: install attncheck from source."
    )


@functools.cache
def find_program() -> str:
    program = Path(__file__).parent / "bin" / "attncheck"
    if not program.is_file():
        raise ImportError(
            "this copy of the attncheck package has no program. Install it with `pip install .` "
            "in a checkout"
        )
    trial = subprocess.run([program, "--version"], capture_output=True, text=True, check=False)
    if trial.returncode != 0:
        raise ImportError(explain_missing_library(trial.stderr.strip()))
    return str(program)


def environment() -> dict[str, str]:
    return {"ATTNCHECK_PYTHON": sys.executable, **os.environ}
