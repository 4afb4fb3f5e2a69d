"""Answer every validation record once, and score the answers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from tqdm import tqdm

from orarl.algorithm.groups import group_rows
from orarl.batch import Metrics
from orarl.errors import RunError
from orarl.models.files import ModelFiles
from orarl.models.text import unescaped
from orarl.trainer.by_source import metric_suffixes
from orarl.trainer.predictions import Prediction, by_source, logged_metrics, summarise
from orarl.trainer.reply_limits import limit_of
from orarl.trainer.settings import ValidationConfig
from orarl.trainer.stages.reward import component_means, failure_counts, failure_report, last_place
from orarl.trainer.stages.rollout import reply_texts
from orarl.types import Episode, Example, Record, Turn
from orarl.workers.group import WorkerGroup
from orarl.workers.rewards.functions import BROKEN, Answer, Failure
from orarl.workers.rewards.pool import Outcome
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rollout.interface import Request

logger = logging.getLogger(__name__)


class ValidationSet(NamedTuple):
    """The examples that are answered and never trained on."""

    examples: Sequence[Example]
    limits: Mapping[str, int]  # a reply's tokens, by task
    label: Callable[[Record], str | None] = lambda record: None  # its label as a reply, if it can be written as one

    def label_answer(self, example: Example) -> Answer | None:
        if example.prompt.scene or (label := self.label(example.record)) is None:
            return None
        episode = Episode((Turn(unescaped(label)),)) if example.prompt.acts else None
        return Answer(unescaped(label), [], example.record, episode)


class Answerer:
    """Has the workers answer a set of records, a batch at a time."""

    def __init__(
        self, settings: ValidationConfig, seed: int, data: ValidationSet, files: ModelFiles, workers: WorkerGroup
    ) -> None:
        self.settings, self.seed, self.data, self.files, self.workers = settings, seed, data, files, workers

    def __call__(
        self, k: int, between_batches: Callable[[], None] = lambda: None, bar: bool = True
    ) -> list[list[Answer]]:
        """For each record its greedy answer, and then `k` sampled ones."""
        examples, size = self.data.examples, self.settings.batch_size * self.workers.world_size
        answers: dict[int, list[Answer]] = {}
        with tqdm(
            desc="Validating", total=len(examples), unit="record", leave=False, disable=None if bar else True
        ) as progress:
            for alike in group_rows(limit_of(example, self.data.limits) for example in examples).values():
                for indices in (alike[start : start + size] for start in range(0, len(alike), size)):
                    between_batches()
                    greedy, sampled = (
                        self._answer(indices, 1, greedy=True),
                        self._answer(indices, k, False) if k else [],
                    )
                    answers |= {index: [greedy[n], *sampled[n * k : (n + 1) * k]] for n, index in enumerate(indices)}
                    progress.update(len(indices))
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
        done = self.workers.generate(requests, owners, limit_of(examples[indices[0]], self.data.limits), greedy=greedy)
        records = [examples[index].record for index in indices for _ in range(count)]
        replies = zip(reply_texts(done, self.files), done, records, strict=True)
        return [Answer(text, reply.ids, record, reply.episode, reply.truncated) for text, reply, record in replies]


class Validator:
    """Scores those answers."""

    def __init__(self, answerer: Answerer, rewards: Rewards) -> None:
        self.answerer, self.rewards, self.settings, self.data = answerer, rewards, answerer.settings, answerer.data

    def __call__(self, between_batches: Callable[[], None] = lambda: None) -> tuple[list[Prediction], Metrics]:
        """The metrics have no `val/score` if any answer is left without one: a mean of the rest would mislead."""
        k, count = 0 if self.settings.greedy_only else self.settings.k, len(self.data.examples)
        answered = self.answerer(k, between_batches)
        places = [(index, 0) for index in range(count)] + [(index, 1 + n) for index in range(count) for n in range(k)]
        answers = [answered[index][number] for index, number in places]
        outcomes = self.rewards.score(answers)
        scores = self._settle(answers, outcomes, [index for index, _ in places])
        right = [
            None if isinstance(outcome, Failure) else self.rewards.of(answer.record).is_right(outcome)
            for answer, outcome in zip(answers, outcomes, strict=True)
        ]
        predictions = []
        for index, (greedy, *sampled) in enumerate(answered):
            verdicts, texts = right[count + index * k : count + (index + 1) * k], [answer.text for answer in sampled]
            told = greedy.truncated, greedy.episode, len(greedy.ids)
            predictions.append(
                Prediction(greedy.record, greedy.text, scores[index], right[index], verdicts, texts, *told)
            )
        metrics = failure_counts(outcomes, "val")
        if None in scores:
            return predictions, metrics
        metrics = component_means(outcomes[:count], "val") | metrics
        metrics |= {f"val/{name}": value for name, value in summarise(predictions).items()}
        metrics |= {f"val/{name}": value for name, value in logged_metrics(predictions).items()}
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
            (wrong if outcome.kind == BROKEN or (outcome.parsing and index in sound) else None)
            if isinstance(outcome, Failure)
            else outcome
            for index, outcome in zip(indices, outcomes, strict=True)
        ]
