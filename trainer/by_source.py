"""Which sources of records get metrics of their own, and under which names."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable

from orarl.types import Record

MOST_SOURCES = 64


def logged_sources(records: Iterable[Record]) -> list[str]:
    """Of too many sources, as when each record names its URL, only the largest that have several records."""
    sizes = Counter(record.source for record in records)
    if len(sizes) <= MOST_SOURCES:
        return list(sizes)
    return [source for source, size in sizes.most_common(MOST_SOURCES) if size > 1]


def metric_suffixes(sources: Iterable[str]) -> dict[str, str]:
    """Names that every tracker takes. Where several sources would share one, each also gets a hash of its own."""
    plain = {source: re.sub(r"[\W_]+", "_", source.upper()).strip("_")[:100] or "UNKNOWN" for source in sources}
    uses = Counter(plain.values())
    return {
        source: name if uses[name] == 1 else f"{name}_{hashlib.sha256(ascii(source).encode()).hexdigest()[:6]}"
        for source, name in plain.items()
    }
