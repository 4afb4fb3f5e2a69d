"""SmolVLM and SmolVLM2."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from orarl import versions
from orarl.models.family import Family
from orarl.models.vision import EngineItem, VisionFormat, metadata
from orarl.types import Media

if TYPE_CHECKING:
    from torch import Tensor

BICUBIC = 3  # Pillow's number for that filter


class SmolVlmFormat(VisionFormat):
    """Every frame is one tile. So is an image, which the processor would otherwise split into up to 17."""

    tower = ("vision_model", "connector")
    factor = 1  # The processor scales a frame to its tile.
    # The processor's Lanczos filter falls back to bicubic with some libraries, so a run could not move between them.
    processor_options = {"do_image_splitting": False, "resample": BICUBIC}

    def __init__(self, processor: Any) -> None:
        super().__init__(processor)
        self.feature_tokens = (processor.image_token,)

    def expand(self, media: Media) -> str:
        import torch

        if media.kind == "image":
            return versions.smolvlm_image_text(self.processor)
        # The processor reads only the number of frames from the pixels.
        inputs = {"pixel_values": torch.empty(1, len(media.times)), "video_metadata": [metadata(media)]}
        return versions.smolvlm_video_text(self.processor, inputs)

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:
        output = model.get_image_features(pixels["pixel_values"], pixels.get("pixel_attention_mask"))
        return versions.smolvlm_features(output)[:, None]

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        """Return each frame as an image, since vLLM's model knows no video."""
        tiles = features.chunk(max(1, len(media.times)))
        return [EngineItem("image", {"image_embeds": tile}, len(tile)) for tile in tiles]


class SmolVlm(Family):
    """SmolVLM has Llama's blocks, after a vision tower and a connector."""

    model_types = ("smolvlm",)
    shares_prefix = True
    llama_blocks = True
    vision = SmolVlmFormat
