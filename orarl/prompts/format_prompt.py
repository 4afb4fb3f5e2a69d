"""The user's own wording of a prompt: the Jinja file that `data.format_prompt` names."""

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

BLANK = jinja2.ChainableUndefined()  # prints nothing, is false, and has no items


def compile_template(source: str, **options: Any) -> jinja2.Template:
    return SandboxedEnvironment(undefined=jinja2.StrictUndefined, **options).from_string(source)


def names_in(source: str) -> frozenset[str]:
    return frozenset(meta.find_undeclared_variables(SandboxedEnvironment().parse(source)))


class FormatPrompt:
    """A field that is null, blank or absent in a record is empty text."""

    def __init__(self, path: str) -> None:
        self.key = f"data.format_prompt={path}"
        environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=lambda v: "" if v is None else v)
        environment.tests["none"] = lambda value: value is None or value is BLANK
        try:
            source = Path(path).read_text(encoding="utf-8-sig")
            self.template, self.names = environment.from_string(source), names_in(source)
        except (OSError, UnicodeError, jinja2.TemplateError) as error:
            raise InputError(f"{self.key} is not a Jinja file: {error}") from error

    def fields_of(self, record: Record) -> dict[str, Any]:
        """Return the fields that the template names and the record fills."""
        return {name: value for name in self.names if (value := record.fields.get(name)) is not None}

    def render(
        self, record: Record, content: str, escape: Callable[[Any], Any], columns: Collection[str] | None = None
    ) -> str:
        """With `columns`, a name that is none of them is an error, as it is mistyped."""
        filled = self.fields_of(record)
        blank = dict.fromkeys(self.names if columns is None else columns, BLANK)
        try:
            return self.template.render(blank | escape(filled | {"content": content}))
        except Exception as error:  # Jinja's own, and those of the operations that a template applies to a field
            raise InputError(f"{record.where}: {self.key} fails on it: {error}") from error

    def check(self, record: Record, text: str, question: str, context: str, options: Sequence[str]) -> None:
        """Refuse a record if `text`, which the template made of it, lacks its question, its context or an option.

        A template may cut or reword a text that it names, as `content` or by its column. An option must be whole.
        """
        needed = [("option", option) for option in options]
        if "content" not in self.names:
            named = [str(item) for item in _leaves(self.fields_of(record))]
            for field, value in (("prompt", question), ("context", context)):
                lines = value.splitlines()
                needed += [(field, line) for line in lines if not any(line in shown for shown in named)]
        for field, value in needed:
            if not _is_in(value, text):
                way_out = {"prompt": "", "context": "context", "option": "options"}[field]
                refuse(
                    f"{record.where}: {self.key} leaves out its {field} {brief(value)}. Put {{{{ content }}}} in the "
                    "template, or name the column there"
                    + (f". To hide it, set data.columns.{way_out}=null." if way_out else ".")
                )
                return


def _leaves(value: Any) -> list[Any]:
    """Return the plain values inside lists and objects."""
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(item)]
    return [value]


def _is_in(value: str, text: str) -> bool:
    """Compare letters and digits only, as a template may print a list, change letter case or write JSON."""
    if value in text:
        return True
    spellings = value, repr(value), htmlsafe_json_dumps(value)
    return any(_letters(spelling) in _letters(text) for spelling in spellings)


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text.casefold())
