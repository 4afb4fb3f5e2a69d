"""Write and read tool calls. Hermes' JSON format is here, and the other formats are with their families."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from orarl.types import Call

OPENING_TAG = "<tool_call>"
CLOSING_TAG = "</tool_call>"
CUT = " [cut]"  # It ends a tool's output that was truncated.
Parameters = Mapping[str, Mapping[str, Any]]  # for each tool's name, the JSON schema of its arguments


class CallFormat:
    """Hermes' format, which is JSON between tags. Subclass it for another. A model's text is parsed, and never run.

    `instruction` and `write` are used only if the chat template writes no calls, or if a family names the format.
    The message of a `ValueError` from `read` is shown to the model.
    """

    tags = (OPENING_TAG, CLOSING_TAG)  # around each call
    instruction = (
        f'To use a tool, write <think>...</think>{OPENING_TAG}{{"name": ..., "arguments": {{...}}}}{CLOSING_TAG}. '
        "Make one call per turn. A turn without a call is your final reply."
    )

    def write(self, call: Call) -> str:
        """Return the text of one call."""
        return OPENING_TAG + json.dumps(call._asdict(), ensure_ascii=False) + CLOSING_TAG

    def read(self, turn: str, parameters: Parameters) -> Sequence[Call | ValueError]:
        """Return each of a turn's calls, or in its place the reason why it cannot be read. A final turn has none."""
        opening, closing = self.tags
        calls: list[Call | ValueError] = []
        for after_opening in turn.split(opening)[1:]:
            body, closed, _ = after_opening.partition(closing)
            if not closed:
                calls.append(ValueError(f"the call does not end with {closing}"))
                continue
            try:
                calls.append(self.read_body(body, parameters))
            except ValueError as error:
                calls.append(error)
        return calls

    def read_body(self, body: str, parameters: Parameters) -> Call:
        """Parse the text between one pair of tags, or raise `ValueError`."""
        return as_call(from_json(body))


def write_call(call: Call) -> str:
    """Return the text of a call in Hermes' format."""
    return CallFormat().write(call)


def as_call(value: Any) -> Call:
    """Return the call that an object with a name and arguments stands for, or raise `ValueError`."""
    if isinstance(value, dict):
        value = value.get("function", value)  # OpenAI's wrapper
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = from_json(value.get("arguments", {}))
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError('a call must be {"name": ..., "arguments": {...}}')


def from_json(value: Any) -> Any:
    """Parse a string as JSON, or raise `ValueError`. Any other value is returned as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError("the call is not valid JSON") from error


def parse_expression(text: str) -> ast.expr:
    """Parse a Python expression without running it, or raise `ValueError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python warns of unknown escapes in a string.
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise ValueError("the call is not valid Python") from error


def from_literal(node: ast.expr | None) -> Any:
    """Return the JSON value that a literal spells, in Python's way or in JSON's, or raise `ValueError`."""
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as value):
            return value
        case ast.Name(id="true" | "false" | "null" as name):
            return json.loads(name)
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as value)):
            return -value
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [from_literal(item) for item in items]
        case ast.Dict(keys=keys, values=items):
            return {str(from_literal(key)): from_literal(item) for key, item in zip(keys, items, strict=True)}
    raise ValueError("an argument must be a number, a string, a list, an object or a constant")
