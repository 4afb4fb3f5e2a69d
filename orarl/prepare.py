"""Mix annotation files into one training file, a held-out canary and a report.

orarl prepare mix.yaml output=data/train.jsonl [key=value ...]
"""

from argparse import Namespace
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from orarl.cli import CommandParser
from orarl.errors import InputError
from orarl.jobs.mixture.manifest import Manifest, Source, load_manifest

MANIFEST_PREFIX = "manifest="


def main(words: Sequence[str] | None = None) -> None:
    """Run the command. Every setting but `manifest=` overrides a key of the manifest."""
    parser = CommandParser("prepare", __doc__, epilog=_describe_keys())
    parser.add_settings()
    parser.run(_prepare, words)


def _prepare(arguments: Namespace) -> None:
    from orarl.jobs.mixture.mixture import prepare  # it loads every task, which the help does not need

    settings = [word if "=" in word else f"{MANIFEST_PREFIX}{word}" for word in arguments.settings]
    path = _manifest_path(settings)
    overrides = [setting for setting in settings if not setting.startswith(MANIFEST_PREFIX)]
    manifest = load_manifest(path, overrides)
    report = prepare(manifest, path.parent)
    _print_summary(report, manifest.output)


def _manifest_path(settings: list[str]) -> Path:
    matches = [setting for setting in settings if setting.startswith(MANIFEST_PREFIX)]
    if len(matches) != 1:
        raise InputError("Name one manifest, as in: orarl prepare mix.yaml. See --help.")
    return Path(matches[0].removeprefix(MANIFEST_PREFIX)).absolute()


def _describe_keys() -> str:
    lines = []
    for title, schema in (("Keys of the manifest", Manifest), ("Keys of each source", Source)):
        lines.append(f"{title}:")
        for key in fields(schema):
            lines.append(f"  {key.name:24}{key.metadata['option'].help}")
    return "\n".join(lines)


def _print_summary(report: dict[str, Any], output: str) -> None:
    for name, source in report["sources"].items():
        rejections = "".join(f"; {count} rejected: {reason}" for reason, count in source["rejected"].items())
        print(f"{name}: {source['taken']} of {source['quota']}{rejections}")
    print(f"Wrote {report['train']['rows']} records to {output}, and {report['canary']['rows']} to its canary.")


if __name__ == "__main__":
    main()
