"""python -m attncheck trace: the options that state a score_mod and a mask_mod."""

import argparse
import shlex
from pathlib import Path

from attncheck._loading import load_function
from attncheck._mods import take_functions, trace


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="attncheck trace",
        description="Prints FlexAttention's functions as options for the other commands.",
    )
    parser.add_argument("--score-mod", metavar="FILE:FUNCTION")
    parser.add_argument("--mask-mod", metavar="FILE:FUNCTION")
    parser.add_argument(
        "--captured",
        type=Path,
        default=Path("captured.safetensors"),
        metavar="FILE",
        help="where the tensors that they read go (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    targets = {"score_mod": options.score_mod, "mask_mod": options.mask_mod}
    loaded = {name: load_function(target) for name, target in targets.items() if target}
    if not loaded:
        parser.error("give --score-mod, --mask-mod or both")
    traced = trace(take_functions(loaded))
    words = [word for assignment in traced.assignments() for word in ("--param", assignment)]
    if traced.captured:
        with options.captured.open("wb") as file:
            traced.write_captured(file)
        words += ["--captured", str(options.captured)]
    print(shlex.join(words))
    return 0
