"""Replace the digests in an old checkpoint's fingerprint by today's.

Formats 1 and 2 took other digests, and fewer. Each old one is taken again, in the old way, of what the command has
now. If it matches, that part is the same, and gets today's digest. If it does not, the old digest stays, so the usual
comparison then finds the change. A part that the old format did not record is taken to be the same.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from orarl.data.entries import path_of
from orarl.data.sources import expand
from orarl.redaction import HIDDEN
from orarl.runtime.digests import DIGEST_LENGTH, digest
from orarl.trainer.run.changes import Change, ChangeKind, Part
from orarl.trainer.run.fingerprint import (
    OBJECT_PARTS,
    RunContents,
    as_text,
    changed_keys,
    code_files,
    is_setting,
    scoring_of_sources,
    tokenizer_files,
    tokens_fingerprint,
    weights_fingerprint,
)
from orarl.trainer.run.layout import (
    DROPPED_ROWS_FILE,
    FORMAT,
    ROWS_WITHOUT_ORACLE_FILE,
    CheckpointState,
    PinnedDefaults,
    RunFingerprint,
)
from orarl.trainer.run.migrations import format_1_fixes
from orarl.trainer.run.migrations.files import NOT_RECORDED, upgrade_fingerprint_keys
from orarl.trainer.run.migrations.settings import EARLIER_BEHAVIOUR, pinned_defaults

if TYPE_CHECKING:
    from orarl.trainer.run.folder import RunFolder
    from orarl.types import Example

# The old formats hashed this many evenly spaced blocks of each weight file.
SAMPLED_BLOCKS = 64
SAMPLED_BLOCK_BYTES = 4096


def upgraded_state(
    run: RunFolder, state: CheckpointState, contents: RunContents, fingerprint: RunFingerprint, finished: bool = False
) -> tuple[CheckpointState, list[Change]]:
    """Return the state in today's format, and what this release changes for its run. Nothing is written.

    `contents` and `fingerprint` are the command's. A state that is in today's format is returned as it is.
    """
    if state.format == FORMAT:
        return state, []
    upgrade = _Upgrade(run, state.format, state.fingerprint, contents, fingerprint)
    upgraded_fingerprint = upgrade.compare(pinned_defaults(run), finished)
    state = replace(state, format=FORMAT, fingerprint=upgraded_fingerprint)
    if upgrade.restarts_draws:
        state = state.with_new_draws()
    elif upgrade.restarts_supervised_draws:
        state = state.with_new_draws(supervised_only=True)
    return state, upgrade.changes


def rewrite_states(run: RunFolder, old: CheckpointState, new: CheckpointState) -> None:
    """Write every checkpoint's state in today's format. `new` is what `upgraded_state` made of `old`, the newest."""
    if old.format == FORMAT:
        return

    def upgrade(state: CheckpointState) -> CheckpointState:
        if state.format == FORMAT:  # an earlier try was killed half-way
            return state
        # An earlier checkpoint that had another reward or validation set must still differ from the newest.
        differing = {
            key: value
            for key, value in state.fingerprint.may_change.items()
            if value != old.fingerprint.may_change.get(key)
        }
        fingerprint = replace(new.fingerprint, may_change=new.fingerprint.may_change | differing)
        state = replace(state, format=FORMAT, fingerprint=fingerprint)
        if any(phase.draws is None for phase in new.phases):
            state = state.with_new_draws(supervised_only=new.phases[-1].draws is not None)
        return state

    run.checkpoints.rewrite_states(upgrade)


def is_same_comparison_run(
    run: RunFolder, saved: Mapping[str, Any], contents: RunContents, fingerprint: RunFingerprint
) -> bool:
    """Tell whether a `compared.json` of format 1, which lay in run folders of format 2, describes this same run."""
    old = RunFingerprint(**upgrade_fingerprint_keys(saved["fixed"], saved["watched"]))
    upgraded = _Upgrade(run, 2, old, contents, fingerprint).compare(pinned={}, finished=True)
    return not changed_keys(upgraded.entries, fingerprint.entries)


def started_from(state: CheckpointState, folder: Path) -> bool:
    """Tell whether a checkpoint of any format builds on the weights in this folder."""
    take_digest = weights_fingerprint if state.format == FORMAT else sampled_weights_fingerprint
    return state.fingerprint.must_match[Part.MODEL_WEIGHTS] == take_digest(folder)


def sampled_weights_fingerprint(folder: Path) -> str:
    """Hash a sample of each weight file, which is all that formats 1 and 2 know of a model."""
    hasher = hashlib.sha256()
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))):
        size = path.stat().st_size
        with path.open("rb") as file:
            for block in range(SAMPLED_BLOCKS):
                file.seek(size * block // SAMPLED_BLOCKS)
                hasher.update(file.read(SAMPLED_BLOCK_BYTES))
    return hasher.hexdigest()[:DIGEST_LENGTH]


class _Upgrade:
    """The comparison of one old fingerprint with the command's contents. Its attributes hold what it has found."""

    def __init__(
        self, run: RunFolder, old_format: int, old: RunFingerprint, contents: RunContents, today: RunFingerprint
    ) -> None:
        self.run = run
        self.old_format = old_format
        self.old = old
        self.contents = contents
        self.today = today

        self.must_match = today.must_match | old.must_match
        self.may_change = dict(today.may_change)
        self.inputs = NOT_RECORDED
        self.changes: list[Change] = []
        self.restarts_draws = False
        self.restarts_supervised_draws = False

    def compare(self, pinned: PinnedDefaults, finished: bool) -> RunFingerprint:
        """Return the old fingerprint with today's digest for each part that is the same."""
        self._compare_settings(pinned)
        self._note_pinned(pinned)
        self._compare_weights()
        self._compare_code(finished)
        self._compare_training_rows()
        self._compare_validation(finished)
        return RunFingerprint(must_match=self.must_match, may_change=self.may_change, inputs=self.inputs)

    def _note(self, text: str) -> None:
        self.changes.append(Change.of(ChangeKind.RELEASE_NOTE, note=text))

    def _compare_settings(self, pinned: PinnedDefaults) -> None:
        """Write the old settings as today's text. Format 1 left secrets in, and format 2 hid more than we do."""
        old = self.old.must_match
        values = {key: json.loads(text) for key, text in old.items() if is_setting(key) or key == Part.SOURCE_SETTINGS}
        values |= {key: pin.used for key, pin in pinned.items() if key in self.today.must_match}
        self.must_match |= as_text(values)
        for key, text in self.today.must_match.items():
            if key in old and _could_redact_to(text, old[key]):
                self.must_match[key] = text

    def _note_pinned(self, pinned: PinnedDefaults) -> None:
        """Name the settings that the run keeps only because this release would choose others."""
        known = {*EARLIER_BEHAVIOUR, *self.run.metadata.pinned_defaults}
        words = [f"{key}={json.dumps(pinned[key].used)}" for key in sorted(pinned) if key not in known]
        if words:
            self.changes.append(Change.of(ChangeKind.SETTINGS_PINNED, settings=", ".join(words)))

    def _compare_weights(self) -> None:
        for part, folder in self.contents.weights.items():
            old_digest = self.old.must_match.get(part, "").strip('"')
            if folder and old_digest == sampled_weights_fingerprint(folder):
                self.must_match[part] = self.today.must_match[part]

    def _compare_code(self, finished: bool) -> None:
        """Compare the user's files with the redacted copies that format 2 kept. An object cannot be compared."""
        copies: dict[str, list[str]] = {}
        for path in (self.run.path / "setup" / "code").rglob("*.py"):
            if path.name != "__init__.py":  # copies are matched by their file's name, and this one says too little
                copies.setdefault(path.name, []).append(_read_source(path))

        def is_edited(path: Path) -> bool:
            source = _read_source(path)
            return path.name in copies and not any(_could_redact_to(source, copy) for copy in copies[path.name])

        for part, names in self.contents.code.items():
            if part in self.old.may_change and any(is_edited(path) for path in code_files(names)):
                self.may_change[part] = self.old.may_change[part]

        if finished:  # an unfinished run goes on, as it would have in its own release
            for part in OBJECT_PARTS.values():
                if part in self.today.must_match:
                    self.must_match[part] = NOT_RECORDED

    def _compare_training_rows(self) -> None:
        """Accept the rows if they give the same tokens, or if it is this release that makes other ones of them."""
        training = self.contents.training
        if self.old_format == 1:
            examples_then = self._examples_of_format_1()
            tokens_then = tokens_fingerprint(examples_then)
            is_same_pool = _prompts(examples_then) == _prompts(training.examples)
        else:
            tokens_then = self.today.must_match[Part.TRAINING_TOKENS]  # format 2 took this digest as we do
            is_same_pool = self.old.may_change[Part.POOL] == self.today.may_change[Part.POOL]
        is_same_tokens = self.old.must_match[Part.TRAINING_TOKENS] == tokens_then

        is_explained = not is_same_tokens and self._explain_other_tokens()
        if is_same_tokens or is_explained:
            self.must_match[Part.TRAINING_TOKENS] = self.today.must_match[Part.TRAINING_TOKENS]
            self.inputs = self.today.inputs

        if self.old_format == 1:
            for note in format_1_fixes.oracle_notes(self.contents):
                self._note(note)
        elif is_same_tokens:
            self._compare_oracles()

        if is_explained or (is_same_tokens and not is_same_pool):
            self.changes.append(Change.of(ChangeKind.DRAWS_RESTARTED))
            self.restarts_draws = True

    def _explain_other_tokens(self) -> bool:
        """Note why the same files now give other tokens. Return False if it must be the files that changed."""
        if not self._has_same_file_names("train"):
            return False
        is_untouched = self._is_untouched("train")
        reasons = format_1_fixes.token_notes(self.contents) if self.old_format == 1 else []
        if reasons and not is_untouched:  # the files may have changed as well
            self.may_change[Part.TRAINING_TEXT] = NOT_RECORDED
        if not reasons and is_untouched:
            reasons = ["this release makes other prompts or labels of the same files"]
        for reason in reasons:
            self._note(reason)
        return bool(reasons)

    def _compare_oracles(self) -> None:
        """Supervised steps draw from the records that have an oracle, so their order depends on which do."""
        without_oracle: set[str] = set()
        for rows in self.contents.training.without_oracle.values():
            without_oracle.update(_row_id(row) for row in rows)
        without_oracle_then = {_row_id(row) for row in self.run.listed_rows(ROWS_WITHOUT_ORACLE_FILE)}
        if without_oracle != without_oracle_then:
            self._note(f"other records have an oracle now, and {len(without_oracle)} have none")
            self.restarts_supervised_draws = True

    def _examples_of_format_1(self) -> list[Example]:
        """Return the examples that format 1 trained on. It also dropped those whose oracle it could not use."""
        examples = self.contents.training.written
        dropped = self.run.listed_rows(DROPPED_ROWS_FILE)
        dropped_places = {row.partition(": ")[0] for row in dropped}
        if any(example.record.where in dropped_places for example in examples):
            return [example for example in examples if example.record.where not in dropped_places]
        dropped_ids = {_row_id(row) for row in dropped}  # the project has moved
        return [example for example in examples if _row_id(example.record.where) not in dropped_ids]

    def _compare_validation(self, finished: bool) -> None:
        old_digest = self.old.may_change.get(Part.VALIDATION)
        if old_digest is None or not self.contents.validation.examples:
            return
        if old_digest == _validation_digest_of_format_2(self.contents):
            return
        if finished and self._is_untouched("val"):
            self.changes.append(Change.of(ChangeKind.PART_DIFFERS_IN_RELEASE, Part.VALIDATION))
        else:
            self.may_change[Part.VALIDATION] = old_digest

    def _has_same_file_names(self, split: str) -> bool:
        key = f"data.{split}_files"
        paths_then = _paths(self.run.settings([key]).get(key))
        paths_now = _paths(self.contents.other_settings[key])
        return [os.path.basename(path) for path in paths_then] == [os.path.basename(path) for path in paths_now]

    def _is_untouched(self, split: str) -> bool:
        """Tell whether a split's files, and all that reads them, are as they were when the run last started.

        The old formats hold no digest of a file, so only its time can show that.
        """
        contents = self.contents
        if not self._has_same_file_names(split):
            return False

        settings = {**contents.other_settings, **contents.reading}
        keys = list(contents.reading)
        if split == "val":
            keys += [key for key in contents.other_settings if key.startswith("validation.")]
        if any(settings[key] != value for key, value in self.run.settings(keys).items()):
            return False

        files_key = f"data.{split}_files"
        files: list[str | Path] = [*contents.templates, *tokenizer_files(Path(contents.files.folder))]
        for path in _paths(settings[files_key]):
            files += expand(path, files_key)
        for names in contents.code.values():
            files += code_files(names)
        last_start = self.run.config_file.stat().st_mtime if self.run.config_file.exists() else 0
        return all(os.path.getmtime(file) <= last_start for file in files if os.path.exists(file))


def _validation_digest_of_format_2(contents: RunContents) -> str:
    examples = contents.validation.examples
    media_sizes = []
    for example in examples:
        media_sizes += [media.size for media in example.prompt.media]
    sources = [as_text({"": list(scoring)}) for scoring in scoring_of_sources(examples) if any(scoring)]
    return digest([tokens_fingerprint(examples), contents.validation.limits, media_sizes, *sources])


def _could_redact_to(text: str, redacted: str) -> bool:
    """Tell whether hiding parts of `text` could have given `redacted`."""
    pattern = ".+?".join(re.escape(piece) for piece in redacted.split(HIDDEN))
    return re.fullmatch(pattern, text) is not None


def _read_source(path: Path) -> str:
    return path.read_bytes().decode(errors="backslashreplace")


def _paths(entries: list[Any] | None) -> list[str]:
    return [path_of(entry) for entry in entries or ()]


def _prompts(examples: list[Example]) -> list[Any]:
    return [example.prompt for example in examples]


def _row_id(row: str) -> str:
    """Return "train.jsonl line 3" for "/data/train.jsonl line 3: the reason". That stays when a project moves."""
    match = re.match(r"(.*? (?:line|row) \d+)(?::|$)", row, re.DOTALL)
    return PurePath(match[1]).name if match else row
