"""Keep keys and passwords out of what we write, print and send. What the model reads is never changed.

A secret is known by its name: that of a setting, of an environment variable, or of a part of an address. An argument
that comes from `${oc.env:...}` counts as one too.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "<hidden>"
SHORTEST = 8  # a shorter secret is hidden under its own name only, as ordinary text would match it
PROMPT_SETTINGS = "system_prompt", "instruction", "oracle_template", "stop"  # saved as written

_SURE_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credential|authorization|bearer|cookie"
    r"|(api|access|auth|secret|private|hf|hub)_?(key|token))s?$"
)
_LIKELY_NAME = re.compile(r"(^|_)(key|token|auth|pat)s?$")
_ADDRESS = re.compile(r"[a-z][a-z\d+.-]*://\S+", re.I)
# Where a text itself names a secret, which is group 1: in an address, a header or an assignment.
_NAMED = [
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
    re.compile(r"[?&](?:[\w-]{0,30}(?:key|token|secret|password|signature)|sig|auth)=([^&\s'\"]+)", re.I),
    re.compile(r"(?:api[-_]?key|authorization)['\"]? ?[:=] ?b?['\"]?(?:Bearer |Basic )?([\w.~+/=-]{12,})", re.I),
]
_VENDOR_PREFIXES = "sk-", "gsk_", "xai-", "hf_", "ghp_", "github_pat_", "AIza", "AKIA", "Bearer "
_known: set[str] = set()


def learn(value: Any, name: str = "") -> None:
    """Remember the secrets in a setting, which may be nested."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            learn(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            learn(item, name)
    elif _is_secret(name, value):
        text = str(value).strip()
        _add(text)
        _add(re.sub(r"^(Bearer|Basic) ", "", text))
    elif isinstance(value, str) and not _is_prompt(name):
        learn_from_message(value)


def learn_from_message(text: str) -> None:
    """Remember the secrets that a text names, as in `?key=...`."""
    for pattern in _NAMED:
        for match in pattern.finditer(text):
            _add(match[1])


def learn_variable(variable: str) -> None:
    """Remember an environment variable that an argument reads. Whatever it is called, keys are kept there."""
    learn(os.environ.get(variable), "key")


def _add(secret: str) -> None:
    if len(secret) >= SHORTEST and secret != HIDDEN:
        _known.add(secret)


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


def learn_environment() -> None:
    """Remember the secrets among the environment variables.

    A short plain word, such as a database's default password, is left out, as ordinary text has it too.
    """
    learn({name: value for name, value in os.environ.items() if not (value.isalpha() and len(value) < 16)})


def redact(text: str) -> str:
    """Replace the known secrets in a text."""
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, HIDDEN)
    return text


def redact_message(text: str) -> str:
    """Replace the known secrets in an error or a log line, and also those that it names."""
    return _hide_named_parts(redact(text))


def hide(value: Any, name: str = "") -> Any:
    """Return a setting as it may be saved or sent. `name` is its key, where the caller has that."""
    if isinstance(value, Mapping):
        return {key: hide(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide(item, name) for item in value]
    value = hide_named(value, name)
    return redact(value) if _may_hold_secrets(name, value) else value


def hide_named(value: Any, name: str = "") -> Any:
    """Return a setting without what is a secret by its name, whatever this process has learned.

    A new key thus changes nothing in the result. It may still hold a key from `${oc.env:...}`, so save only its digest.
    """
    if isinstance(value, Mapping):
        return {key: hide_named(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [hide_named(item, name) for item in value]
    if _is_secret(name, value):
        return HIDDEN
    if _may_hold_secrets(name, value):
        return _hide_named_parts(str(value))
    return str(value) if isinstance(value, str) else value


def exposed_keys(arguments: Mapping[str, Any]) -> list[str]:
    """Name the arguments that `hide` would let through, although they start as a well-known service's keys do."""

    def is_exposed(value: Any) -> bool:
        if isinstance(value, dict | list):
            return any(map(is_exposed, value.values() if isinstance(value, dict) else value))
        if not isinstance(value, str) or not value.startswith(_VENDOR_PREFIXES):
            return False
        return bool(re.fullmatch(r"(Bearer )?(?=.*\d)[\w.~+=-]{16,}", value))

    return [name for name, value in hide(arguments).items() if is_exposed(value)]


def variable_holding(value: Any) -> str | None:
    """The environment variable that a secret came from."""
    return next((name for name, held in sorted(os.environ.items()) if held == value and name.isidentifier()), None)


def _hide_named_parts(text: str) -> str:
    for pattern in _NAMED:
        text = pattern.sub(lambda match: match[0].replace(match[1], HIDDEN), text)
    return text


def _is_prompt(name: str) -> bool:
    return name.rpartition(".")[2] in PROMPT_SETTINGS


def _may_hold_secrets(name: str, value: Any) -> bool:
    """Text that comes without its key may be a prompt, and so counts only if it is an address."""
    if not isinstance(value, str):
        return False
    return not _is_prompt(name) if name else bool(_ADDRESS.fullmatch(value))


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
