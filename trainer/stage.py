"""A stage of the step, and what it can reach."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orarl.batch import Metrics, make_batch, with_columns
from orarl.config.schema import Config

if TYPE_CHECKING:
    from verl import DataProto

    from orarl.data.model_files import ModelFiles
    from orarl.data.samplers import Sampler
    from orarl.data.types import Example
    from orarl.workers.group import WorkerGroup
    from orarl.workers.rewards.pool import RewardPool


@dataclass
class Context:
    """The run's parts, and the step in progress."""

    config: Config
    files: ModelFiles
    rewards: RewardPool
    examples: Sequence[Example]
    sampler: Sampler
    workers: WorkerGroup = field(init=False)  # stages are built first, so that a bad one fails before a model loads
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
        examples = [self.examples[index] for index in self.sampler.draw(count)]
        draws = range(self.draws, self.draws + count)
        self.draws += count
        return make_batch(
            {"policy_version": self.step - 1},
            uid=[f"{self.step}-{draw}" for draw in draws],
            draw=draws,
            example=examples,
            prompt=[example.prompt for example in examples],
            ground_truth=[example.record.answer for example in examples],
            rank=self.workers.assign([len(example.prompt.ids) for example in examples]),
        )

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
