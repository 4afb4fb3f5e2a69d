"""Answer every validation row once, and score the answers."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tqdm import tqdm

from orarl.algorithm.groups import group_rows
from orarl.batch import Metrics
from orarl.config.schema import Config
from orarl.data.model_files import ModelFiles
from orarl.data.types import Episode, Example, Record
from orarl.tasks import get_task
from orarl.tasks.mask_metrics import Overlap, mask_metrics
from orarl.tasks.parsing import mean
from orarl.trainer.stages.reward import component_means, settle_failures
from orarl.trainer.stages.rollout import reply_texts
from orarl.workers.group import WorkerGroup
from orarl.workers.rewards.functions import Answer, Components, Failure
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.rollout.interface import Request


@dataclass(frozen=True)
class Prediction:
    record: Record
    response: str
    components: Components  # of the greedy answer; one that cannot be scored counts as 0
    sampled_right: list[bool]
    episode: Episode | None = None
    overlap: Overlap | None = None  # of a segmenter's mask with the true one

    def as_json(self) -> dict[str, Any]:
        record = self.record
        row: dict[str, Any] = {"row": record.where, "task": record.task, "source": record.source, "prompt": record.text}
        row |= {"answer": record.answer, "response": self.response, "reward": self.components}
        row |= {"mask": self.overlap._asdict()} if self.overlap else {}
        return row | ({"episode": asdict(self.episode)} if self.episode else {})


def is_right(components: Components) -> bool:
    """A verifier's verdict where the reward has one, else a full reward."""
    return components.get("accuracy", components.get("acc", components["overall"])) >= 1 - 1e-6


def validation_tokens(config: Config) -> int:
    return config.validation.max_new_tokens or config.max_new_tokens


class Validator:
    def __init__(
        self, config: Config, examples: Sequence[Example], files: ModelFiles, rewards: RewardPool, workers: WorkerGroup
    ) -> None:
        self.config, self.examples, self.files, self.rewards, self.workers = config, examples, files, rewards, workers

    def __call__(self, between_batches: Callable[[], None] = lambda: None) -> tuple[list[Prediction], Metrics]:
        settings = self.config.validation
        k, size = 0 if settings.greedy_only else settings.k, settings.batch_size * self.workers.world_size
        greedy, sampled = [], []
        with tqdm(desc="Validating", total=len(self.examples), unit="row", leave=False, disable=None) as bar:
            for start in range(0, len(self.examples), size):
                between_batches()
                rows = range(start, min(start + size, len(self.examples)))
                greedy += self._answer(rows, 1, greedy=True)
                sampled += self._answer(rows, k, greedy=False) if k else []
                bar.update(len(rows))

        outcomes = self.rewards.score(greedy + sampled)
        failures = settle_failures(greedy + sampled, outcomes, self.config.reward.on_failure, "val")
        scores = [{"overall": 0.0} if isinstance(outcome, Failure) else outcome for outcome in outcomes]
        right = [is_right(components) for components in scores[len(greedy) :]]
        predictions = [
            Prediction(answer.record, answer.text, scores[row], right[row * k : (row + 1) * k], answer.episode)
            for row, answer in enumerate(greedy)
        ]
        metrics = component_means(outcomes[: len(greedy)], "val") | failures
        metrics |= {f"val/{name}": value for name, value in summarise(predictions).items()}
        for source, part in split_by(predictions, "source").items():
            suffix = re.sub(r"[^A-Z0-9]+", "_", source.upper()).strip("_") or "UNKNOWN"
            metrics |= {f"val/{name}/{suffix}": value for name, value in summarise(part).items()}
        return predictions, metrics

    def _answer(self, rows: range, count: int, greedy: bool) -> list[Answer]:
        ranks = self.workers.assign([self.examples[row].prompt.length for row in rows])
        # Step 0 is no training step, so these seeds are no training sample's, and every validation uses the same.
        requests = [
            Request(row, self.examples[row].prompt, (self.config.trainer.seed, 0, row, sample))
            for row in rows
            for sample in range(count)
        ]
        owners = [rank for rank in ranks for _ in range(count)]
        done = self.workers.generate(requests, owners, validation_tokens(self.config), greedy=greedy)
        records = [self.examples[row].record for row in rows for _ in range(count)]
        replies = zip(reply_texts(done, self.files), done, records, strict=True)
        return [Answer(text, reply.ids, record, reply.episode) for text, reply, record in replies]


def split_by(predictions: Sequence[Prediction], attribute: str) -> dict[str, list[Prediction]]:
    groups = group_rows(getattr(prediction.record, attribute) for prediction in predictions)
    return {str(key): [predictions[row] for row in rows] for key, rows in groups.items()}


def summarise(predictions: Sequence[Prediction]) -> Metrics:
    metrics = {
        "rows": len(predictions),
        "score": mean(p.components["overall"] for p in predictions),
        "parsed": mean(get_task(p.record.task).parse(p.response) is not None for p in predictions),
        "greedy_pass@1": mean(is_right(p.components) for p in predictions),
    }
    if k := len(predictions[0].sampled_right):
        metrics[f"pass@{k}"] = mean(any(p.sampled_right) for p in predictions)
        metrics[f"mean@{k}"] = mean(mean(p.sampled_right) for p in predictions)
    return metrics


def benchmark_metrics(predictions: Sequence[Prediction]) -> Metrics:
    """The lenient metrics of the rows' task, if they have one task and their labels are in its form."""
    tasks = {prediction.record.task for prediction in predictions}
    try:
        responses, records = [p.response for p in predictions], [p.record for p in predictions]
        masks = mask_metrics([p.overlap for p in predictions if p.overlap])
        return get_task(tasks.pop()).benchmark(responses, records) | masks if len(tasks) == 1 else {}
    except ValueError:  # only where the user's own reward reads the labels; the task's labels are checked at the start
        return {}
