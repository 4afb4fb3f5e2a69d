"""A rank's frames and features: a clip is decoded once per draw, and a frozen tower sees it once."""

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
    """What the step uses stays until it ends. Features also stay beyond that, while they fit the budget."""

    def __init__(self, budget_bytes: float) -> None:
        self.budget_bytes, self.held_bytes = budget_bytes, 0
        self.frames: dict[Media, np.ndarray] = {}
        self.features: OrderedDict[Media, Tensor] = OrderedDict()  # on the host, least recently used first
        self.ahead: dict[Media, Future[np.ndarray]] = {}
        self.threads = ThreadPoolExecutor(torch.get_num_threads())

    def prefetch(self, wanted: Iterable[Media]) -> None:
        """Start on the next step's media. No more than one step's worth ever waits."""
        self.ahead = {m: self.threads.submit(decode, m) for m in set(wanted) if m not in self.features}

    def load(self, wanted: Iterable[Media]) -> dict[Media, str]:
        """Decode, in parallel, what is not at hand. Returns why some could not be."""
        missing, failures = {m for m in wanted if m not in self.frames and m not in self.features}, {}
        jobs = {m: self.ahead.pop(m) if m in self.ahead else self.threads.submit(decode, m) for m in missing}
        for media, job in jobs.items():
            try:
                self.frames[media] = job.result()
            except MediaError as error:
                failures[media] = str(error)
        return failures

    def frames_of(self, media: Media) -> np.ndarray:
        if media not in self.frames and (failures := self.load([media])):
            raise RunError(failures[media])
        return self.frames[media]

    def features_of(self, media: Media, compute: Callable[[Media], Tensor]) -> Tensor:
        if media not in self.features:
            self.features[media] = compute(media).cpu()
            self.held_bytes += self.features[media].nbytes
            del self.frames[media]
        self.features.move_to_end(media)
        return self.features[media]

    def end_step(self) -> None:
        self.frames.clear()
        while self.held_bytes > self.budget_bytes:
            self.held_bytes -= self.features.popitem(last=False)[1].nbytes


class Vision:
    """Makes the language model's inputs for tokens with media. The tower is in FSDP2's root unit, so ranks may call
    it unequally often."""

    def __init__(self, model: Any, format: VisionFormat, store: MediaStore, frozen: bool) -> None:
        self.model, self.format, self.store, self.frozen = model, format, store, frozen
        self.feature_ids = format.processor.tokenizer.convert_tokens_to_ids(list(format.feature_tokens))

    def segment(self, prompt: Prompt) -> Segment:
        """Tokens with their media and their positions."""
        segment = Segment(torch.tensor(prompt.ids, dtype=torch.long))
        if prompt.media:
            segment.media = [MediaSpan(media, slice(0, self.format.feature_count(media))) for media in prompt.media]
            segment.positions = self.format.positions(self.model.config, prompt)
        return segment

    def inputs(self, ids: Tensor, segments: Iterable[tuple[int, Segment]]) -> dict[str, Any]:
        """`segments` says where each starts in the flattened `ids` [B, T], in order."""
        placed = [(start, segment) for start, segment in segments if segment.media]
        if not placed:
            return {"input_ids": ids}
        mask = torch.zeros(ids.numel(), dtype=torch.bool)
        for start, segment in placed:  # only there: elsewhere the same ids are text
            mask[start + np.flatnonzero(np.isin(segment.ids, self.feature_ids))] = True
        mask = mask.view(ids.shape).to(ids.device)
        embeddings = self.model.get_input_embeddings()(ids)
        spans = [span for _, segment in placed for span in segment.media]
        whole = self.features([span.media for span in spans])
        features = torch.cat([part[span.features].to(embeddings) for part, span in zip(whole, spans, strict=True)])
        merged = embeddings.masked_scatter(mask[..., None], features[:, 0])
        return {"inputs_embeds": merged, **self.format.extra_inputs(mask, features)}

    def features(self, wanted: Sequence[Media]) -> list[Tensor]:  # each [tokens, depth, H]
        known = {
            media: self.store.features_of(media, self._encode) if self.frozen else self._encode(media)
            for media in dict.fromkeys(wanted)
        }
        return [known[media] for media in wanted]

    def _encode(self, media: Media) -> Tensor:
        device = self.model.get_input_embeddings().weight.device
        pixels = self.format.pixels(media, self.store.frames_of(media))
        on_device = {name: value.to(device) for name, value in pixels.items() if isinstance(value, Tensor)}
        return self.format.features(self.model.base_model, on_device)

    def zero(self) -> Tensor | int:
        """0, with a gradient to every trained weight of the tower: a rank without media must reduce them too."""
        towers = (self.model.base_model.get_submodule(name) for name in self.format.tower)
        return 0 * sum(p.flatten()[0] for tower in towers for p in tower.parameters() if p.requires_grad)
