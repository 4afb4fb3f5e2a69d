"""What an evaluation's samples say of the records: which of them RL can learn from, and which labels look wrong."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from orarl.trainer.predictions import Prediction

# A label is doubted if no sample is right, and this many of them, and this share, give one answer.
MIN_AGREEING_SAMPLES = 3
MIN_AGREEING_SHARE = 0.75


def describe_records(predictions: Sequence[Prediction]) -> dict[str, Any]:
    """Return the part of `evaluation.json` on the records. It is empty without samples that have a verdict."""
    pass_rates = [prediction.pass_rate for prediction in predictions if prediction.pass_rate is not None]
    if not pass_rates:
        return {}
    return {
        "records": {
            "always_right": pass_rates.count(1),
            "mixed": sum(0 < rate < 1 for rate in pass_rates),
            "never_right": pass_rates.count(0),
        },
        "likely_mislabels": _likely_mislabels(predictions),
    }


def _likely_mislabels(predictions: Sequence[Prediction]) -> list[dict[str, Any]]:
    """List the records whose samples agree with each other and not with the label, the most agreed first."""
    suspects: list[dict[str, Any]] = []
    for prediction in predictions:
        if prediction.pass_rate != 0:
            continue
        answers = prediction.sampled_answers
        for answer, count in Counter(answer for answer in answers if answer is not None).most_common(1):
            share = count / len(answers)
            if count >= MIN_AGREEING_SAMPLES and share >= MIN_AGREEING_SHARE:
                record = prediction.record
                response = prediction.sampled[answers.index(answer)]
                suspects.append({"row": record.where, "answer": record.answer, "response": response, "share": share})
    return sorted(suspects, key=lambda suspect: -suspect["share"])
