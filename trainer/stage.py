"""A stage of the step, and what it can reach."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from orarl.batch import Metrics, make_batch, with_columns
from orarl.config.schema import Config
from orarl.data.types import Prompt
from orarl.trainer.overlap import Overlap
from orarl.workers.rollout.interface import Request

if TYPE_CHECKING:
    from verl import DataProto

    from orarl.data.model_files import ModelFiles
    from orarl.data.types import Example
    from orarl.trainer.draws import Draws
    from orarl.workers.group import WorkerGroup
    from orarl.workers.rewards.pool import RewardPool


@dataclass
class Context:
    """The run's parts, and the step in progress."""

    config: Config
    files: ModelFiles
    rewards: RewardPool
    examples: Sequence[Example]
    sampler: Draws
    steps: int
    workers: WorkerGroup = field(init=False)  # stages are built first, so that a bad one fails before a model loads
    overlap: Overlap = field(default_factory=Overlap)
    step: int = 0
    lr_scale: float = 1.0
    draws: int = 0
    seconds: dict[str, float] = field(default_factory=dict)
    trace: list[tuple[str, DataProto]] = field(default_factory=list)  # each stage's output, for the sample log

    def begin(self, step: int, lr_scale: float) -> None:
        self.step, self.lr_scale = step, lr_scale
        self.draws, self.seconds, self.trace = 0, defaultdict(float), []

    def draw(self, count: int) -> DataProto:
        """One row for each of `count` new groups, with no response yet."""
        examples = [self.examples[index] for index in self.sampler.take(count, self.step)]
        draws = range(self.draws, self.draws + count)
        self.draws += count
        return make_batch(
            {"policy_version": self.step - 1},
            uid=[_uid(self.step, draw) for draw in draws],
            draw=draws,
            example=examples,
            prompt=[example.prompt for example in examples],
            ground_truth=[example.record.answer for example in examples],
            rank=self.workers.assign([example.prompt.length for example in examples]),
        )

    def requests(self, step: int, draw: int, prompt: Prompt) -> list[Request]:
        """The samples of one group."""
        seeds = ((self.config.trainer.seed, step, draw, sample) for sample in range(self.config.rollout.n))
        return [Request(_uid(step, draw), prompt, seed) for seed in seeds]

    def look_ahead(self) -> None:
        """Have the ranks start on the next step: decode its media, and where some ranks only sample, sample it."""
        overlaps = self.config.workers.sampler_ranks > 0  # also in the last step, as the run may be extended
        if overlaps or (self.has_media and self.step < self.steps):
            rows = self.sampler.look_ahead(self.config.data.prompts_per_step, self.step + 1)
            prompts = [self.examples[row].prompt for row in rows]
            self.workers.prefetch_media(prompts, self.workers.assign([prompt.length for prompt in prompts]))
            if overlaps:
                groups = [self.requests(self.step + 1, draw, prompt) for draw, prompt in enumerate(prompts)]
                self.overlap.start(self.workers, groups, self.config.max_new_tokens)

    @cached_property
    def has_media(self) -> bool:
        return any(example.prompt.media for example in self.examples)

    def with_log_probs(self, data: DataProto, entropy: bool = False) -> DataProto:
        """Add the actor's `old_log_probs`, and `entropy` if asked, unless the batch has them."""
        if ("entropy" if entropy else "old_log_probs") in data.batch:
            return data
        scores = self.workers.log_probs(data, entropy)
        data = with_columns(data, old_log_probs=scores.log_probs, old_top_p_log_probs=scores.top_p_log_probs)
        return with_columns(data, entropy=scores.entropy) if entropy else data

    def with_reference(self, data: DataProto) -> DataProto:
        """Add `ref_log_probs`, unless the batch has them."""
        if "ref_log_probs" in data.batch:
            return data
        return with_columns(data, ref_log_probs=self.workers.ref_log_probs(data))

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Count the time inside, less what is timed further in."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        self.seconds[name] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)


class Stage:
    """Takes a batch, and returns a new one with metrics. It must leave its input untouched."""

    name = ""  # the builder sets it

    def __init__(self, context: Context) -> None:
        self.context, self.config = context, context.config

    def enabled(self) -> bool:
        """A stage whose settings are off is left out of the step."""
        return True

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        raise NotImplementedError

    def after_update(self, metrics: Metrics) -> Metrics:
        """Hear the metrics of a step that moved the weights; return any to add."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must hold of this stage, as JSON values."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


def run_stages(stages: Sequence[Stage], data: DataProto) -> tuple[DataProto, Metrics]:
    """Hand the batch from stage to stage, for as long as it has rows."""
    metrics: Metrics = {}
    for stage in stages:
        if len(data):
            with stage.context.timed(stage.name):
                data, reported = stage(data)
            metrics |= reported
            stage.context.trace.append((stage.name, data))
    return data, metrics


def _uid(step: int, draw: int) -> str:
    return f"{step}-{draw}"
