"""Keep the rollout's prefill, with its autograd graph, so that the update need not compute the prompts again.

Prompts are long and responses short, so most of a step's work is on prompts. Usually each is computed twice: once to
generate from it, and once more in the update. But on-policy, with one update per batch, both use the same weights. So
one forward pass can serve both:

1. Rollout. The engine prefills the prompts with gradients enabled, and stores the segments here. It generates from
   their KV cache as usual, without gradients.
2. Update. The actor takes the segments, and cuts the graph at them with `Segment.detached`. Each micro-batch packs only
   responses, and its backward pass stops at those leaves, where the gradients add up.
3. After the last micro-batch, one backward pass carries the leaves' gradients through the prefill into the weights.

Take a prompt of 1,000 tokens, with 8 responses of 10 tokens in two micro-batches:

    rollout    prompt (1,000 tokens) --> KV cache, last hidden state
                                               | detached
    update                                   leaves --> responses 1 to 4 --> loss, backward to the leaves
                                             leaves --> responses 5 to 8 --> loss, backward to the leaves
               backward through the prompt <-- the leaves' gradients, once

The update's forward passes then cover under 80 tokens, and not 1,080. By the chain rule, the gradient is the same.
The price is memory: the prompts' activations stay through the whole rollout. So the cache has a budget of tokens, and
the update computes again any prompt that did not fit.
"""

from collections.abc import Iterable

from orarl.types import Prompt
from orarl.workers.microbatches import Budget, prefix_savings
from orarl.workers.model.packing import Segment
from orarl.workers.weights import Weights

PrefillBatch = dict[Prompt, Segment]  # the prompts of one prefill micro-batch, which share one graph


class PrefillCache:
    """The prefills that are kept for the next update.

    They are found by a prompt's content, and dropped when the weights change, so a stale one is never used.
    """

    def __init__(self, weights: Weights, budget_tokens: int) -> None:
        self.weights = weights
        self.budget_tokens = budget_tokens
        self.clear()

    @property
    def micro_batches(self) -> list[PrefillBatch]:
        """The prefill micro-batches of the current weights. The engine appends to this list."""
        if self._weights_version != self.weights.version:
            self.clear()
        return self._micro_batches

    def choose(self, prompts: Iterable[Prompt], budget: Budget, max_prefix_group_tokens: int) -> list[Prompt]:
        """Reserve room for as many of the prompts as fit, and return those. Cached ones are left out.

        While the chosen prompts are all of one prefix group, they may fill `max_prefix_group_tokens`: a long
        document that is over the budget would otherwise be computed again for each question on it.
        """
        cached = self.segments()
        new_prompts = [prompt for prompt in prompts if prompt not in cached]
        chosen = []
        chosen_groups: set[int] = set()
        for prompt, saving in prefix_savings(new_prompts, budget).items():
            cost = prompt.length
            if saving.prefix_group in chosen_groups:
                cost -= saving.tokens
            limit = self.budget_tokens
            if chosen_groups == {saving.prefix_group}:
                limit = max(limit, max_prefix_group_tokens)
            if self._reserved_tokens + cost <= limit:
                chosen.append(prompt)
                chosen_groups.add(saving.prefix_group)
                self._reserved_tokens += cost
        return chosen

    def segments(self) -> dict[Prompt, Segment]:
        """Map each cached prompt to its prefilled segment."""
        segments: dict[Prompt, Segment] = {}
        for micro_batch in self.micro_batches:
            segments |= micro_batch
        return segments

    def take(self) -> list[PrefillBatch]:
        """Return the prefills and empty the cache, since a graph serves only one backward pass."""
        micro_batches = self.micro_batches
        self.clear()
        return micro_batches

    def clear(self) -> None:
        """Drop all prefills and reservations."""
        self._micro_batches: list[PrefillBatch] = []
        self._weights_version = self.weights.version
        self._reserved_tokens = 0
