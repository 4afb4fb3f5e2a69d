"""Inputs for calling a loss function directly."""

import torch

from orarl.algorithm import LossInputs


def make_loss_inputs(log_probs, *, old_log_probs=None, advantages=None, mask=None, **columns):
    """Return a micro-batch that is a whole update, of one group without an oracle. By default it is on-policy."""
    if mask is None:
        mask = torch.ones(log_probs.shape, dtype=torch.bool)
    if old_log_probs is None:
        old_log_probs = log_probs.detach()
    return LossInputs(
        log_probs=log_probs,
        old_log_probs=old_log_probs,
        advantages=advantages,
        response_mask=mask,
        is_oracle=torch.zeros(len(mask), dtype=torch.bool),
        group=torch.zeros(len(mask)),
        columns=columns,
        total_tokens=int(mask.sum()),
        total_rows=len(mask),
        total_groups=1,
    )


def gradient(loss, inputs):
    """Return the gradient of `loss` for one tensor, and keep the graph."""
    return torch.autograd.grad(loss, inputs, retain_graph=True)[0]
