"""A prompt's media as vLLM's engine takes them: the actor's own features, and the tokens that they replace."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from orarl.types import Media, Prompt
from orarl.workers.model.vision import Vision


def media_inputs(vision: Vision, prompt: Prompt, features: Mapping[Media, Tensor]) -> dict[str, Any]:
    from vllm.multimodal import inputs

    is_feature = np.isin(prompt.ids, vision.feature_ids)
    parts = [
        (media, *part)
        for media in prompt.media
        for part in enumerate(vision.format.engine_items(media, features[media].flatten(1)))
    ]
    places = np.split(np.flatnonzero(is_feature), np.cumsum([item.tokens for _, _, item in parts])[:-1])
    items, ranges, hashes = defaultdict(list), defaultdict(list), defaultdict(list)
    for (media, number, (kind, fields, _, lead)), at in zip(parts, places, strict=True):
        elements = {}
        for name, value in fields.items():
            if not name.endswith("_embeds"):
                # Grids and times decide the positions. Of an item in its prefix cache, vLLM keeps only such fields.
                field = inputs.MultiModalBatchedField(keep_on_cpu=True)
            elif vision.format.flat_features:
                field = inputs.MultiModalFlatField(slices=[slice(len(value))])
            else:
                field = inputs.MultiModalBatchedField()
            elements[name] = inputs.MultiModalFieldElem(data=value, field=field)
        first, end = int(at[0]) - lead, int(at[-1]) + 1
        items[kind].append(inputs.MultiModalKwargsItem(elements))
        ranges[kind].append(inputs.PlaceholderRange(first, end - first, torch.from_numpy(is_feature[first:end])))
        hashes[kind].append(hashlib.sha256(pickle.dumps((media, number))).hexdigest())
    given = {"mm_kwargs": inputs.MultiModalKwargsItems(items), "mm_placeholders": dict(ranges)}
    return {"type": "multimodal", "mm_hashes": dict(hashes), **given}
