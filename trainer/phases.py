"""A run's steps in order: supervised ones, if it has any, and then the method's."""

from collections.abc import Sequence

from orarl.batch import Metrics
from orarl.trainer.schedule import easing, lr_scale
from orarl.trainer.stage import REFERENCE
from orarl.trainer.step import Step
from orarl.workers.group import WorkerGroup


class Phases:
    """Each phase is a `Step` with its own stages, objective, draws and learning-rate schedule."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps, self.method = steps, steps[-1]
        self.aimed_at: Step | None = None  # the phase whose objective the ranks have

    def use(self, workers: WorkerGroup) -> None:
        for step in self.steps:
            step.context.workers = workers

    def at(self, number: int) -> Step:
        return next(step for step in self.steps if number <= step.context.steps)

    def lr_scale(self, number: int) -> float:
        context = self.at(number).context
        actor, before = context.config.actor, context.source.draws.steps_before
        scale = lr_scale(actor, number - before, context.steps - before)
        return scale * easing(actor, number - before) if before else scale

    def ends_at(self, number: int) -> bool:
        return number == self.at(number).context.steps

    def train(self, number: int) -> Metrics:
        step = self.at(number)
        workers = step.context.workers
        if step is not self.aimed_at:
            workers.broadcast("actor.aim", step.context.objective)
            self.aimed_at = step
        if self.ends_at(number - 1):  # this phase starts as a new run from these weights would
            workers.broadcast("actor.optimizer.reset")
            if REFERENCE in step.models:
                workers.broadcast(f"{REFERENCE}.follow", 0.0)
        return step.train(number, self.lr_scale(number))
