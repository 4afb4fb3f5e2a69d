"""Print the lines that make bash or zsh complete commands, settings and values. Add this to the shell's rc file:

eval "$(orarl completion)"
"""

import os
from argparse import Namespace

from orarl.__main__ import COMMANDS
from orarl.cli import CommandParser
from orarl.config.groups import groups
from orarl.config.help import LISTED_KEYS
from orarl.config.schema import KEYS

# The shell calls this same command for each completion, with the line so far in COMP_LINE.
SCRIPT = """if [ -n "${ZSH_VERSION-}" ]; then autoload -U +X compinit bashcompinit && compinit && bashcompinit; fi
complete -o default -o nospace -C 'orarl completion --' orarl"""


def main() -> None:
    """Run the command."""
    if "COMP_LINE" not in os.environ:
        CommandParser("completion", __doc__).run(_print_script)
        return
    line = os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]
    for candidate in complete(line):
        print(candidate)


def _print_script(_: Namespace) -> None:
    print(SCRIPT)


def complete(line: str) -> list[str]:
    """Return what the last word of a line may become. With nothing, the shell completes the names of files."""
    *earlier, word = line.split(" ")
    if len([part for part in earlier if part]) == 1:
        return [f"{name} " for name in COMMANDS if name.startswith(word)]
    key, equals, start = word.partition("=")
    if equals:  # The shell takes what follows an equals sign for a word of its own.
        return [f"{value} " for value in _values_of(key) if value.startswith(start)]
    if "." not in word and (not word or any(name.startswith(word) for name in os.listdir())):
        return []
    return [f"{key}=" for key in (*groups(), *LISTED_KEYS) if key.startswith(word)]


def _values_of(key: str) -> list[str]:
    if key in groups():
        return list(groups()[key])
    if key == "data.task":
        from orarl.tasks import TASKS

        return sorted(TASKS)
    if key not in KEYS:
        return []
    default, option = KEYS[key]
    return ["true", "false"] if isinstance(default, bool) else list(option.choices or ())


if __name__ == "__main__":
    main()
