"""Loading a model of transformers, and running it on a sample of what it reads."""

import itertools
import math
from pathlib import Path
from typing import Any

from attncheck._arrays import LONG_NAMES

TYPES = {short: LONG_NAMES[short] for short in ("f64", "f32", "f16", "bf16")}
# Long enough for several tiles of a kernel, and short enough for a large model on a CPU.
DEFAULT_TOKENS = 100
SAMPLE = (
    "The lighthouse keeper kept two logs. In the first she wrote what the service asked for: wind, "
    "visibility, and the hours of the lamp. In the second she wrote what she had noticed, such as "
    "that the terns came 11 days early in 1987, or that the supply boat's engine had begun to miss "
    "a beat. When the light was automated, an inspector came to collect the first log. He read the "
    "second one on the way back, missed his train, and telephoned her from the station to ask what "
    "had become of the engine. She told him that it had failed in March, exactly as she expected."
)


def load_model(name: str, dtype: str | None = None, back_end: str | None = None) -> Any:
    import transformers

    if name.startswith((".", "/", "~")) and not Path(name).is_dir():
        raise ValueError(f"there is no folder {name}")
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    architecture = (config.architectures or ["AutoModel"])[0]
    return getattr(transformers, architecture, transformers.AutoModel).from_pretrained(
        name, dtype=TYPES.get(dtype, dtype) if dtype else "auto", attn_implementation=back_end
    )


def run_model(model: Any, inputs: dict[str, Any], new_tokens: int) -> None:
    if model.can_generate():
        lengths = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
        model.generate(**inputs, **lengths, do_sample=False)
    else:
        model(**inputs)


def sample_inputs(
    model: Any, prompts: list[str] | None = None, tokens: int | None = None, new_tokens: int = 0
) -> dict[str, Any]:
    kind = model.main_input_name
    if kind == "input_ids":
        sample = _text(model, prompts, tokens, new_tokens if model.can_generate() else 0)
    elif prompts or tokens:
        raise ValueError(f"this model reads '{kind}', so --prompt and --tokens do not apply")
    elif kind in ("input_features", "input_values"):
        sample = _sound(model)
    elif kind == "pixel_values":
        sample = _picture(model)
    else:
        raise ValueError(f"there is no sample of '{kind}'. Use attncheck.watch from Python")
    return {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in sample.items()
    }


def _sample_rows(model: Any, length: int) -> list[list[int]]:
    """A batch of two, of which the second is a third shorter."""
    import torch

    if (tokenizer := _tokenizer(model.name_or_path)) is not None:
        ids = list(itertools.islice(itertools.cycle(tokenizer(SAMPLE).input_ids), length))
    else:
        vocabulary = model.config.get_text_config().vocab_size
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary, (length,), generator=generator).tolist()
    return [ids, ids[length // 3 :]]


def _text(model: Any, prompts: list[str] | None, tokens: int | None, new_tokens: int) -> Any:
    import torch

    config = model.config.get_text_config()
    # XLNet says -1 for no limit.
    positions = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    if model.config.is_encoder_decoder:
        new_tokens = 0  # they have positions of their own
    if prompts is None:
        room = max(positions - new_tokens, 1) if positions else DEFAULT_TOKENS
        rows = _sample_rows(model, tokens or min(DEFAULT_TOKENS, room))
    elif (tokenizer := _tokenizer(model.name_or_path)) is not None:
        rows = tokenizer(prompts).input_ids
    else:
        raise ValueError(f"{model.name_or_path} has no tokenizer, which --prompt needs")
    if not all(rows):
        raise ValueError("a prompt has no tokens")

    longest = max(map(len, rows))
    if positions and longest + new_tokens > positions:
        raise ValueError(
            f"the model has {positions} positions, and {longest + new_tokens} tokens are asked for"
        )
    pads_left = model.can_generate() and not model.config.is_encoder_decoder
    ids = torch.full((len(rows), longest), getattr(config, "pad_token_id", None) or 0).clamp(min=0)
    mask = torch.zeros_like(ids)
    for i, row in enumerate(rows):
        place = slice(longest - len(row), longest) if pads_left else slice(len(row))
        ids[i, place] = torch.tensor(row)
        mask[i, place] = 1
    return {"input_ids": ids, "attention_mask": mask}


def _tokenizer(name: str) -> Any:
    """None for a folder with only weights, as `save_pretrained` of a model leaves it."""
    from transformers import AutoTokenizer

    folder = Path(name)
    if folder.is_dir() and not any([*folder.glob("*token*"), *folder.glob("vocab*")]):
        return None
    return AutoTokenizer.from_pretrained(name, trust_remote_code=False)


def _sound(model: Any) -> Any:
    """Three seconds of a rising tone in noise."""
    import torch
    from transformers import AutoFeatureExtractor

    extractor = AutoFeatureExtractor.from_pretrained(model.name_or_path, trust_remote_code=False)
    rate = extractor.sampling_rate
    seconds = torch.arange(3 * rate) / rate
    noise = torch.randn(len(seconds), generator=torch.Generator().manual_seed(0))
    wave = 0.3 * torch.sin(2 * math.pi * 200 * seconds * (1 + seconds)) + 0.05 * noise
    return extractor(wave.numpy(), sampling_rate=rate, return_tensors="pt")


def _picture(model: Any) -> Any:
    """Noise."""
    import torch

    config = getattr(model.config, "vision_config", model.config)
    size = config.image_size
    shape = (1, config.num_channels, *((size, size) if isinstance(size, int) else size))
    return {"pixel_values": torch.randn(shape, generator=torch.Generator().manual_seed(0))}
