"""How a tool call is written and read. Hermes' JSON is here, and other forms are with their families."""

import ast
import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from orarl.types import Call

OPEN, CLOSE = "<tool_call>", "</tool_call>"
CUT = " [cut]"  # ends a tool's output that was cut
Parameters = Mapping[str, Mapping[str, Any]]  # by tool, the JSON schema of its arguments


class CallFormat:
    """Hermes' form: JSON between tags. A model's text is only ever read, never executed."""

    tags = OPEN, CLOSE  # around each call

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
        opening, closing = self.tags
        for rest in turn.split(opening)[1:]:
            body, closed, _ = rest.partition(closing)
            try:
                if not closed:
                    raise ValueError(f"the call does not end with {closing}")
                calls.append(self.read_body(body, parameters))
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


def parse_expression(text: str) -> ast.expr:
    """Parse a Python expression without running it, or raise `ValueError`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of a string's unknown escapes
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


def as_call(value: Any) -> Call:
    value = value.get("function", value) if isinstance(value, dict) else None  # OpenAI's wrapper
    if isinstance(value, dict) and isinstance(value.get("name"), str):
        arguments = from_json(value.get("arguments", {}))
        if isinstance(arguments, dict):
            return Call(value["name"], arguments)
    raise ValueError('a call must be {"name": ..., "arguments": {...}}')
