"""A stage of the step, and what it can reach."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orarl.batch import Metrics, with_columns

if TYPE_CHECKING:
    from torch import Tensor
    from verl import DataProto

    from orarl.algorithm.objective import Objective
    from orarl.config.schema import Config
    from orarl.models.files import ModelFiles
    from orarl.trainer.dataset.oracles import OracleWriter
    from orarl.trainer.source import PromptSource
    from orarl.workers.group import WorkerGroup
    from orarl.workers.rewards.routing import Rewards

REFERENCE = "reference"  # the name of the frozen model that the method started from
TEACHER = "teacher"  # that of `teacher.path`


@dataclass
class Context:
    """The run's parts, and the step in progress."""

    config: Config  # for `Stage.config`
    files: ModelFiles
    rewards: Rewards
    writer: OracleWriter  # of labels, and through it of prompts
    source: PromptSource
    objective: Objective
    steps: int  # the number of its last step
    workers: WorkerGroup = field(init=False)  # stages are built first, so that a bad one fails before a model loads
    step: int = 0
    lr_scale: float = 1.0
    seconds: dict[str, float] = field(default_factory=dict)
    trace: list[tuple[str, DataProto]] = field(default_factory=list)  # each stage's output, for the sample log

    def begin(self, step: int, lr_scale: float) -> None:
        self.step, self.lr_scale = step, lr_scale
        self.source.drawn, self.seconds, self.trace = 0, defaultdict(float), []

    def draw(self) -> DataProto:
        return self.source.draw(self.step, self.workers)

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
        return with_columns(data, ref_log_probs=self.log_probs_of(REFERENCE, data))

    def log_probs_of(self, model: str, data: DataProto) -> Tensor:  # [B, R]
        """Of a frozen model that the asking stage names in its `models`."""
        return self.workers.frozen_log_probs(model, data)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Count the time inside, less what is timed further in."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        self.seconds[name] += time.perf_counter() - start - (sum(self.seconds.values()) - counted)


class Stage:
    """Takes a batch, and returns a new one with metrics. It must leave its input untouched."""

    name = ""  # the builder sets it
    models: Sequence[str] = ()  # the frozen models that it asks for. One that no stage names is not loaded
    inner: Sequence[Stage] = ()  # stages that it runs itself
    is_controller = False  # whether its state has a file of its own in a checkpoint, for users to edit or delete
    starts_from: tuple[str, ...] = ()  # keys, or their starts. A branch that changes one gives it no state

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
