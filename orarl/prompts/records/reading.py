"""From the settings that name data to a split's records. Each file is first read for its schema."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from orarl.data import generated
from orarl.data.columns import folded, with_metadata
from orarl.data.entries import column_pairs
from orarl.data.readers import hub
from orarl.data.settings import DataConfig
from orarl.data.sources import columns_in_use, expand, mapped_row, raw_rows, training_files
from orarl.prompts.format_prompt import FormatPrompt
from orarl.prompts.records.infer_schema import ReadingSettings, Rows, infer_schema
from orarl.prompts.records.parsing import NO_SOURCE_SETTINGS, BlankPrompt, RecordMaker
from orarl.prompts.release import worded
from orarl.runtime.process import collector_paused
from orarl.types import Record, SourceSettings


@collector_paused()
def read_records(
    data: DataConfig, split: str, rewards: Sequence[str] | None, in_environment: bool = False, needs_task: bool = True
) -> list[Record]:
    """Return the `train` or `val` records. With no training files, both are generated timelines.

    `rewards` are the run's reward functions, or None if nothing is scored. A record needs a task and an answer only
    where its task scores it, and `in_environment` it needs no prompt. Without `needs_task`, it needs only the answer.
    """
    reader = _SplitReader(data, split, rewards, in_environment, needs_task=needs_task, holds_rows=True)
    return [record for record in reader if record]


def stream_records(
    data: DataConfig,
    split: str,
    rewards: Sequence[str] | None,
    in_environment: bool = False,
    blank_prompts: bool = False,
) -> Iterator[Any]:
    """Yield the same records without holding them. With `blank_prompts`, a row whose prompt is blank yields None."""
    return iter(_SplitReader(data, split, rewards, in_environment, blank_prompts=blank_prompts))


def read_row(data: DataConfig, row: dict[str, Any], own: SourceSettings = NO_SOURCE_SETTINGS) -> Record:
    """Read one row as a file to predict would be read. Its media paths start at the working directory."""
    reader = _SplitReader(data, "val", None, in_environment=False, holds_rows=True)
    (record,) = reader.file_records("The row", [("The row", row)], Path(), 0, own)
    assert record is not None
    return record


@dataclass(frozen=True)
class _Reread:
    """Rows that are read from their file again for each pass."""

    read: Callable[[], Iterator[tuple[str, dict[str, Any]]]]

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return self.read()


@dataclass
class _SplitReader:
    """Iterates over the records of every file of a split."""

    data: DataConfig
    split: str
    rewards: Sequence[str] | None
    in_environment: bool
    needs_task: bool = True
    blank_prompts: bool = False
    holds_rows: bool = False  # then a file is parsed once, and otherwise once for each pass
    names: set[str] = field(default_factory=set)  # of the columns so far, which a template may use

    def __iter__(self) -> Iterator[Record | None]:
        data, key = self.data, f"data.{self.split}_files"
        sources = list(zip(data.paths(self.split), data.source_settings(self.split), strict=True))
        if not sources and not data.train_files:
            sources = [(generated.DEFAULT, NO_SOURCE_SETTINGS)]
        first_records: dict[str, Record] = {}  # by template
        for number, (source, own) in enumerate(sources):
            template = own.format_prompt or data.format_prompt
            for name in training_files(source, data.paths("val")) if self.split == "train" else expand(source, key):
                downloaded = hub.download_folders(name)
                root = Path(data.media_root or (downloaded[0] if name.startswith(hub.HUB) else Path(name).parent))
                allowed = [folder.resolve() for folder in (*downloaded, root)]
                rows = _Reread(partial(raw_rows, name, key, data, self.split))
                for record in self.file_records(name, rows, root, number, own):
                    if record and downloaded:
                        hub.check_media_inside(record, allowed)
                    if record and template:
                        self.names.update(record.fields)
                        first_records.setdefault(template, record)
                    yield record
        if self.split == "train" or not data.train_files:
            for template, record in first_records.items():
                FormatPrompt(template).render(record, record.text, lambda value: value, self.names)

    def file_records(
        self, name: str, raw: Rows, root: Path, number: int, own: SourceSettings
    ) -> Iterator[Record | None]:
        data, predicting = self.data, self.split == "val" and self.rewards is None
        if self.holds_rows:
            raw = list(self._with_progress(raw, f"Reading {self.split} rows"))
        columns = {} if name.startswith(generated.PREFIX) else data.columns | dict(own.columns)
        columns = columns_in_use(name, raw, columns, predicting)
        where, first_row = next(iter(raw))
        header = list(mapped_row(where, dict.fromkeys(getattr(first_row, "columns", ())), columns))
        self.names.update(header, data.columns, columns)

        rows: Rows = _Reread(partial(self._completed, raw, columns))
        if self.holds_rows:
            rows = list(rows)
        settings = self._settings(own, columns, predicting)
        scored_by_task = self.rewards is not None and "task" in (own.reward or self.rewards)
        maker = RecordMaker(
            settings,
            root,
            needs_label=scored_by_task,
            needs_task=scored_by_task and self.needs_task,
            in_environment=self.in_environment,
            file=number,
            source_settings=own,
        )
        schema = file_schema = infer_schema(name, rows, settings, header)
        for where, row in self._with_progress(rows, f"Reading {self.split} records"):
            if settings.legacy:
                schema = infer_schema(name, [(where, row)], replace(settings, mapped=()))
                schema = schema._replace(prompt=schema.prompt or file_schema.prompt, mapped=settings.mapped)
            try:
                record = maker(where, row, schema)
            except BlankPrompt:
                if not self.blank_prompts:
                    raise
                yield None
            else:
                yield worded(record, data.release, root) if data.release else record

    def _completed(self, raw: Rows, columns: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the rows under our names, with `data.fields` where they lack those."""
        for where, row in raw:
            row = mapped_row(where, row, columns)
            if self.data.fields:
                row = row | {name: value for name, value in self.data.fields.items() if row.get(name) is None}
            yield where, with_metadata(row)

    def _settings(self, own: SourceSettings, columns: dict[str, Any], predicting: bool) -> ReadingSettings:
        template = own.format_prompt or self.data.format_prompt
        return ReadingSettings(
            task=own.task or self.data.task,
            mapped=column_pairs(columns),
            label_kind=own.label_kind or self.data.label_kind,
            closing_turn=own.closing_turn or self.data.closing_turn,
            in_template=set(map(folded, FormatPrompt(template).names)) - {"content"} if template else (),
            needs_options=not self.data.release,
            ignores_labels=predicting,
            legacy=self.data.legacy_reading,
        )

    def _with_progress(self, rows: Rows, title: str) -> Iterable[tuple[str, dict[str, Any]]]:
        return tqdm(rows, title, unit="row", delay=2, leave=False, disable=None if self.holds_rows else True)
