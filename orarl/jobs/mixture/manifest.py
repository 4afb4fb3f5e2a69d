"""The manifest, a YAML file that says which sources to mix, and how many records to take from each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orarl.errors import InputError
from orarl.options import check_limits, option


@dataclass
class Source:
    """One annotation file, and how much to take from it."""

    name: str = option(MISSING, "The name that each of its records gets as its source.")
    input: str = option(MISSING, "The annotation file.")
    task: str = option(MISSING, "The name that each of its records gets as its problem_type.")
    quota: int = option(MISSING, "The number of records to take.", ge=0)
    family: str | None = option(None, "The task that scores the records. If unset, it is the one that `task` names.")
    reader: str = option(
        "records", "How the file is read: records, charades_sta, activitynet_captions, timelens or file.py:function."
    )
    media_root: str | None = option(None, "The folder in which its media paths start. If unset, it is the input's.")
    preserve_problem_type: bool = option(False, "Keep the problem_type of a record that has one.")
    license: str | None = option(None, "The source's licence, which is copied into the report.")
    url: str | None = option(None, "The source's address, which is copied into the report.")


@dataclass
class Manifest:
    """The settings of `orarl.prepare`."""

    sources: list[Source] = option([], "The annotation files that records are taken from.")
    output: str = option(MISSING, "The training file to write. Its name ends in .jsonl.")
    overwrite: bool = option(False, "Replace output files that exist.")
    seed: int = option(42, "The seed that decides which records are taken, and their order.")
    target: int | None = option(None, "The total number of records. If set, it must equal the sum of the quotas.", ge=0)
    canary_size: int = option(0, "The number of held-out records, which share no media with the training file.", ge=0)
    max_prompts_per_media: int = option(1, "The maximum number of records for one image or video.", ge=1)
    require_media: bool = option(False, "Reject records whose media files do not exist.")
    allow_shortfall: bool = option(False, "Accept fewer records than were asked for.")
    benchmark_excludes: list[str] = option([], "Files of records whose prompts and media must not be trained on.")


def load_manifest(path: Path, overrides: Sequence[str]) -> Manifest:
    """Read a manifest, apply the `key=value` overrides, and check the result."""
    try:
        manifest = _read_with_overrides(path, overrides)
    except OmegaConfBaseException as error:
        reason = str(error).splitlines()[0]
        raise InputError(f"{path}: {error.full_key}: {reason}. See --help.") from error
    except (OSError, UnicodeError) as error:
        raise InputError(f"manifest={path} cannot be read as UTF-8 text: {error}") from error
    _check(manifest, path)
    return manifest


def _read_with_overrides(path: Path, overrides: Sequence[str]) -> Manifest:
    with path.open(encoding="utf-8-sig") as file:
        settings = OmegaConf.merge(Manifest, OmegaConf.load(file))
    # An output in the file is relative to the file, and one on the command line to the working directory.
    if not OmegaConf.is_missing(settings, "output"):
        settings.output = str(path.parent / settings.output)
    settings = OmegaConf.merge(settings, OmegaConf.from_dotlist(list(overrides)))
    manifest = OmegaConf.to_object(settings)
    assert isinstance(manifest, Manifest)
    return manifest


def _check(manifest: Manifest, path: Path) -> None:
    check_limits(manifest)
    for source in manifest.sources:
        check_limits(source)

    names = [source.name for source in manifest.sources]
    if not names or len(set(names)) < len(names):
        raise InputError(f"{path}: sources must be one or more, each with a name of its own; found {names}.")
    total_quota = sum(source.quota for source in manifest.sources)
    if manifest.target is not None and manifest.target != total_quota:
        raise InputError(f"{path}: target={manifest.target}, but the quotas sum to {total_quota}. Make them equal.")
    if not manifest.output.endswith(".jsonl"):
        raise InputError(f"output={manifest.output} must end in .jsonl.")
