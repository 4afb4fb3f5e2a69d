"""Find the columns of a file that reach neither the prompt, nor the label, nor a reward."""

from collections.abc import Collection, Sequence

from orarl.data import columns
from orarl.data.settings import DataConfig
from orarl.prompts.format_prompt import FormatPrompt, template_names
from orarl.tasks import task_of
from orarl.types import Record

_KNOWN = {*columns.KNOWN, *columns.SYSTEM_KEYS, *columns.CONTEXT_KEYS, *columns.OPTION_KEYS, "tools", "metadata"}
# A column with the name of a problem or a label is read only if the schema chose it.
_ALWAYS_READ = _KNOWN - {*columns.PROBLEM_KEYS, *columns.ANSWER_KEYS, "problem_id"}


def unread_columns(records: Sequence[Record], data: DataConfig, read_by_rewards: Collection[str]) -> list[str]:
    """Return the filled columns that nothing reads, in the order in which they first appear."""
    named = {*read_by_rewards, *template_names(data.oracle_template or "")}
    template_paths = [data.format_prompt, *(source.format_prompt for source in data.source_settings("train"))]
    for path in filter(None, template_paths):
        named |= FormatPrompt(path).names
    read = _ALWAYS_READ | {columns.fold_name(name) for name in named}

    one_of_each_layout = {(record.task, record.schema, tuple(record.fields)): record for record in records}
    filled: list[str] = []
    for record in one_of_each_layout.values():
        schema = record.schema
        read.update(schema.prompt, schema.options)
        read.update(filter(None, (schema.answer, schema.chat, schema.desirable)))
        read.update(columns.mapped_names(dict(schema.mapped)))
        read.update(task_of(record).reads)
        filled += [name for name, value in record.fields.items() if value is not None]
    return [name for name in dict.fromkeys(filled) if columns.fold_name(name) not in read]
