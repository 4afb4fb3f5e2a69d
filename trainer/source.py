"""Which prompts come next: the sampler's draws, media that are decoded ahead, and samples that are made ahead."""

from __future__ import annotations

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orarl.batch import make_batch
from orarl.trainer.draws import Draws
from orarl.trainer.overlap import AsyncRollout
from orarl.types import Example, Prompt
from orarl.workers.group import WorkerGroup
from orarl.workers.rollout.interface import Request

if TYPE_CHECKING:
    from verl import DataProto


@dataclass
class PromptSource:
    """Hands a step its groups. A sample's seed is the run's, its step, its draw and its number, and nothing else."""

    examples: Sequence[Example]
    draws: Draws
    prompts_per_step: int
    samples_per_prompt: int
    max_new_tokens: int  # where a source has no limit of its own
    seed: int
    overlap: AsyncRollout = field(default_factory=AsyncRollout)
    drawn: int = 0  # groups, in the step in progress
    times_drawn: Counter[str] = field(default_factory=Counter)  # by content, for a branch with other records

    @cached_property
    def has_media(self) -> bool:
        return any(example.prompt.media for example in self.examples)

    @cached_property
    def longest_reply(self) -> int:
        return max(map(self.limit, self.examples))

    def limit(self, example: Example) -> int:
        return example.record.source_settings.max_new_tokens or self.max_new_tokens

    def draw(self, step: int, workers: WorkerGroup) -> DataProto:
        """One row for each new group, with no response yet."""
        examples = [self.examples[index] for index in self.draws.take(self.prompts_per_step, step)]
        numbers = range(self.drawn, self.drawn + len(examples))
        self.drawn += len(examples)
        self.times_drawn.update(map(_key, examples))
        return make_batch(
            {"policy_version": step - 1},
            uid=[_uid(step, number) for number in numbers],
            draw=numbers,
            example=examples,
            prompt=[example.prompt for example in examples],
            ground_truth=[example.record.answer for example in examples],
            rank=workers.spread([example.prompt for example in examples]),
        )

    def requests(self, step: int, draw: int, prompt: Prompt, example: Example) -> list[Request]:
        """The samples of one group."""
        seeds = ((self.seed, step, draw, sample) for sample in range(self.samples_per_prompt))
        return [Request(prompt, seed, limit=self.limit(example)) for seed in seeds]

    def look_ahead(self, step: int, workers: WorkerGroup, last: bool) -> None:
        """Have the ranks start on the step after `step`: decode its media, and where some only sample, sample it."""
        overlaps = self.overlap.samplers is not None  # also in the last step, as the run may be extended
        if not overlaps and (last or not self.has_media):
            return
        examples = [self.examples[index] for index in self.draws.look_ahead(self.prompts_per_step, step + 1)]
        prompts = [example.prompt for example in examples]
        workers.prefetch_media(prompts, workers.spread(prompts))
        if overlaps:
            groups = {_uid(step + 1, n): self.requests(step + 1, n, e.prompt, e) for n, e in enumerate(examples)}
            self.overlap.start(workers, groups, self.longest_reply)

    def go_on_from(self, times_drawn: Mapping[str, int]) -> None:
        """From another run's draws: what its epoch has not reached comes first, and so do records that it lacked."""
        keys, self.times_drawn = list(map(_key, self.examples)), Counter(times_drawn)
        copies = Counter(keys)
        times = [self.times_drawn[key] // copies[key] for key in keys]
        for bag in self.draws.sampler.bags:
            bag.pass_over(times)

    def state_dict(self) -> dict[str, Any]:
        return {
            "draws": self.draws.state_dict(),
            "sampled_ahead": self.overlap.state_dict(),
            "times_drawn": dict(self.times_drawn),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.draws.load_state_dict(state["draws"])
        self.overlap.load_state_dict(state["sampled_ahead"])
        self.times_drawn = Counter(state.get("times_drawn", {}))


def _key(example: Example) -> str:
    record = example.record
    text = ascii(
        [record.text, record.answer, [os.path.basename(m.source) for m in record.media if isinstance(m.source, str)]]
    )
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()


def _uid(step: int, draw: int) -> str:
    return f"{step}-{draw}"
