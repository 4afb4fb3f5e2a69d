"""How a tool call is written and read. Hermes' JSON is here, and other forms are with their families."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from orarl.types import Call

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CUT = " [cut]"  # ends a tool's output that was cut
Parameters = Mapping[str, Mapping[str, Any]]  # by tool, the JSON schema of its arguments


class CallFormat:
    """Hermes' form: JSON between tags. A model's text is only ever read, never executed."""

    # These two serve where the chat template has no place for calls. Elsewhere the template teaches and writes them.
    instruction = (
        f'To use a tool, write <think>...</think>{OPEN}{{"name": ..., "arguments": {{...}}}}{CLOSE}. '
        "Make one call per turn. A turn without a call is your final reply."
    )

    def write(self, call: Call) -> str:
        return OPEN + json.dumps(call._asdict(), ensure_ascii=False) + CLOSE

    def read(self, turn: str, parameters: Parameters) -> Sequence[Call | ValueError]:
        """Each of a turn's calls, or why it cannot be read. A final turn has none."""
        calls: list[Call | ValueError] = []
        for rest in turn.split(OPEN)[1:]:
            body, closed, _ = rest.partition(CLOSE)
            try:
                calls.append(
                    self.read_body(body, parameters) if closed else ValueError(f"the call does not end with {CLOSE}")
                )
            except ValueError as error:
                calls.append(error)
        return calls

    def read_body(self, body: str, parameters: Parameters) -> Call:
        return as_call(from_json(body))


write_call = CallFormat().write


def from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise ValueError("the call is not valid JSON") from error


def as_call(value: Any) -> Call:
    value = value.get("function", value) if isinstance(value, dict) else None  # OpenAI's wrapper
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = from_json(value.get("arguments", {}))
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError('a call must be {"name": ..., "arguments": {...}}')
