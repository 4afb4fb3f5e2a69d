"""Liquid AI's LFM2 and LFM3, in which short convolutions take the place of most attention layers."""

from typing import Any

from orarl import versions
from orarl.models.family import Family


class Lfm2(Family):
    """LFM2 shares a prefix only with a transformers that passes keyword arguments on to its convolutions."""

    model_types = ("lfm2",)
    shares_prefix = True
    convolution_layer = "Lfm2ShortConv"

    def can_share_prefix(self, config: Any) -> bool:
        return versions.lfm2_passes_keywords() and super().can_share_prefix(config)


class Lfm3(Family):
    """LFM3 has the same kind of convolution as LFM2."""

    model_types = ("lfm3",)
    shares_prefix = True
    convolution_layer = "Lfm3ShortConv"
