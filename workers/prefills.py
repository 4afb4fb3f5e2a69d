"""Prompt passes that sampling made with their graph, so that the update need not make them again."""

from collections.abc import Iterable

from orarl.types import Prompt
from orarl.workers.microbatches import Budget, savings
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

    def choose(self, prompts: Iterable[Prompt], budget: Budget, most: int) -> list[Prompt]:
        """Those that it has room for, which they now take. Questions on one stem may fill it up to `most` tokens."""
        kept, chosen, present = self.segments(), [], set[int]()
        for prompt, (family, saved) in savings((prompt for prompt in prompts if prompt not in kept), budget).items():
            cost, room = (
                prompt.length - saved * (family in present),
                max(self.budget_tokens, most * (present == {family})),
            )
            if self._used + cost <= room:
                chosen.append(prompt)
                present.add(family)
                self._used += cost
        return chosen

    def segments(self) -> Pass:
        return {prompt: segment for kept in self.passes for prompt, segment in kept.items()}

    def take(self) -> list[Pass]:
        """A graph serves one backward pass."""
        passes = self.passes
        self.clear()
        return passes

    def clear(self) -> None:
        self._passes: list[Pass] = []
        self._version, self._used = self.weights.version, 0
