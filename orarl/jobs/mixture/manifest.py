"""What to prepare."""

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

    name: str = option(MISSING, "Becomes each record's source.")
    input: str = option(MISSING, "The annotation file.")
    task: str = option(MISSING, "Becomes each record's problem_type.")
    quota: int = option(MISSING, "Records to take.", ge=0)
    family: str | None = option(None, "The task that scores the records; unset is the one that `task` names.")
    reader: str = option("records", "records, charades_sta, activitynet_captions, timelens or file.py:function.")
    media_root: str | None = option(None, "Where its media paths start; unset is the input's folder.")
    preserve_problem_type: bool = option(False, "Keep a record's own problem_type.")
    license: str | None = option(None, "Copied into the report.")
    url: str | None = option(None, "Copied into the report.")


@dataclass
class Manifest:
    """The settings of `orarl.prepare`."""

    sources: list[Source] = option([], "Where records come from.")
    output: str = option(MISSING, "The training file to write, X.jsonl.")
    overwrite: bool = option(False, "Replace files that exist.")
    seed: int = option(42, "Decides which records are taken, and their order.")
    target: int | None = option(None, "If given, it must equal the sum of the quotas.", ge=0)
    canary_size: int = option(0, "Held-out records that share no media with the training records.", ge=0)
    max_prompts_per_media: int = option(1, "Most records for one image or video.", ge=1)
    require_media: bool = option(False, "Reject records whose media files do not exist.")
    allow_shortfall: bool = option(False, "Accept fewer records than asked for.")
    benchmark_excludes: list[str] = option([], "Record files whose prompts and media must not be trained on.")


def load_manifest(path: Path, overrides: Sequence[str]) -> Manifest:
    try:
        with path.open(encoding="utf-8-sig") as file:
            merged = OmegaConf.merge(Manifest, OmegaConf.load(file))
        if not OmegaConf.is_missing(merged, "output"):  # the file's paths start at the file, the command's here
            merged.output = str(path.parent / merged.output)
        manifest = OmegaConf.to_object(OmegaConf.merge(merged, OmegaConf.from_dotlist(list(overrides))))
    except OmegaConfBaseException as error:
        raise InputError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}. See --help.") from error
    except (OSError, UnicodeError) as error:
        raise InputError(f"manifest={path} cannot be read as UTF-8 text: {error}") from error
    assert isinstance(manifest, Manifest)
    for part in (manifest, *manifest.sources):
        check_limits(part)
    names, total = [source.name for source in manifest.sources], sum(source.quota for source in manifest.sources)
    if not names or len(set(names)) < len(names):
        raise InputError(f"{path}: sources must be one or more, each with a name of its own; found {names}.")
    if manifest.target not in (None, total):
        raise InputError(f"{path}: target={manifest.target}, but the quotas sum to {total}. Make them equal.")
    if not manifest.output.endswith(".jsonl"):
        raise InputError(f"output={manifest.output} must end in .jsonl.")
    return manifest
