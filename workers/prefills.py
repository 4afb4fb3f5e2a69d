"""Prompt passes that sampling made with their graph, so that the update need not make them again."""

from orarl.types import Prompt
from orarl.workers.model.packing import Segment
from orarl.workers.weights import Weights

Pass = dict[Prompt, Segment]


class PrefillCache:
    """It is keyed by a prompt's content and the weights' version, so a changed prompt or weight finds nothing."""

    def __init__(self, weights: Weights, budget_tokens: int) -> None:
        self.weights, self.budget_tokens = weights, budget_tokens
        self.clear()

    @property
    def passes(self) -> list[Pass]:
        if self._version != self.weights.version:
            self.clear()
        return self._passes

    @property
    def room(self) -> int:
        return self.budget_tokens - sum(prompt.length for kept in self.passes for prompt in kept)

    def segments(self) -> Pass:
        return {prompt: segment for kept in self.passes for prompt, segment in kept.items()}

    def take(self) -> list[Pass]:
        """A graph serves one backward pass."""
        passes = self.passes
        self.clear()
        return passes

    def clear(self) -> None:
        self._passes: list[Pass] = []
        self._version = self.weights.version
