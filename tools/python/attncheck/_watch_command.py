"""python -m attncheck watch: a model of transformers, loaded, run on a sample and watched."""

import argparse
import sys
from typing import Any

from attncheck._kernel import describe_exception
from attncheck._loading import load_function
from attncheck._options import ViewOptions, WatchOptions
from attncheck._report import EXIT_STATUSES, Report
from attncheck._watch import Watch
from attncheck._watch_samples import DEFAULT_TOKENS, TYPES, load_model, run_model, sample_inputs


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, found '{text}'")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m attncheck watch",
        description="Judge every attention call of a model of transformers.",
        epilog="Exit status: 0 passed, 1 a call was wrong, 2 no verdict.",
    )
    add = parser.add_argument
    add("model", metavar="MODEL", help="a name on the Hugging Face hub, or a folder")
    add("--attn", metavar="NAME", help="eager, sdpa, another back end, or py:FILE:FUNCTION")
    add("--dtype", choices=[*TYPES, *TYPES.values()], help="default: that of the weights")
    add("--device", default="cpu")
    add("--prompt", action="append", metavar="TEXT", help="repeat it for a padded batch")
    add("--tokens", type=_count, metavar="N", help=f"of the sample; default {DEFAULT_TOKENS}")
    add("--new-tokens", type=_count, default=8, metavar="N", help="to generate; default 8")
    add("--precision", metavar="CONTRACT", help="default: what the back end claims")
    add("--oracle", metavar="WHERE", help="auto (where the model is), cpu, gpu or gpu-host")
    add("--failures", metavar="FOLDER", help="for wrong calls; default failures")
    for view in ViewOptions.__annotations__:
        add(f"--{view}", metavar="FILE")
    return parser


def main(arguments: list[str]) -> int:
    parser = _parser()
    asked = parser.parse_args(arguments)
    if asked.prompt and asked.tokens:
        parser.error("--tokens sets the length of the sample, so it cannot go with --prompt")
    try:
        report = _run(asked, arguments)
    except Exception as error:
        # Status 1, which Python would give, means a wrong call.
        raise ValueError(_message_of(error)) from None
    print(report.partition("\n\n")[2])
    return EXIT_STATUSES[report.verdict]


def _message_of(error: Exception) -> str:
    is_worded = isinstance(error, ImportError | OSError | ValueError)
    return str(error) if is_worded else describe_exception(error)[1]


def _run(asked: argparse.Namespace, arguments: list[str]) -> Report:
    import torch
    import transformers
    from tqdm import tqdm

    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    back_end = _register(asked.attn) if (asked.attn or "").startswith("py:") else asked.attn
    model = load_model(asked.model, asked.dtype, back_end).to(asked.device)
    inputs = sample_inputs(model, asked.prompt, asked.tokens, asked.new_tokens)
    calls = _expected_calls(model, asked.new_tokens if model.can_generate() else 1)
    options: Any = {name: getattr(asked, name) for name in WatchOptions.__annotations__}
    with torch.no_grad(), tqdm(total=calls, unit="call", leave=False, disable=None) as bar:
        seen = Watch(model, options, ["watch", *arguments], lambda _call: bar.update())
        try:
            with seen:
                run_model(model, inputs, asked.new_tokens)
        except Exception as error:
            # A wrong call is often what makes a model fail later.
            if seen.report.verdict != "fail":
                raise
            bar.write(f"attncheck: {_message_of(error)}", file=sys.stderr)
    return seen.report


def _register(target: str) -> str:
    """Under the function's own name, with the masks of sdpa unless its file registers others."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    function = load_function(target.removeprefix("py:"))
    interface = AttentionInterface()
    # transformers takes a name with a colon or a slash for a kernel on the hub.
    own_name = target.rpartition(":")[2]
    name = next((known for known in interface if interface[known] is function), f"py_{own_name}")
    AttentionInterface.register(name, function)
    if name not in AttentionMaskInterface():
        AttentionMaskInterface.register(name, sdpa_mask)
    return name


def _expected_calls(model: Any, passes: int) -> int | None:
    """For the progress bar. An encoder runs once."""
    attending = [name for name, module in model.named_modules() if hasattr(module, "is_causal")]
    return sum(1 if "encoder" in name.split(".") else passes for name in attending) or None
