"""Turn a typed Python function into a tool: a schema for the model, and a call that returns every error as text."""

import inspect
import io
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema

from orarl import plugins
from orarl.data.media.images import to_upright_rgb
from orarl.errors import InputError
from orarl.models.tool_calls import CUT
from orarl.runtime.python_values import to_python
from orarl.types import MEDIA_MARK, Media

# An output is first cut to this length, so that a flood need not be tokenised in order to be cut to its token limit.
MAX_CHARACTERS = 200_000
CONTENT_BLOCK_TYPES = ("image", "text")


class Result(NamedTuple):
    """What the model is told in return for a call."""

    text: str
    failed: bool = False
    images: tuple[str | bytes, ...] = ()  # one for each MEDIA_MARK in the text
    done: bool = False  # whether it ends the episode


class _SchemaWithoutTitles(GenerateJsonSchema):
    """Leaves out each field's title, which only repeats its name and would cost prompt tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """One of the user's functions, with the schema that the model is shown."""

    def __init__(self, import_path: str) -> None:
        self.import_path = import_path
        self.name = plugins.short_name(import_path)
        function = plugins.load(import_path, "tools.functions")
        setting = f"tools.functions={import_path}"
        _check_signature(function, setting)
        try:
            parameters = TypeAdapter(function).json_schema(schema_generator=_SchemaWithoutTitles)
            self.function = validate_call(function)
        except Exception as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"{setting}: its types have no JSON schema. {reason}") from error
        parameters.pop("additionalProperties", None)

        # The model does not see an argument of the type `Media`. It is filled with the prompt's first image or video.
        self.media_argument = _find_media_argument(function)
        if self.media_argument:
            parameters = _without_media_argument(parameters, self.media_argument)
        self.schema = {"name": self.name, "description": inspect.getdoc(function), "parameters": parameters}
        self.is_async = inspect.iscoroutinefunction(function)

    def __call__(self, arguments: dict[str, Any]) -> Result:
        """Call a sync tool. An exception becomes a failed result."""
        try:
            return result_of(self.function(**arguments))
        except (Exception, SystemExit) as error:
            return exception_result(error)

    async def call_async(self, arguments: dict[str, Any]) -> Result:
        """Await an async tool. An exception becomes a failed result."""
        try:
            return result_of(await self.function(**arguments))
        except (Exception, SystemExit) as error:
            return exception_result(error)


def _check_signature(function: Any, setting: str) -> None:
    if not inspect.isfunction(function) or not function.__doc__:
        raise InputError(f"{setting} must be a function with a docstring, which tells the model what it does.")
    for parameter in inspect.signature(function).parameters.values():
        takes_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if parameter.annotation is parameter.empty or not takes_keyword:
            raise InputError(f"{setting}: its argument {parameter} needs a name and a type, as in city: str.")


def _find_media_argument(function: Callable[..., Any]) -> str | None:
    for name, annotation in get_type_hints(function).items():
        if annotation is Media and name != "return":
            return name
    return None


def _without_media_argument(parameters: dict[str, Any], name: str) -> dict[str, Any]:
    del parameters["properties"][name]
    del parameters["$defs"]["Media"]
    remaining = {key: value for key, value in parameters.items() if value or key == "properties"}
    remaining["required"] = [other for other in remaining.get("required", ()) if other != name]
    return remaining


@plugins.cache_user_code
def load_tool(import_path: str) -> Tool:
    """Return the tool at an import path. Each is loaded once per process."""
    return Tool(import_path)


@plugins.cache_user_code
def tools_by_name(import_paths: Sequence[str]) -> dict[str, Tool]:
    """Return these tools by the names that the model calls them by. Two with one name are refused."""
    tools: dict[str, Tool] = {}
    for import_path in import_paths:
        tool = load_tool(import_path)
        first = tools.setdefault(tool.name, tool)
        if first is not tool:
            raise InputError(f"tools.functions: {first.import_path} and {tool.import_path} share a name.")
    return tools


def schemas_of(import_paths: Sequence[str]) -> list[dict[str, Any]]:
    """Return the JSON schemas of these tools."""
    return [tool.schema for tool in tools_by_name(tuple(import_paths)).values()]


def _to_json(value: Any) -> str:
    return json.dumps(to_python(value), ensure_ascii=False, default=str)


def result_of(value: Any, to_text: Callable[[Any], str] = _to_json) -> Result:
    """Turn what a tool returned into a result.

    `value` is text, an image, or a list of texts, images and content blocks. `to_text` writes anything else.
    """

    def write(content: Any) -> str:
        return _limit_text(content if isinstance(content, str) else to_text(content))

    parts = value if isinstance(value, list | tuple) else [value]
    if not any(_is_image(part) or _is_content_block(part) for part in parts):
        return Result(write(value))

    texts = []
    images = []
    for part in parts:
        block_type = part.get("type") if isinstance(part, dict) else None
        content = part[block_type] if block_type in CONTENT_BLOCK_TYPES else part
        if block_type == "image" or _is_image(content):
            texts.append(MEDIA_MARK)
            images.append(_image_bytes(content))
        else:
            texts.append(write(content))
    return Result("".join(texts), images=tuple(images))


def error_result(reason: object) -> Result:
    """Return a failed result that tells the model this reason."""
    return Result(_limit_text(f"Error: {reason}"), failed=True)


def exception_result(error: BaseException) -> Result:
    """Return a failed result that tells the model of an exception."""
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        argument = ".".join(map(str, problem["loc"]))
        return error_result(f"{argument}: {problem['msg']}")
    if isinstance(error, ValueError):
        return error_result(error)
    return error_result(f"{type(error).__name__}: {error}")


def _limit_text(text: str) -> str:
    """Cut text that is far too long, and remove any mark that would pass for an image. Secrets are not redacted."""
    text = text.replace(MEDIA_MARK, "")
    if len(text) > MAX_CHARACTERS:
        return text[:MAX_CHARACTERS] + CUT
    return text


def _is_content_block(value: Any) -> bool:
    """Tell whether a value is like `{"type": "text", "text": ...}` or `{"type": "image", "image": ...}`."""
    return isinstance(value, dict) and value.get("type") in CONTENT_BLOCK_TYPES and value["type"] in value


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # If Pillow is not imported, no value can be one of its images.
    return pillow is not None and isinstance(value, pillow.Image)


def _image_bytes(image: Any) -> bytes:
    """Return an image as the bytes of a file. A path is read at once, since the next call may overwrite it."""
    if isinstance(image, bytes):
        return image
    if not _is_image(image):
        return Path(image).read_bytes()
    buffer = io.BytesIO()
    to_upright_rgb(image).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
