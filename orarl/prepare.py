"""Mix annotation files into one training file, a held-out canary and a report.

Usage: python -m orarl.prepare manifest=mix.yaml output=data/train.jsonl [key=value ...]
"""

import sys
from dataclasses import fields
from pathlib import Path

from orarl.cli import plain_errors
from orarl.errors import InputError
from orarl.jobs.mixture.manifest import Manifest, Source, load_manifest
from orarl.jobs.mixture.mixture import prepare


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(__doc__)
        for title, schema in (("Keys of the manifest", Manifest), ("Keys of each source", Source)):
            print(f"{title}:", *(f"  {key.name:24}{key.metadata['meaning']}" for key in fields(schema)), sep="\n")
        return
    with plain_errors():
        named = [word for word in arguments if word.startswith("manifest=")]
        if len(named) != 1:
            raise InputError("Name one manifest: manifest=mix.yaml. See --help.")
        path = Path(named[0].removeprefix("manifest=")).absolute()
        manifest = load_manifest(path, [word for word in arguments if word not in named])
        report = prepare(manifest, path.parent)
    for name, source in report["sources"].items():
        rejected = "".join(f"; {count} rejected: {reason}" for reason, count in source["rejected"].items())
        print(f"{name}: {source['taken']} of {source['quota']}{rejected}")
    print(
        f"Wrote {report['train']['rows']} records to {manifest.output}, and {report['canary']['rows']} to its canary."
    )


if __name__ == "__main__":
    main(sys.argv[1:])
