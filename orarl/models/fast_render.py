"""Render a one-turn prompt by joining strings, which is many times faster than running its chat template."""

import re
from collections.abc import Callable

import jinja2

from orarl.types import Messages

SUPPORTED_ROLES = (("user",), ("system", "user"))
# A template that escapes, cuts, indents or otherwise rewrites its input does not copy this text.
_AWKWARD_TEXT = 'It\'s "so" <b>&amp; {{ é 中 }} \\ \t  \r\n\n\n\n 1.0 ' * 2_000
_MATCHES_NOTHING = "(?!)"


class FastRenderer:
    r"""Holds the text that a chat template puts around a user's message and a system prompt.

    For ChatML and one user message, the pieces are "<|im_start|>user\n" and "<|im_end|>\n<|im_start|>assistant\n".
    They stand in for the template only where both give the same text: the template has copied a probe unchanged, and
    the messages hold no marker that the template names, such as `/no_think`.
    """

    def __init__(self, source: str, run_template: Callable[[Messages], str]) -> None:
        """`run_template` renders messages with the template, whose Jinja text is `source`. It returns "" on failure."""
        self.run_template = run_template

        # A template can react to a string that it names. Markers are sought in each message. Plain words, such as
        # "user", are too common for that, so they go into the probe, which shows once that they have no effect.
        tokens = jinja2.Environment().lexer.tokenize(source)
        literals = sorted({token.value for token in tokens if token.type == "string"})
        markers = [text for text in literals if re.search(r"\w", text) and re.search(r"\W", text)]
        self.markers = re.compile("|".join(map(re.escape, markers)) or _MATCHES_NOTHING)
        long_probe = _AWKWARD_TEXT + " ".join(text for text in literals if text not in markers)

        self.pieces_by_roles: dict[tuple[str, ...], list[str]] = {}
        for roles in SUPPORTED_ROLES:
            pieces = self._find_pieces(roles, filler="")
            if pieces is not None and pieces == self._find_pieces(roles, filler=long_probe):
                self.pieces_by_roles[roles] = pieces

    def render(self, messages: Messages) -> str | None:
        """Return the template's text for these messages, or None if only the template can tell."""
        pieces = self.pieces_by_roles.get(tuple([message["role"] for message in messages]))
        if pieces is None:
            return None
        text = pieces[0]
        for message, piece in zip(messages, pieces[1:], strict=True):
            content = message["content"]
            has_other_keys = len(message) > 2
            if has_other_keys or not self._is_copied_unchanged(content):
                return None
            text += content + piece
        return text

    def _is_copied_unchanged(self, content: str) -> bool:
        if not 0 < len(content) <= len(_AWKWARD_TEXT):
            return False
        if content[0].isspace() or content[-1].isspace():  # Many templates trim a message.
            return False
        return self.markers.search(content) is None

    def _find_pieces(self, roles: tuple[str, ...], filler: str) -> list[str] | None:
        """Return the text before, between and after messages that hold `filler`, or None if one is not copied."""
        messages = [{"role": role, "content": f"the-{role}-starts{filler}and-ends"} for role in roles]
        rest = self.run_template(messages)
        pieces = []
        for message in messages:
            if rest.count(message["content"]) != 1:
                return None
            before, _, rest = rest.partition(message["content"])
            pieces.append(before)
        return [*pieces, rest]
