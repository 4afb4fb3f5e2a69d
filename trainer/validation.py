"""Generate a response to every validation record, and score the responses."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tqdm import tqdm

from orarl.algorithm.prefix_groups import find_prefix_groups
from orarl.batch import Metrics
from orarl.errors import RunError
from orarl.models.files import ModelFiles
from orarl.models.text import unescaped
from orarl.runtime.grouping import group_rows
from orarl.tools.functions import schemas_of
from orarl.trainer.by_source import metric_suffixes
from orarl.trainer.dataset.examples import ExampleBuilder
from orarl.trainer.dataset.response_limits import check_room, limit_of
from orarl.trainer.predictions import Prediction, by_source, logged_metrics, summarise
from orarl.trainer.run.protocol import Protocol
from orarl.trainer.stages.reward import component_means, failure_counts, failure_report, last_place_score
from orarl.trainer.stages.rollout import as_response
from orarl.types import Episode, Example, Record, Turn
from orarl.workers.group import WorkerGroup
from orarl.workers.rewards.functions import BROKEN, Failure, Outcome, Response
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rewards.unfinished import withhold_unplayed
from orarl.workers.rollout.interface import Completion, Request

logger = logging.getLogger(__name__)
BATCHES_PER_CALL = 4  # a stop signal takes effect only between calls to the workers
VALIDATION_STEP = 0  # in the seeds. It is no training step, and every validation samples with the same seeds


class ValidationSet(NamedTuple):
    """The examples that are responded to and never trained on."""

    examples: Sequence[Example]
    limits: Mapping[str, int]  # the most tokens of a response, by task
    label: Callable[[Record], str | None] = lambda record: None  # writes a label as a response, if it can be one
    protocol: Protocol = Protocol()  # by which they are prompted and scored
    record_indices: Sequence[int] | None = None  # each one's index among all records, where these are only some

    def label_as_response(self, example: Example) -> Response | None:
        """Return the example's label in the form that a reward takes, or None if it cannot be a response."""
        if example.prompt.env_reset:
            return None
        label = self.label(example.record)
        return None if label is None else self.as_response(label, example)

    @staticmethod
    def as_response(label: str, example: Example) -> Response:
        """Return any written label as a response to this example."""
        text = unescaped(label)
        episode = Episode((Turn(text),)) if example.prompt.is_multi_turn else None
        return Response(text, [], example.record, episode)


def build_validation_set(protocol: Protocol, builder: ExampleBuilder, records: Sequence[Record]) -> ValidationSet:
    """Build and check the examples. The result's protocol also has what an export must know of them."""
    examples = builder.validation(records, protocol.media)
    protocol = replace(
        protocol,
        longest_label=max(builder.label_lengths(records), default=0),
        tool_schemas=[*schemas_of(protocol.tools.functions), *builder.prompts.described],
    )
    validation = ValidationSet(examples, protocol.response_limits(examples), builder.writer.label, protocol)
    check_room(examples, validation.limits, builder.files.context)

    with_run_reward = next((example for example in examples if not example.record.source_settings.reward), None)
    label = validation.label_as_response(with_run_reward) if with_run_reward else None
    if label:
        builder.rewards.of(label.record).check_verdict(label)
    return validation


class _Call(NamedTuple):
    """One call to the workers."""

    groups: list[list[int]]  # the indices of examples that share their responses
    responses_each: int
    greedy: bool


class ResponseGenerator:
    """Has the workers respond to a set of examples, a chunk at a time."""

    def __init__(self, data: ValidationSet, files: ModelFiles, workers: WorkerGroup) -> None:
        self.data = data
        self.files = files
        self.workers = workers
        self.settings = data.protocol.validation

    @property
    def chunk_size(self) -> int:
        """The prompts of one call to the workers. Rows enter a batch as others end, but media stay for the call."""
        has_media = any(example.prompt.media for example in self.data.examples)
        batches = 1 if has_media else BATCHES_PER_CALL
        return batches * self.settings.batch_size * self.workers.world_size

    def __call__(
        self,
        k: int,
        between_calls: Callable[[], None] = lambda: None,
        on_response: Callable[[Response], None] = lambda response: None,
        greedy: bool = True,
    ) -> list[list[Response]]:
        """Return for each example its `greedy` response, and then `k` sampled ones."""
        responses: list[list[Response]] = [[] for _ in self.data.examples]
        total = len(responses) * (k + 1 if greedy else k)
        with tqdm(desc="Generating", total=total, unit="response", leave=False, disable=None, delay=1) as bar:

            def on_each(response: Response) -> None:
                bar.update()
                on_response(response)

            for call in self._calls(k, greedy):
                between_calls()
                for index, response in self._generate(call, on_each):
                    responses[index].append(response)
        return responses

    def _calls(self, k: int, greedy: bool) -> Iterator[_Call]:
        """Yield the calls to the workers. Examples with equal prompts each get samples of their own."""
        size = self.chunk_size
        for chunk in self._chunks(size):
            if greedy:
                yield _Call(chunk, responses_each=1, greedy=True)
            if k:
                alone = [[index] for indices in chunk for index in indices]
                for start in range(0, len(alone), size):
                    yield _Call(alone[start : start + size], responses_each=k, greedy=False)

    def _chunks(self, size: int) -> Iterator[list[list[int]]]:
        """Yield the examples' indices, in groups that share one greedy response because their prompts are equal.

        A chunk has one token limit, and prompts that share a prefix are adjacent.
        """
        examples = self.data.examples
        for indices in group_rows(limit_of(example, self.data.limits) for example in examples).values():
            prompts = [examples[index].prompt for index in indices]
            positions_of = group_rows(prompts)
            groups = []
            for members, _ in find_prefix_groups(prompts):
                for prompt in members:
                    equal = [indices[position] for position in positions_of[prompt]]
                    # A tool or an environment may answer each episode differently.
                    is_episode = any(examples[index].prompt.is_multi_turn for index in equal)
                    groups += [[index] for index in equal] if is_episode else [equal]
            for start in range(0, len(groups), size):
                yield groups[start : start + size]

    def _generate(self, call: _Call, on_response: Callable[[Response], None]) -> list[tuple[int, Response]]:
        """Return the responses of one call in order, each with an example's index."""
        groups, count, greedy = call
        examples = self.data.examples
        leaders = [indices[0] for indices in groups]
        leader_ranks = self.workers.assign_ranks([examples[index].prompt for index in leaders])
        requests = []
        ranks = []
        for index, rank in zip(leaders, leader_ranks, strict=True):
            record_index = self.data.record_indices[index] if self.data.record_indices else index
            for sample in range(count):
                seed = (self.data.protocol.seed, VALIDATION_STEP, record_index, sample)
                requests.append(Request(examples[index].prompt, seed))
                ranks.append(rank)

        by_request: list[list[tuple[int, Response]]] = [[] for _ in requests]

        def on_completion(position: int, completion: Completion) -> None:
            for index in groups[position // count]:
                response = as_response(completion, examples[index].record, self.files)
                by_request[position].append((index, response))
                on_response(response)

        self.workers.generate(
            requests,
            ranks,
            limit_of(examples[leaders[0]], self.data.limits),
            greedy=greedy,
            max_rows=self.settings.batch_size * count,
            on_completion=on_completion,
        )
        return [pair for pairs in by_request for pair in pairs]


class Validator:
    """Generates the responses of a validation, and scores them."""

    def __init__(self, generator: ResponseGenerator, rewards: Rewards) -> None:
        self.generator = generator
        self.rewards = rewards
        self.data = generator.data

    def __call__(
        self, between_calls: Callable[[], None] = lambda: None, first: Sequence[dict[str, Any]] = ()
    ) -> tuple[list[Prediction], Metrics]:
        """Return a prediction for each record, and the metrics. `first` has those of the run's first validation.

        They have no `val/score` if any response is left without a score, since a mean of the rest would mislead.
        """
        settings = self.generator.settings
        k = 0 if settings.greedy_only else settings.k
        by_example = self.generator(k, between_calls, self.rewards.start_scoring)

        # The greedy responses come first, and then each example's samples.
        count = len(by_example)
        responses = [group[0] for group in by_example]
        example_indices = list(range(count))
        for index, group in enumerate(by_example):
            responses += group[1:]
            example_indices += [index] * k
        outcomes = self._score(responses, example_indices, first)
        outcomes = withhold_unplayed(outcomes, responses, self.data.examples, self.data.protocol.env)
        scores = self._resolve_failures(responses, outcomes, example_indices)
        verdicts = list(map(self._is_right, responses, outcomes))

        predictions = []
        first_with_prompt: dict[Hashable, int] = {}
        for index, (greedy, *samples) in enumerate(by_example):
            first_sample = count + index * k
            prompt = self.data.examples[index].prompt
            first_equal = index if prompt.env_reset else first_with_prompt.setdefault(prompt, index)
            prediction = Prediction(
                greedy.record,
                greedy.text,
                scores[index],
                verdicts[index],
                verdicts[first_sample : first_sample + k],
                [sample.text for sample in samples],
                greedy.truncated,
                greedy.episode,
                len(greedy.ids),
                sampled_components=scores[first_sample : first_sample + k],
                prompt_id=first_equal,
            )
            predictions.append(prediction)
        metrics = failure_counts(outcomes, "val")
        if None not in scores:
            metrics = component_means(outcomes[:count], "val") | metrics | _score_metrics(predictions)
        usage = {f"val/{name.replace('/', '_')}": count for name, count in self.rewards.take_usage().items()}
        return predictions, metrics | usage

    def _score(
        self, responses: Sequence[Response], example_indices: Sequence[int], first: Sequence[dict[str, Any]]
    ) -> list[Outcome]:
        """Ranks mean nothing across groups, so a reward that ranks gives the win rate against the first validation."""
        paired = [response._replace(group=row) for row, response in enumerate(responses)]
        rivals = []
        for response, index in zip(paired, example_indices, strict=True):
            if self.rewards.ranks(response.record):
                rival = responses[index] if len(first) != len(self.data.examples) else _stored(first[index], response)
                rivals.append(rival._replace(group=response.group))
        return self.rewards.score([*paired, *rivals])[: len(responses)]

    def _is_right(self, response: Response, outcome: Outcome) -> bool | None:
        if isinstance(outcome, Failure):
            return None
        return self.rewards.of(response.record).is_right(outcome)

    def _resolve_failures(
        self, responses: Sequence[Response], outcomes: Sequence[Outcome], example_indices: Sequence[int]
    ) -> list[dict[str, float] | None]:
        """Return each response's reward components, or None where its score is unknown.

        A response counts as wrong if it broke the reward, and the reward can score the record's label.
        """
        report = failure_report(responses, outcomes)
        if report and self.rewards.config.on_failure == "stop":
            raise RunError(report)
        label_outcomes = {}
        if report:
            logger.warning(report)
            pairs = zip(example_indices, outcomes, strict=True)
            label_outcomes = self._score_labels({index for index, outcome in pairs if isinstance(outcome, Failure)})
        wrong = {"overall": last_place_score([*outcomes, *label_outcomes.values()])}

        scores: list[dict[str, float] | None] = []
        for index, outcome in zip(example_indices, outcomes, strict=True):
            if not isinstance(outcome, Failure):
                scores.append(outcome)
            elif outcome.kind == BROKEN or (outcome.parsing and index in label_outcomes):
                scores.append(wrong)
            else:
                scores.append(None)
        return scores

    def _score_labels(self, indices: set[int]) -> dict[int, Outcome]:
        """Return the outcomes of these examples' labels, for those that the reward can score."""
        labels = {}
        for index in indices:
            label = self.data.label_as_response(self.data.examples[index])
            if label:
                labels[index] = label
        outcomes = zip(labels, self.rewards.score(list(labels.values())), strict=True)
        return {index: outcome for index, outcome in outcomes if not isinstance(outcome, Failure)}


def _stored(line: dict[str, Any], like: Response) -> Response:
    """Return the greedy response in a line of `samples/`, which is to the same record as `like`."""
    episode = Episode.from_json(line["episode"]) if "episode" in line else None
    return Response(line["response"], [], like.record, episode, line["truncated"])


def _score_metrics(predictions: Sequence[Prediction]) -> Metrics:
    overall = summarise(predictions) | logged_metrics(predictions)
    metrics = {f"val/{name}": value for name, value in overall.items()}
    of_source = by_source(predictions)
    for source, suffix in metric_suffixes(of_source).items():
        for name, value in summarise(of_source[source]).items():
            metrics[f"val/{name}/{suffix}"] = value
    return metrics
