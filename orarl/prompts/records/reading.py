"""Read the records of a split. Each file is read for its schema first, and then row by row."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from orarl.data import generated
from orarl.data.columns import fold_name, with_metadata
from orarl.data.entries import column_pairs
from orarl.data.readers import hub
from orarl.data.readers.memory import in_memory
from orarl.data.rows import columns_in_use, mapped_row, raw_rows
from orarl.data.settings import DataConfig
from orarl.data.sources import expand, training_files
from orarl.prompts.format_prompt import FormatPrompt
from orarl.prompts.records.infer_schema import ReadingSettings
from orarl.prompts.records.layouts import Rows
from orarl.prompts.records.record_maker import NO_SOURCE_SETTINGS, BlankPrompt, RecordMaker
from orarl.prompts.records.row_by_row import RowByRowMaker
from orarl.prompts.release import apply_release_prompt
from orarl.runtime.heap import collector_paused
from orarl.types import Record, Schema, SourceSettings


@collector_paused()
def read_records(
    data: DataConfig, split: str, rewards: Sequence[str] | None, in_environment: bool = False, needs_task: bool = True
) -> list[Record]:
    """Return the `train` or `val` records. With no training files, both are generated timelines.

    `rewards` are the run's reward functions, or None if nothing is scored. A record needs a task and an answer only
    if its task scores it. With `needs_task=False`, it then needs only the answer. In an environment, which may speak
    first, it needs no prompt.
    """
    reader = _SplitReader(data, split, rewards, in_environment=in_environment, needs_task=needs_task, holds_rows=True)
    return [record for record in reader if record]


def stream_records(
    data: DataConfig,
    split: str,
    rewards: Sequence[str] | None,
    in_environment: bool = False,
    blank_prompts: bool = False,
) -> Iterator[Any]:
    """Yield the records of `read_records` without holding them. With `blank_prompts`, a blank prompt yields None."""
    return iter(_SplitReader(data, split, rewards, in_environment=in_environment, blank_prompts=blank_prompts))


def read_row(data: DataConfig, row: dict[str, Any], source_settings: SourceSettings = NO_SOURCE_SETTINGS) -> Record:
    """Read one row as a file to predict would be read. Its media paths start at the working directory."""
    reader = _SplitReader(data, "val", rewards=None, holds_rows=True)
    file = _File("The row", media_root=Path(), source_index=0, settings=source_settings)
    (record,) = reader.read_file(file, [(file.name, row)])
    assert record is not None
    return record


def read_like(
    data: DataConfig,
    rows: Any,
    like: Record,
    name: str,
    *,
    rewards: Sequence[str] | None = None,
    in_environment: bool = False,
    needs_task: bool = True,
) -> list[Record]:
    """Read a list of dicts, a Dataset or a DataFrame as if its rows stood in the training file of `like`.

    They get that file's schema, source settings and media root, so a row that equals a training row gives an equal
    record, but for `where`, which is "NAME row N". The keywords say what a row must have, as in `read_records`.
    """
    reader = _SplitReader(data, "train", rewards, in_environment=in_environment, needs_task=needs_task)
    file = _File(name, _training_media_root(data, like), source_index=like.file, settings=like.source_settings)
    columns = dict(like.schema.mapped)
    checked_rows = raw_rows(in_memory(rows, name), name, data, "train")
    named_rows = [(f"{name} row {index}", row) for index, (_, row) in enumerate(checked_rows, 1)]
    maker = reader.record_maker(file, columns)
    records = reader.make_records(maker, reader.map_rows(named_rows, columns), like.schema)
    return [record for record in records if record]


@dataclass(frozen=True)
class _File:
    """One file or data set of a source."""

    name: str
    media_root: Path
    source_index: int  # in `data.train_files` or `data.val_files`
    settings: SourceSettings


@dataclass(frozen=True)
class _StreamedRows:
    """Rows that are read from their file again for each iteration."""

    read: Callable[[], Iterator[tuple[str, dict[str, Any]]]]

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return self.read()


@dataclass
class _SplitReader:
    """Iterates over the records of every file of a split."""

    data: DataConfig
    split: str
    rewards: Sequence[str] | None
    in_environment: bool = False
    needs_task: bool = True
    blank_prompts: bool = False
    holds_rows: bool = False  # If so, a file is parsed once. Otherwise it is parsed for each scan of its rows.
    column_names: set[str] = field(default_factory=set)  # of all files so far; a `format_prompt` may use any of them

    def __iter__(self) -> Iterator[Record | None]:
        first_by_template: dict[str, Record] = {}
        for file in self._files():
            template = file.settings.format_prompt or self.data.format_prompt
            download_folders = hub.download_folders(file.name)
            allowed_folders = [folder.resolve() for folder in (*download_folders, file.media_root)]
            rows = _StreamedRows(partial(raw_rows, file.name, self._config_key, self.data, self.split))
            for record in self.read_file(file, rows):
                if record and download_folders:
                    hub.check_media_inside(record, allowed_folders)
                if record and template:
                    self.column_names.update(record.fields)
                    first_by_template.setdefault(template, record)
                yield record

        # Validation files may lack a column that the training files have.
        if self.split == "train" or not self.data.train_files:
            for template, record in first_by_template.items():
                FormatPrompt(template).check_names(record, self.column_names)

    def read_file(self, file: _File, file_rows: Rows) -> Iterator[Record | None]:
        """Infer the file's schema, and return its records."""
        if self.holds_rows:
            file_rows = list(self._with_progress(file_rows, f"Reading {self.split} rows"))

        columns: dict[str, Any] = {}
        if not file.name.startswith(generated.PREFIX):
            columns = self.data.columns | dict(file.settings.columns)
        columns = columns_in_use(file.name, file_rows, columns, self._predicting)

        # A table's rows omit their blank cells, so only its header shows a column that is all blank.
        where, first_row = next(iter(file_rows))
        blank_row = dict.fromkeys(getattr(first_row, "columns", ()))
        header = list(mapped_row(where, blank_row, columns))
        self.column_names.update(header, self.data.columns, columns)

        rows: Rows = _StreamedRows(partial(self.map_rows, file_rows, columns))
        if self.holds_rows:
            rows = list(rows)
        maker = self.record_maker(file, columns)
        schema = maker.infer_schema(file.name, rows, header)
        return self.make_records(maker, rows, schema)

    def map_rows(self, rows: Rows, columns: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield the rows under our field names, with the `data.fields` that they lack."""
        defaults = self.data.fields
        for where, row in rows:
            row = mapped_row(where, row, columns)
            if defaults:
                row = row | {name: value for name, value in defaults.items() if row.get(name) is None}
            yield where, with_metadata(row)

    def record_maker(self, file: _File, columns: dict[str, Any]) -> RecordMaker:
        """Return the maker of the file's records. A source's settings take the place of the run's."""
        data = self.data
        source = file.settings
        template = source.format_prompt or data.format_prompt
        template_names: set[str] = set()
        if template:
            template_names = {fold_name(name) for name in FormatPrompt(template).names} - {"content"}
        settings = ReadingSettings(
            task=source.task or data.task,
            mapped=column_pairs(columns),
            label_kind=source.label_kind or data.label_kind,
            closing_turn=source.closing_turn or data.closing_turn,
            template_names=template_names,
            needs_options=not data.release,
            ignores_labels=self._predicting,
        )
        scored_by_task = self.rewards is not None and "task" in (source.reward or self.rewards)
        maker_class = RowByRowMaker if data.legacy_reading else RecordMaker
        return maker_class(
            settings,
            file.media_root,
            needs_label=scored_by_task,
            needs_task=scored_by_task and self.needs_task,
            in_environment=self.in_environment,
            source_index=file.source_index,
            source_settings=source,
        )

    def make_records(self, maker: RecordMaker, rows: Rows, schema: Schema) -> Iterator[Record | None]:
        """Yield the record of each row, or None for a blank prompt where those are allowed."""
        for where, row in self._with_progress(rows, f"Reading {self.split} records"):
            try:
                record = maker(where, row, schema)
            except BlankPrompt:
                if not self.blank_prompts:
                    raise
                yield None
                continue
            if self.data.release:
                record = apply_release_prompt(record, self.data.release, maker.media_root)
            yield record

    @property
    def _config_key(self) -> str:
        return f"data.{self.split}_files"

    @property
    def _predicting(self) -> bool:
        return self.split == "val" and self.rewards is None

    def _files(self) -> Iterator[_File]:
        data = self.data
        sources = list(zip(data.paths(self.split), data.source_settings(self.split), strict=True))
        if not sources and not data.train_files:
            sources = [(generated.DEFAULT, NO_SOURCE_SETTINGS)]
        for index, (source, settings) in enumerate(sources):
            if self.split == "train":
                names = training_files(source, data.paths("val"))
            else:
                names = expand(source, self._config_key)
            for name in names:
                yield _File(name, _media_root(data, name), source_index=index, settings=settings)

    def _with_progress(self, rows: Rows, title: str) -> Iterable[tuple[str, dict[str, Any]]]:
        disable = None if self.holds_rows else True  # None shows the bar on a terminal only
        return tqdm(rows, title, unit="row", delay=2, leave=False, disable=disable)


def _media_root(data: DataConfig, name: str) -> Path:
    """Return the folder in which the relative media paths of the file `name` start."""
    if data.media_root:
        return Path(data.media_root)
    if name.startswith(hub.HUB):
        return hub.download_folders(name)[0]
    return Path(name).parent


def _training_media_root(data: DataConfig, record: Record) -> Path:
    """Return the media root of the training file that `record` was read from."""
    sources = data.paths("train") or [generated.DEFAULT]
    names = expand(sources[record.file], "data.train_files")
    name = next((name for name in names if record.where.startswith(f"{Path(name)} ")), names[0])
    return _media_root(data, name)
