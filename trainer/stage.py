"""A stage is one part of a training step: a function from a batch to a batch, with metrics."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orarl.batch import Metrics, make_batch, with_columns
from orarl.trainer.logs.trace import StageOutput

if TYPE_CHECKING:
    from torch import Tensor
    from verl import DataProto

    from orarl.algorithm.objective import Objective
    from orarl.config.schema import Config
    from orarl.models.files import ModelFiles
    from orarl.trainer.async_rollout import AsyncRollout
    from orarl.trainer.dataset.oracles import OracleWriter
    from orarl.trainer.prompt_loader import PromptLoader
    from orarl.types import Example
    from orarl.workers.group import WorkerGroup
    from orarl.workers.rewards.routing import Rewards

REFERENCE = "reference"  # the frozen model that the method started from
TEACHER = "teacher"  # the frozen model at `teacher.path`


class Stage:
    """Takes a batch and returns a new one with metrics. It must leave its input untouched.

    The class attributes declare what a stage does, so that no other code needs to know it by name.
    """

    name = ""  # set by `build_pipeline`
    is_from_user = False  # likewise
    models: Sequence[str] = ()  # the frozen models that it uses. One that no stage lists is not loaded
    scores_rows = False  # it adds the rewards. `Trainer.score` starts at the first such stage
    computes_advantages = False
    keeps_responses = False  # it changes no response, so a later reward may start while others are still sampled
    selects_rows = False  # it keeps some rows of a group by their advantage, at most `max_rows_per_group` of them
    runs_on_empty_batch = False  # other stages are skipped once a filter has dropped every row
    is_controller = False  # its state has a file of its own in a checkpoint, which users may edit or delete
    reset_by: tuple[str, ...] = ()  # prefixes of config keys. In a branch that changes one, its state starts anew

    def __init__(self, context: Context) -> None:
        self.context = context
        self.config = context.config

    def enabled(self) -> bool:
        """Tell whether the settings switch this stage on. One that is off is left out of the step."""
        return True

    def connect(self, earlier: Sequence[Stage], later: Sequence[Stage]) -> None:
        """Learn which stages run before and after this one, once all of them are built."""

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        raise NotImplementedError

    def max_rows_per_group(self, rows: int) -> int:
        """Return the most rows that it passes on of a group of `rows`. The update's memory is planned for that."""
        return rows

    def after_update(self, metrics: Metrics) -> Metrics:
        """React to the metrics of a step that changed the weights, and return any metrics to add."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """Return what a checkpoint must hold of this stage."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


@dataclass
class StepState:
    """The step in progress. The `Trainer` makes a new one for each step."""

    global_step: int  # counted from 1
    lr_scale: float  # the schedule's factor on `actor.lr`
    workers: WorkerGroup
    samplers: WorkerGroup | None = None  # the ranks that only sample
    groups_drawn: int = 0
    last_draw_size: int = 0
    uses_loader: bool = False  # whether any of its prompts came from the loader, and not from the user's loop
    metrics: Metrics = field(default_factory=dict)
    trace: list[StageOutput] = field(default_factory=list)  # each stage's output, for `samples/`
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    started_at: float = field(default_factory=time.perf_counter)

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        """Add the time that the block takes to `seconds[name]`, without what is timed inside it."""
        start = time.perf_counter()
        timed_before = sum(self.seconds.values())
        yield
        timed_inside = sum(self.seconds.values()) - timed_before
        self.seconds[name] += time.perf_counter() - start - timed_inside

    def time_metrics(self) -> Metrics:
        """Return the seconds of each stage, and of the step so far."""
        metrics = {f"time/{name}_s": seconds for name, seconds in self.seconds.items()}
        metrics["time/step_s"] = time.perf_counter() - self.started_at
        return metrics


@dataclass
class Context:
    """What the stages of one phase can reach."""

    config: Config
    files: ModelFiles
    rewards: Rewards
    oracle_writer: OracleWriter
    loader: PromptLoader
    async_rollout: AsyncRollout
    objective: Objective
    # Stages are built before the workers start, so that a bad one fails before a model loads.
    current: StepState = field(init=False)

    @property
    def step(self) -> int:
        """The number of the step in progress, from 1."""
        return self.current.global_step

    @property
    def workers(self) -> WorkerGroup:
        return self.current.workers

    def draw(self, examples: Sequence[Example] | None = None) -> DataProto:
        """Start a group for each example, by default the loader's next ones. Each is one row, with no response yet."""
        step = self.current
        if examples is None:
            examples = self.loader.next_examples(step.global_step, is_first=not step.uses_loader)
            step.uses_loader = True
        elif not step.uses_loader:  # the loader's batches no longer go to the groups that they were sampled for
            self.async_rollout.responses.clear()
        draws = range(step.groups_drawn, step.groups_drawn + len(examples))
        step.groups_drawn += len(examples)
        step.last_draw_size = len(examples)
        prompts = [example.prompt for example in examples]
        return make_batch(
            {"global_step": step.global_step, "policy_version": step.global_step - 1},
            uid=[self.loader.group_uid(step.global_step, draw) for draw in draws],
            draw=draws,
            example=examples,
            prompt=prompts,
            ground_truth=[example.record.answer for example in examples],
            rank=step.workers.assign_ranks(prompts),
        )

    def with_log_probs(self, data: DataProto, entropy: bool = False) -> DataProto:
        """Add the actor's `old_log_probs`, and its `entropy` if asked, unless the batch has them."""
        wanted = "entropy" if entropy else "old_log_probs"
        if wanted in data.batch:
            return data
        scores = self.workers.log_probs(data, entropy)
        data = with_columns(data, old_log_probs=scores.log_probs, old_top_p_log_probs=scores.top_p_log_probs)
        if entropy:
            data = with_columns(data, entropy=scores.entropy)
        return data

    def with_reference(self, data: DataProto) -> DataProto:
        """Add `ref_log_probs`, unless the batch has them."""
        if "ref_log_probs" in data.batch:
            return data
        return with_columns(data, ref_log_probs=self.log_probs_of(REFERENCE, data))

    def log_probs_of(self, model: str, data: DataProto) -> Tensor:  # [B, R]
        """Return the log-probs of a frozen model, which the calling stage must list in its `models`."""
        return self.workers.frozen_log_probs(model, data)


def run_stages(stages: Sequence[Stage], data: DataProto, metrics: Metrics, round: int = 0) -> DataProto:
    """Hand the batch from stage to stage, and add what they report to `metrics`.

    `round` counts the draws of a step under dynamic sampling.
    """
    for stage in stages:
        if not len(data) and not stage.runs_on_empty_batch:
            continue
        step = stage.context.current
        with step.timed(stage.name):
            data, reported = stage(data)
        metrics.update(reported)
        step.trace.append(StageOutput(stage.name, data, stage.selects_rows, round))
    return data
