"""The scored responses to validation records, and the metrics that sum them up."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from orarl.algorithm.intervals import score_over_records
from orarl.batch import Metrics
from orarl.runtime.grouping import group_rows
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
    sampled_components: Sequence[Components | None] = ()  # the reward of each of `sampled`
    prompt_id: int | None = None  # the index of the first record with an equal prompt

    @property
    def final(self) -> str:
        """Return the part of the greedy response that its task reads."""
        return self.record.final(self.response)

    @property
    def pass_rate(self) -> float | None:
        """Return the share of the samples that are right, or None if none has a verdict."""
        if all(verdict is None for verdict in self.sampled_right):
            return None
        return mean(map(bool, self.sampled_right))

    @property
    def sampled_answers(self) -> list[Hashable | None]:
        """Return the answer that each sample gives, as its task reads it."""
        task = task_of(self.record)
        return [task.parse(self.record.final(response)) for response in self.sampled]

    @property
    def majority_right(self) -> bool:
        """Tell whether the most common parsed sample is right. The first wins a tie, and unparsed ones have no vote."""
        votes = self.sampled_answers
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
            "prompt_id": self.prompt_id,
        }
        if self.sampled:
            samples = zip(self.sampled, self.sampled_components, self.sampled_right, strict=True)
            line["samples"] = [{"response": text, "reward": reward, "right": right} for text, reward, right in samples]
            line["pass_rate"] = self.pass_rate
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
    prompt_ids = [prediction.prompt_id for prediction in predictions if prediction.components]
    if len(set(prompt_ids)) > 1:
        metrics["score_margin"] = score_over_records(scores, prompt_ids).margin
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
