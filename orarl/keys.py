"""List the settings with their defaults. With words, list only those whose name or description has all of them.

orarl keys rollout.
orarl keys gradient accumulation
"""

from argparse import Namespace

from orarl.cli import CommandParser
from orarl.config.help import describe_groups, describe_keys, find_keys
from orarl.errors import InputError


def main() -> None:
    """Run the command."""
    parser = CommandParser("keys", __doc__)
    parser.add_argument("words", nargs="*", metavar="WORD", help="Search for this word.")
    parser.run(_list_keys)


def _list_keys(arguments: Namespace) -> None:
    keys = find_keys(arguments.words)
    groups = describe_groups(arguments.words)
    if not keys and not groups:
        raise InputError(f"No setting mentions {' '.join(arguments.words)}. Try fewer words, or none for all settings.")
    print("\n".join([*groups, *describe_keys(keys)]))


if __name__ == "__main__":
    main()
