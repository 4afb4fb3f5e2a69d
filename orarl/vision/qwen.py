"""Qwen2.5-VL, and Qwen3-VL with Qwen3.5: a grid of patches, and rotary positions on three axes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.data.types import Media, Prompt
from orarl.vision.base import EngineItem, Family, metadata

START, END = "<|vision_start|>", "<|vision_end|>"


class Qwen25Family(Family):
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
        return torch.stack([torch.cat(output.pooler_output), *(output.get("deepstack_features") or ())], dim=1)

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        fields = {f"{media.kind}_embeds": features, f"{media.kind}_grid_thw": torch.tensor(self._grid(media))}
        timing = {"second_per_grid_ts": torch.tensor(self._seconds(media))} if media.kind == "video" else {}
        return [EngineItem(media.kind, fields | timing, len(features))]

    def positions(self, model: Any, prompt: Prompt) -> Tensor:
        kind, ids = prompt.media[0].kind, torch.tensor(prompt.ids, dtype=torch.long)[None]
        grids = torch.tensor([self._grid(media) for media in prompt.media])
        types = (ids == getattr(self.processor, f"{kind}_token_id")).int() * (1 if kind == "image" else 2)
        seconds = [self._seconds(media) for media in prompt.media if kind == "video"]
        positions, _ = model.get_rope_index(
            ids, types, second_per_grid_ts=seconds or None, **{f"{kind}_grid_thw": grids}
        )
        return positions[:, 0]


class Qwen3Family(Qwen25Family):
    """Time is written into the text, and some of the tower's layers are added to the language model's first ones."""

    def expand(self, media: Media) -> str:
        if media.kind == "image":
            return super().expand(media)
        times = np.reshape(metadata(media).timestamps, (-1, self.temporal_patch))
        return "".join(f"<{(step[0] + step[-1]) / 2:.1f} seconds>{self._tokens(media, 1)}" for step in times)

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        (item,) = super().engine_items(media, features)
        return [item._replace(lead=int(media.kind == "video"))]  # vLLM finds each frame by its opening bracket

    def extra_inputs(self, mask: Tensor, features: Tensor) -> dict[str, Any]:
        deeper = features.unbind(1)[1:]
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": list(deeper)} if deeper else {}
