"""Tell which `data.fields` of an old parent were derived from its records, so that a branch derives them from its own.

A run now pins what it derived. Formats 1 and 2 stored the classes and JSON keys among the settings, just as if the
user had given them. For each such field, the first of these that holds decides:

1. The parent's records give the stored value. It was derived.
2. The parent cannot have derived it. It was given, and the branch keeps it.
3. The branch's records give the same value, or none. It makes no difference.

If none holds, as when the parent's file is gone or has been edited, the branch is refused.
"""

from __future__ import annotations

import json
import os
import shlex
from typing import TYPE_CHECKING, Any

from orarl import plugins
from orarl.config.schema import KEYS, Config
from orarl.data.sources import training_files
from orarl.errors import InputError, brief
from orarl.prompts.records.reading import read_records
from orarl.tasks import survey
from orarl.trainer.run.layout import CONFIG_FILE

if TYPE_CHECKING:
    from orarl.trainer.run.folder import RunFolder

DERIVABLE_FIELDS = ("classes", "json_fields")  # all that a task of those releases derived


def without_derived_fields(parent: RunFolder, branch: Config, inherited: list[str]) -> Config:
    """Return the branch's config without the fields that its old parent derived.

    `inherited` names the fields that the branch has from the parent, and not from its own command.
    """
    fields = dict(branch.data.fields)
    for name in DERIVABLE_FIELDS:
        if name in inherited and _was_derived(name, parent, branch):
            del fields[name]
    return branch.with_settings({"data.fields": fields})


def _was_derived(name: str, parent: RunFolder, branch: Config) -> bool:
    stored = branch.data.fields[name]
    if name == "classes" and not _is_sorted_text(stored):  # derived classes always were
        return False

    parent_config = _reading_config(parent)
    if _runs_no_other_code(parent_config, branch):
        try:
            if _derive(name, parent_config) == stored:
                return True
            if _has_original_files(parent, parent_config):
                return False
        except (InputError, OSError):
            pass  # the parent's records are gone, or no longer readable

    of_branch = _derive(name, branch)
    if of_branch is None or of_branch == stored:
        return False
    override = f"data.fields.{name}={json.dumps(of_branch, ensure_ascii=False)}"
    raise InputError(
        f"{parent.path} has data.fields.{name}={brief(stored)}, and this branch's records give {brief(of_branch)}. "
        f"That run did not record whether you set the value, and its records no longer show it. Set "
        f"data.fields.{name} yourself, as in {shlex.quote(override)}."
    )


def _is_sorted_text(value: Any) -> bool:
    is_text = isinstance(value, list) and all(isinstance(item, str) for item in value)
    return is_text and value == sorted(value)


def _reading_config(parent: RunFolder) -> Config:
    """Return a config that reads the training records as the parent did."""
    keys = [key for key in KEYS if key.startswith("data.")]
    settings = parent.settings(keys, resolve=True)
    return Config().with_settings(settings | {"data.legacy_reading": True})


def _runs_no_other_code(parent_config: Config, branch: Config) -> bool:
    """Tell whether reading the parent's records runs only code that the branch runs too, and so is trusted."""
    tasks = [parent_config.data.task, *(source.task for source in parent_config.data.source_settings("train"))]
    parent_code = {task for task in tasks if task and plugins.is_import_path(task)}
    branch_code = {name for _, name in branch.parts()}
    return parent_code <= branch_code and parent_config.data.release in (None, branch.data.release)


def _derive(name: str, config: Config) -> Any:
    """Return the value that the config's training records give the field if it is unset, or None if they give none."""
    other_fields = {key: value for key, value in config.data.fields.items() if key != name}
    data = config.with_settings({"data.fields": other_fields}).data
    records = read_records(data, "train", rewards=None, in_environment=True)  # this asks the least of a row
    try:
        return survey(records).get(name)
    except InputError:  # such as labels that are all of one class
        return None


def _has_original_files(parent: RunFolder, parent_config: Config) -> bool:
    """Tell whether the parent's files are those that its fields would have been derived from.

    The old formats hold no digest of a file, so only its time can show that. A branch took its own parent's fields.
    """
    if parent.metadata.parent is not None:
        return False
    last_start = (parent.path / CONFIG_FILE).stat().st_mtime
    for source in parent_config.data.paths("train"):
        for file in training_files(source, ()):
            if not os.path.isfile(file) or os.path.getmtime(file) > last_start:
                return False
    return True
