"""A typed Python function as a tool: its schema, and a call that returns every failure as text."""

import inspect
import io
import json
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema

from orarl import plugins
from orarl.data.media.images import shown
from orarl.errors import InputError
from orarl.models.tool_calls import CUT
from orarl.types import MEDIA_MARK, Media

MAX_CHARACTERS = 200_000  # of an output, before it is tokenised and cut to `tools.max_output_tokens`


class Result(NamedTuple):
    """What the model is told of its call."""

    text: str
    failed: bool = False
    images: tuple[str | bytes, ...] = ()  # one for each MEDIA_MARK in the text
    done: bool = False  # whether it ends the episode


def failure(reason: object) -> Result:
    return Result(_shown(f"Error: {reason}"), failed=True)


def _shown(text: str) -> str:
    """Cut text that is far too long. Nothing is hidden: the model reads what the tool returned."""
    text = text.replace(MEDIA_MARK, "")
    return text if len(text) <= MAX_CHARACTERS else text[:MAX_CHARACTERS] + CUT


class _Untitled(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """One of the user's functions, with the schema that the model is shown."""

    def __init__(self, reference: str) -> None:
        self.reference, self.name = reference, plugins.short_name(reference)
        function = plugins.load(reference, "tools.functions")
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
        # An argument of the type Media is not the model's to give. It gets the prompt's first image or video.
        self.media_argument = next(
            (name for name, kind in get_type_hints(function).items() if kind is Media and name != "return"), None
        )
        if name := self.media_argument:
            del parameters["properties"][name], parameters["$defs"]["Media"]
            parameters = {key: value for key, value in parameters.items() if value or key == "properties"}
            parameters["required"] = [other for other in parameters.get("required", ()) if other != name]
        self.schema = {"name": self.name, "description": inspect.getdoc(function), "parameters": parameters}
        self.is_async = inspect.iscoroutinefunction(function)

    def __call__(self, arguments: dict[str, Any]) -> Result:
        try:
            return result_of(self.function(**arguments))
        except (Exception, SystemExit) as error:
            return raised(error)

    async def awaited(self, arguments: dict[str, Any]) -> Result:
        try:
            return result_of(await self.function(**arguments))
        except (Exception, SystemExit) as error:
            return raised(error)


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


def _as_json(value: Any) -> str:
    return json.dumps(value.tolist() if hasattr(value, "tolist") else value, ensure_ascii=False, default=str)


def result_of(value: Any, write: Callable[[Any], str] = _as_json) -> Result:
    """From text, an image, or a list of those and of content blocks. `write` makes text of anything else."""
    parts = value if isinstance(value, list | tuple) else [value]
    if not any(
        _is_image(part) or (isinstance(part, dict) and part.get("type") in ("image", "text") and part["type"] in part)
        for part in parts
    ):
        return Result(_shown(value if isinstance(value, str) else write(value)))
    texts, images = [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        content = part[kind] if kind in ("image", "text") else part
        if kind == "image" or _is_image(content):
            texts.append(MEDIA_MARK)
            images.append(_stored(content))
        else:
            texts.append(_shown(content if isinstance(content, str) else write(content)))
    return Result("".join(texts), images=tuple(images))


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")
    return pillow is not None and isinstance(value, pillow.Image)


def _stored(image: Any) -> bytes:
    """A path is read now, as the next call may write to it again."""
    if not _is_image(image):
        return image if isinstance(image, bytes) else Path(image).read_bytes()
    shown(image).save(buffer := io.BytesIO(), "PNG", compress_level=1)
    return buffer.getvalue()


def raised(error: BaseException) -> Result:
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        return failure(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}")
    return failure(error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}")
