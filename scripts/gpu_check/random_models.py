"""Model folders with random weights, and records for them. Every word of their vocabulary is one token."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers

from orarl.runtime import atomic
from orarl.workers.backends.device import choose_device

SPECIAL = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "</s>", "<unk>"]
TEXT_TEMPLATE = "{% for m in messages %}{{ m.content }} </s> {% endfor %}w1"
VIDEO_TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|video_pad|><|vision_end|>{% endif %}{% endfor %} </s> {% endfor %}w1"
)
SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim"
WORDS = 500  # that records are written in
VIDEO_MODELS = ("qwen3_vl", "qwen3_5")


class Shape(NamedTuple):
    kind: str
    sizes: tuple[int, ...]
    tower: tuple[int, int, int] = (24, 1024, 4096)  # its depth, width and inner width
    changes: dict[str, Any] = {}


TINY_TOWER, SMALL = (2, 32, 128), {"initializer_range": 0.05}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
FEW_HEADS = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
INDEXER = {"indexer_budget": 32, "hc_lowrank": 16}  # a budget below the prompts' length, so that it leaves keys out
GEMMA_4 = {
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 512,
}
CONVOLUTIONS = {"sliding_window": 24, "layer_types": ["conv", "sliding_attention", "conv", "full_attention"]}
SHAPES = {
    # Small models keep the real size of an attention head, as kernels are chosen by it.
    "qwen3": Shape("qwen3", (512, 64, 128, 4, 4, 2, 128), changes=SMALL),
    "gemma3_text": Shape("gemma3_text", (512, 64, 128, 4, 4, 2, 128), changes=SMALL | WINDOWS),
    "qwen3_vl": Shape("qwen3_vl", (512, 64, 128, 4, 4, 2, 128), TINY_TOWER, SMALL),
    "qwen3_5": Shape("qwen3_5", (512, 64, 128, 4, 4, 2, 256), TINY_TOWER, SMALL | FEW_HEADS),
    "qwen4_text": Shape("qwen4_text", (512, 64, 128, 4, 4, 2, 256), changes=SMALL | FEW_HEADS | INDEXER),
    "gemma4_text": Shape("gemma4_text", (512, 64, 128, 4, 4, 2, 256), changes=SMALL | WINDOWS | GEMMA_4),
    "lfm3": Shape("lfm3", (512, 64, 128, 4, 4, 2, 128), changes=SMALL | CONVOLUTIONS),
    # The others have the shapes of the published models.
    "smol_135m": Shape("llama", (49152, 576, 1536, 30, 9, 3, 64)),
    "smol_360m": Shape("llama", (49152, 960, 2560, 32, 15, 5, 64)),
    "qwen3_0_6b": Shape("qwen3", (151936, 1024, 3072, 28, 16, 8, 128)),
    "qwen3_4b": Shape("qwen3", (151936, 2560, 9728, 36, 32, 8, 128)),
    "qwen3_vl_2b": Shape("qwen3_vl", (151936, 2048, 6144, 28, 16, 8, 128)),
    "qwen3_5_2b": Shape("qwen3_5", (248320, 2048, 6144, 24, 8, 2, 256), changes={"linear_num_value_heads": 16}),
    "qwen3_5_4b": Shape("qwen3_5", (248320, 2560, 9216, 32, 16, 4, 256)),
    "qwen3_5_9b": Shape(
        "qwen3_5", (248320, 4096, 12288, 32, 16, 4, 256), (27, 1152, 4304), {"tie_word_embeddings": False}
    ),
}


def save_model(folder: Path, name: str, weights: bool = True, layers: int | None = None) -> Path:
    """Of one of `SHAPES`, perhaps with fewer layers."""
    kind, sizes, tower, changes = SHAPES[name]
    text: dict[str, Any] = dict(zip(SIZES.split(), sizes, strict=True)) | (
        {"num_hidden_layers": layers} if layers else {}
    )
    text |= {"eos_token_id": 4, "bos_token_id": None, "pad_token_id": None, "max_position_embeddings": 32768}
    text |= {"tie_word_embeddings": True} | changes
    tokenizer = _tokenizer(text["vocab_size"])
    if kind in VIDEO_MODELS:
        loader, config = hf.AutoModelForImageTextToText, _video_config(kind, text, *tower)
        image, video = hf.Qwen2VLImageProcessor(patch_size=16), hf.Qwen3VLVideoProcessor(patch_size=16)
        hf.Qwen3VLProcessor(image, tokenizer, video, chat_template=VIDEO_TEMPLATE).save_pretrained(folder)
    else:
        loader, config = hf.AutoModelForCausalLM, hf.AutoConfig.for_model(kind, **text)
        tokenizer.save_pretrained(folder)
    config.save_pretrained(folder)
    if not weights:
        return folder
    torch.manual_seed(0)
    with choose_device():
        model = loader.from_config(config, dtype=torch.bfloat16)
    for key, parameter in model.named_parameters():
        if key.endswith("A_log"):  # slow decay, so that a prompt's recurrent state matters to its responses
            parameter.data.uniform_(-5, -2)
        if kind == "gemma4_text" and key.endswith("q_norm.weight"):  # its scores have no other scale
            parameter.data /= 16
    model.save_pretrained(folder)
    return folder


def save_zero_weights(folder: Path) -> None:
    """Write weights of zeros for the config in `folder`, as a sparse file, which takes neither time nor space."""
    config = hf.AutoConfig.from_pretrained(folder)
    loader = hf.AutoModelForImageTextToText if config.model_type in VIDEO_MODELS else hf.AutoModelForCausalLM
    with torch.device("meta"):
        model = loader.from_config(config, dtype=torch.bfloat16)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)

    entries = {}
    size = 0
    for name, parameter in model.named_parameters():
        end = size + 2 * parameter.numel()
        entries[name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [size, end]}
        size = end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)


def _tokenizer(size: int) -> Any:
    words = [*SPECIAL, "a", *(f"w{number}" for number in range(size - len(SPECIAL) - 1))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens(SPECIAL)
    # transformers opens Qwen3.5's tokenizer as byte-level BPE, whatever was saved. Only added tokens stay whole then.
    core.add_tokens([AddedToken(f"w{number}", lstrip=True, normalized=False) for number in range(WORDS)])
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="</s>", chat_template=TEXT_TEMPLATE
    )


def _video_config(kind: str, text: dict[str, Any], depth: int, width: int, inner: int) -> Any:
    tower = {"depth": depth, "hidden_size": width, "intermediate_size": inner, "num_heads": min(16, width // 16)}
    tower |= {"out_hidden_size": text["hidden_size"]}
    deepstack = {"deepstack_visual_indexes": [5, 11, 17] if depth > 17 else [0, 1]} if kind == "qwen3_vl" else {}
    ids = {"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
    return hf.AutoConfig.for_model(
        kind, text_config=text, vision_config=tower | deepstack, tie_word_embeddings=text["tie_word_embeddings"], **ids
    )


def write_records(folder: Path, count: int, words: int, frames: int, size: tuple[int, int], alike: bool = True) -> Path:
    """Prompts of up to `words` words, which may open `alike`. With `frames`, each has a clip of its own."""
    generator, records = np.random.default_rng(0), []

    def text(length: int) -> str:
        return " ".join(f"w{number}" for number in generator.integers(0, WORDS, length))

    opening, pictures = text(words // 4), [f"{number}.jpg" for number in range(2 * frames)]
    for name in pictures:
        Image.fromarray(generator.integers(0, 255, (*size, 3), dtype=np.uint8)).save(folder / name)
    for number in range(count):
        record: dict[str, Any] = {
            "prompt": f"{opening if alike else text(words // 4)} {text(3 * words // 4 - number % 7)}",
            "oracle": text(7),
        }
        records.append(record | ({"videos": [generator.choice(pictures, frames).tolist()]} if frames else {}))
    atomic.write_lines(folder / "records.jsonl", records)
    return folder / "records.jsonl"


def reward(response: str, oracle: str) -> float:
    """Differs between almost any two replies, so that every kept row has an advantage and is computed."""
    return 1.0 if response == oracle else sum(response.encode()) % 97 / 100


def settings(model: Path, records: Path) -> list[str]:
    own = [f"reward.function='{Path(__file__).absolute()}:reward'", "reward.processes=0"]
    return [f"model.path='{model}'", f"data.train_files='{records}'", "data.val_share=0", "algorithm=orarl", *own]
