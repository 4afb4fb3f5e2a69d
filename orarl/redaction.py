"""Keep keys and passwords out of all that we write or print.

Each process learns the secrets among its settings, its environment and the constants of the user's code. Every way
out then passes through `redact`: JSON files, logs, errors, and what a tool tells the model.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "<hidden>"
SHORTEST = 8  # a shorter secret is hidden under its own name only, as ordinary text would match it

_SURE_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credential|authorization|bearer|cookie"
    r"|(api|access|auth|secret|private|hf|hub)_?(key|token))s?$"
)
_LIKELY_NAME = re.compile(r"(^|_)(key|token|auth|pat)s?$")
# In each, group 1 is the secret.
_SHAPES = [
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
    re.compile(r"[?&](?:[\w-]{0,30}(?:key|token|secret|password|signature)|sig|auth)=([^&\s'\"]+)", re.I),
    re.compile(r"\b(?:Bearer|Basic) ((?=[\w.~+/=-]*[\d_-])[\w.~+/=-]{12,})"),
    re.compile(r"\b(?:api[-_]?key|authorization)['\"]?: ?['\"]?([\w.~+/=-]{12,})", re.I),
    re.compile(r"(?<![\w/-])((?:sk-|gsk_|xai-|hf_|ghp_|github_pat_|AIza|AKIA)(?=[\w-]*[\dA-Z])[\w-]{12,})"),
]
_known: set[str] = set()


def learn(value: Any, name: str = "") -> None:
    """Remember the secrets in a setting, which may be nested."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            learn(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            learn(item, name)
    elif isinstance(value, str | int):
        found = [match[1] for shape in _SHAPES for match in shape.finditer(str(value))]
        found += [str(value).strip()] * _is_secret(name, value)
        _known.update(secret for secret in found if len(secret) >= SHORTEST and secret != HIDDEN)


def known() -> frozenset[str]:
    """For another process to `remember`."""
    return frozenset(_known)


def remember(secrets: Iterable[str]) -> None:
    _known.update(secrets)


def learn_arguments(words: Iterable[str]) -> None:
    """From a command line that has not been parsed, since an error may quote it."""
    for word in words:
        for name, value in re.findall(r"""([\w.-]+)['"]?[=:] ?['"]?(?=([^'",{}\[\]]+))""", word):
            if "oc.env" not in f"{name}{value}":
                learn(value, name)


def learn_environment(constants: Mapping[str, Any] | None = None) -> None:
    """`constants` are a user's module's. A plain word, as in a game's SECRET = "elephant", is taken for no key."""
    for name, value in (*os.environ.items(), *(constants or {}).items()):
        for key, item in value.items() if isinstance(value, dict) and len(value) < 100 else [(name, value)]:
            if isinstance(item, str) and len(item) < 1000 and not (item.isalpha() and len(item) < 16):
                learn(item, str(key))


def redact(text: str, guess: bool = False) -> str:
    """With `guess`, also what only has the shape of a secret. That suits errors, and would alter ordinary data."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    for shape in _SHAPES if guess else ():
        text = shape.sub(lambda match: match[0].replace(match[1], HIDDEN), text)
    return text


def hide(value: Any, name: str = "") -> Any:
    """A setting without its secrets, known or not. It is the same whichever secrets it had."""
    if isinstance(value, Mapping):
        return {key: hide(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide(item, name) for item in value]
    if _is_secret(name, value):
        return HIDDEN
    return redact(str(value), guess=True) if isinstance(value, str) else value


def variable_holding(value: Any) -> str | None:
    """The environment variable that a secret came from."""
    return next((name for name, held in sorted(os.environ.items()) if held == value and name.isidentifier()), None)


def _is_secret(name: str, value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value) or os.path.exists(str(value)):
        return False
    name = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _SURE_NAME.search(name):
        return True
    if not isinstance(value, str) or not re.fullmatch(r"[\w.~+/=-]{8,}", value) or not _LIKELY_NAME.search(name):
        return False
    # A column's name is a common value of a setting such as answer_key.
    return len(value) >= 24 or bool(re.search(r"[\d-]", value) and (len(value) >= 16 or _LIKELY_NAME.fullmatch(name)))
