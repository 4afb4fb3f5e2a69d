"""A typed Python function as a tool: its schema, and a call that returns every failure as text."""

import inspect
import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema

from orarl import components
from orarl.calls import CUT
from orarl.errors import InputError
from orarl.redaction import redact

MAX_CHARACTERS = 200_000  # of an output, before it is tokenised and cut to `tools.max_output_tokens`


class Result(NamedTuple):
    """What the model is told of its call."""

    text: str
    failed: bool = False


def failure(reason: object) -> Result:
    return Result(_shown(redact(f"Error: {reason}", guess=True)), failed=True)


def _shown(text: str) -> str:
    """What the model may see: it would learn a secret, and write it into the samples."""
    text = redact(text)
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + CUT


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """One of the user's functions, with the schema that the model is shown."""

    def __init__(self, reference: str) -> None:
        self.reference, self.name = reference, components.short_name(reference)
        function = components.load(reference, "tools.functions")
        key = f"tools.functions={reference}"
        if not inspect.isfunction(function) or not function.__doc__:
            raise InputError(f"{key} must be a function with a docstring, which tells the model what it does.")
        for parameter in inspect.signature(function).parameters.values():
            by_name = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if parameter.annotation is parameter.empty or not by_name:
                raise InputError(f"{key}: its argument {parameter} needs a name and a type, as in city: str.")
        try:
            parameters = TypeAdapter(function).json_schema(schema_generator=_Untitled)
            self.function = validate_call(function)
        except Exception as error:
            raise InputError(f"{key}: its types have no JSON schema. {str(error).splitlines()[0]}") from error
        parameters.pop("additionalProperties", None)
        self.schema = {"name": self.name, "description": inspect.getdoc(function), "parameters": parameters}
        self.is_async = inspect.iscoroutinefunction(function)

    def __call__(self, arguments: dict[str, Any]) -> Result:
        try:
            return _result(self.function(**arguments))
        except (Exception, SystemExit) as error:
            return _raised(error)

    async def awaited(self, arguments: dict[str, Any]) -> Result:
        try:
            return _result(await self.function(**arguments))
        except (Exception, SystemExit) as error:
            return _raised(error)


load_tool = cache(Tool)


@cache
def tools_by_name(references: Sequence[str]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    for tool in map(load_tool, references):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"tools.functions: {tools[tool.name].reference} and {tool.reference} share a name.")
    return tools


def schemas_of(references: Sequence[str]) -> list[dict[str, Any]]:
    return [tool.schema for tool in tools_by_name(tuple(references)).values()]


def _result(value: Any) -> Result:
    value = value.tolist() if hasattr(value, "tolist") else value
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return Result(_shown(text))


def _raised(error: BaseException) -> Result:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return failure(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")
    return failure(error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")
