"""Try a model of which we know nothing, before it is trusted with a step."""

import numpy as np
import torch

from orarl.errors import InputError, brief
from orarl.types import Prompt
from orarl.workers.model.head import Distribution
from orarl.workers.model.padded import PaddedPolicy
from orarl.workers.model.policy import Replies

PROBE = "one red cat, two green dogs, three blue birds"
TOLERANCE = {torch.float32: 5e-3, torch.bfloat16: 1.0}  # of the mean gap in log-probs


@torch.no_grad()
def check_is_causal(policy: PaddedPolicy, ids: list[int], dtype: torch.dtype, name: str) -> None:
    """Fed a token at a time, it must say of the second half of `ids` what it says in one pass beside a longer row."""
    prompt, reply = Prompt(np.array(ids[: len(ids) // 2], dtype=np.int32)), ids[len(ids) // 2 :]
    try:
        whole = policy.score([Replies(prompt, [reply, reply[::-1] * 2])], Distribution()).log_probs[: len(reply)]
        decoder, steps = policy.decoder(prompt, 2), []
        for token in reply:
            steps.append(decoder.logits[0].float().log_softmax(-1)[token])
            decoder.feed(torch.tensor([token, token], device=policy.device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} cannot write a reply token by token: {brief(error, 200)}. Use a causal language model."
        ) from error
    if not (gap := (torch.stack(steps) - whole).abs().mean().item()) < TOLERANCE[dtype]:
        raise InputError(
            f"{name} says other things token by token than in one pass; its log-probs differ by {gap:.2g}. It may look "
            "at later tokens, as an encoder does. Use a causal language model."
        )
