"""A stage's state goes through strict JSON, and comes back equal."""

import json
import math

import numpy as np
import pytest
import torch

from orarl.errors import InputError
from orarl.trainer.run.stage_state import TYPE_TAG, decode_stage_state, encode_stage_state


@pytest.mark.parametrize(
    "state",
    [
        {"best": -math.inf},
        {1: "a", (2, 3): [math.inf]},
        {"seen": {1, 2}, "pair": (1, [2])},
        {TYPE_TAG: "float", "value": 1},
        {"sums": np.array([1, math.inf], "float32"), "counts": torch.arange(3)},
    ],
)
def test_a_stages_state_comes_back_equal(state):
    saved = json.dumps(encode_stage_state(state, "mine"), allow_nan=False)
    assert repr(decode_stage_state(json.loads(saved))) == repr(state)


def test_a_state_that_cannot_come_back_is_refused():
    with pytest.raises(InputError, match="mine.*<object"):
        encode_stage_state({"file": object()}, "mine")
