"""Tiny real vision-language models with their real processors, and clips whose frames show their own number."""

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
QWEN = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TESTS = Path(__file__).parents[1]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}"
    "{% elif part.type == 'image' %}IMAGE{% else %}VIDEO{% endif %}{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def _tokenizer(special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({token: n for n, token in enumerate([*special, "</s>", *alphabet])}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens([*special, "</s>"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", pad_token="</s>")


def save_model(folder, kind, wide=False):
    """vLLM's CPU kernels need `wide` heads."""
    head = 32 if wide else 16
    tokenizer = _tokenizer(SMOL if kind == "smolvlm" else QWEN)
    text = {"vocab_size": len(tokenizer), "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": head,
        "hidden_size": 2 * head,
        "initializer_range": 0.1,
    }
    text |= {"eos_token_id": 4, "bos_token_id": None, "pad_token_id": None}
    if kind == "smolvlm":
        tile = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
        template = TEMPLATE.replace("IMAGE", "<image>").replace("VIDEO", "<video>")
        processor = hf.SmolVLMProcessor(
            hf.SmolVLMImageProcessor(**tile), tokenizer, hf.SmolVLMVideoProcessor(**tile), 4, template
        )
        tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tower |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.1}
        config = hf.SmolVLMConfig(
            text_config=text | {"model_type": "llama"},
            vision_config=tower,
            image_token_id=0,
            scale_factor=2,
            pad_token_id=4,
        )
    else:
        old = kind == "qwen2_5_vl"
        patches = {"patch_size": 14 if old else 16}
        template = TEMPLATE
        for name, token in zip(("IMAGE", "VIDEO"), QWEN, strict=False):
            template = template.replace(name, QWEN[2] + token + QWEN[3])
        processor = (hf.Qwen2_5_VLProcessor if old else hf.Qwen3VLProcessor)(
            image_processor=hf.Qwen2VLImageProcessor(**patches),
            tokenizer=tokenizer,
            video_processor=(hf.Qwen2VLVideoProcessor if old else hf.Qwen3VLVideoProcessor)(**patches),
            chat_template=template,
        )
        tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 2 * head}
        tower |= {"initializer_range": 0.1, **patches}
        tower |= {"fullatt_block_indexes": [1], "tokens_per_second": 2} if old else {"num_position_embeddings": 16}
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [head // 4, head // 8, head // 8],
        }
        text["rope_parameters"]["mrope_interleaved"] = not old  # as the released models' configs have it
        if kind == "qwen3_vl":
            tower["deepstack_visual_indexes"] = [0, 1]
        if kind == "qwen4":
            text |= {"indexer_budget": 8, "indexer_head_dim": 8, "indexer_n_heads": 32, "hc_lowrank": 4}
        if kind in ("qwen3_5", "qwen4"):
            text["rope_parameters"] |= {"partial_rotary_factor": 0.25, "mrope_section": [head // 16, 1, head // 16 - 1]}
            text |= {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
            linear_head = 128 if wide else head
            text |= {
                "linear_num_value_heads": 2,
                "linear_key_head_dim": linear_head,
                "linear_value_head_dim": linear_head,
            }
        ids = {"image_token_id": 0, "video_token_id": 1, "vision_start_token_id": 2, "vision_end_token_id": 3}
        config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=tower, **ids)
    torch.manual_seed(0)
    with_slow_decay(hf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def write_clip(path, times, size=(64, 96), rotation=0, mirrored=False):
    """Frame n is shown at times[n]. Its top half is grey level 4 * n (mod 256), and its bottom half is red.

    A mirrored clip has a white mark at top left.
    """
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "5", "g": "12"})
        stream.height, stream.width = size
        stream.time_base = stream.codec_context.time_base = Fraction(1, 3000)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, time in enumerate(times):
            pixels = np.full((*size, 3), 4 * number % 256, dtype=np.uint8)
            pixels[size[0] // 2 :] = (255, 0, 0)
            pixels[:8, :8] = 255 if mirrored else pixels[0, 0]
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = round(time * 3000), Fraction(1, 3000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_rows(folder):
    """A video, two images, text alone, and a list of frames."""
    generator = np.random.default_rng(0)
    for name, size in {"a": (64, 96), "b": (100, 70), "c": (64, 96)}.items():
        Image.fromarray(generator.integers(0, 255, (*size, 3), dtype=np.uint8)).save(folder / f"{name}.png")
    write_clip(folder / "clip.mp4", np.arange(20) / 10)
    rows = [
        {"problem": "What moves?", "video": "clip.mp4"},
        {"problem": "Is <image> like <image>?", "images": ["a.png", {"path": "b.png"}]},
        {"problem": "Say a word."},
        {"problem": "See <video> and say.", "videos": [["a.png", "c.png"]]},
    ]
    return write_jsonl(folder / "rows.jsonl", [row | {"answer": "yes", "task": "extractive_qa"} for row in rows])


def save_segmenter(folder):
    """A random SAM2 that works on 64 x 64 pixels."""
    backbone = {"hidden_size": 8, "blocks_per_stage": [1, 1, 1, 1], "embed_dim_per_stage": [8, 16, 32, 64]}
    backbone |= {"image_size": [64, 64], "window_size_per_stage": [4, 4, 2, 2], "global_attention_blocks": []}
    backbone["model_type"] = "sam2_hiera_det_model"
    vision = {"backbone_config": backbone, "backbone_channel_list": [64, 32, 16, 8]}
    config = hf.Sam2VideoConfig(
        vision_config=vision | {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
        prompt_encoder_config={"image_size": 64},
        image_size=64,
        memory_attention_rope_feat_sizes=[4, 4],
        memory_attention_num_layers=1,
        memory_fuser_num_layers=1,
    )
    torch.manual_seed(0)
    model = hf.Sam2VideoModel(config)
    model.mask_decoder.pred_obj_score_head.proj_out.bias.data.fill_(5)  # it always sees an object
    model.save_pretrained(folder)
    size = {"size": {"height": 64, "width": 64}}
    hf.Sam2VideoProcessor(hf.Sam2ImageProcessor(**size), hf.Sam2VideoVideoProcessor(**size)).save_pretrained(folder)
    return folder


def painting(folder, kind, wide=False):
    """Settings for episodes in which an environment shows images, after prompts with and without media."""
    model, stops = save_model(folder / "model", kind, wide), ",".join(f"'{letter}'" for letter in ascii_letters)
    own = f"model.path={model}", f"model.family={TESTS}/own_parts/eager.py:{kind}", f"rollout.stop=[{stops}]"
    rows = write_rows(folder)
    if kind == "smolvlm":  # for a video, its processor puts its own template in the place of this one
        rows.write_text("".join(line for line in rows.open().readlines() if '"video' not in line))
    data = f"data.train_files={rows}", "data.val_files=null", "media.min_pixels=1024"
    limits = "rollout.max_new_tokens=600", "tools.max_turns=3", "rollout.n=3", "trainer.steps=1", "actor.lr=1e-4"
    return *own, *data, *limits, "algorithm=grpo", f"env.factory={TESTS}/user_envs.py:Painter"
