"""What the commands that judge by a PyTorch function share, and the replay of their files."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

from attncheck._kernel import describe_exception
from attncheck._options import ViewOptions
from attncheck._own import api
from attncheck._report import EXIT_STATUSES, Report


def make_parser(command: str, description: str) -> argparse.ArgumentParser:
    """With the options that they all have."""
    parser = argparse.ArgumentParser(
        prog=f"python -m attncheck {command}",
        description=description,
        epilog="Exit status: 0 passed, 1 failed, 2 no verdict.",
        allow_abbrev=False,
    )
    parser.add_argument("--precision", metavar="CONTRACT", help="where the kernel may round")
    parser.add_argument("--device", help="where its tensors are, such as cpu or cuda:1")
    parser.add_argument("--timeout", metavar="SECONDS", help="for each call; default 60")
    parser.add_argument("--threads", metavar="N", help="of PyTorch")
    for view in ViewOptions.__annotations__:
        parser.add_argument(f"--{view}", metavar="FILE", help="a view of the report")
    return parser


def publish(run: Callable[[], Report]) -> int:
    """Prints the report, and returns the exit status. Raises ValueError where there is none."""
    try:
        report = run()
    except (ImportError, OSError, ValueError):
        raise
    except KeyboardInterrupt:
        raise ValueError("interrupted") from None
    except (Exception, SystemExit) as error:
        # Status 1, which Python would give, means a wrong kernel.
        raise ValueError(describe_exception(error)[1]) from None
    sys.stdout.write(report.partition("\n\n")[2] + "\n")
    return EXIT_STATUSES[report.verdict]


def main(arguments: list[str]) -> int:
    parser = make_parser("replay", "Rerun a counterexample that reference= has saved.")
    parser.add_argument("file", metavar="FILE", type=Path)
    parser.add_argument("--impl", required=True, metavar="py:FILE:FUNCTION")
    parser.add_argument("--untrusted", action="store_true")
    options = vars(parser.parse_args(arguments))
    return publish(lambda: api.replay(options.pop("file"), options.pop("impl"), None, options))
