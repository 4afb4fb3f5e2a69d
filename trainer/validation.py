"""Answer every validation record once, and score the answers."""

import hashlib
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from tqdm import tqdm

from orarl.algorithm.groups import group_rows
from orarl.batch import Metrics
from orarl.errors import RunError
from orarl.models.files import ModelFiles
from orarl.models.text import unescaped
from orarl.tasks import task_of
from orarl.tasks.mask_metrics import Overlap, mask_metrics
from orarl.tasks.parsing import mean
from orarl.trainer.settings import ValidationConfig
from orarl.trainer.stages.reward import component_means, failure_counts, failure_report, last_place
from orarl.trainer.stages.rollout import reply_texts
from orarl.types import Episode, Example, Record, Turn
from orarl.workers.group import WorkerGroup
from orarl.workers.rewards.functions import Answer, Components, Failure
from orarl.workers.rewards.pool import Outcome, RewardPool
from orarl.workers.rollout.interface import Request

logger = logging.getLogger(__name__)
MOST_SOURCES = 64


class ValidationSet(NamedTuple):
    """The examples that are answered and never trained on."""

    examples: Sequence[Example]
    limits: Mapping[str, int]  # a reply's tokens, by task
    label: Callable[[Record], str | None]  # a record's label as a reply, if it can be written as one

    def label_answer(self, example: Example) -> Answer | None:
        if (label := self.label(example.record)) is None:
            return None
        episode = Episode((Turn(unescaped(label)),)) if example.prompt.tools else None
        return Answer(unescaped(label), [], example.record, episode)


@dataclass(frozen=True)
class Prediction:
    """A validation record's answer, and how it was scored."""

    record: Record
    response: str
    components: Components | None  # of the greedy answer; None if the reward is to blame that there are none
    right: bool | None  # None where the reward gives no verdict
    sampled_right: Sequence[bool | None] = ()
    truncated: bool = False
    episode: Episode | None = None
    length: int = 0  # in tokens
    overlap: Overlap | None = None  # of a segmenter's mask with the true one

    @property
    def final(self) -> str:
        return self.record.final(self.response)

    def as_json(self) -> dict[str, Any]:
        record = self.record
        row: dict[str, Any] = {"row": record.where, "task": record.task, "source": record.source, "prompt": record.text}
        row |= {"answer": record.answer, "response": self.response, "reward": self.components}
        row |= {"truncated": self.truncated} | ({"mask": self.overlap._asdict()} if self.overlap else {})
        return row | ({"episode": asdict(self.episode)} if self.episode else {})


class Answerer:
    """Has the workers answer a set of records, a batch at a time."""

    def __init__(
        self, settings: ValidationConfig, seed: int, data: ValidationSet, files: ModelFiles, workers: WorkerGroup
    ) -> None:
        self.settings, self.seed, self.data, self.files, self.workers = settings, seed, data, files, workers

    def __call__(self, k: int, between_batches: Callable[[], None] = lambda: None) -> list[list[Answer]]:
        """For each record its greedy answer, and then `k` sampled ones."""
        examples, size = self.data.examples, self.settings.batch_size * self.workers.world_size
        answers: dict[int, list[Answer]] = {}
        with tqdm(desc="Validating", total=len(examples), unit="record", leave=False, disable=None) as bar:
            for alike in group_rows(self.data.limits[example.record.task] for example in examples).values():
                for indices in (alike[start : start + size] for start in range(0, len(alike), size)):
                    between_batches()
                    greedy, sampled = (
                        self._answer(indices, 1, greedy=True),
                        self._answer(indices, k, False) if k else [],
                    )
                    answers |= {index: [greedy[n], *sampled[n * k : (n + 1) * k]] for n, index in enumerate(indices)}
                    bar.update(len(indices))
        return [answers[index] for index in range(len(examples))]

    def _answer(self, indices: Sequence[int], count: int, greedy: bool) -> list[Answer]:
        examples = self.data.examples
        ranks = self.workers.assign([examples[index].prompt.length for index in indices])
        # Step 0 is no training step, so these seeds are no training sample's, and every validation uses the same.
        requests = [
            Request(examples[index].prompt, (self.seed, 0, index, sample))
            for index in indices
            for sample in range(count)
        ]
        owners = [rank for rank in ranks for _ in range(count)]
        done = self.workers.generate(
            requests, owners, self.data.limits[examples[indices[0]].record.task], greedy=greedy
        )
        records = [examples[index].record for index in indices for _ in range(count)]
        replies = zip(reply_texts(done, self.files), done, records, strict=True)
        return [Answer(text, reply.ids, record, reply.episode, reply.truncated) for text, reply, record in replies]


class Validator:
    """Scores those answers."""

    def __init__(self, answerer: Answerer, rewards: RewardPool) -> None:
        self.answerer, self.rewards, self.settings, self.data = answerer, rewards, answerer.settings, answerer.data

    def __call__(self, between_batches: Callable[[], None] = lambda: None) -> tuple[list[Prediction], Metrics]:
        """The metrics have no `val/score` if any answer is left without one: a mean of the rest would mislead."""
        k, count = 0 if self.settings.greedy_only else self.settings.k, len(self.data.examples)
        answered = self.answerer(k, between_batches)
        places = [(index, 0) for index in range(count)] + [(index, 1 + n) for index in range(count) for n in range(k)]
        answers = [answered[index][number] for index, number in places]
        outcomes = self.rewards.score(answers)
        scores = self._settle(answers, outcomes, [index for index, _ in places])
        right = [None if isinstance(outcome, Failure) else self.rewards.is_right(outcome) for outcome in outcomes]
        sampled = [right[count + index * k : count + (index + 1) * k] for index in range(count)]
        predictions = [
            Prediction(
                a.record, a.text, scores[index], right[index], sampled[index], a.truncated, a.episode, len(a.ids)
            )
            for index, a in enumerate(answers[:count])
        ]
        metrics = failure_counts(outcomes, "val")
        if None in scores:
            return predictions, metrics
        metrics = component_means(outcomes[:count], "val") | metrics
        metrics |= {f"val/{name}": value for name, value in summarise(predictions).items()}
        parts = by_source(predictions)
        for source, suffix in metric_suffixes(parts).items():
            metrics |= {f"val/{name}/{suffix}": value for name, value in summarise(parts[source]).items()}
        return predictions, metrics

    def _settle(self, answers: Sequence[Answer], outcomes: Sequence[Outcome], indices: Sequence[int]) -> list[Any]:
        """Each answer's components. A reply is wrong if the reward trips over it, and can score the label."""
        if (report := failure_report(answers, outcomes)) is None:
            return list(outcomes)
        if self.rewards.config.on_failure == "stop":
            raise RunError(report)
        logger.warning(report)
        tripped = {index for index, outcome in zip(indices, outcomes, strict=True) if isinstance(outcome, Failure)}
        labels = {index: label for index in tripped if (label := self.data.label_answer(self.data.examples[index]))}
        controls = zip(labels, self.rewards.score(list(labels.values())), strict=True)
        sound = {index: control for index, control in controls if not isinstance(control, Failure)}
        wrong = {"overall": last_place([*outcomes, *sound.values()])}
        return [
            (wrong if outcome.parsing and index in sound else None) if isinstance(outcome, Failure) else outcome
            for index, outcome in zip(indices, outcomes, strict=True)
        ]


def split_by(predictions: Sequence[Prediction], attribute: str) -> dict[str, list[Prediction]]:
    groups = group_rows(getattr(prediction.record, attribute) for prediction in predictions)
    return {str(key): [predictions[index] for index in indices] for key, indices in groups.items()}


def by_source(predictions: Sequence[Prediction]) -> dict[str, list[Prediction]]:
    """Of too many sources, as when each record names its URL, only the largest that have several records."""
    parts = split_by(predictions, "source")
    if len(parts) <= MOST_SOURCES:
        return parts
    largest = sorted(parts, key=lambda source: -len(parts[source]))[:MOST_SOURCES]
    return {source: parts[source] for source in largest if len(parts[source]) > 1}


def metric_suffixes(sources: Iterable[str]) -> dict[str, str]:
    """Names that every tracker takes. Where several sources would share one, each also gets a hash of its own."""
    plain = {source: re.sub(r"[\W_]+", "_", source.upper()).strip("_")[:100] or "UNKNOWN" for source in sources}
    uses = Counter(plain.values())
    return {
        source: name if uses[name] == 1 else f"{name}_{hashlib.sha256(ascii(source).encode()).hexdigest()[:6]}"
        for source, name in plain.items()
    }


def summarise(predictions: Sequence[Prediction]) -> Metrics:
    metrics = {
        "rows": len(predictions),
        "score": mean(p.components["overall"] for p in predictions if p.components),
        "parsed": mean(task_of(p.record).parse(p.final) is not None for p in predictions),
        "truncated_share": mean(p.truncated for p in predictions),
        "length_mean": mean(p.length for p in predictions),
    }
    if any(verdict is not None for p in predictions for verdict in (p.right, *p.sampled_right)):
        metrics["greedy_pass@1"] = mean(bool(p.right) for p in predictions)
        if k := len(predictions[0].sampled_right):
            metrics[f"pass@{k}"] = mean(any(p.sampled_right) for p in predictions)
            metrics[f"mean@{k}"] = mean(mean(map(bool, p.sampled_right)) for p in predictions)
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
