"""How much the sampled rows of a group differ from each other."""

from collections.abc import Hashable, Sequence
from itertools import chain, combinations

from orarl.batch import Metrics

Tokens = Sequence[Hashable]


def diversity_metrics(groups: Sequence[Sequence[Tokens | str]]) -> Metrics:
    """Distinct n-grams and Jaccard distance, as a mean over groups and (`_micro`) weighted by group size.

    A row is its token ids, or text, which is split into words.
    """
    tokenised = [[row.split() if isinstance(row, str) else row for row in rows] for rows in groups]
    sizes, metrics = [len(rows) for rows in groups], {}
    for name, values in {
        "distinct_1": [_distinct(rows, 1) for rows in tokenised],
        "distinct_2": [_distinct(rows, 2) for rows in tokenised],
        "jaccard": [_jaccard(rows) for rows in tokenised],
    }.items():
        metrics[f"diversity/{name}"] = sum(values) / max(1, len(values))
        weighted = sum(value * size for value, size in zip(values, sizes, strict=True))
        metrics[f"diversity/{name}_micro"] = weighted / max(1, sum(sizes))
    return metrics


def _distinct(rows: Sequence[Tokens], n: int) -> float:
    joined = list(chain.from_iterable(rows))
    grams = list(zip(*(joined[shift:] for shift in range(n)), strict=False))
    return len(set(grams)) / max(1, len(grams))


def _jaccard(rows: Sequence[Tokens]) -> float:
    distances = [len(a ^ b) / max(1, len(a | b)) for a, b in combinations(map(set, rows), 2)]
    return sum(distances) / max(1, len(distances))
