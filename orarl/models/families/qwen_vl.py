"""Qwen2.5-VL, and Qwen3-VL with Qwen3.5: a grid of patches, and rotary positions on three axes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl import versions
from orarl.models.families.qwen import Qwen35
from orarl.models.family import Family
from orarl.models.vision import EngineItem, VisionFormat, metadata
from orarl.types import Media, Prompt

START, END = "<|vision_start|>", "<|vision_end|>"


class Qwen25Format(VisionFormat):
    tower = ("visual",)
    processor_options = {"do_resize": False}
    flat_features = True

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        settings = processor.image_processor
        self.patch, self.temporal_patch = settings.patch_size, settings.temporal_patch_size
        self.factor = settings.patch_size * settings.merge_size

    def placeholder(self, kind: str) -> str:
        return START + super().placeholder(kind) + END

    def _steps(self, media: Media) -> int:
        return max(1, len(media.times) // self.temporal_patch)

    def _grid(self, media: Media) -> list[int]:
        return [self._steps(media), media.size[0] // self.patch, media.size[1] // self.patch]

    def _seconds(self, media: Media) -> float:
        return self.temporal_patch / metadata(media).sampled_fps

    def _tokens(self, media: Media, steps: int) -> str:
        count = steps * media.size[0] * media.size[1] // self.factor**2
        return START + super().placeholder(media.kind) * count + END

    def expand(self, media: Media) -> str:
        return self._tokens(media, self._steps(media))

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:
        if "pixel_values" in pixels:
            output = model.get_image_features(pixels["pixel_values"], pixels["image_grid_thw"], return_dict=True)
        else:
            output = model.get_video_features(pixels["pixel_values_videos"], pixels["video_grid_thw"], return_dict=True)
        return torch.stack([torch.cat(output.pooler_output), *versions.qwen_deepstack_features(output)], dim=1)

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        fields = {f"{media.kind}_embeds": features, f"{media.kind}_grid_thw": torch.tensor(self._grid(media))}
        timing = {"second_per_grid_ts": torch.tensor(self._seconds(media))} if media.kind == "video" else {}
        return [EngineItem(media.kind, fields | timing, len(features))]

    def positions(self, config: Any, prompt: Prompt) -> Tensor:
        """The rule that vLLM has too. In Qwen2.5-VL, transformers 5.9 rounds the seconds between frames down, often to
        0, and lets the text after a long clip overlap it."""
        features = np.flatnonzero(np.isin(prompt.ids, [self.processor.image_token_id, self.processor.video_token_id]))
        parts, placed, done, start = [], 0, 0, 0  # features and tokens so far, and the next position
        for block in (block for media in prompt.media for block in self._blocks(config, media)):
            text = int(features[placed]) - done
            parts += [np.tile(np.arange(text) + start, (3, 1)), block + start + text]
            placed, done, start = placed + block.shape[1], done + text + block.shape[1], parts[-1].max() + 1
        parts.append(np.tile(np.arange(prompt.length - done) + start, (3, 1)))
        return torch.from_numpy(np.concatenate(parts, 1))

    def _blocks(self, config: Any, media: Media) -> list[np.ndarray]:
        """Time, row and column [3, tokens] within each unbroken run of features."""
        block = np.indices((self._steps(media), *(side // self.factor for side in media.size))).reshape(3, -1)
        if media.kind == "video":  # in float32, as vLLM is told it
            block[0] = block[0] * (float(np.float32(self._seconds(media))) * config.vision_config.tokens_per_second)
        return [block]


class Qwen3Format(Qwen25Format):
    """Time is written into the text, and some of the tower's layers are added to the language model's first ones."""

    def expand(self, media: Media) -> str:
        if media.kind == "image":
            return super().expand(media)
        times = np.reshape(metadata(media).timestamps, (-1, self.temporal_patch))
        return "".join(f"<{(step[0] + step[-1]) / 2:.1f} seconds>{self._tokens(media, 1)}" for step in times)

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        (item,) = super().engine_items(media, features)
        return [item._replace(lead=int(media.kind == "video"))]  # vLLM finds each frame by its opening bracket

    def _blocks(self, config: Any, media: Media) -> list[np.ndarray]:
        return [np.indices((1, *(side // self.factor for side in media.size))).reshape(3, -1)] * self._steps(media)

    def extra_inputs(self, mask: Tensor, features: Tensor) -> dict[str, Any]:
        deeper = features.unbind(1)[1:]
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": list(deeper)} if deeper else {}


class Qwen25Vl(Family):
    model_types = ("qwen2_5_vl",)
    shares_prefix = vllm_takes_adapters = True
    vision = Qwen25Format


class Qwen3Vl(Family):
    model_types = ("qwen3_vl",)
    shares_prefix = llama_blocks = vllm_takes_adapters = True
    vision = Qwen3Format


class Qwen35Vl(Qwen35):
    model_types = ("qwen3_5",)
    vision = Qwen3Format
