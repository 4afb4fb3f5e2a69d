"""Look up, print and store the schema that each file was read by."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from orarl.data.columns import by_folded_name
from orarl.types import Record, Schema

# The values of `Schema.label_kind`, and how each is printed.
LABEL_KINDS = {
    "none": "absent",
    "number": "one or more numbers",
    "text": "text",
    "accepted": "a list of accepted answers",
    "json": "a JSON value",
    "reply": "an assistant turn",
    "letter": "an option's letter",
    "option_text": "an option's text",
    "letter_or_text": "an option's letter or its text",
    "index": "an option's number from 0",
    "index_from_1": "an option's number from 1",
}


def source_schemas(records: Iterable[Record]) -> dict[str, Schema]:
    """Map each file or data set to the schema of its last record."""
    schemas = {}
    previous = None
    for record in records:
        if record.schema is not previous:  # The records of a file share one object, and `origin` is slow.
            schemas[record.origin] = record.schema
            previous = record.schema
    return schemas


def schemas_as_json(schemas: Mapping[str, Schema]) -> dict[str, dict[str, Any]]:
    """Return the schemas in the form in which a run stores them."""
    return {name: schema._asdict() for name, schema in schemas.items()}


def describe_schemas(schemas: Mapping[str, Schema]) -> str:
    """Return one line for each different schema, with the files that have it."""
    files_by_schema = defaultdict(list)
    for name, schema in schemas.items():
        files_by_schema[schema].append(name)
    lines = []
    for schema, names in files_by_schema.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"Schema of {names[0]}{others}: {_describe(schema)}.")
    return "\n".join(lines)


def shown_field(record: Record, field: str) -> Any:
    """Return the record's `system`, `context` or `tools` from the column that its schema names, or None."""
    column = getattr(record.schema, field)
    if column is None:
        return None
    return by_folded_name(record.fields).get(column)


def _describe(schema: Schema) -> str:
    if schema.legacy:
        return "none, as data.legacy_reading reads each row by itself"

    parts = []
    if schema.prompt:
        parts.append(f"prompt from {_column_names(schema, schema.prompt)}")
    label_column = schema.answer or schema.chat
    if label_column:
        parts.append(f"label from {_column_names(schema, [label_column])} ({LABEL_KINDS[schema.label_kind]})")
    if schema.answer and schema.chat:
        closing_turn = "response" if schema.closing_turn == "reply" else "start of the response"
        parts.append(f"{closing_turn} from {_column_names(schema, [schema.chat])}")

    other_fields: dict[str, Iterable[str | None]] = {
        "which responses to imitate": [schema.desirable],
        "system prompt": [schema.system],
        "context": [schema.context],
        "options": schema.options,
        "tools": [schema.tools],
    }
    for field, columns in other_fields.items():
        if any(columns):
            parts.append(f"{field} from {_column_names(schema, columns)}")
    if schema.task:
        parts.append(f"task {schema.task}")
    return "; ".join(parts) or "no prompt and no label"


def _column_names(schema: Schema, columns: Iterable[str | None]) -> str:
    """List columns under the names that the file has for them, before `data.columns` is applied."""
    mapped = dict(schema.mapped)
    names: list[Any] = []
    for column in filter(None, columns):
        source = mapped.get(column) or column
        names.extend(source if isinstance(source, tuple) else [source])
    return ", ".join(map(str, names))
