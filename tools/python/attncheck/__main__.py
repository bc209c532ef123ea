"""The command line, with this interpreter serving for py: kernels and .pt files."""

import os
import sys
from typing import NoReturn

from attncheck._program import environment, find_program

NO_VERDICT = 2


def main() -> NoReturn:
    try:
        program = find_program()
    except ImportError as error:
        print(f"attncheck: {error}", file=sys.stderr)
        sys.exit(NO_VERDICT)
    os.execve(program, [program, *sys.argv[1:]], environment())


if __name__ == "__main__":
    main()
