"""Tells a counterexample of reference= from the program's own, without importing PyTorch."""

import json
import struct
from pathlib import Path

# Its metadata entry.
ENTRY = "attncheck.reference"
# As in the safetensors format.
LARGEST_HEADER = 100_000_000


def read_record(path: Path) -> str | None:
    """None for any other file, of which the program will say what is wrong with it."""
    try:
        # Reading would use up a pipe.
        if not path.is_file():
            return None
        with path.open("rb") as file:
            (size,) = struct.unpack("<Q", file.read(8))
            header = json.loads(file.read(min(size, LARGEST_HEADER)))
        return str(header["__metadata__"][ENTRY])
    except (OSError, struct.error, ValueError, KeyError, TypeError, RecursionError):
        return None
