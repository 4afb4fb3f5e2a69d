"""Build the messages of a record's prompt. Its system prompt, context, options and instruction are added only here."""

from typing import Any

from orarl.data import limits
from orarl.data.columns import OPTION_KEYS, fold_name
from orarl.errors import InputError, brief
from orarl.models.template import MEDIA_MARKERS, SYSTEM_ROLES
from orarl.models.text import TextCodec
from orarl.models.turns import with_thought
from orarl.prompts.format_prompt import FormatPrompt
from orarl.prompts.messages import parse_saved_json, thought_of
from orarl.prompts.records.schema import shown_field
from orarl.runtime.refusals import refuse
from orarl.tasks import task_of
from orarl.tasks.choices import options_of
from orarl.types import Messages, Record


def build_conversation(
    record: Record,
    codec: TextCodec,
    template: FormatPrompt | None = None,
    instruction: str | None = None,
    system_prompt: str | None = None,
    instruction_position: str = "auto",
) -> Messages:
    """Return messages whose content is escaped text, with a marker for each image or video.

    The last user turn becomes the context, the question, the options and the instruction, in that order, unless the
    instruction comes first. A field that the messages or `template` already show is not added again.
    """
    media_markers = MEDIA_MARKERS if record.media else ()
    if isinstance(record.problem, str):
        messages = [{"role": "user", "content": record.problem}]
    else:
        messages = [_flatten(message) for message in record.problem]
    if record.is_whole_prompt:
        return codec.escape(messages, keep=media_markers)

    last_user = max(index for index, message in enumerate(messages) if message["role"] == "user")
    question = messages[last_user]["content"]
    chat_text = "\n".join([message["content"] for message in messages])
    template_fields = _fields_in_template(template, record) if template else set()

    options = options_of(record.fields)
    if all(option.text in chat_text and option.is_in(chat_text) for option in options):
        options = []
    context = _text_to_add(record, "context", chat_text, template_fields)
    content = question
    if options and template_fields.isdisjoint([*OPTION_KEYS, *record.schema.options]):
        content = "\n".join([content, *(option.line for option in options)])
    if context:
        content = f"{context}\n\n{content}"

    system = _text_to_add(record, "system", chat_text, template_fields)
    if messages[0]["role"] not in SYSTEM_ROLES:
        system = system or system_prompt or ""
    elif system:
        refuse(
            f"{record.where} has a system message, and another system prompt, {brief(system)}, in its column "
            f"{record.schema.system}. Join the two, or set data.columns.system=null."
        )
        system = ""

    if template is not None:
        content = template.render(record, content, lambda value: codec.escape(value, keep=media_markers))
        option_texts = [option.text for option in options]
        template.check_complete(record, content, question=question, context=context, options=option_texts)
    else:
        comes_first = instruction_position == "before"
        if instruction is None:
            task = task_of(record)
            instruction = "" if task.is_instructed(f"{system}\n{chat_text}", record) else task.instruct(record)
            if instruction_position == "auto":
                comes_first = task.instructs_first(record)
        lines = [instruction, content] if comes_first else [content, instruction]
        content = "\n".join(filter(None, lines))
        content = codec.escape(content, keep=media_markers)
    limits.check_text(record.where, "prompt", content)

    # `content` is escaped already, and any control tokens that the user's template wrote in it must stay.
    messages[last_user]["content"] = ""
    messages = codec.escape(messages, keep=media_markers)
    messages[last_user]["content"] = content
    if system:
        messages.insert(0, {"role": "system", "content": codec.escape(system)})
    return messages


def read_tool_schemas(record: Record) -> list[dict[str, Any]]:
    """Return the JSON schemas in a record's `tools`. The model is shown them, and nothing runs them."""
    value = parse_saved_json(shown_field(record, "tools"))
    if not value:
        return []
    tools = value if isinstance(value, list) else [value]
    schemas = []
    for tool in map(parse_saved_json, tools):
        if isinstance(tool, dict) and tool.get("function"):  # OpenAI's wrapper
            tool = tool["function"]
        if not isinstance(tool, dict) or "name" not in tool:
            raise InputError(
                f"{record.where}: its tools are {brief(value)}, which are not JSON schemas with a name. To leave the "
                "column out of the prompt, set data.columns.tools=null."
            )
        schemas.append(_drop_table_nulls(tool))
    return schemas


def _flatten(message: dict[str, Any]) -> dict[str, Any]:
    """Return a copy whose content is one string, in which a media part is a marker such as `<image>`."""
    content = message["content"]
    if not isinstance(content, str):
        content = "".join(part["text"] if "text" in part else f"<{part['type']}>" for part in content)
    thought = thought_of(message)
    if thought:
        message = with_thought(message, thought)
    return message | {"content": content}


def _fields_in_template(template: FormatPrompt, record: Record) -> set[str]:
    """Return the filled fields that the user's template names, directly or by the column that is mapped to them."""
    names = {fold_name(name) for name in template.fields_of(record)}
    for field, source in record.schema.mapped:
        columns = source if isinstance(source, tuple) else [source]
        if any(fold_name(column) in names for column in columns if column):
            names.add(field)
    return names


def _text_to_add(record: Record, field: str, chat_text: str, template_fields: set[str]) -> str:
    """Return the part of the record's `system` or `context` that neither its messages nor the user's template shows."""
    value = shown_field(record, field)
    if value is None or value == {} or getattr(record.schema, field) in template_fields:
        return ""
    parts = value if isinstance(value, list) else [value]
    parts = [part for part in parts if part is not None]
    if not all(isinstance(part, str | int | float) for part in parts):
        refuse(
            f"{record.where}: its {field} is {brief(value)}, which is neither text nor a list of texts. Word it with "
            f"data.format_prompt, point data.columns.{field} at its text, or set data.columns.{field}=null."
        )
        parts = [part for part in parts if isinstance(part, str)]
    # A number may be in the messages by chance, so it is always added.
    new_parts = [str(part) for part in parts if not isinstance(part, str) or part.strip() not in chat_text]
    return "\n\n".join(new_parts)


def _drop_table_nulls(schema: Any) -> Any:
    """Remove the nulls with which a table gives each tool the keys and parameters of all others."""
    if isinstance(schema, list):
        return [_drop_table_nulls(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    filled = {key: _drop_table_nulls(value) for key, value in schema.items() if value is not None}
    if _allows_null(filled):  # Then a null `default` is meant.
        return {key: filled.get(key) for key in schema if key in filled or key == "default"}
    return filled


def _allows_null(schema: dict[str, Any]) -> bool:
    if schema.get("nullable"):
        return True
    for alternative in (schema, *schema.get("anyOf", ())):
        declared = alternative.get("type") if isinstance(alternative, dict) else None
        if declared == "null" or (isinstance(declared, list) and "null" in declared):
            return True
    return False
