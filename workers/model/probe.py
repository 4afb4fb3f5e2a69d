"""Check that a model of an unknown architecture is a causal language model, before it is trained."""

import numpy as np
import torch
from torch import Tensor

from orarl.errors import InputError, brief
from orarl.types import Prompt
from orarl.workers.model.head import Distribution
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import ResponseGroup

PROBE = "one red cat, two green dogs, three blue birds"
MAX_MEAN_GAP = {torch.float32: 5e-3, torch.bfloat16: 1.0}  # in log-probs


@torch.no_grad()
def check_is_causal(policy: PaddedPolicy, ids: list[int], dtype: torch.dtype, name: str) -> None:
    """Check that decoding the second half of `ids` token by token gives the log-probs of one padded forward pass."""
    middle = len(ids) // 2
    prompt = Prompt(np.array(ids[:middle], dtype=np.int32))
    response = ids[middle:]
    try:
        scored = _score_beside_longer_row(policy, prompt, response)
        decoded = _score_by_decoding(policy, prompt, response)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot generate a response token by token: {brief(error, 200)}. Use a causal language model."
        ) from error

    gap = (decoded - scored).abs().mean().item()
    if not gap < MAX_MEAN_GAP[dtype]:  # this also catches NaN
        raise InputError(
            f"{name} gives other log-probs token by token than in one forward pass; they differ by {gap:.2g}. "
            "It may look at later tokens, as an encoder does. Use a causal language model."
        )


def _score_beside_longer_row(policy: PaddedPolicy, prompt: Prompt, response: list[int]) -> Tensor:
    longer_response = response[::-1] * 2  # so that the first row is padded
    scores = policy.score([ResponseGroup(prompt, [response, longer_response])], Distribution())
    return scores.log_probs[: len(response)]


def _score_by_decoding(policy: PaddedPolicy, prompt: Prompt, response: list[int]) -> Tensor:
    decoder = policy.decoder(prompt, rows=2)
    log_probs = []
    for token in response:
        log_probs.append(decoder.logits[0].float().log_softmax(-1)[token])
        decoder.feed(torch.tensor([token, token], device=policy.device))
    return torch.stack(log_probs)
