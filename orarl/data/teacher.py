"""The tool calls that a record says its teacher made."""

from orarl.data.columns import TEACHER_KEYS, first_value
from orarl.errors import InputError, brief
from orarl.models.tool_calls import as_call, from_json
from orarl.types import Call, Record


def teacher_calls(record: Record) -> list[Call] | None:
    """Return the calls in a record's `tool_calls`, or None if it has no such field.

    The field holds one call or a list of them, and either may be written as JSON text.
    """
    value = first_value(record.fields, TEACHER_KEYS)
    if value is None:
        return None
    try:
        parsed = from_json(value)
        calls = parsed if isinstance(parsed, list) else [parsed]
        return [as_call(call) for call in calls]
    except ValueError as error:
        raise InputError(f"{record.where}: its tool_calls are {brief(value)}, but {error}.") from error
