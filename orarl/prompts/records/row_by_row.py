"""Read each row by a schema of its own, as `data.legacy_reading` asks. The first reading that fits is taken."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from orarl.data.columns import with_metadata
from orarl.prompts.records.infer_schema import ReadingSettings, SchemaInference
from orarl.prompts.records.layouts import Rows
from orarl.prompts.records.record_maker import RecordMaker
from orarl.types import Record, Schema


class _LenientInference(SchemaInference):
    """Refuses no ambiguity, and takes a blank column for an absent one."""

    def __init__(self, name: str, rows: Rows, settings: ReadingSettings) -> None:
        super().__init__(name, rows, settings)
        self.present = self.filled

    def refuse(self, message: str) -> None:
        pass


class RowByRowMaker(RecordMaker):
    """Infers a schema from each row alone. The file's schema only names the prompt's column where that is blank."""

    def infer_schema(self, name: str, rows: Rows, header: Iterable[str]) -> Schema:
        return _LenientInference(name, rows, self.settings).infer()

    def __call__(self, where: str, fields: dict[str, Any], schema: Schema) -> Record:
        # A mapped column would count as filled, even in a row where it is blank.
        settings = replace(self.settings, mapped=())
        row_schema = _LenientInference(where, [(where, fields)], settings).infer()
        prompt = row_schema.prompt or schema.prompt
        row_schema = row_schema._replace(prompt=prompt, mapped=self.settings.mapped, legacy=True)
        return super().__call__(where, fields, row_schema)

    def _check_blank_problem(self, where: str, fields: dict[str, Any], problem: str | None, schema: Schema) -> None:
        if not self.in_environment:
            super()._check_blank_problem(where, fields, problem, schema)

    def _check_options(self, record: Record, cells: dict[str, Any]) -> None:
        pass


def make_record(
    where: str, fields: dict[str, Any], default_task: str | None, custom_reward: bool, media_root: Path
) -> Record:
    """Read one row of a file that has passed its checks, without the file's other rows.

    With `custom_reward`, the row needs neither a task nor a label.
    """
    maker = RowByRowMaker(
        ReadingSettings(task=default_task),
        media_root,
        needs_label=not custom_reward,
        needs_task=not custom_reward,
    )
    return maker(where, with_metadata(fields), Schema(prompt=()))
