"""Write a one-turn prompt by joining strings, which is many times faster than running its chat template."""

import re
from collections.abc import Callable

import jinja2

from orarl.types import Messages

ROLES = ("user",), ("system", "user")
# A template that escapes, cuts, indents or otherwise rewrites what it is given does not copy this text.
_AWKWARD = 'It\'s "so" <b>&amp; {{ é 中 }} \\ \t  \r\n\n\n\n 1.0 ' * 2_000


class Skeletons:
    """The text that a template puts around a user's message and a system prompt.

    It stands in for the template only where both give the same text: the template has copied a probe unchanged, and
    the messages hold no marker that the template names, such as `/no_think`.
    """

    def __init__(self, source: str, render: Callable[[Messages], str]) -> None:
        """`render` runs the template, whose Jinja text is `source`, and returns "" if it fails."""
        self.render = render
        tokens = jinja2.Environment().lexer.tokenize(source)
        literals = sorted({token.value for token in tokens if token.type == "string"})
        markers = [text for text in literals if re.search(r"\w", text) and re.search(r"\W", text)]
        self.markers = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        self.probe = _AWKWARD + " ".join(text for text in literals if text not in markers)
        self.pieces = {roles: self._pieces(roles) for roles in ROLES}

    def fill(self, messages: Messages) -> str | None:
        """Return the template's text for these messages, or None if only the template can tell."""
        pieces = self.pieces.get(tuple([message["role"] for message in messages]))
        if pieces is None:
            return None
        text = pieces[0]
        for message, piece in zip(messages, pieces[1:], strict=True):
            content = message["content"]
            if len(message) > 2 or not self._is_plain(content):
                return None
            text += content + piece
        return text

    def _is_plain(self, content: str) -> bool:
        if not 0 < len(content) <= len(_AWKWARD) or content[0].isspace() or content[-1].isspace():
            return False
        return self.markers.search(content) is None

    def _pieces(self, roles: tuple[str, ...]) -> list[str] | None:
        """Return the text before, between and after the messages, if a short and a long probe agree on it."""
        found = []
        for filler in ("", self.probe):
            contents = [f"the-{role}-starts{filler}and-ends" for role in roles]
            rest = self.render([{"role": role, "content": text} for role, text in zip(roles, contents, strict=True)])
            pieces = []
            for content in contents:
                if rest.count(content) != 1:
                    return None
                before, _, rest = rest.partition(content)
                pieces.append(before)
            found.append([*pieces, rest])
        return found[0] if found[0] == found[1] else None
