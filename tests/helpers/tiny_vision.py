"""Tiny real vision-language models with their real processors, and clips whose frames show their own index."""

from fractions import Fraction
from pathlib import Path
from string import ascii_letters

import av
import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.helpers.tiny import with_slow_decay, write_jsonl

KINDS = [kind for kind in ("smolvlm", "qwen2_5_vl", "qwen3_vl", "qwen3_5", "qwen4") if kind in hf.CONFIG_MAPPING]
# These get the ids 0 to 3, and the end-of-sequence token follows them.
QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
SMOLVLM_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
EOS_ID = 4
TESTS = Path(__file__).parents[1]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}IMAGE{% else %}VIDEO{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CLOCK_RATE = 3000  # ticks per second in a clip's timestamps


def save_model(folder, kind, wide=False):
    """Save a random model with its processor, and return the folder. vLLM's CPU kernels need `wide` heads."""
    if kind == "smolvlm":
        tokenizer = _make_tokenizer(SMOLVLM_TOKENS)
        processor = _make_smolvlm_processor(tokenizer)
        config = _make_smolvlm_config(_text_settings(tokenizer, wide))
    else:
        tokenizer = _make_tokenizer(QWEN_TOKENS)
        processor = _make_qwen_processor(kind, tokenizer)
        config = _make_qwen_config(kind, _text_settings(tokenizer, wide), wide)
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    with_slow_decay(model).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def _make_tokenizer(media_tokens):
    """Return a tokenizer with one token for each byte."""
    special_tokens = [*media_tokens, "</s>"]
    tokens = [*special_tokens, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special_tokens)
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="</s>")


def _text_settings(tokenizer, wide):
    head_size = 32 if wide else 16
    return {
        "vocab_size": len(tokenizer),
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": head_size,
        "hidden_size": 2 * head_size,
        "initializer_range": 0.1,
        "eos_token_id": EOS_ID,
        "bos_token_id": None,
        "pad_token_id": None,
    }


def _make_smolvlm_processor(tokenizer):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    return hf.SmolVLMProcessor(
        image_processor=hf.SmolVLMImageProcessor(**sizes),
        tokenizer=tokenizer,
        video_processor=hf.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
        chat_template=TEMPLATE.replace("IMAGE", "<image>").replace("VIDEO", "<video>"),
    )


def _make_smolvlm_config(text):
    tower = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 32,
        "patch_size": 8,
        "initializer_range": 0.1,
    }
    return hf.SmolVLMConfig(
        text_config=text | {"model_type": "llama"},
        vision_config=tower,
        image_token_id=0,
        scale_factor=2,
        pad_token_id=EOS_ID,
    )


def _qwen_patch_size(kind):
    return 14 if kind == "qwen2_5_vl" else 16


def _make_qwen_processor(kind, tokenizer):
    template = TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>")
    template = template.replace("VIDEO", "<|vision_start|><|video_pad|><|vision_end|>")
    processor_class = hf.Qwen2_5_VLProcessor if kind == "qwen2_5_vl" else hf.Qwen3VLProcessor
    video_processor_class = hf.Qwen2VLVideoProcessor if kind == "qwen2_5_vl" else hf.Qwen3VLVideoProcessor
    return processor_class(
        image_processor=hf.Qwen2VLImageProcessor(patch_size=_qwen_patch_size(kind)),
        tokenizer=tokenizer,
        video_processor=video_processor_class(patch_size=_qwen_patch_size(kind)),
        chat_template=template,
    )


def _make_qwen_config(kind, text, wide):
    head_size = text["head_dim"]
    tower = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": text["hidden_size"],
        "initializer_range": 0.1,
        "patch_size": _qwen_patch_size(kind),
    }
    if kind == "qwen2_5_vl":
        tower |= {"fullatt_block_indexes": [1], "tokens_per_second": 2}
    else:
        tower["num_position_embeddings"] = 16
    if kind == "qwen3_vl":
        tower["deepstack_visual_indexes"] = [0, 1]

    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [head_size // 4, head_size // 8, head_size // 8],
        "mrope_interleaved": kind != "qwen2_5_vl",  # as the released models' configs have it
    }
    if kind in ("qwen3_5", "qwen4"):
        rope["partial_rotary_factor"] = 0.25
        rope["mrope_section"] = [head_size // 16, 1, head_size // 16 - 1]
        linear_head_size = 128 if wide else head_size
        text = text | {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
            "linear_key_head_dim": linear_head_size,
            "linear_value_head_dim": linear_head_size,
        }
    if kind == "qwen4":
        text = text | {"indexer_budget": 8, "indexer_head_dim": 8, "indexer_n_heads": 32, "hc_lowrank": 4}
    return hf.AutoConfig.for_model(
        kind,
        text_config=text | {"rope_parameters": rope},
        vision_config=tower,
        image_token_id=0,
        video_token_id=1,
        vision_start_token_id=2,
        vision_end_token_id=3,
    )


def write_clip(path, times, size=(64, 96), rotation=0, mirrored=False):
    """Write a clip whose frame n is shown at times[n], and return its path.

    A frame's top half has the grey level 4 * n (mod 256), and its bottom half is red. A mirrored clip also has a white
    mark at the top left.
    """
    height, width = size
    time_base = Fraction(1, CLOCK_RATE)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "5", "g": "12"})
        stream.height = height
        stream.width = width
        stream.time_base = time_base
        stream.codec_context.time_base = time_base
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for index, time in enumerate(times):
            pixels = np.full((height, width, 3), 4 * index % 256, dtype=np.uint8)
            pixels[height // 2 :] = (255, 0, 0)
            pixels[:8, :8] = 255 if mirrored else pixels[0, 0]
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = round(time * CLOCK_RATE)
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_rows(folder):
    """Write four records and return their file. They have a video, two images, text alone, and a list of frames."""
    generator = np.random.default_rng(0)
    for name, (height, width) in {"a": (64, 96), "b": (100, 70), "c": (64, 96)}.items():
        pixels = generator.integers(0, 255, (height, width, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{name}.png")
    write_clip(folder / "clip.mp4", np.arange(20) / 10)
    rows = [
        {"problem": "What moves?", "video": "clip.mp4"},
        {"problem": "Is <image> like <image>?", "images": ["a.png", {"path": "b.png"}]},
        {"problem": "Say a word."},
        {"problem": "See <video> and say.", "videos": [["a.png", "c.png"]]},
    ]
    return write_jsonl(folder / "rows.jsonl", [row | {"answer": "yes", "task": "extractive_qa"} for row in rows])


def save_segmenter(folder):
    """Save a random SAM2 that works on 64 x 64 pixels, and return the folder."""
    backbone = {
        "model_type": "sam2_hiera_det_model",
        "hidden_size": 8,
        "blocks_per_stage": [1, 1, 1, 1],
        "embed_dim_per_stage": [8, 16, 32, 64],
        "image_size": [64, 64],
        "window_size_per_stage": [4, 4, 2, 2],
        "global_attention_blocks": [],
    }
    config = hf.Sam2VideoConfig(
        vision_config={
            "backbone_config": backbone,
            "backbone_channel_list": [64, 32, 16, 8],
            "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        },
        prompt_encoder_config={"image_size": 64},
        image_size=64,
        memory_attention_rope_feat_sizes=[4, 4],
        memory_attention_num_layers=1,
        memory_fuser_num_layers=1,
    )
    torch.manual_seed(0)
    model = hf.Sam2VideoModel(config)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.data.fill_(5)  # so that it always sees an object
    model.save_pretrained(folder)
    size = {"height": 64, "width": 64}
    processor = hf.Sam2VideoProcessor(hf.Sam2ImageProcessor(size=size), hf.Sam2VideoVideoProcessor(size=size))
    processor.save_pretrained(folder)
    return folder


def painting(folder, kind, wide=False):
    """Return the settings for episodes in which an environment shows images, after prompts with and without media."""
    model = save_model(folder / "model", kind, wide)
    rows = write_rows(folder)
    if kind == "smolvlm":  # for a video, its processor replaces the chat template by its own
        lines = rows.read_text().splitlines(keepends=True)
        rows.write_text("".join(line for line in lines if '"video' not in line))
    stop_strings = ",".join(f"'{letter}'" for letter in ascii_letters)
    return (
        f"model.path={model}",
        f"model.family={TESTS}/own_parts/eager.py:{kind}",
        f"rollout.stop=[{stop_strings}]",
        f"data.train_files={rows}",
        "data.val_files=null",
        "media.min_pixels=1024",
        "rollout.max_new_tokens=600",
        "tools.max_turns=3",
        "rollout.n=3",
        "trainer.steps=1",
        "actor.lr=1e-4",
        "algorithm=grpo",
        f"env.factory={TESTS}/user_envs.py:Painter",
    )
