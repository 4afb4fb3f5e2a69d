"""Find what a model could score without reading its prompts. A run has learned only if it beats that."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from orarl.tasks import task_of
from orarl.trainer.run.layout import ConstantResponse
from orarl.trainer.validation import ValidationSet
from orarl.types import Example
from orarl.workers.rewards.functions import Failure
from orarl.workers.rewards.routing import Rewards

COUNTED_LABELS = 2000
TRIED_LABELS = 16


def best_constant_response(
    training: Sequence[Example], validation: ValidationSet, rewards: Rewards
) -> ConstantResponse | None:
    """Give each of the commonest training labels as the response to every validation record, and return the best.

    A user's reward may be slow or paid for. It gets only the commonest label, and none if no label repeats.
    """
    examples = validation.examples
    if any(example.prompt.env_reset or rewards.ranks(example.record) for example in examples):
        return None
    counted = training[:: 1 + len(training) // COUNTED_LABELS]
    counts = Counter(label for example in counted if (label := validation.label(example.record)))
    if all(_is_cheap_to_score(example, rewards) for example in examples):
        labels = [label for label, _ in counts.most_common(TRIED_LABELS)]
    else:
        labels = [label for label, count in counts.most_common(1) if count > 1]

    scored = []
    for label in labels:
        responses = [validation.as_response(label, example) for example in examples]
        outcomes = rewards.score(responses, retry=False)
        scores = [outcome["overall"] for outcome in outcomes if not isinstance(outcome, Failure)]
        if len(scores) == len(examples):
            scored.append(ConstantResponse(responses[0].text, scores))
    return max(scored, key=lambda constant: fmean(constant.scores), default=None)


def _is_cheap_to_score(example: Example, rewards: Rewards) -> bool:
    record = example.record
    return rewards.of(record).config.function == ["task"] and not task_of(record).may_hang
