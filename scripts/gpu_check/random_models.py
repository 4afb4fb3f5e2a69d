"""Model folders with random weights, and records for them. Every word of their vocabulary is one token."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from orarl import atomic
from orarl.workers.backends.device import choose_device

SPECIAL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "</s>", "<unk>"]
TEXT_TEMPLATE = "{% for m in messages %}{{ m.content }} </s> {% endfor %}w1"
VIDEO_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|video_pad|><|vision_end|>{% endif %}{% endfor %} </s> {% endfor %}w1"
)
SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
# About the shapes of Qwen3-1.7B, Qwen3-VL-2B and Qwen3.5-2B.
FULL = {
    "qwen3": (151936, 2048, 6144, 28, 16, 8, 128),
    "qwen3_vl": (151936, 2048, 6144, 28, 16, 8, 128),
    "qwen3_5": (248320, 2048, 6144, 24, 8, 2, 256),
}
VIDEO_MODELS = ("qwen3_vl", "qwen3_5")


def save_model(folder: Path, kind: str, full: bool) -> Path:
    """A small model keeps the real size of an attention head, as kernels are chosen by it."""
    small = 512, 64, 128, 4, 4, 2, 256 if kind == "qwen3_5" else 128
    text: dict[str, Any] = dict(zip(SIZES.split(), FULL[kind] if full else small, strict=True))
    text |= {"eos_token_id": 4, "bos_token_id": None, "pad_token_id": None, "max_position_embeddings": 32768}
    text |= {"tie_word_embeddings": True, "initializer_range": 0.02 if full else 0.05}
    if kind == "gemma3_text":
        text |= {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
    if kind == "qwen3_5":
        text |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 16 if full else 2)
    tokenizer = _tokenizer(text["vocab_size"])
    if kind in VIDEO_MODELS:
        loader, config = hf.AutoModelForImageTextToText, _video_config(kind, text, full)
        image, video = hf.Qwen2VLImageProcessor(patch_size=16), hf.Qwen3VLVideoProcessor(patch_size=16)
        hf.Qwen3VLProcessor(image, tokenizer, video, chat_template=VIDEO_TEMPLATE).save_pretrained(folder)
    else:
        loader, config = hf.AutoModelForCausalLM, hf.AutoConfig.for_model(kind, **text)
        tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with choose_device():
        model = loader.from_config(config, dtype=torch.bfloat16)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # slow decay, so that a prompt's recurrent state matters to its responses
            parameter.data.uniform_(-5, -2)
    model.save_pretrained(folder)
    return folder


def _tokenizer(size: int) -> Any:
    words = [*SPECIAL, *(f"w{number}" for number in range(size - len(SPECIAL)))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>", chat_template=TEXT_TEMPLATE
    )


def _video_config(kind: str, text: dict[str, Any], full: bool) -> Any:
    depth, width, heads = (24, 1024, 16) if full else (2, 32, 2)
    tower = {"depth": depth, "hidden_size": width, "intermediate_size": 4 * width, "num_heads": heads}
    tower |= {"out_hidden_size": text["hidden_size"]}
    deepstack = {"deepstack_visual_indexes": [5, 11, 17] if full else [0, 1]} if kind == "qwen3_vl" else {}
    ids = {"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
    return hf.AutoConfig.for_model(
        kind, text_config=text, vision_config=tower | deepstack, tie_word_embeddings=True, **ids
    )


def write_records(folder: Path, count: int, words: int, frames: int, size: tuple[int, int]) -> Path:
    """Prompts of up to `words` words that open alike. With `frames`, each has a clip of its own."""
    generator, records = np.random.default_rng(0), []

    def text(length: int) -> str:
        return " ".join(f"w{number}" for number in generator.integers(0, 500, length))

    opening, pictures = text(words // 4), [f"{number}.jpg" for number in range(2 * frames)]
    for name in pictures:
        Image.fromarray(generator.integers(0, 255, (*size, 3), dtype=np.uint8)).save(folder / name)
    for number in range(count):
        record: dict[str, Any] = {"prompt": f"{opening} {text(3 * words // 4 - number % 7)}", "oracle": text(7)}
        records.append(record | ({"videos": [generator.choice(pictures, frames).tolist()]} if frames else {}))
    atomic.write_lines(folder / "records.jsonl", records)
    return folder / "records.jsonl"


def reward(response: str, oracle: str) -> float:
    """Differs between almost any two replies, so that every kept row has an advantage and is computed."""
    return 1.0 if response == oracle else sum(response.encode()) % 97 / 100


def settings(model: Path, records: Path) -> list[str]:
    own = [f"reward.function='{Path(__file__).absolute()}:reward'", "reward.processes=0"]
    return [f"model.path='{model}'", f"data.train_files='{records}'", *own]
