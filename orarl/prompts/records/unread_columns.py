"""Which of a file's columns reach neither the prompt, nor the label, nor a reward."""

from collections.abc import Collection, Sequence

from orarl.data import columns
from orarl.data.settings import DataConfig
from orarl.prompts.format_prompt import FormatPrompt, names_in
from orarl.tasks import task_of
from orarl.types import Record

# The first two kinds are read only where they give the problem or the label.
_ALWAYS = {*columns.KNOWN, *columns.SYSTEM_KEYS, *columns.CONTEXT_KEYS, *columns.OPTION_KEYS, "tools", "metadata"}
_ALWAYS -= {*columns.PROBLEM_KEYS, *columns.ANSWER_KEYS, "problem_id"}


def unread_columns(records: Sequence[Record], data: DataConfig, by_rewards: Collection[str]) -> list[str]:
    named = {*by_rewards, *names_in(data.oracle_template or "")}
    for path in filter(None, (data.format_prompt, *(own.format_prompt for own in data.source_settings("train")))):
        named |= FormatPrompt(path).names
    read, found = _ALWAYS | set(map(columns.folded, named)), dict[str, None]()
    for record in {(record.task, record.schema, tuple(record.fields)): record for record in records}.values():
        schema = record.schema
        read.update(schema.prompt, schema.options, task_of(record).reads, columns.mapped_names(dict(schema.mapped)))
        read.update(filter(None, (schema.answer, schema.chat, schema.desirable)))
        found |= {name: None for name, value in record.fields.items() if value is not None}
    return [name for name in found if columns.folded(name) not in read]
