"""A reward of your own.

orarl train data.train_files=train.jsonl reward.function=examples/my_reward.py:similarity
"""

from difflib import SequenceMatcher


def similarity(response: str, answer: object) -> dict[str, float]:
    """`overall` is the reward; the other keys are logged. A plain number would do too."""
    ratio = SequenceMatcher(None, response.strip().lower(), str(answer).lower()).ratio()
    return {"overall": ratio, "accuracy": float(ratio == 1)}
