"""Word a prompt with the user's Jinja file, which `data.format_prompt` names."""

import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment
from jinja2.utils import htmlsafe_json_dumps

from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse
from orarl.types import Record

BLANK = jinja2.ChainableUndefined()  # It prints nothing, is false, and has no items.
_HIDDEN_BY = {"context": "data.columns.context=null", "option": "data.columns.options=null"}


def compile_template(source: str, **options: Any) -> jinja2.Template:
    """Compile Jinja text in a sandbox, in which an undefined name is an error."""
    return SandboxedEnvironment(undefined=jinja2.StrictUndefined, **options).from_string(source)


def template_names(source: str) -> frozenset[str]:
    """Return the variables that Jinja text reads."""
    return frozenset(meta.find_undeclared_variables(SandboxedEnvironment().parse(source)))


class FormatPrompt:
    """A template over a record's fields and `content`. A field that is null or absent prints as empty text."""

    def __init__(self, path: str) -> None:
        self.setting = f"data.format_prompt={path}"
        environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_none_as_empty)
        environment.tests["none"] = lambda value: value is None or value is BLANK
        try:
            source = Path(path).read_text(encoding="utf-8-sig")
            self.template = environment.from_string(source)
            self.names = template_names(source)
        except (OSError, UnicodeError, jinja2.TemplateError) as error:
            raise InputError(f"{self.setting} is not a Jinja file: {error}") from error

    def fields_of(self, record: Record) -> dict[str, Any]:
        """Return the fields that the template names and the record fills."""
        return {name: record.fields[name] for name in self.names if record.fields.get(name) is not None}

    def render(self, record: Record, content: str, escape: Callable[[Any], Any]) -> str:
        """Return the template's text for a record. `escape` is applied to the fields, and not to the template."""
        values = escape(self.fields_of(record) | {"content": content})
        return self._render(record, values, may_be_blank=self.names)

    def check_names(self, record: Record, columns: Collection[str]) -> None:
        """Render one record, so that a mistyped name, which is none of the data's `columns`, is an error."""
        self._render(record, self.fields_of(record) | {"content": record.text}, may_be_blank=columns)

    def check_complete(self, record: Record, text: str, question: str, context: str, options: Sequence[str]) -> None:
        """Refuse a record if `text`, which the template made of it, lacks its question, its context or an option.

        A template may cut or reword a text that it names, as `content` or by its column. An option must be whole.
        """
        required = [("option", option) for option in options]
        if "content" not in self.names:
            named_texts = [str(leaf) for leaf in _leaves(self.fields_of(record))]
            for field, value in (("prompt", question), ("context", context)):
                for line in value.splitlines():
                    if not any(line in named for named in named_texts):
                        required.append((field, line))

        for field, value in required:
            if _appears_in(value, text):
                continue
            message = (
                f"{record.where}: {self.setting} leaves out its {field} {brief(value)}. Put {{{{ content }}}} in the "
                "template, or name the column there."
            )
            if field in _HIDDEN_BY:
                message += f" To hide it, set {_HIDDEN_BY[field]}."
            refuse(message)
            return

    def _render(self, record: Record, values: dict[str, Any], may_be_blank: Collection[str]) -> str:
        try:
            return self.template.render(dict.fromkeys(may_be_blank, BLANK) | values)
        except Exception as error:  # Jinja's errors, and those of the operations that a template applies to a field
            raise InputError(f"{record.where}: {self.setting} fails on it: {error}") from error


def _none_as_empty(value: Any) -> Any:
    return "" if value is None else value


def _leaves(value: Any) -> list[Any]:
    """Return the plain values inside lists and objects."""
    if isinstance(value, dict):
        value = list(value.values())
    if not isinstance(value, list):
        return [value]
    return [leaf for item in value for leaf in _leaves(item)]


def _appears_in(value: str, text: str) -> bool:
    """Compare letters and digits only, since a template may print a list, change letter case or write JSON."""
    if value in text:
        return True
    spellings = (value, repr(value), htmlsafe_json_dumps(value))
    return any(_alphanumerics(spelling) in _alphanumerics(text) for spelling in spellings)


def _alphanumerics(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
