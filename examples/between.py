"""The reward of `between.jsonl`, whose generated questions each have several right answers."""


def is_right(response: str, right: list[int]) -> float:
    """Give 1 to a response that is nothing but one of its record's `right` numbers."""
    return float(response.strip().removesuffix(".") in map(str, right))
