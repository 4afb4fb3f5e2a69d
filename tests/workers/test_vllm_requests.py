"""What the vLLM engine refuses before vLLM sees it. These tests start no vLLM."""

from types import SimpleNamespace

import numpy as np
import pytest

from orarl.errors import InputError
from orarl.types import Prompt
from orarl.workers.rollout.interface import Request
from orarl.workers.rollout.settings import RolloutConfig
from orarl.workers.rollout.vllm_engine import check_request_lengths
from tests.helpers.sampling import SAMPLING

REQUEST = Request(Prompt(np.arange(30)), (), max_new_tokens=10)


def setup(max_tokens, context=1000, **engine_kwargs):
    settings = RolloutConfig(name="vllm", engine_kwargs=engine_kwargs)
    return SimpleNamespace(max_tokens=max_tokens, files=SimpleNamespace(context=context), settings=settings)


def test_a_request_that_is_longer_than_the_engine_was_started_for_is_refused():
    with pytest.raises(InputError, match=r"30 \+ 10 .* 39"):
        check_request_lengths([REQUEST], SAMPLING, setup(39))


@pytest.mark.parametrize("engine_setup", [setup(40), setup(39, context=39), setup(39, max_model_len=100)])
def test_a_request_that_fits_or_meets_a_limit_that_we_did_not_choose_is_taken(engine_setup):
    check_request_lengths([REQUEST], SAMPLING, engine_setup)
