"""The scored responses to validation records, and the metrics that sum them up."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from orarl.algorithm.groups import group_rows
from orarl.algorithm.intervals import Interval
from orarl.batch import Metrics
from orarl.tasks import task_of
from orarl.tasks.metrics import mean
from orarl.tasks.video.mask_metrics import MaskOverlap, mask_metrics
from orarl.trainer.by_source import logged_sources
from orarl.types import Episode, Record
from orarl.workers.rewards.functions import Components


@dataclass(frozen=True)
class Prediction:
    """The greedy response to a validation record, any sampled ones, and how they were scored."""

    record: Record
    response: str
    components: Components | None  # the greedy response's reward, or None if the reward function failed
    right: bool | None  # None where the reward gives no verdict
    sampled_right: Sequence[bool | None] = ()  # the verdict on each of `sampled`
    sampled: Sequence[str] = ()
    truncated: bool = False
    episode: Episode | None = None
    length: int = 0  # in tokens
    overlap: MaskOverlap | None = None  # of a segmenter's mask with the true one

    @property
    def final(self) -> str:
        """Return the part of the greedy response that its task reads."""
        return self.record.final(self.response)

    @property
    def majority_right(self) -> bool:
        """Tell whether the most common parsed sample is right. The first wins a tie, and unparsed ones have no vote."""
        task = task_of(self.record)
        votes = [task.parse(self.record.final(response)) for response in self.sampled]
        counts = Counter(vote for vote in votes if vote is not None)
        if not counts:
            return False
        winner, _ = counts.most_common(1)[0]
        return bool(self.sampled_right[votes.index(winner)])

    def as_json(self) -> dict[str, Any]:
        """Return the line that `samples/` and `predictions.jsonl` hold."""
        line: dict[str, Any] = {
            "row": self.record.where,
            "task": self.record.task,
            "source": self.record.source,
            "prompt": self.record.text,
            "answer": self.record.answer,
            "response": self.response,
            "reward": self.components,
            "right": self.right,
            "truncated": self.truncated,
        }
        if self.overlap:
            line["mask"] = self.overlap._asdict()
        if self.episode:
            line["episode"] = self.episode.as_json()
        return line


def split_by(predictions: Sequence[Prediction], attribute: str) -> dict[str, list[Prediction]]:
    """Group the predictions by an attribute of their records."""
    groups = group_rows(getattr(prediction.record, attribute) for prediction in predictions)
    return {str(key): [predictions[index] for index in indices] for key, indices in groups.items()}


def by_source(predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    """Group the predictions by source, for the sources that get separate metrics."""
    groups = split_by(predictions, "source")
    sources = logged_sources(prediction.record for prediction in predictions)
    return {source: groups[source] for source in sources}


def summarise(predictions: Sequence[Prediction]) -> Metrics:
    """Return the metrics that any task has: the mean score and its interval, the lengths and the pass rates."""
    scores = [prediction.components["overall"] for prediction in predictions if prediction.components]
    metrics: Metrics = {"rows": len(predictions), "score": mean(scores)}
    if len(scores) > 1:
        metrics["score_margin"] = Interval.of(scores).margin
    metrics["parsed"] = mean(_is_parsed(prediction) for prediction in predictions)
    metrics["truncated_share"] = mean(prediction.truncated for prediction in predictions)
    metrics["length_mean"] = mean(prediction.length for prediction in predictions)
    if any(_has_verdict(prediction) for prediction in predictions):
        metrics |= _pass_rates(predictions)
    return metrics


def _is_parsed(prediction: Prediction) -> bool:
    return task_of(prediction.record).parse(prediction.final) is not None


def _has_verdict(prediction: Prediction) -> bool:
    return prediction.right is not None or any(verdict is not None for verdict in prediction.sampled_right)


def _pass_rates(predictions: Sequence[Prediction]) -> Metrics:
    metrics = {"greedy_pass@1": mean(bool(prediction.right) for prediction in predictions)}
    k = len(predictions[0].sampled_right)
    if k:
        metrics[f"pass@{k}"] = mean(any(prediction.sampled_right) for prediction in predictions)
        metrics[f"mean@{k}"] = mean(mean(map(bool, prediction.sampled_right)) for prediction in predictions)
        metrics[f"majority@{k}"] = mean(prediction.majority_right for prediction in predictions)
    return metrics


def benchmark_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """Return the task's benchmark metrics. There are none unless all records have one task, and labels in its form."""
    records = [prediction.record for prediction in predictions]
    if len({record.task for record in records}) != 1:
        return {}
    overlaps = [prediction.overlap for prediction in predictions if prediction.overlap]
    try:
        responses = [prediction.final for prediction in predictions]
        return task_of(records[0]).benchmark(responses, records) | mask_metrics(overlaps)
    except ValueError:
        # Only a user's reward reads these labels. Those that the task reads are checked at the start.
        return {}


def logged_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """Return those benchmark metrics that the task asks to have logged at every validation."""
    names = task_of(predictions[0].record).logged
    if not names:
        return {}
    return {name: value for name, value in benchmark_metrics(predictions).items() if name in names}
