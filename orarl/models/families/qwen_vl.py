"""Qwen2.5-VL, Qwen3-VL and Qwen3.5 see media as a grid of patches, with rotary positions on three axes (M-RoPE)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from orarl import versions
from orarl.models.families.qwen import Qwen35
from orarl.models.family import Family
from orarl.models.vision import EngineItem, VisionFormat, metadata
from orarl.types import Media, Prompt

if TYPE_CHECKING:
    from torch import Tensor

VISION_START = "<|vision_start|>"
VISION_END = "<|vision_end|>"
AXES = 3  # time, row and column


class Qwen25Format(VisionFormat):
    """An image or a whole video is one unbroken run of features. A time step is `temporal_patch` frames."""

    tower = ("visual",)
    processor_options = {"do_resize": False}
    flat_features = True

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        settings = processor.image_processor
        self.patch_size = settings.patch_size
        self.temporal_patch = settings.temporal_patch_size
        self.factor = settings.patch_size * settings.merge_size

    def placeholder(self, kind: str) -> str:
        return VISION_START + super().placeholder(kind) + VISION_END

    def expand(self, media: Media) -> str:
        return self._feature_run(media, self._time_steps(media))

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:
        import torch

        if "pixel_values" in pixels:
            output = model.get_image_features(pixels["pixel_values"], pixels["image_grid_thw"], return_dict=True)
        else:
            output = model.get_video_features(pixels["pixel_values_videos"], pixels["video_grid_thw"], return_dict=True)
        embeddings = torch.cat(output.pooler_output)  # [tokens, H]
        return torch.stack([embeddings, *versions.qwen_deepstack_features(output)], dim=1)

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        import torch

        height, width = media.size
        grid = [self._time_steps(media), height // self.patch_size, width // self.patch_size]
        fields = {f"{media.kind}_embeds": features, f"{media.kind}_grid_thw": torch.tensor(grid)}
        if media.kind == "video":
            fields["second_per_grid_ts"] = torch.tensor(self._seconds_per_step(media))
        return [EngineItem(media.kind, fields, len(features))]

    def positions(self, config: Any, prompt: Prompt) -> Tensor:  # [3, P]
        """Return the positions by vLLM's rule.

        A text token has the same position on all axes. A run of features is offset by the position at which it starts,
        and the text after it goes on from its highest position. For two text tokens, an image of 2 x 2 features, and
        one more text token:

            time    0 1  2 2 2 2  4
            row     0 1  2 2 3 3  4
            column  0 1  2 3 2 3  4

        transformers 5.9 differs for Qwen2.5-VL. It rounds the seconds between frames down, often to 0, and lets the
        text after a long clip overlap it.
        """
        import torch

        feature_ids = [self.processor.image_token_id, self.processor.video_token_id]
        feature_indices = np.flatnonzero(np.isin(prompt.ids, feature_ids))
        segments = []
        features_placed = 0
        tokens_placed = 0
        next_position = 0
        for media in prompt.media:
            for offsets in self._run_offsets(config, media):
                text_length = int(feature_indices[features_placed]) - tokens_placed
                run_positions = offsets + next_position + text_length
                segments += [_text_positions(next_position, text_length), run_positions]
                run_length = offsets.shape[1]
                features_placed += run_length
                tokens_placed += text_length + run_length
                next_position = int(run_positions.max()) + 1
        segments.append(_text_positions(next_position, prompt.length - tokens_placed))
        return torch.from_numpy(np.concatenate(segments, axis=1))

    def _time_steps(self, media: Media) -> int:
        return max(1, len(media.times) // self.temporal_patch)

    def _seconds_per_step(self, media: Media) -> float:
        return self.temporal_patch / metadata(media).sampled_fps

    def _feature_run(self, media: Media, time_steps: int) -> str:
        height, width = media.size
        count = time_steps * height * width // self.factor**2
        return VISION_START + super().placeholder(media.kind) * count + VISION_END

    def _grid_offsets(self, media: Media, time_steps: int) -> np.ndarray:  # [3, features]
        height, width = media.size
        return np.indices((time_steps, height // self.factor, width // self.factor)).reshape(AXES, -1)

    def _run_offsets(self, config: Any, media: Media) -> list[np.ndarray]:
        """Return the time, row and column [3, features] within each unbroken run of the media's features."""
        offsets = self._grid_offsets(media, self._time_steps(media))
        if media.kind == "video":
            seconds_per_step = float(np.float32(self._seconds_per_step(media)))  # vLLM is told it in float32.
            offsets[0] = offsets[0] * (seconds_per_step * config.vision_config.tokens_per_second)
        return [offsets]


class Qwen3Format(Qwen25Format):
    """Each time step of a video is a run of features, after its time in text.

    The outputs of some of the tower's layers are added to the language model's first layers (DeepStack).
    """

    def expand(self, media: Media) -> str:
        if media.kind == "image":
            return super().expand(media)
        text = ""
        for frame_times in np.reshape(metadata(media).timestamps, (-1, self.temporal_patch)):
            middle = (frame_times[0] + frame_times[-1]) / 2
            text += f"<{middle:.1f} seconds>{self._feature_run(media, time_steps=1)}"
        return text

    def extra_inputs(self, mask: Tensor, features: Tensor) -> dict[str, Any]:
        deepstack = list(features.unbind(1)[1:])
        if not deepstack:
            return {}
        return {"visual_pos_masks": mask, "deepstack_visual_embeds": deepstack}

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        (item,) = super().engine_items(media, features)
        if media.kind == "video":
            item = item._replace(lead=1)  # vLLM finds each time step by the token that opens it.
        return [item]

    def _run_offsets(self, config: Any, media: Media) -> list[np.ndarray]:
        return [self._grid_offsets(media, time_steps=1)] * self._time_steps(media)


def _text_positions(start: int, length: int) -> np.ndarray:  # [3, length]
    return np.tile(np.arange(start, start + length), (AXES, 1))


class Qwen25Vl(Family):
    """Qwen2.5-VL is Qwen2.5 with a vision tower."""

    model_types = ("qwen2_5_vl",)
    shares_prefix = True
    vllm_takes_adapters = True
    vision = Qwen25Format


class Qwen3Vl(Family):
    """Qwen3-VL is Qwen3 with a vision tower."""

    model_types = ("qwen3_vl",)
    shares_prefix = True
    llama_blocks = True
    vllm_takes_adapters = True
    vision = Qwen3Format


class Qwen35Vl(Qwen35):
    """Qwen3.5 takes media as Qwen3-VL does."""

    model_types = ("qwen3_5",)
    vision = Qwen3Format
