"""Translate a `key=value` as people type it into Hydra's override grammar, and refuse an unknown key at once."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from orarl.config.composition import is_argument, unknown_key
from orarl.config.groups import groups
from orarl.config.schema import KEYS
from orarl.errors import InputError

# The braces and commas in the values of these keys are text, and never Hydra's syntax.
TEXT_KEYS = ("data.oracle_template", "data.instruction", "data.system_prompt", "teacher.hint", "reward.judge.rubric")
HYDRA_SYNTAX = re.compile(r"""[,'"\[\]{}\\]""")


def as_override(word: str, has_user_configs: bool = False) -> str:
    """Return the override that Hydra reads as the user meant it.

        reward.kwargs.scale=2       ->  ++reward.kwargs.scale=2
        trainer.trackers=wandb      ->  trainer.trackers=[wandb]
        data.instruction=Yes, or no ->  data.instruction='Yes, or no'

    With `has_user_configs`, a group such as `algorithm` may have more options than those that we ship.
    """
    key, _, value = word.partition("=")
    name = key.lstrip("+~")
    is_sweep = "," in value
    if name in groups() and value not in groups()[name] and not is_sweep and not has_user_configs:
        raise InputError(f"{word} is not one of {', '.join(groups()[name])}.")

    if is_argument(name):
        if key == name:
            key = f"++{name}"  # Hydra wants this before a key that the schema does not list.
    elif not _is_known(name):
        raise unknown_key(name)
    elif name == "trainer.trackers" and re.fullmatch(r"\w+", value):
        value = f"[{value}]"
    elif name in TEXT_KEYS and value != "null" and not value.startswith(("'", '"', "${")):
        value = quoted(value)

    try:
        OverridesParser.create().parse_override(f"{key}={value}")
    except HydraException as error:
        if HYDRA_SYNTAX.search(value):
            raise InputError(
                f"Hydra cannot read {word}. Quote each value twice, for the shell and for Hydra: "
                f"""{name}='"é, x"', or for a list {name}='["é, x","y"]'."""
            ) from error
        value = f'"{value}"'  # It has accents or the like, and can only be meant as one string.
    return f"{key}={value}"


def _is_known(name: str) -> bool:
    """Tell whether the name is a key, a section of keys, or one of Hydra's settings."""
    is_section = any(key.startswith(f"{name}.") for key in KEYS)
    return name in KEYS or is_section or name.startswith("hydra")


def quoted(text: str) -> str:
    """Return the text as one string in Hydra's grammar, whatever characters it has."""
    return QuotedString(text, Quote.single).with_quotes()
