"""What attncheck.watch costs on pretrained models.

Needs torch, transformers and the attncheck package. Prints a Markdown table. See docs/models.md.
"""

import argparse
import time
from typing import Any

import attncheck
import torch
from attncheck._watch_samples import load_model, run_model, sample_inputs

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "openai/whisper-tiny",
]
PROMPT_TOKENS = 500
NEW_TOKENS = 8
LIMIT = 5


def seconds_of(model: Any, inputs: dict[str, Any]) -> float:
    """Of CPU time, which other processes disturb far less than the clock's."""
    start = time.process_time()
    run_model(model, inputs, NEW_TOKENS)
    return time.process_time() - start


def table_row(name: str, dtype: str, back_end: str, rounds: int) -> str:
    model = load_model(name, dtype, back_end)
    sample = sample_inputs(
        model, tokens=PROMPT_TOKENS if model.main_input_name == "input_ids" else None
    )
    inputs = {key: batch[:1] for key, batch in sample.items()}
    own, watched = [], []
    for _ in range(rounds):
        with attncheck.watch(model) as seen:
            watched.append(seconds_of(model, inputs))
        own.append(seconds_of(model, inputs))
    ratio = min(watched) / min(own)
    cells = [name, dtype, back_end, seen.report.verdict, f"{min(own):.2f}", f"{min(watched):.2f}"]
    return f"| {' | '.join(cells)} | {ratio:.1f}×{', missed' if ratio > LIMIT else ''} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--dtype", default="f32")
    parser.add_argument("--attn", default="sdpa")
    parser.add_argument("--rounds", type=int, default=3, help="the least time of these counts")
    asked = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    print("| model | dtype | back end | verdict | alone, s | watched, s | ratio |")
    print("|---" * 7 + "|")
    for name in asked.models:
        print(table_row(name, asked.dtype, asked.attn, asked.rounds), flush=True)


if __name__ == "__main__":
    main()
