"""Keep keys and passwords out of what we write, print and send. What the model reads is never changed.

A secret is recognised by its name: that of a setting, of an environment variable, or of a part of a URL. An argument
that comes from `${oc.env:...}` counts as one too. The `register_*` functions add secrets to a set that this process
keeps, and `redact` and `hide` then replace them wherever they occur.
"""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

HIDDEN = "<hidden>"
MIN_SECRET_LENGTH = 8  # a shorter secret is hidden under its name only, as ordinary text would match it
MIN_KEY_LENGTH = 16  # from this length, a value with a digit or a dash looks like a key
MIN_PLAIN_KEY_LENGTH = 24  # from this length, any value does
PROMPT_SETTINGS = ("system_prompt", "instruction", "oracle_template", "stop")  # these are saved as written

# Both match names in snake_case. The first always names a secret, and the second only if the value looks like one.
_SECRET_NAME = re.compile(
    r"(^|_)(secret|password|passwd|passphrase|credential|authorization|bearer|cookie"
    r"|(api|access|auth|secret|private|hf|hub)_?(key|token))s?$"
)
_POSSIBLE_SECRET_NAME = re.compile(r"(^|_)(key|token|auth|pat)s?$")
_KEY_CHARACTERS = re.compile(r"[\w.~+/=-]{8,}")
_URL = re.compile(r"[a-z][a-z\d+.-]*://\S+", re.I)
# Each matches a text that names a secret, which is group 1.
_NAMED_SECRETS = [
    re.compile(r"://[^/\s:@]*:([^/\s]+)@"),  # https://user:SECRET@host
    re.compile(r"[?&](?:[\w-]{0,30}(?:key|token|secret|password|signature)|sig|auth)=([^&\s'\"]+)", re.I),  # ?key=...
    re.compile(r"(?:api[-_]?key|authorization)['\"]? ?[:=] ?b?['\"]?(?:Bearer |Basic )?([\w.~+/=-]{12,})", re.I),
]
# It matches `name=value` and `name: value`. The value is only looked ahead to, so that a pair inside it matches too.
_ASSIGNMENT = re.compile(r"""([\w.-]+)['"]?[=:] ?['"]?(?=([^'",{}\[\]]+))""")
_VENDOR_PREFIXES = ("sk-", "gsk_", "xai-", "hf_", "ghp_", "github_pat_", "AIza", "AKIA", "Bearer ")
_VENDOR_KEY = re.compile(r"(Bearer )?(?=.*\d)[\w.~+=-]{16,}")

_known: set[str] = set()


def register_setting(value: Any, name: str = "") -> None:
    """Remember the secrets in a setting, which may be nested."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            register_setting(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            register_setting(item, name)
    elif _is_secret(name, value):
        text = str(value).strip()
        _add(text)
        _add(re.sub(r"^(Bearer|Basic) ", "", text))
    elif isinstance(value, str) and not _is_prompt(name):
        register_message(value)


def register_message(text: str) -> None:
    """Remember the secrets that a text names, as in `?key=...`."""
    for pattern in _NAMED_SECRETS:
        for match in pattern.finditer(text):
            _add(match[1])


def register_variable(variable: str) -> None:
    """Remember the value of an environment variable that an argument reads, if it looks like a key."""
    register_setting(os.environ.get(variable), "key")


def register_arguments(words: Iterable[str]) -> None:
    """Remember the secrets in a command line before it is parsed, since a parser's error may quote it."""
    for word in words:
        for name, value in _ASSIGNMENT.findall(word):
            if "oc.env" not in name + value:
                register_setting(value, name)


def register_environment() -> None:
    """Remember the secrets among the environment variables."""
    for name, value in os.environ.items():
        # A short plain word, such as a database's default password, occurs in ordinary text too.
        is_plain_word = value.isalpha() and len(value) < MIN_KEY_LENGTH
        if not is_plain_word:
            register_setting(value, name)


def known_secrets() -> frozenset[str]:
    """Return the secrets that this process has learned, for another process to `register_secrets`."""
    return frozenset(_known)


def register_secrets(secrets: Iterable[str]) -> None:
    """Add the secrets that another process has learned."""
    _known.update(secrets)


def redact(text: str) -> str:
    """Replace the known secrets in a text."""
    for secret in sorted(_known, key=len, reverse=True):  # longest first, as one may contain another
        text = text.replace(secret, HIDDEN)
    return text


def redact_message(text: str) -> str:
    """Replace the known secrets in an error or a log line, and also those that it names."""
    return _hide_named_secrets(redact(text))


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
    if not isinstance(value, str):
        return value
    text = str(value)  # a subclass, such as `Inline`, becomes a plain string
    return _hide_named_secrets(text) if _may_hold_secrets(name, text) else text


def exposed_keys(arguments: Mapping[str, Any]) -> list[str]:
    """Name the arguments that `hide` would let through, although they start as a well-known service's keys do."""
    return [name for name, value in hide(arguments).items() if _has_vendor_key(value)]


def variable_holding(value: Any) -> str | None:
    """Return the name of an environment variable that has this value, if there is one."""
    for name in sorted(os.environ):
        if os.environ[name] == value and name.isidentifier():
            return name
    return None


def _add(secret: str) -> None:
    if len(secret) >= MIN_SECRET_LENGTH and secret != HIDDEN:
        _known.add(secret)


def _hide_named_secrets(text: str) -> str:
    for pattern in _NAMED_SECRETS:
        text = pattern.sub(lambda match: match[0].replace(match[1], HIDDEN), text)
    return text


def _has_vendor_key(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_has_vendor_key(item) for item in value.values())
    if isinstance(value, list):
        return any(_has_vendor_key(item) for item in value)
    return isinstance(value, str) and value.startswith(_VENDOR_PREFIXES) and bool(_VENDOR_KEY.fullmatch(value))


def _is_prompt(name: str) -> bool:
    return name.rpartition(".")[2] in PROMPT_SETTINGS


def _may_hold_secrets(name: str, value: Any) -> bool:
    """Say whether a value may be searched for secrets. Text without a key may be a prompt, unless it is a URL."""
    if not isinstance(value, str):
        return False
    if name:
        return not _is_prompt(name)
    return bool(_URL.fullmatch(value))


def _is_secret(name: str, value: Any) -> bool:
    if isinstance(value, bool) or not isinstance(value, str | int):
        return False
    if value == "" or os.path.exists(str(value)):  # the path of a key file is no secret
        return False
    snake_case = re.sub(r"\W+|(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _SECRET_NAME.search(snake_case):
        return True
    if isinstance(value, str) and _POSSIBLE_SECRET_NAME.search(snake_case):
        return _looks_like_key(value, is_bare_name=bool(_POSSIBLE_SECRET_NAME.fullmatch(snake_case)))
    return False


def _looks_like_key(value: str, is_bare_name: bool) -> bool:
    """Tell a key from a column's name, which is the usual value of a setting such as `answer_key`.

    `is_bare_name` says that the setting is just called `key` or `token`, so that less evidence is needed.
    """
    if not _KEY_CHARACTERS.fullmatch(value):
        return False
    if len(value) >= MIN_PLAIN_KEY_LENGTH:
        return True
    has_digit_or_dash = bool(re.search(r"[\d-]", value))
    return has_digit_or_dash and (is_bare_name or len(value) >= MIN_KEY_LENGTH)
