"""The user's own wording of a prompt: the Jinja file that `data.format_prompt` names."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import SandboxedEnvironment

from orarl.errors import InputError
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

    def render(
        self, record: Record, content: str, escape: Callable[[Any], Any], columns: Collection[str] | None = None
    ) -> str:
        """With `columns`, a name that is none of them is an error, as it is mistyped."""
        filled = {name: value for name in self.names if (value := record.fields.get(name)) is not None}
        blank = dict.fromkeys(self.names if columns is None else columns, BLANK)
        try:
            return self.template.render(blank | escape(filled | {"content": content}))
        except Exception as error:  # Jinja's own, and those of the operations that a template applies to a field
            raise InputError(f"{record.where}: {self.key} fails on it: {error}") from error
