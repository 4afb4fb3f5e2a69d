"""Scored answers to validation records, and the figures that sum them up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orarl.algorithm.groups import group_rows
from orarl.algorithm.intervals import Interval
from orarl.batch import Metrics
from orarl.tasks import task_of
from orarl.tasks.parsing import mean
from orarl.tasks.video.mask_metrics import Overlap, mask_metrics
from orarl.trainer.by_source import logged_sources
from orarl.types import Episode, Record
from orarl.workers.rewards.functions import Components


@dataclass(frozen=True)
class Prediction:
    """A validation record's answer, and how it was scored."""

    record: Record
    response: str
    components: Components | None  # of the greedy answer; None if the reward is to blame that there are none
    right: bool | None  # None where the reward gives no verdict
    sampled_right: Sequence[bool | None] = ()
    sampled: Sequence[str] = ()  # the replies that those verdicts are on
    truncated: bool = False
    episode: Episode | None = None
    length: int = 0  # in tokens
    overlap: Overlap | None = None  # of a segmenter's mask with the true one

    @property
    def final(self) -> str:
        return self.record.final(self.response)

    @property
    def majority_right(self) -> bool:
        """The verdict on the answer that most samples give; of equals, on the first. Unread ones have no vote."""
        votes = [task_of(self.record).parse(self.record.final(reply)) for reply in self.sampled]
        winners = Counter(vote for vote in votes if vote is not None).most_common(1)
        return any(self.sampled_right[votes.index(winner)] for winner, _ in winners)

    def as_json(self) -> dict[str, Any]:
        record = self.record
        row: dict[str, Any] = {"row": record.where, "task": record.task, "source": record.source, "prompt": record.text}
        row |= {"answer": record.answer, "response": self.response, "reward": self.components}
        row |= {"right": self.right, "truncated": self.truncated}
        row |= {"mask": self.overlap._asdict()} if self.overlap else {}
        return row | ({"episode": self.episode.as_json()} if self.episode else {})


def split_by(predictions: Sequence[Prediction], attribute: str) -> dict[str, list[Prediction]]:
    groups = group_rows(getattr(prediction.record, attribute) for prediction in predictions)
    return {str(key): [predictions[index] for index in indices] for key, indices in groups.items()}


def by_source(predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    parts = split_by(predictions, "source")
    return {source: parts[source] for source in logged_sources(prediction.record for prediction in predictions)}


def summarise(predictions: Sequence[Prediction]) -> Metrics:
    scores = [p.components["overall"] for p in predictions if p.components]
    metrics = {
        "rows": len(predictions),
        "score": mean(scores),
        **({"score_margin": Interval.of(scores).margin} if len(scores) > 1 else {}),
        "parsed": mean(task_of(p.record).parse(p.final) is not None for p in predictions),
        "truncated_share": mean(p.truncated for p in predictions),
        "length_mean": mean(p.length for p in predictions),
    }
    if any(verdict is not None for p in predictions for verdict in (p.right, *p.sampled_right)):
        metrics["greedy_pass@1"] = mean(bool(p.right) for p in predictions)
        if k := len(predictions[0].sampled_right):
            metrics[f"pass@{k}"] = mean(any(p.sampled_right) for p in predictions)
            metrics[f"mean@{k}"] = mean(mean(map(bool, p.sampled_right)) for p in predictions)
            metrics[f"majority@{k}"] = mean(p.majority_right for p in predictions)
    return metrics


def benchmark_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """The lenient metrics of the records' task, if they have one task and their labels are in its form."""
    tasks = {prediction.record.task for prediction in predictions}
    try:
        responses, records = [p.final for p in predictions], [p.record for p in predictions]
        masks = mask_metrics([p.overlap for p in predictions if p.overlap])
        return task_of(records[0]).benchmark(responses, records) | masks if len(tasks) == 1 else {}
    except ValueError:  # only where the user's own reward reads the labels; the task's labels are checked at the start
        return {}


def logged_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """Those of them that a task wants to have at every validation."""
    names = task_of(predictions[0].record).logged
    return {name: value for name, value in (benchmark_metrics(predictions) if names else {}).items() if name in names}
