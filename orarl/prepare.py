"""Mix annotation files into one training file, a held-out canary and a report.

Usage: python -m orarl.prepare manifest=mix.yaml output=data/train.jsonl [key=value ...]
"""

import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

from orarl.cli import plain_errors
from orarl.errors import InputError
from orarl.jobs.mixture.manifest import Manifest, Source, load_manifest

MANIFEST_ARGUMENT = "manifest="


def main(arguments: list[str]) -> None:
    """Run the command. Every argument but `manifest=` overrides a key of the manifest."""
    if "-h" in arguments or "--help" in arguments:
        _print_help()
        return

    from orarl.jobs.mixture.mixture import prepare  # it loads every task, which the help does not need

    with plain_errors():
        path = _manifest_path(arguments)
        overrides = [argument for argument in arguments if not argument.startswith(MANIFEST_ARGUMENT)]
        manifest = load_manifest(path, overrides)
        report = prepare(manifest, path.parent)
    _print_summary(report, manifest.output)


def _manifest_path(arguments: list[str]) -> Path:
    matches = [argument for argument in arguments if argument.startswith(MANIFEST_ARGUMENT)]
    if len(matches) != 1:
        raise InputError("Name one manifest: manifest=mix.yaml. See --help.")
    return Path(matches[0].removeprefix(MANIFEST_ARGUMENT)).absolute()


def _print_help() -> None:
    print(__doc__)
    for title, schema in (("Keys of the manifest", Manifest), ("Keys of each source", Source)):
        print(f"{title}:")
        for key in fields(schema):
            print(f"  {key.name:24}{key.metadata['meaning']}")


def _print_summary(report: dict[str, Any], output: str) -> None:
    for name, source in report["sources"].items():
        rejections = "".join(f"; {count} rejected: {reason}" for reason, count in source["rejected"].items())
        print(f"{name}: {source['taken']} of {source['quota']}{rejections}")
    print(f"Wrote {report['train']['rows']} records to {output}, and {report['canary']['rows']} to its canary.")


if __name__ == "__main__":
    main(sys.argv[1:])
