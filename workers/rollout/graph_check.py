"""Decide at the start whether a rank decodes in CUDA graphs, by comparing a few steps with eager ones."""

import logging

import numpy as np
import torch
from torch import Tensor

from orarl.models import Family
from orarl.types import Prompt
from orarl.workers.model.decoders import Capture
from orarl.workers.model.policy import SharedPrefixPolicy
from orarl.workers.model.transfer import indices_on
from orarl.workers.weights import Weights

logger = logging.getLogger(__name__)

PROMPT_LENGTHS = (9, 4)
STEPS = 5  # one eager, one captured, and some replayed
MAX_LOG_PROB_GAP = 0.02  # both run the same kernels on the same shapes, so they should be equal


def can_use_graphs(weights: Weights, family: Family) -> bool:
    """Tell whether graphs exist here, and give what eager decoding gives. If they exist and do not, say so."""
    policy = weights.policy
    capture = policy.backend.graph_capture()
    # FSDP2 moves the weights between rollouts, and a sparse attention's indexer decides on the host what to compute.
    if capture is None or weights.sharded or family.indexed_layer or not isinstance(policy, SharedPrefixPolicy):
        return False

    expected = _decode(policy, None)
    try:
        gap = (_decode(policy, capture) - expected).abs().max().item()
    except RuntimeError as error:  # as when a mixture of experts reads its routing on the host
        problem = "capture failed: " + str(error).strip().partition("\n")[0]
    else:
        if gap <= MAX_LOG_PROB_GAP:
            return True
        problem = f"log-probs are off by {gap:.2g}"
    logger.warning("A CUDA graph fails its check here (%s). Decoding is eager, which is slower.", problem)
    return False


@torch.no_grad()
def _decode(policy: SharedPrefixPolicy, capture: Capture | None) -> Tensor:  # [steps, rows, V]
    """Feed fixed tokens to two rows of each of two prompts, and return the log-probs after each."""
    prompts = [Prompt(np.arange(length) % 4 + 6) for length in PROMPT_LENGTHS]
    starts = policy.encode(prompts) * 2
    decoder = policy.decoder(starts, STEPS, policy.prepare_decoding(), capture=capture)
    log_probs = []
    for step in range(STEPS):
        decoder.feed(indices_on([6 + step + row for row in range(len(starts))], policy.device))
        log_probs.append(decoder.logits.float().log_softmax(-1))
    return torch.stack(log_probs)
