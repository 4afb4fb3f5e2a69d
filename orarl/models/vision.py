"""The interface by which a family of models says how it takes images and video."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from orarl.types import Media, Prompt

if TYPE_CHECKING:
    from torch import Tensor

MILLISECONDS_PER_SECOND = 1000


class EngineItem(NamedTuple):
    """One image or clip, in the form in which vLLM takes precomputed features."""

    modality: str
    fields: dict[str, Tensor]
    tokens: int  # how many features it has
    lead: int = 0  # how many tokens before its first feature it starts


class VisionFormat:
    """The tokens that stand for media in a prompt, and the features that take their place."""

    tower: tuple[str, ...]  # the base model's modules that turn pixels into features
    factor: int  # The sides of a frame are multiples of this.
    temporal_patch = 1  # The number of a clip's frames is a multiple of this.
    processor_options: dict[str, Any] = {}
    flat_features = False  # whether vLLM concatenates the features of several items, or else stacks them

    def __init__(self, processor: Any) -> None:
        self.processor = processor
        # Features take the place of these tokens' embeddings.
        self.feature_tokens: tuple[str, ...] = (processor.image_token, processor.video_token)

    def placeholder(self, kind: str) -> str:
        """Return what the chat template writes for one image or video."""
        return getattr(self.processor, f"{kind}_token")

    def expand(self, media: Media) -> str:
        """Return the text into which the processor would turn the placeholder, without reading any pixels."""
        raise NotImplementedError

    def join(self, texts: Sequence[str], media: Sequence[Media]) -> str:
        """Join texts, with one expanded image or video between each two."""
        pieces = [texts[0]]
        for item, text in zip(media, texts[1:], strict=True):
            pieces += [self.expand(item), text]
        return "".join(pieces)

    def feature_count(self, media: Media) -> int:
        """Return how many of the prompt's tokens are features of this image or video."""
        text = self.expand(media)
        return sum(text.count(token) for token in self.feature_tokens)

    def pixels(self, media: Media, frames: np.ndarray) -> dict[str, Any]:
        """Return the model's inputs for frames that are already chosen and scaled."""
        return self.process(self.placeholder(media.kind), [media], [frames])

    def process(self, text: str, media: Sequence[Media], frames: Sequence[np.ndarray]) -> dict[str, Any]:
        """Return the processor's output for one prompt, whose media are all of one kind."""
        inputs: dict[str, Any]
        if media[0].kind == "video":
            inputs = {"videos": [list(frames)], "video_metadata": list(map(metadata, media)), "do_sample_frames": False}
        else:
            inputs = {"images": [[image_frames[0] for image_frames in frames]]}
        options = {"return_tensors": "pt", "input_data_format": "channels_last", **self.processor_options}
        return dict(self.processor(text=[text], **inputs, **options))

    def features(self, model: Any, pixels: dict[str, Tensor]) -> Tensor:  # [tokens, depth, H]
        """Run the vision tower. Depth 0 takes the place of the tokens' embeddings, and others go to `extra_inputs`."""
        raise NotImplementedError

    def extra_inputs(self, mask: Tensor, features: Tensor) -> dict[str, Any]:
        """Return further arguments of the language model. `mask` [B, T] says where the features are."""
        return {}

    def engine_items(self, media: Media, features: Tensor) -> list[EngineItem]:
        """Return an image or a video as vLLM's model takes it, from its features [tokens, depth * H]."""
        raise NotImplementedError

    def positions(self, config: Any, prompt: Prompt) -> Tensor | None:  # [axes, P]
        """Return the prompt's rotary positions, or None if they are just 0, 1, 2 and so on."""
        return None


def metadata(media: Media) -> Any:
    """Return transformers' `VideoMetadata` for a video whose frames we have already chosen.

    A processor stamps a frame with its index divided by the frame rate. With a rate of 1000, the indices carry our
    times to the millisecond.
    """
    from transformers.video_utils import VideoMetadata

    return VideoMetadata(
        total_num_frames=max(1, round(media.duration * MILLISECONDS_PER_SECOND)),
        fps=MILLISECONDS_PER_SECOND,
        duration=media.duration,
        frames_indices=[round(time * MILLISECONDS_PER_SECOND) for time in media.times],
    )
