"""Choose which data sources get separate metrics, and name those metrics."""

import re
from collections import Counter
from collections.abc import Iterable

from orarl.runtime.digests import text_digest
from orarl.types import Record

MAX_SOURCES = 64
MAX_SUFFIX_LENGTH = 100


def logged_sources(records: Iterable[Record]) -> list[str]:
    """Return the sources that get separate metrics.

    If there are too many, as when each record names its URL, only the largest of those with several records do.
    """
    sizes = Counter(record.source for record in records)
    if len(sizes) <= MAX_SOURCES:
        return list(sizes)
    return [source for source, size in sizes.most_common(MAX_SOURCES) if size > 1]


def metric_suffixes(sources: Iterable[str]) -> dict[str, str]:
    """Map each source to a suffix that every tracker accepts. Sources that would share one also get a digest."""
    suffixes = {source: _plain_suffix(source) for source in sources}
    uses = Counter(suffixes.values())
    for source, suffix in suffixes.items():
        if uses[suffix] > 1:
            suffixes[source] = f"{suffix}_{text_digest(ascii(source), length=6)}"
    return suffixes


def _plain_suffix(source: str) -> str:
    suffix = re.sub(r"[\W_]+", "_", source.upper()).strip("_")
    return suffix[:MAX_SUFFIX_LENGTH] or "UNKNOWN"
