import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from orarl.workers.model import head
from orarl.workers.model.head import Distribution, Entropy, score_tokens

ROWS, VOCABULARY = 64, 500


class Watch(TorchDispatchMode):
    """Counts operations, and the most bytes that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.names, self.held, self.peak = [], {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.names.append(operation.__name__.partition(".")[0])
        if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in self.held:
            self.held[id(storage)] = storage.nbytes()
            weakref.finalize(storage, self.held.pop, id(storage))
            self.peak = max(self.peak, sum(self.held.values()))
        return result


def watched(monkeypatch, distribution, entropy, scale=1):
    """Forward and back, in 32 chunks."""
    monkeypatch.setattr(head, "MAX_CHUNK_LOGITS", 2 * VOCABULARY)
    torch.manual_seed(0)
    layer, hidden = torch.nn.Linear(2, VOCABULARY), scale * torch.randn(ROWS, 2)
    with Watch() as watch:
        scores = score_tokens(layer, hidden, torch.arange(ROWS), VOCABULARY, distribution, entropy)
        (scores.log_probs + scores.entropy * (entropy is Entropy.TRAINED) * 0.1).sum().backward()
    assert scores.entropy.requires_grad == (entropy is Entropy.TRAINED)
    return watch


@pytest.mark.parametrize("entropy", Entropy)
def test_the_logits_of_all_chunks_are_never_held_together(monkeypatch, entropy):
    assert watched(monkeypatch, Distribution(), entropy).peak < ROWS * VOCABULARY * 4 / 2


@pytest.mark.parametrize("entropy", Entropy)
def test_a_narrow_nucleus_is_found_once_and_without_a_sort(monkeypatch, entropy):
    monkeypatch.setattr(head, "NUCLEUS_CANDIDATES", 300)
    names = watched(monkeypatch, Distribution(top_p=0.5), entropy, scale=5).names
    assert (names.count("topk"), names.count("sort")) == (32, 0)


@pytest.mark.parametrize("top_p", [0.01, 0.85, 0.999])
def test_the_mass_of_narrow_and_wide_nuclei_is_that_of_a_whole_sort(monkeypatch, top_p):
    monkeypatch.setattr(head, "NUCLEUS_CANDIDATES", 20)
    torch.manual_seed(0)
    log_probs = (torch.randn(ROWS, VOCABULARY) * torch.linspace(0.1, 9, ROWS)[:, None]).log_softmax(-1)
    distribution = Distribution(top_p=top_p)
    torch.testing.assert_close(distribution.nucleus_mass(log_probs), distribution.nucleus(log_probs).exp().sum(-1))
