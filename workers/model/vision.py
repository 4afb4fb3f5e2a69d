"""Images and videos as model inputs. A clip is decoded once per draw, and a frozen vision tower sees it once."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.data.media.frames import MediaError, decode
from orarl.errors import RunError
from orarl.models.vision import VisionFormat
from orarl.types import Media, Prompt
from orarl.workers.model.packing import MediaSpan, Segment


class MediaStore:
    """A rank's cache of decoded frames and of vision features.

    Whatever a step uses stays until that step ends. Features stay beyond that, as far as they fit `budget_bytes`.
    """

    def __init__(self, budget_bytes: float) -> None:
        self.budget_bytes = budget_bytes
        self.feature_bytes = 0
        self.frames: dict[Media, np.ndarray] = {}
        self.features: OrderedDict[Media, Tensor] = OrderedDict()  # on the host, least recently used first
        self.prefetched: dict[Media, Future[np.ndarray]] = {}
        self.threads = ThreadPoolExecutor(torch.get_num_threads())

    def prefetch(self, items: Iterable[Media]) -> None:
        """Start to decode the next step's media. This replaces the last prefetch, so only one step's frames wait."""
        missing = [media for media in set(items) if media not in self.features]
        self.prefetched = {media: self.threads.submit(decode, media) for media in missing}

    def load(self, items: Iterable[Media]) -> dict[Media, str]:
        """Decode, in parallel, the media that are not cached. Return an error message for each that failed."""
        jobs = {}
        for media in set(items):
            if media in self.frames or media in self.features:
                continue
            if media in self.prefetched:
                jobs[media] = self.prefetched.pop(media)
            else:
                jobs[media] = self.threads.submit(decode, media)

        failures = {}
        for media, job in jobs.items():
            try:
                self.frames[media] = job.result()
            except MediaError as error:
                failures[media] = str(error)
        return failures

    def get_frames(self, media: Media) -> np.ndarray:
        """Return an item's frames, decoding them if need be."""
        if media not in self.frames:
            failures = self.load([media])
            if failures:
                raise RunError(failures[media])
        return self.frames[media]

    def get_features(self, media: Media, compute: Callable[[Media], Tensor]) -> Tensor:
        """Return an item's features from the cache, or `compute` them. They then replace its frames."""
        if media not in self.features:
            self.features[media] = compute(media).cpu()
            self.feature_bytes += self.features[media].nbytes
            del self.frames[media]
        self.features.move_to_end(media)
        return self.features[media]

    def end_step(self) -> None:
        """Drop all frames, and the least recently used features that exceed the budget."""
        self.frames.clear()
        while self.feature_bytes > self.budget_bytes:
            _, evicted = self.features.popitem(last=False)
            self.feature_bytes -= evicted.nbytes


class Vision:
    """A model's vision tower, which turns tokens with media into inputs for the language model.

    The tower is part of FSDP2's root unit, so ranks may call it unequally often.
    """

    def __init__(self, model: Any, format: VisionFormat, store: MediaStore, frozen: bool) -> None:
        self.model = model
        self.format = format
        self.store = store
        self.frozen = frozen  # only a frozen tower's features can be cached
        # The ids of the placeholder tokens, each of which is replaced by one feature vector.
        self.feature_ids = format.processor.tokenizer.convert_tokens_to_ids(list(format.feature_tokens))

    def make_segment(self, prompt: Prompt) -> Segment:
        """Return a prompt as one segment, with its media and its position ids."""
        segment = Segment(torch.tensor(prompt.ids, dtype=torch.long))
        if prompt.media:
            segment.media = [MediaSpan(media, slice(0, self.format.feature_count(media))) for media in prompt.media]
            segment.positions = self.format.positions(self.model.config, prompt)
        return segment

    def decoder_inputs(self, ids: Tensor, offsets: Iterable[tuple[Segment, int]]) -> dict[str, Any]:
        """Return the decoder's keyword arguments for `ids` [B, T], with features in the place of placeholders.

        `offsets` pairs the segments, in order, with where each starts in the flattened `ids`.
        """
        with_media = [(segment, offset) for segment, offset in offsets if segment.media]
        if not with_media:
            return {"input_ids": ids}

        # Only segments with media are searched, since elsewhere the same ids are text.
        is_placeholder = torch.zeros(ids.numel(), dtype=torch.bool)
        spans: list[MediaSpan] = []
        for segment, offset in with_media:
            placeholders = np.flatnonzero(np.isin(segment.ids, self.feature_ids))
            is_placeholder[offset + placeholders] = True
            spans.extend(segment.media)
        is_placeholder = is_placeholder.view(ids.shape).to(ids.device)

        embeddings = self.model.get_input_embeddings()(ids)
        item_features = self.features([span.media for span in spans])
        features = torch.cat(
            [item[span.features].to(embeddings) for item, span in zip(item_features, spans, strict=True)]
        )
        # Depth 0 goes into the embeddings. Some models add further depths inside their first layers.
        merged = embeddings.masked_scatter(is_placeholder[..., None], features[:, 0])
        return {"inputs_embeds": merged, **self.format.extra_inputs(is_placeholder, features)}

    def features(self, items: Sequence[Media]) -> list[Tensor]:  # each [tokens, depth, H]
        """Return the features of each item. An item that is listed twice is encoded once."""
        features = {}
        for media in dict.fromkeys(items):
            features[media] = self.store.get_features(media, self._encode) if self.frozen else self._encode(media)
        return [features[media] for media in items]

    def _encode(self, media: Media) -> Tensor:
        device = self.model.get_input_embeddings().weight.device
        pixels = self.format.pixels(media, self.store.get_frames(media))
        on_device = {name: value.to(device) for name, value in pixels.items() if isinstance(value, Tensor)}
        return self.format.features(self.model.base_model, on_device)

    def zero_with_gradient(self) -> Tensor | int:
        """Return a 0 that depends on every trained weight of the tower.

        Added to the log-probs, it lets a rank without media take part in the reduction of those weights' gradients.
        """
        total: Tensor | int = 0
        for name in self.format.tower:
            for parameter in self.model.base_model.get_submodule(name).parameters():
                if parameter.requires_grad:
                    total = total + parameter.flatten()[0]
        return 0 * total
