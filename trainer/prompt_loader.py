"""Decide which examples a step trains on, and with which seeds their responses are sampled."""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from orarl.batch import Metrics
from orarl.data.curriculum import Curriculum
from orarl.data.samplers import Sampler
from orarl.types import Example, Prompt
from orarl.workers.rollout.interface import Request


class PromptLoader:
    """Draws a phase's examples with its sampler. Batches may be drawn before their steps."""

    def __init__(
        self,
        examples: Sequence[Example],
        sampler: Sampler,
        *,
        prompts_per_step: int,
        samples_per_prompt: int,
        max_new_tokens: int,
        seed: int,
        steps_before: int = 0,
    ) -> None:
        """`max_new_tokens` applies where a source sets none. `steps_before` are the steps of earlier phases."""
        self.examples = examples
        self.sampler = sampler
        self.prompts_per_step = prompts_per_step
        self.samples_per_prompt = samples_per_prompt
        self.max_new_tokens = max_new_tokens
        self.seed = seed
        self.steps_before = steps_before
        self.drawn_ahead: list[int] = []  # the first batch of each of the next steps, end to end
        self.times_drawn: Counter[str] = Counter()  # by content, for a branch that has other records
        self.coverage = CurriculumCoverage(sampler) if isinstance(sampler, Curriculum) else None

    @cached_property
    def has_media(self) -> bool:
        return any(example.prompt.media for example in self.examples)

    @cached_property
    def longest_response(self) -> int:
        """The largest token limit of any example."""
        return max(map(self.token_limit, self.examples))

    def token_limit(self, example: Example) -> int:
        """Return the most tokens that a response to this example may have."""
        return example.record.source_settings.max_new_tokens or self.max_new_tokens

    def next_examples(self, global_step: int, is_first: bool = True) -> list[Example]:
        """Draw one batch of examples. A step's first may have been drawn ahead, and a further one has not."""
        if is_first and self.drawn_ahead:
            indices = self.drawn_ahead[: self.prompts_per_step]
            self.drawn_ahead = self.drawn_ahead[self.prompts_per_step :]
        else:
            indices = self._draw(global_step)
        if self.coverage:
            self.coverage.add(indices)
        examples = [self.examples[index] for index in indices]
        self.times_drawn.update(map(_content_key, examples))
        return examples

    def peek(self, global_step: int, steps: int) -> list[list[Example]]:
        """Return the first batch of each of the `steps` steps after this one. Each is drawn only once."""
        size = self.prompts_per_step
        batches = []
        for ahead in range(steps):
            if len(self.drawn_ahead) == ahead * size:
                self.drawn_ahead = self.drawn_ahead + self._draw(global_step + 1 + ahead)
            batches.append([self.examples[index] for index in self.drawn_ahead[ahead * size : (ahead + 1) * size]])
        return batches

    def _draw(self, global_step: int) -> list[int]:
        return self.sampler.draw(self.prompts_per_step, self._steps_done(global_step))

    def _steps_done(self, global_step: int) -> int:
        return global_step - 1 - self.steps_before

    @staticmethod
    def group_uid(global_step: int, draw: int) -> str:
        """Return the id of a step's group. A record that is drawn twice makes two groups."""
        return f"{global_step}-{draw}"

    def requests(self, global_step: int, draw: int, prompt: Prompt, example: Example) -> list[Request]:
        """Return the requests of one group. Their seeds depend on neither the batch nor the rank."""
        limit = self.token_limit(example)
        seeds = [(self.seed, global_step, draw, sample) for sample in range(self.samples_per_prompt)]
        return [Request(prompt, seed, max_new_tokens=limit) for seed in seeds]

    def end_step(self, global_step: int) -> Metrics:
        """Return the curriculum's metrics, if there is one."""
        if not self.coverage:
            return {}
        return self.coverage.end_step(self._steps_done(global_step))

    def continue_from(self, times_drawn: Mapping[str, int]) -> None:
        """Continue another run's epoch: the records that it had not reached, or did not have, are drawn first."""
        self.times_drawn = Counter(times_drawn)
        keys = [_content_key(example) for example in self.examples]
        copies = Counter(keys)
        times = [self.times_drawn[key] // copies[key] for key in keys]
        for bag in self.sampler.bags:
            bag.pass_over(times)

    def state_dict(self) -> dict[str, Any]:
        seen = sorted(self.coverage.seen) if self.coverage else []
        draws = {"sampler": self.sampler.state_dict(), "ahead": self.drawn_ahead, "seen": seen}
        return {"draws": draws, "times_drawn": dict(self.times_drawn)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        draws = state["draws"]
        self.sampler.load_state_dict(draws["sampler"])
        self.drawn_ahead = draws["ahead"]
        if self.coverage:
            self.coverage.mark_seen(draws["seen"])
        self.times_drawn = Counter(state["times_drawn"])


class CurriculumCoverage:
    """Counts how much of each level of a curriculum has been drawn."""

    def __init__(self, curriculum: Curriculum) -> None:
        self.curriculum = curriculum
        self.seen: set[int] = set()
        self.seen_by_level: Counter[int] = Counter()
        self.drawn_in_step: Counter[int] = Counter()

    def add(self, indices: list[int]) -> None:
        """Count the examples of one draw."""
        self.drawn_in_step.update(self.curriculum.levels[index] for index in indices)
        self.mark_seen(indices)

    def mark_seen(self, indices: list[int]) -> None:
        new = set(indices) - self.seen
        self.seen_by_level.update(self.curriculum.levels[index] for index in new)
        self.seen.update(new)

    def end_step(self, steps_done: int) -> Metrics:
        """Return the step's metrics, and start counting the next step's draws."""
        metrics = {
            "curriculum/difficulty": self.curriculum.difficulty(steps_done),
            "curriculum/seen": len(self.seen),
            "curriculum/coverage": len(self.seen) / len(self.curriculum.levels),
        }
        for level, bucket in self.curriculum.buckets.items():
            metrics[f"curriculum/draws/{level}"] = self.drawn_in_step[level]
            metrics[f"curriculum/seen/{level}"] = self.seen_by_level[level]
            metrics[f"curriculum/coverage/{level}"] = self.seen_by_level[level] / len(bucket)
        self.drawn_in_step.clear()
        return metrics


def _content_key(example: Example) -> str:
    """Identify a record by what it says. Checkpoints hold these keys, so they must not change."""
    record = example.record
    media_names = [os.path.basename(media.source) for media in record.media if isinstance(media.source, str)]
    text = ascii([record.text, record.answer, media_names])
    return hashlib.blake2b(text.encode(), digest_size=6).hexdigest()
