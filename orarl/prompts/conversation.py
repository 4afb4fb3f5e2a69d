"""The conversation that a record stands for. Its system prompt, context, options and instruction join it here alone."""

from typing import Any

from orarl.data import limits
from orarl.data.columns import OPTION_KEYS, folded
from orarl.errors import InputError, brief
from orarl.models.template import MARKERS, SYSTEM_ROLES
from orarl.models.text import TextCodec
from orarl.models.turns import with_thought
from orarl.prompts.format_prompt import FormatPrompt
from orarl.prompts.messages import thought_of, unpacked
from orarl.prompts.records.schema import shown_field
from orarl.runtime.refusals import refuse
from orarl.tasks import task_of
from orarl.tasks.choices import options_of
from orarl.types import Messages, Record


def conversation(
    record: Record,
    codec: TextCodec,
    template: FormatPrompt | None = None,
    instruction: str | None = None,
    system_prompt: str | None = None,
) -> Messages:
    """Every content is text, escaped, with markers for media. A field that `template` shows is not added again."""
    kept = MARKERS if record.media else ()
    if isinstance(record.problem, str):
        messages = [{"role": "user", "content": record.problem}]
    else:
        messages = [_flat(message) for message in record.problem]
    if record.complete:
        return codec.escape(messages, kept)
    last = max(place for place, message in enumerate(messages) if message["role"] == "user")
    said = "\n".join([message["content"] for message in messages])
    named = _named_by(template, record) if template else set()

    options = options_of(record.fields)
    if all(option.text in said and option.is_in(said) for option in options):
        options = []
    context = _unsaid(record, "context", said, named)
    question = messages[last]["content"]
    if options and named.isdisjoint([*OPTION_KEYS, *record.schema.options]):
        question = "\n".join([question, *(option.line for option in options)])
    if context:
        question = f"{context}\n\n{question}"

    system = _unsaid(record, "system", said, named)
    if messages[0]["role"] not in SYSTEM_ROLES:
        system = system or system_prompt or ""
    elif system:
        refuse(
            f"{record.where} has a system message, and another system prompt, {brief(system)}, in its column "
            f"{record.schema.system}. Join the two, or set data.columns.system=null."
        )
        system = ""

    if template is not None:
        question = template.render(record, question, lambda value: codec.escape(value, kept))
        template.check(record, question, messages[last]["content"], context, [option.text for option in options])
    else:
        if instruction is None:
            task = task_of(record)
            instruction = "" if task.is_instructed(f"{system}\n{said}", record) else task.instruct(record)
        question = codec.escape("\n".join(filter(None, [question, instruction])), kept)
    limits.check_text(record.where, "prompt", question)
    messages[last]["content"] = ""  # the question is escaped already
    messages = codec.escape(messages, kept)
    messages[last]["content"] = question
    return [{"role": "system", "content": codec.escape(system)}, *messages] if system else messages


def _named_by(template: FormatPrompt, record: Record) -> set[str]:
    """Return the filled fields that the user's template names, as ours or by the column that is mapped to them."""
    names = {folded(name) for name in template.fields_of(record)}
    for field, source in record.schema.mapped:
        columns = source if isinstance(source, tuple) else [source]
        if any(folded(column) in names for column in columns if column):
            names.add(field)
    return names


def _unsaid(record: Record, field: str, said: str, named: set[str]) -> str:
    """Return the part of the record's `system` or `context` that neither its messages nor the user's template shows."""
    value = shown_field(record, field)
    if value is None or value == {} or getattr(record.schema, field) in named:
        return ""
    parts = [part for part in (value if isinstance(value, list) else [value]) if part is not None]
    if not all(isinstance(part, str | int | float) for part in parts):
        refuse(
            f"{record.where}: its {field} is {brief(value)}, which is neither text nor a list of texts. Word it with "
            f"data.format_prompt, point data.columns.{field} at its text, or set data.columns.{field}=null."
        )
        parts = [part for part in parts if isinstance(part, str)]
    return "\n\n".join(str(part) for part in parts if not isinstance(part, str) or part.strip() not in said)


def _flat(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content := message["content"], str):
        content = "".join(part["text"] if "text" in part else f"<{part['type']}>" for part in content)
    thought = thought_of(message)
    return (with_thought(message, thought) if thought else message) | {"content": content}


def described_tools(record: Record) -> list[dict[str, Any]]:
    """The schemas in a record's `tools`. The model is shown them, and nothing runs them."""
    value = unpacked(shown_field(record, "tools"))
    if not value:
        return []
    listed = [unpacked(tool) for tool in (value if isinstance(value, list) else [value])]
    schemas = [tool.get("function") or tool if isinstance(tool, dict) else None for tool in listed]
    if not all(isinstance(schema, dict) and "name" in schema for schema in schemas):
        raise InputError(
            f"{record.where}: its tools are {brief(value)}, which are not JSON schemas with a name. To leave the "
            "column out of the prompt, set data.columns.tools=null."
        )
    return [_without_filler(schema) for schema in schemas]


def _without_filler(schema: Any) -> Any:
    """Remove the nulls with which a table gives each tool the keys and parameters of all others."""
    if isinstance(schema, list):
        return [_without_filler(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    kept = {key: _without_filler(value) for key, value in schema.items() if value is not None}
    types = [kept.get("type"), *(part.get("type") for part in kept.get("anyOf", ()) if isinstance(part, dict))]
    if kept.get("nullable") or any(kind == "null" or (isinstance(kind, list) and "null" in kind) for kind in types):
        return {key: kept.get(key) for key in schema if key in kept or key == "default"}  # null is a real default
    return kept
