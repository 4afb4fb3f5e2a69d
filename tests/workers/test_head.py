"""The memory and the operations of the chunked LM head."""

import pytest
import torch

from orarl.workers.model import head
from orarl.workers.model.head import Distribution, Entropy, score_tokens
from tests.helpers.operations import OperationLog

ROWS = 64
VOCABULARY = 500
N_CHUNKS = 32
ALL_LOGITS_BYTES = ROWS * VOCABULARY * 4


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "MAX_CHUNK_LOGITS", ROWS // N_CHUNKS * VOCABULARY)


def run_forward_and_backward(distribution, entropy, logit_scale=1):
    """Return the scores, and the log of the operations."""
    torch.manual_seed(0)
    layer = torch.nn.Linear(2, VOCABULARY)
    hidden = logit_scale * torch.randn(ROWS, 2)
    with OperationLog() as log:
        scores = score_tokens(layer, hidden, torch.arange(ROWS), VOCABULARY, distribution, entropy)
        loss = scores.log_probs.sum()
        if entropy is Entropy.TRAINED:
            loss = loss + 0.1 * scores.entropy.sum()
        loss.backward()
    return scores, log


@pytest.mark.parametrize("entropy", Entropy)
def test_the_logits_of_all_chunks_are_never_held_together(entropy):
    scores, log = run_forward_and_backward(Distribution(), entropy)
    assert log.peak_bytes < ALL_LOGITS_BYTES / 2
    assert scores.entropy.requires_grad == (entropy is Entropy.TRAINED)


@pytest.mark.parametrize("entropy", Entropy)
def test_a_narrow_nucleus_is_found_once_per_chunk_and_without_a_sort(monkeypatch, entropy):
    monkeypatch.setattr(head, "NUCLEUS_CANDIDATES", 300)
    scores, log = run_forward_and_backward(Distribution(top_p=0.5), entropy, logit_scale=5)
    assert log.names.count("topk") == N_CHUNKS
    assert "sort" not in log.names
    assert scores.entropy.requires_grad == (entropy is Entropy.TRAINED)


@pytest.mark.parametrize("top_p", [0.01, 0.85, 0.999])
def test_the_mass_of_narrow_and_wide_nuclei_is_that_of_a_whole_sort(monkeypatch, top_p):
    monkeypatch.setattr(head, "NUCLEUS_CANDIDATES", 20)
    torch.manual_seed(0)
    sharpness = torch.linspace(0.1, 9, ROWS)[:, None]
    log_probs = (torch.randn(ROWS, VOCABULARY) * sharpness).log_softmax(-1)
    distribution = Distribution(top_p=top_p)
    expected = distribution.nucleus(log_probs).exp().sum(-1)
    torch.testing.assert_close(distribution.nucleus_mass(log_probs), expected)
