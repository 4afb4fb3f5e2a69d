"""Metrics of how much the sampled responses of a group differ from each other."""

from collections.abc import Hashable, Sequence
from itertools import chain, combinations

from orarl.batch import Metrics

Tokens = Sequence[Hashable]


def diversity_metrics(groups: Sequence[Sequence[Tokens | str]]) -> Metrics:
    """Return the share of distinct n-grams and the Jaccard distance within groups.

    Each is a mean over groups, and under the suffix `_micro` a mean weighted by group size. A response is given as its
    token ids, or as text, which is split into words.
    """
    tokenised = [_tokenise(responses) for responses in groups]
    sizes = [len(responses) for responses in groups]
    values_by_name = {
        "distinct_1": [_distinct_ngram_share(responses, 1) for responses in tokenised],
        "distinct_2": [_distinct_ngram_share(responses, 2) for responses in tokenised],
        "jaccard": [_mean_jaccard_distance(responses) for responses in tokenised],
    }
    metrics = {}
    for name, values in values_by_name.items():
        weighted_sum = sum(value * size for value, size in zip(values, sizes, strict=True))
        metrics[f"diversity/{name}"] = sum(values) / max(1, len(values))
        metrics[f"diversity/{name}_micro"] = weighted_sum / max(1, sum(sizes))
    return metrics


def _tokenise(responses: Sequence[Tokens | str]) -> list[Tokens]:
    return [response.split() if isinstance(response, str) else response for response in responses]


def _distinct_ngram_share(responses: Sequence[Tokens], n: int) -> float:
    """Return the share of n-grams that are distinct, in the responses laid end to end."""
    tokens = list(chain.from_iterable(responses))
    shifted = [tokens[shift:] for shift in range(n)]
    ngrams = list(zip(*shifted, strict=False))
    return len(set(ngrams)) / max(1, len(ngrams))


def _mean_jaccard_distance(responses: Sequence[Tokens]) -> float:
    token_sets = [set(response) for response in responses]
    distances = [len(first ^ second) / max(1, len(first | second)) for first, second in combinations(token_sets, 2)]
    return sum(distances) / max(1, len(distances))
