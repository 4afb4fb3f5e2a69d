"""Tool calls in Python's syntax, as LFM2 writes them. They are parsed, and never evaluated."""

import ast
import re
from collections.abc import Sequence

from orarl.models.tool_calls import CallFormat, Parameters, from_literal, parse_expression
from orarl.types import Call

OPEN, CLOSE = "<|tool_call_start|>", "<|tool_call_end|>"
FORM = "calls must be [NAME(KEY=VALUE, ...), ...]"


class PythonCalls(CallFormat):
    """One pair of tags holds a list of calls, whose arguments are named literals."""

    def read(self, turn: str, parameters: Parameters) -> Sequence[Call | ValueError]:
        calls: list[Call | ValueError] = []
        for rest in turn.split(OPEN)[1:]:
            body, closed, _ = rest.partition(CLOSE)
            try:
                if not closed:
                    raise ValueError("the list of calls does not end")
                calls += _calls(body)
            except ValueError as error:
                calls.append(error)
            except RecursionError:
                calls.append(ValueError(FORM))
        return calls


def _calls(body: str) -> list[Call]:
    try:
        listed = parse_expression(body)
    except ValueError:  # some versions of the template leave a string's line breaks unescaped
        listed = parse_expression(body.strip().replace("\n", "\\n"))
    if not isinstance(listed, ast.List) or not listed.elts:
        raise ValueError(FORM)
    return [_call(node) for node in listed.elts]


def _call(node: ast.expr) -> Call:
    name = ast.unparse(node).partition("(")[0].replace(" - ", "-")
    if isinstance(node, ast.BinOp):  # a name with hyphens parses as a difference
        node = node.right
    if not re.fullmatch(r"[\w.-]+", name) or not isinstance(node, ast.Call) or node.args:
        raise ValueError(FORM)
    arguments = {}
    for keyword in node.keywords:
        if keyword.arg is None:
            raise ValueError(FORM)
        arguments[keyword.arg] = from_literal(keyword.value)
    return Call(name, arguments)
