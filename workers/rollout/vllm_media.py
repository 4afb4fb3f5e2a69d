"""Hand a prompt's media to vLLM's engine as the actor's features, so that it never runs a vision tower."""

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
    """Return the entries that make an engine input multimodal: each item's features, placeholder range and hash.

    One `Media` may be several of vLLM's items. The items take the prompt's placeholder tokens in order.
    """
    from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

    is_placeholder = np.isin(prompt.ids, vision.feature_ids)  # [P]
    positions = np.flatnonzero(is_placeholder)
    used = 0
    # Each of these maps a modality to a list with one entry per item.
    kwargs = defaultdict(list)
    placeholders = defaultdict(list)
    hashes = defaultdict(list)
    for media in prompt.media:
        items = vision.format.engine_items(media, features[media].flatten(1))
        for index, item in enumerate(items):
            start = int(positions[used]) - item.lead
            used += item.tokens
            end = int(positions[used - 1]) + 1
            is_embed = torch.from_numpy(is_placeholder[start:end])
            kwargs[item.modality].append(_kwargs_item(item.fields, vision.format.flat_features))
            placeholders[item.modality].append(PlaceholderRange(start, end - start, is_embed))
            hashes[item.modality].append(hashlib.sha256(pickle.dumps((media, index))).hexdigest())
    return {
        "type": "multimodal",
        "mm_hashes": dict(hashes),
        "mm_kwargs": MultiModalKwargsItems(kwargs),
        "mm_placeholders": dict(placeholders),
    }


def _kwargs_item(tensors: Mapping[str, Tensor], flat_features: bool) -> Any:
    """Wrap one item's tensors, each with the field that tells vLLM how to batch it."""
    from vllm.multimodal import inputs

    elements = {}
    for name, tensor in tensors.items():
        if not name.endswith("_embeds"):
            # Grids and times decide the positions. Of an item in its prefix cache, vLLM keeps only such CPU fields.
            field = inputs.MultiModalBatchedField(keep_on_cpu=True)
        elif flat_features:
            field = inputs.MultiModalFlatField(slices=[slice(len(tensor))])
        else:
            field = inputs.MultiModalBatchedField()
        elements[name] = inputs.MultiModalFieldElem(data=tensor, field=field)
    return inputs.MultiModalKwargsItem(elements)
