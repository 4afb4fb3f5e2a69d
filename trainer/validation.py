"""Answer every validation record once, and score the answers."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm import tqdm

from orarl.algorithm.groups import group_rows
from orarl.algorithm.prefix_groups import families
from orarl.batch import Metrics
from orarl.config.trainer import ValidationConfig
from orarl.errors import RunError
from orarl.models.files import ModelFiles
from orarl.models.text import unescaped
from orarl.tools.functions import schemas_of
from orarl.trainer.by_source import metric_suffixes
from orarl.trainer.dataset.examples import ExampleBuilder
from orarl.trainer.dataset.response_limits import check_room, limit_of
from orarl.trainer.predictions import Prediction, by_source, logged_metrics, summarise
from orarl.trainer.run.protocol import Protocol
from orarl.trainer.stages.reward import component_means, failure_counts, failure_report, last_place
from orarl.trainer.stages.rollout import as_response
from orarl.types import Episode, Example, Record, Turn
from orarl.workers.group import WorkerGroup
from orarl.workers.rewards.functions import BROKEN, Failure, Response
from orarl.workers.rewards.pool import Outcome
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rollout.interface import Completion, Request

logger = logging.getLogger(__name__)
BATCHES_PER_CALL = 4  # a stop is heard only between calls


class ValidationSet(NamedTuple):
    """The examples that are answered and never trained on."""

    examples: Sequence[Example]
    limits: Mapping[str, int]  # a reply's tokens, by task
    label: Callable[[Record], str | None] = lambda record: None  # its label as a reply, if it can be written as one
    protocol: Protocol = Protocol()  # by which they are prompted and scored
    numbers: Sequence[int] | None = None  # each one's place among all records, where these are only some

    def label_answer(self, example: Example) -> Response | None:
        if example.prompt.env_reset or (label := self.label(example.record)) is None:
            return None
        episode = Episode((Turn(unescaped(label)),)) if example.prompt.is_multi_turn else None
        return Response(unescaped(label), [], example.record, episode)


def validation_set(protocol: Protocol, builder: ExampleBuilder, records: Sequence[Record]) -> ValidationSet:
    """Build and check the examples. The result's protocol also has what an export must know of them."""
    examples = builder.validation(records, protocol.media)
    protocol = replace(
        protocol,
        longest_label=max(builder.label_lengths(records), default=0),
        tool_schemas=[*schemas_of(protocol.tools.functions), *builder.prompts.described],
    )
    validation = ValidationSet(examples, protocol.reply_limits(examples), builder.writer.label, protocol)
    check_room(examples, validation.limits, builder.files.context)
    usual = next((example for example in examples if not example.record.source_settings.reward), None)
    if usual and (answer := validation.label_answer(usual)):
        builder.rewards.of(answer.record).check_verdict(answer)
    return validation


class Answerer:
    """Has the workers answer a set of records, a batch at a time."""

    def __init__(
        self, settings: ValidationConfig, seed: int, data: ValidationSet, files: ModelFiles, workers: WorkerGroup
    ) -> None:
        self.settings, self.seed, self.data, self.files, self.workers = settings, seed, data, files, workers

    @property
    def chunk(self) -> int:
        """The records of one call to the workers. Rows enter a batch as others end, but media stay for the call."""
        media = any(example.prompt.media for example in self.data.examples)
        return self.settings.batch_size * self.workers.world_size * (1 if media else BATCHES_PER_CALL)

    def __call__(
        self,
        k: int,
        between_calls: Callable[[], None] = lambda: None,
        heard: Callable[[Response], None] = lambda answer: None,
        greedy: bool = True,
    ) -> list[list[Response]]:
        """Return each record's `greedy` answer, and then `k` sampled ones. Each is `heard` as it ends."""
        examples, size = self.data.examples, self.chunk
        answers: list[list[Response]] = [[] for _ in examples]
        rounds = [(1, True)] if greedy else []
        if k:
            rounds.append((k, False))
        total = len(examples) * sum(count for count, _ in rounds)
        bar = tqdm(desc="Answering", total=total, unit="answer", leave=False, disable=None, delay=1)

        def hear(answer: Response) -> None:
            bar.update()
            heard(answer)

        with bar:
            for alike in group_rows(limit_of(example, self.data.limits) for example in examples).values():
                by_prompt = group_rows(examples[index].prompt for index in alike)
                order = [
                    alike[n]
                    for members, _ in families(examples[i].prompt for i in alike)
                    for p in members
                    for n in by_prompt[p]
                ]
                for indices in (order[start : start + size] for start in range(0, len(order), size)):
                    for count, is_greedy in rounds:
                        between_calls()
                        places = [(index, sample) for index in indices for sample in range(count)]
                        new = self._answer(indices, count, is_greedy, hear)
                        for (index, _), answer in zip(places, new, strict=True):
                            answers[index].append(answer)
        return answers

    def _answer(
        self, indices: Sequence[int], count: int, greedy: bool, hear: Callable[[Response], None]
    ) -> list[Response]:
        examples, answers = [self.data.examples[index] for index in indices], {}
        ranks = [rank for rank in self.workers.spread([example.prompt for example in examples]) for _ in range(count)]
        # Step 0 is no training step, so these seeds are no training sample's, and every validation uses the same.
        numbers = self.data.numbers or range(len(self.data.examples))
        requests = [
            Request(example.prompt, (self.seed, 0, numbers[index], sample))
            for index, example in zip(indices, examples, strict=True)
            for sample in range(count)
        ]

        def heard(place: int, reply: Completion) -> None:
            answers[place] = as_response(reply, examples[place // count].record, self.files)
            hear(answers[place])

        limit, rows = limit_of(examples[0], self.data.limits), self.settings.batch_size * count
        self.workers.generate(requests, ranks, limit, greedy=greedy, most_rows=rows, heard=heard)
        return [answers[place] for place in range(len(requests))]


class Validator:
    """Scores those answers."""

    def __init__(self, answerer: Answerer, rewards: Rewards) -> None:
        self.answerer, self.rewards, self.settings, self.data = answerer, rewards, answerer.settings, answerer.data

    def __call__(self, between_batches: Callable[[], None] = lambda: None) -> tuple[list[Prediction], Metrics]:
        """The metrics have no `val/score` if any answer is left without one: a mean of the rest would mislead."""
        k, count = 0 if self.settings.greedy_only else self.settings.k, len(self.data.examples)
        answered = self.answerer(k, between_batches, self.rewards.begin)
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

    def _settle(self, answers: Sequence[Response], outcomes: Sequence[Outcome], indices: Sequence[int]) -> list[Any]:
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
