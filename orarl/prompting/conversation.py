"""The conversation that a record stands for. Its system prompt, context, options and instruction join it here alone."""

from typing import Any

from orarl.data import limits
from orarl.data.columns import CONTEXT_KEYS, OPTION_KEYS, SYSTEM_KEYS, by_folded_name
from orarl.errors import InputError, brief
from orarl.models.template import MARKERS
from orarl.models.text import TextCodec
from orarl.models.turns import with_thought
from orarl.prompting.format_prompt import FormatPrompt
from orarl.prompting.messages import thought_of, unpacked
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
    fields, kept = by_folded_name(record.fields), MARKERS if record.media else ()
    given = [{"role": "user", "content": record.problem}] if isinstance(record.problem, str) else record.problem
    messages = [_flat(message) for message in given]
    if record.complete:
        return codec.escape(messages, kept)
    last = max(place for place, message in enumerate(messages) if message["role"] == "user")
    said, shown = "\n".join(message["content"] for message in messages), template.names if template else frozenset()

    def missing(keys: tuple[str, ...]) -> str:
        value = None if shown.intersection(keys) else next(filter(None, map(fields.get, keys)), None)
        parts = value if isinstance(value, list) else [value]
        return "\n\n".join(part for part in parts if isinstance(part, str) and part.strip() not in said)

    options = [] if shown.intersection(OPTION_KEYS) else options_of(fields)
    if all(option.is_in(said) for option in options):
        options = []
    question = "\n".join([messages[last]["content"], *(option.line for option in options)])
    if context := missing(CONTEXT_KEYS):
        question = f"{context}\n\n{question}"
    system = missing(SYSTEM_KEYS) or system_prompt or "" if messages[0]["role"] != "system" else ""

    if template is not None:
        question = template.render(record, question, lambda value: codec.escape(value, kept))
    else:
        if instruction is None:
            task = task_of(record)
            instruction = "" if task.is_instructed(f"{system}\n{said}", record) else task.instruct(record)
        question = codec.escape("\n".join(filter(None, [question, instruction])), kept)
    limits.check_text(record.where, "prompt", question)
    messages = codec.escape(messages, kept)
    messages[last]["content"] = question
    return [{"role": "system", "content": codec.escape(system)}, *messages] if system else messages


def _flat(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content := message["content"], str):
        content = "".join(part["text"] if "text" in part else f"<{part['type']}>" for part in content)
    thought = thought_of(message)
    return (with_thought(message, thought) if thought else message) | {"content": content}


def described_tools(record: Record) -> list[dict[str, Any]]:
    """The schemas in a record's `tools`. The model is shown them, and nothing runs them."""
    value = unpacked(by_folded_name(record.fields).get("tools")) or []
    listed = [unpacked(tool) for tool in (value if isinstance(value, list) else [value])]
    schemas = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in listed]
    if not all(isinstance(schema, dict) and "name" in schema for schema in schemas):
        raise InputError(
            f"{record.where}: its tools are {brief(value)}, which are not JSON schemas with a name. To leave the "
            "column out of the prompt, set data.columns.tools=null."
        )
    return [schema for schema in schemas if schema]
