"""Read tool calls in Python's syntax, as LFM2 writes them. They are parsed, and never evaluated."""

import ast
import re
from collections.abc import Sequence

from orarl.models.tool_calls import CallFormat, Parameters, from_literal, parse_expression
from orarl.types import Call

USAGE = "calls must be [NAME(KEY=VALUE, ...), ...]"


class PythonCalls(CallFormat):
    """One pair of tags holds a list of calls whose arguments are named literals, as in `[search(query="cats")]`."""

    tags = ("<|tool_call_start|>", "<|tool_call_end|>")

    def read(self, turn: str, parameters: Parameters) -> Sequence[Call | ValueError]:
        opening, closing = self.tags
        calls: list[Call | ValueError] = []
        for after_opening in turn.split(opening)[1:]:
            body, closed, _ = after_opening.partition(closing)
            if not closed:
                calls.append(ValueError("the list of calls does not end"))
                continue
            try:
                calls += _parse_call_list(body)
            except ValueError as error:
                calls.append(error)
            except RecursionError:
                calls.append(ValueError(USAGE))
        return calls


def _parse_call_list(body: str) -> list[Call]:
    try:
        expression = parse_expression(body)
    except ValueError:  # Some versions of the template leave a string's line breaks unescaped.
        expression = parse_expression(body.strip().replace("\n", "\\n"))
    if not isinstance(expression, ast.List) or not expression.elts:
        raise ValueError(USAGE)
    return [_parse_call(node) for node in expression.elts]


def _parse_call(node: ast.expr) -> Call:
    # A name with hyphens parses as a difference: get-time(zone="UTC") is `get` minus a call of `time`.
    name = ast.unparse(node).partition("(")[0].replace(" - ", "-")
    if isinstance(node, ast.BinOp):
        node = node.right
    if not re.fullmatch(r"[\w.-]+", name) or not isinstance(node, ast.Call) or node.args:
        raise ValueError(USAGE)
    arguments = {}
    for keyword in node.keywords:
        if keyword.arg is None:  # **kwargs
            raise ValueError(USAGE)
        arguments[keyword.arg] = from_literal(keyword.value)
    return Call(name, arguments)
