"""Fill each source's quota, draw the canary, and write the three files."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.jobs.mixture import readers
from orarl.jobs.mixture.candidates import Candidate, Rejected, candidate, excluded, source_records
from orarl.jobs.mixture.manifest import Manifest, Source
from orarl.runtime import atomic

FORMAT = 1


class _Taker:
    """Takes rows until it has enough, skipping those it has and media that are at the cap."""

    def __init__(self, cap: int) -> None:
        self.cap = cap
        self.taken: dict[str, Candidate] = {}
        self.uses: Counter[str] = Counter()

    def take(self, rows: Iterable[Candidate], count: int, skipped: Counter[str]) -> int:
        before = len(self.taken)
        for row in rows:
            if len(self.taken) - before == count:
                break
            if row.identity in self.taken:
                skipped["duplicate"] += 1
            elif any(self.uses[path] >= self.cap for path in row.media):
                skipped["media at the cap"] += 1
            else:
                self.taken[row.identity] = row
                self.uses.update(row.media)
        return len(self.taken) - before


def prepare(manifest: Manifest, folder: Path) -> dict[str, Any]:
    """`folder` is where the manifest's paths start. Returns the report that it wrote."""
    output, seed = Path(manifest.output).absolute(), manifest.seed
    files = {
        "train": output,
        "canary": output.with_suffix(".canary.jsonl"),
        "report": output.with_suffix(".manifest.json"),
    }
    inputs = {
        (folder / name).resolve() for name in (*(s.input for s in manifest.sources), *manifest.benchmark_excludes)
    }
    for path in files.values():
        if path.resolve() in inputs:
            raise InputError(f"output={manifest.output} would replace the input {path}. Choose another.")
        if path.exists() and not manifest.overwrite:
            raise InputError(f"{path} exists. Choose another output, or add overwrite=true.")

    banned = set()
    for path in (folder / name for name in manifest.benchmark_excludes):
        for where, row in readers.read("records", path, folder):
            benchmark = excluded(where, row, path.parent)
            banned |= {benchmark.identity, *benchmark.names}
    rejections: dict[str, Counter[str]] = {source.name: Counter() for source in manifest.sources}
    pools = {s.name: _pool(manifest, s, folder, banned, rejections[s.name]) for s in manifest.sources}

    train, taken = _Taker(manifest.max_prompts_per_media), {}
    for source in sorted(manifest.sources, key=lambda s: len({row.identity for row in pools[s.name]}) - s.quota):
        taken[source.name] = train.take(pools[source.name], source.quota, rejections[source.name])
    trained_on = {name for row in train.taken.values() for name in row.names}
    rest = [row for pool in pools.values() for row in pool if not row.names & trained_on]
    canary = _Taker(manifest.max_prompts_per_media)
    canary.take(sorted(rest, key=lambda row: row.order(seed, "canary")), manifest.canary_size, Counter())

    short = [
        f"{s.name} has {taken[s.name]} of {s.quota} (rejected: {dict(rejections[s.name])})"
        for s in manifest.sources
        if taken[s.name] < s.quota
    ]
    short += [f"the canary has {len(canary.taken)} of {manifest.canary_size}"] * (
        len(canary.taken) < manifest.canary_size
    )
    if short and not manifest.allow_shortfall:
        raise InputError(f"Too few rows: {'; '.join(short)}. Ask for fewer, or set allow_shortfall=true.")

    report: dict[str, Any] = {"format": FORMAT, "seed": seed, "shortfalls": short}
    for name, taker in (("train", train), ("canary", canary)):
        rows = sorted(taker.taken.values(), key=lambda row: row.order(seed, "shuffle"))
        atomic.write_lines(files[name], (row.row for row in rows), as_written=True)
        digest = hashlib.sha256(files[name].read_bytes()).hexdigest()
        report[name] = {"file": files[name].name, "rows": len(rows), "sha256": digest}
    report["sources"] = {
        s.name: {
            "quota": s.quota,
            "taken": taken[s.name],
            "rejected": rejections[s.name],
            "license": s.license,
            "url": s.url,
        }
        for s in manifest.sources
    }
    atomic.write_text(files["report"], atomic.to_json(report, indent=1))
    return report


def _pool(
    manifest: Manifest, source: Source, folder: Path, banned: set[str], rejections: Counter[str]
) -> list[Candidate]:
    """The source's usable rows, in seeded order."""
    path, rows = folder / source.input, []
    root = path.parent if source.media_root is None else folder / source.media_root
    for record in source_records(readers.read(source.reader, path, folder), source, root):
        try:
            row = candidate(record, Path(manifest.output).absolute().parent, manifest.require_media)
        except Rejected as reason:
            rejections[str(reason)] += 1
            continue
        if row.identity in banned or not banned.isdisjoint(row.names):
            rejections["in a benchmark"] += 1
        else:
            rows.append(row)
    return sorted(rows, key=lambda row: row.order(manifest.seed, source.name))
