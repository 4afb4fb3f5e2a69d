"""The tool calls that a record says its teacher made."""

from orarl.data.columns import TEACHER_KEYS
from orarl.errors import InputError, brief
from orarl.models.tool_calls import as_call, from_json
from orarl.types import Call, Record


def teacher_calls(record: Record) -> list[Call] | None:
    value = next((record.fields[key] for key in TEACHER_KEYS if record.fields.get(key) is not None), None)
    if value is None:
        return None
    try:
        listed = from_json(value)
        return [as_call(item) for item in (listed if isinstance(listed, list) else [listed])]
    except ValueError as error:
        raise InputError(f"{record.where}: its tool_calls are {brief(value)}, but {error}.") from error
