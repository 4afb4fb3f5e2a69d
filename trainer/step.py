"""One training step. Which stages it has is up to the config; no method is named here."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from orarl.algorithm.settings import AlgorithmConfig
from orarl.batch import Metrics
from orarl.trainer.stage import Context, run_stages
from orarl.trainer.stages import build_stages

if TYPE_CHECKING:
    from verl import DataProto


class Step:
    """Draws prompts, and hands the batch through the method's stages to the update."""

    def __init__(self, context: Context, method: AlgorithmConfig) -> None:
        self.context = context
        self.collectors, self.learners = build_stages(context, method)
        self.stages = [*self.collectors, *self.learners]
        self.models = {name for stage in self.stages for own in (stage, *stage.inner) for name in own.models}

    def __call__(self, number: int, lr_scale: float = 1.0) -> Metrics:
        metrics = self.train(number, lr_scale)
        return metrics | self.settle(metrics)

    def train(self, number: int, lr_scale: float) -> Metrics:
        start = time.perf_counter()
        self.context.begin(number, lr_scale)
        batch, collected = self.collect()
        collected |= self.context.source.draws.end_step(number)
        with self.context.timed("look_ahead"):
            self.context.source.look_ahead(number, self.context.workers, last=number == self.context.steps)
        metrics = collected | self.learn(batch)
        with self.context.timed("look_ahead"):
            self.context.source.overlap.finish()
        metrics |= self.context.workers.end_step(start)
        times = {f"time/{name}_s": seconds for name, seconds in self.context.seconds.items()}
        return metrics | times | {"time/step_s": time.perf_counter() - start}

    def settle(self, metrics: Metrics) -> Metrics:
        """Let the stages hear of an update. It is apart from `train`, so that a failure here costs no training."""
        added: Metrics = {}
        for stage in self.stages if metrics["actor/updates"] else ():
            added |= stage.after_update(metrics | added)
        return added

    def collect(self) -> tuple[DataProto, Metrics]:
        """Draw prompts, then: rollout -> oracle rows -> reward -> filter."""
        return run_stages(self.collectors, self.context.draw())

    def learn(self, batch: DataProto) -> Metrics:
        """Advantage -> selection -> correction -> MaxEnt -> update. With no rows left, nothing moves."""
        _, metrics = run_stages(self.learners, batch)
        return {"actor/updates": 0, "actor/loss": 0.0, "actor/grad_norm": 0.0} | metrics
