"""How a family of models takes images and video."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from orarl.types import Media, Prompt


class EngineItem(NamedTuple):
    """One image or clip, as vLLM is handed it."""

    modality: str
    fields: dict[str, Tensor]
    tokens: int  # how many features it has
    lead: int = 0  # how many tokens before its first feature it starts


class VisionFormat:
    """The tokens that stand for media in a prompt, and the features that take their place."""

    tower: tuple[str, ...]  # the base model's modules that turn pixels into features
    factor: int  # a frame's sides are multiples of this
    temporal_patch = 1  # and a clip's frame count of this
    processor_options: dict[str, Any] = {}
    flat_features = False  # whether vLLM lays the features of several items end to end, or stacks them

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        self.feature_tokens: tuple[str, ...] = (processor.image_token, processor.video_token)  # features replace these

    def placeholder(self, kind: str) -> str:
        """What the chat template writes for one image or video."""
        return getattr(self.processor, f"{kind}_token")

    def expand(self, media: Media) -> str:
        """What the processor would turn that into, worked out without pixels."""
        raise NotImplementedError

    def feature_count(self, media: Media) -> int:
        return sum(map(self.expand(media).count, self.feature_tokens))

    def pixels(self, media: Media, frames: np.ndarray) -> dict[str, Any]:
        """The model's own inputs for frames that are already chosen and scaled."""
        return self.process(self.placeholder(media.kind), [media], [frames])

    def process(self, text: str, media: Sequence[Media], frames: Sequence[np.ndarray]) -> dict[str, Any]:
        """The processor's output for one prompt, whose media are of one kind."""
        given: dict[str, Any] = {"images": [[image[0] for image in frames]]}
        if media[0].kind == "video":
            given = {"videos": [list(frames)], "video_metadata": list(map(metadata, media)), "do_sample_frames": False}
        options = {"return_tensors": "pt", "input_data_format": "channels_last", **self.processor_options}
        return dict(self.processor(text=[text], **given, **options))

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:  # [tokens, depth, H]
        """Depth 0 takes the place of the tokens' embeddings; any others go to `extra_inputs`."""
        raise NotImplementedError

    def extra_inputs(self, mask: Tensor, features: Tensor) -> dict[str, Any]:
        """Further arguments of the language model. `mask` [B, T] is where the features are."""
        return {}

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        """An image or a video as vLLM's model takes it, from its features [tokens, depth * H]."""
        raise NotImplementedError

    def positions(self, config: Any, prompt: Prompt) -> Tensor | None:  # [axes, P]
        """Rotary positions, if they are not just 0, 1, 2, ..."""
        return None


def metadata(media: Media) -> Any:
    """Processors stamp a frame with index / fps. At 1000 fps, indices carry our own times, to the millisecond."""
    from transformers.video_utils import VideoMetadata

    indices = [round(time * 1000) for time in media.times]
    return VideoMetadata(
        max(1, round(media.duration * 1000)), fps=1000, duration=media.duration, frames_indices=indices
    )
