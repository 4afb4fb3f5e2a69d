"""Show and store the schema that each file was read by."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from orarl.data.columns import by_folded_name
from orarl.types import Record, Schema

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
    """Map each file or data set to its schema. Under `data.legacy_reading`, that is its last row's."""
    schemas, last = {}, None
    for record in records:
        if record.schema is not last:  # the rows of a file share one object
            schemas[record.origin] = last = record.schema
    return schemas


def schemas_as_json(schemas: Mapping[str, Schema]) -> dict[str, dict[str, Any]]:
    return {name: schema._asdict() for name, schema in schemas.items()}


def describe_schemas(schemas: Mapping[str, Schema]) -> str:
    """Write one line for each different schema."""
    files = defaultdict(list)
    for name, schema in schemas.items():
        files[schema].append(name)
    lines = []
    for schema, names in files.items():
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        lines.append(f"Schema of {names[0]}{others}: {_describe(schema)}.")
    return "\n".join(lines)


def _describe(schema: Schema) -> str:
    if schema.legacy:
        return "none, as data.legacy_reading reads each row by itself"
    mapped = dict(schema.mapped)

    def named(*columns: str | None) -> str:
        sources = [mapped.get(column) or column for column in columns if column]
        return ", ".join(", ".join(map(str, name)) if isinstance(name, tuple) else str(name) for name in sources)

    label = named(schema.answer or schema.chat)
    parts = {
        "prompt": named(*schema.prompt),
        "label": label and f"{label} ({LABEL_KINDS[schema.label_kind]})",
        "reply" if schema.closing_turn == "reply" else "start of the reply": schema.answer and named(schema.chat),
        "which replies to imitate": named(schema.desirable),
        "system prompt": named(schema.system),
        "context": named(schema.context),
        "options": named(*schema.options),
        "tools": named(schema.tools),
    }
    described = [f"{field} from {columns}" for field, columns in parts.items() if columns]
    if schema.task:
        described.append(f"task {schema.task}")
    return "; ".join(described) or "no prompt and no label"


def shown_field(record: Record, field: str) -> Any:
    """Return the record's `system`, `context` or `tools` from the column that its schema names, or None."""
    column = getattr(record.schema, field)
    return None if column is None else by_folded_name(record.fields).get(column)
