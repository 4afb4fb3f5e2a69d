"""Fill each source's quota, draw the canary, and write both with a report."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.jobs.mixture.candidates import (
    SHA256_LENGTH,
    Candidate,
    Rejected,
    Rejection,
    benchmark_candidate,
    candidate,
    source_records,
)
from orarl.jobs.mixture.manifest import Manifest, Source
from orarl.jobs.mixture.readers import read_annotations
from orarl.runtime import atomic
from orarl.runtime.digests import text_digest

REPORT_FORMAT = 1


@dataclass
class _SourcePool:
    """A source's candidates in their seeded order, and what became of its records."""

    source: Source
    candidates: list[Candidate] = field(default_factory=list)
    rejections: Counter[Rejection] = field(default_factory=Counter)
    num_taken: int = 0

    def num_spare(self) -> int:
        """Return how many more distinct candidates it has than its quota."""
        identities = {item.identity for item in self.candidates}
        return len(identities) - self.source.quota

    def rejection_counts(self) -> dict[str, int]:
        """Return the rejections as the report holds them."""
        return {reason.value: count for reason, count in self.rejections.items()}


class _Selection:
    """The candidates of one output file. It has no duplicates, and no image or video more often than the cap."""

    def __init__(self, max_prompts_per_media: int) -> None:
        self.max_prompts_per_media = max_prompts_per_media
        self.candidates: dict[str, Candidate] = {}  # by identity
        self.media_uses: Counter[str] = Counter()

    def take(self, candidates: Iterable[Candidate], count: int, rejections: Counter[Rejection]) -> int:
        """Add the first `count` candidates that fit, count the others in `rejections`, and return how many it added."""
        num_taken = 0
        for item in candidates:
            if num_taken == count:
                break
            if item.identity in self.candidates:
                rejections[Rejection.DUPLICATE] += 1
            elif any(self.media_uses[path] >= self.max_prompts_per_media for path in item.media):
                rejections[Rejection.MEDIA_AT_CAP] += 1
            else:
                self.candidates[item.identity] = item
                self.media_uses.update(item.media)
                num_taken += 1
        return num_taken


def prepare(manifest: Manifest, folder: Path) -> dict[str, Any]:
    """Write the training file, the canary and the report, and return the report. Bad input writes nothing.

    The manifest's input paths start at `folder`.
    """
    train_path = Path(manifest.output).absolute()
    canary_path = train_path.with_suffix(".canary.jsonl")
    report_path = train_path.with_suffix(".manifest.json")
    _check_outputs([train_path, canary_path, report_path], manifest, folder)

    excluded = _benchmark_keys(manifest, folder)
    pools = [_read_pool(source, manifest, folder, excluded) for source in manifest.sources]
    train = _fill_quotas(pools, manifest)
    canary = _draw_canary(pools, train, manifest)

    shortfalls = _find_shortfalls(pools, canary, manifest)
    if shortfalls and not manifest.allow_shortfall:
        raise InputError(f"Too few rows: {'; '.join(shortfalls)}. Ask for fewer, or set allow_shortfall=true.")

    train_summary = _write_selection(train, train_path, manifest.seed)
    canary_summary = _write_selection(canary, canary_path, manifest.seed)
    report = {
        "format": REPORT_FORMAT,
        "seed": manifest.seed,
        "shortfalls": shortfalls,
        "train": train_summary,
        "canary": canary_summary,
        "sources": {pool.source.name: _summarize_source(pool) for pool in pools},
    }
    atomic.write_text(report_path, atomic.to_json(report, indent=1))
    return report


def _check_outputs(outputs: list[Path], manifest: Manifest, folder: Path) -> None:
    input_names = [source.input for source in manifest.sources] + manifest.benchmark_excludes
    inputs = {(folder / name).resolve() for name in input_names}
    for path in outputs:
        if path.resolve() in inputs:
            raise InputError(f"output={manifest.output} would replace the input {path}. Choose another.")
        if path.exists() and not manifest.overwrite:
            raise InputError(f"{path} exists. Choose another output, or add overwrite=true.")


def _benchmark_keys(manifest: Manifest, folder: Path) -> set[str]:
    """Return the identities and the media names of all the benchmarks' rows."""
    keys = set()
    for name in manifest.benchmark_excludes:
        path = folder / name
        for where, row in read_annotations("records", path, folder):
            benchmark = benchmark_candidate(where, row, path.parent)
            keys.add(benchmark.identity)
            keys.update(benchmark.media_names)
    return keys


def _read_pool(source: Source, manifest: Manifest, folder: Path, excluded: set[str]) -> _SourcePool:
    path = folder / source.input
    media_root = path.parent if source.media_root is None else folder / source.media_root
    output_folder = Path(manifest.output).absolute().parent
    rows = read_annotations(source.reader, path, folder)

    pool = _SourcePool(source)
    for record in source_records(rows, source, media_root):
        try:
            item = candidate(record, output_folder, must_exist=manifest.require_media)
        except Rejected as rejected:
            pool.rejections[rejected.reason] += 1
            continue
        if item.identity in excluded or not excluded.isdisjoint(item.media_names):
            pool.rejections[Rejection.IN_BENCHMARK] += 1
        else:
            pool.candidates.append(item)
    pool.candidates.sort(key=lambda item: item.shuffle_key(manifest.seed, source.name))
    return pool


def _fill_quotas(pools: list[_SourcePool], manifest: Manifest) -> _Selection:
    """Select the training records. Sources compete for shared media, so those with the least to spare go first."""
    train = _Selection(manifest.max_prompts_per_media)
    for pool in sorted(pools, key=_SourcePool.num_spare):
        pool.num_taken = train.take(pool.candidates, pool.source.quota, pool.rejections)
    return train


def _draw_canary(pools: list[_SourcePool], train: _Selection, manifest: Manifest) -> _Selection:
    """Select the held-out records, from those that share no media with the training records."""
    trained_media: set[str] = set()
    for item in train.candidates.values():
        trained_media.update(item.media_names)

    unseen = []
    for pool in pools:
        unseen += [item for item in pool.candidates if trained_media.isdisjoint(item.media_names)]
    unseen.sort(key=lambda item: item.shuffle_key(manifest.seed, "canary"))

    canary = _Selection(manifest.max_prompts_per_media)
    canary.take(unseen, manifest.canary_size, rejections=Counter())
    return canary


def _find_shortfalls(pools: list[_SourcePool], canary: _Selection, manifest: Manifest) -> list[str]:
    shortfalls = []
    for pool in pools:
        source = pool.source
        if pool.num_taken < source.quota:
            rejected = pool.rejection_counts()
            shortfalls.append(f"{source.name} has {pool.num_taken} of {source.quota} (rejected: {rejected})")
    if len(canary.candidates) < manifest.canary_size:
        shortfalls.append(f"the canary has {len(canary.candidates)} of {manifest.canary_size}")
    return shortfalls


def _write_selection(selection: _Selection, path: Path, seed: int) -> dict[str, Any]:
    """Write the selected rows in a seeded order, and return the report's entry for the file."""
    shuffled = sorted(selection.candidates.values(), key=lambda item: item.shuffle_key(seed, "shuffle"))
    atomic.write_lines(path, (item.row for item in shuffled), as_written=True)
    return {"file": path.name, "rows": len(shuffled), "sha256": text_digest(path.read_bytes(), SHA256_LENGTH)}


def _summarize_source(pool: _SourcePool) -> dict[str, Any]:
    return {
        "quota": pool.source.quota,
        "taken": pool.num_taken,
        "rejected": pool.rejection_counts(),
        "license": pool.source.license,
        "url": pool.source.url,
    }
