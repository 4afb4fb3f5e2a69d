"""A rank's frames and features: a clip is decoded once per draw, and a frozen tower sees it once."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.data.frames import MediaError, decode
from orarl.data.types import Media, Prompt
from orarl.errors import RunError
from orarl.vision import Family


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
    """Makes the language model's inputs for prompts with media. The tower is in FSDP2's root unit, so ranks may call
    it unequally often."""

    def __init__(self, model: Any, family: Family, store: MediaStore, frozen: bool) -> None:
        self.model, self.family, self.store, self.frozen = model, family, store, frozen
        self.feature_ids = family.processor.tokenizer.convert_tokens_to_ids(list(family.feature_tokens))

    def positions(self, prompt: Prompt) -> Tensor | None:  # [axes, P]
        return self.family.positions(self.model.config, prompt) if prompt.media else None

    def inputs(self, ids: Tensor, prompts: Sequence[tuple[int, Prompt]]) -> dict[str, Any]:
        """`prompts` says where each prompt starts in the flattened `ids` [B, T], in order."""
        placed = [(start, prompt) for start, prompt in prompts if prompt.media]
        if not placed:
            return {"input_ids": ids}
        mask = torch.zeros(ids.numel(), dtype=torch.bool)
        for start, prompt in placed:  # only there: in other prompts the same ids are text
            mask[start + np.flatnonzero(np.isin(prompt.ids, self.feature_ids))] = True
        mask = mask.view(ids.shape).to(ids.device)
        embeddings = self.model.get_input_embeddings()(ids)
        wanted = [media for _, prompt in placed for media in prompt.media]
        features = torch.cat([part.to(embeddings) for part in self.features(wanted)])
        merged = embeddings.masked_scatter(mask[..., None], features[:, 0])
        return {"inputs_embeds": merged, **self.family.extra_inputs(mask, features)}

    def features(self, wanted: Sequence[Media]) -> list[Tensor]:  # each [tokens, depth, H]
        known = {
            media: self.store.features_of(media, self._encode) if self.frozen else self._encode(media)
            for media in dict.fromkeys(wanted)
        }
        return [known[media] for media in wanted]

    def _encode(self, media: Media) -> Tensor:
        device = self.model.get_input_embeddings().weight.device
        pixels = self.family.pixels(media, self.store.frames_of(media))
        on_device = {name: value.to(device) for name, value in pixels.items() if isinstance(value, Tensor)}
        return self.family.features(self.model.base_model, on_device)

    def zero(self) -> Tensor | int:
        """0, with a gradient to every trained weight of the tower: a rank without media must reduce them too."""
        towers = (self.model.base_model.get_submodule(name) for name in self.family.tower)
        return 0 * sum(p.flatten()[0] for tower in towers for p in tower.parameters() if p.requires_grad)
