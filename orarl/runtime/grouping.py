"""Group rows by a key. It needs no torch, so tasks and the report can use it."""

from collections.abc import Hashable, Iterable


def group_rows(keys: Iterable[Hashable], among: Iterable[bool] | None = None) -> dict[Hashable, list[int]]:
    """Map each key to its rows, in order of first appearance. Rows on which `among` is false are left out."""
    groups: dict[Hashable, list[int]] = {}
    if among is None:
        for row, key in enumerate(keys):
            groups.setdefault(key, []).append(row)
        return groups
    for row, (key, is_included) in enumerate(zip(keys, among, strict=True)):
        if is_included:
            groups.setdefault(key, []).append(row)
    return groups
