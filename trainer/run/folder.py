"""Read and write the files of a run folder. The report imports this module, so it loads no torch."""

import json
import logging
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import yaml
from filelock import FileLock, Timeout
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orarl.errors import InputError, saving
from orarl.models.hub import PROTOCOL
from orarl.redaction import hide, variable_holding
from orarl.runtime import atomic
from orarl.trainer.run import layout
from orarl.trainer.run.changes import Change
from orarl.trainer.run.checkpoints import Checkpoints
from orarl.trainer.run.layout import FORMAT, MALFORMED, ConstantResponse, RunMetadata
from orarl.trainer.run.migrations.files import upgrade_change, upgrade_metadata

logger = logging.getLogger(__name__)
SAMPLE_FILE = re.compile(r"(?:train|val)_step_(?P<step>\d+)\.jsonl?")


class RunFolder:
    """The files of one run. Nothing is cached, so it may be read while another process trains in it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / layout.CHECKPOINTS_FOLDER)
        self.metadata_file = path / layout.METADATA_FILE
        self.config_file = path / layout.CONFIG_FILE
        self.metrics_file = path / layout.METRICS_FILE
        self.changes_file = path / layout.CHANGES_FILE

    def exists(self) -> bool:
        """Tell whether a run has taken this folder."""
        return self.metadata_file.is_file()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder, and make it a run folder if it is new. The lock ends with the process, however that ends."""
        setting = f"trainer.output_dir={self.path}"
        try:
            taken = [name for name in layout.RESERVED_NAMES if (self.path / name).exists()]
            if taken and not self.exists():
                raise InputError(
                    f"{setting} is not a run folder, and a run would overwrite its {taken[0]}. Choose another."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"{setting} is in use by another run. Stop that one, or choose another folder.") from error
        except OSError as error:
            raise InputError(f"{setting} cannot be written: {error}. Choose another folder.") from error
        with lock:
            if not self.exists():
                self.write_metadata(RunMetadata())
            self.check_format()
            yield

    # run.json

    @property
    def metadata(self) -> RunMetadata:
        """The contents of `run.json`. An absent or damaged file reads as a new run's; `check_format` reports that."""
        try:
            return self._read_metadata()
        except (OSError, *MALFORMED):  # InputError is a ValueError
            return RunMetadata()

    def write_metadata(self, metadata: RunMetadata) -> None:
        """Replace `run.json`."""
        atomic.write_text(self.metadata_file, atomic.to_json(metadata.to_json()))

    def update_metadata(self, **values: Any) -> None:
        """Change these fields of `RunMetadata` in `run.json`."""
        self.write_metadata(replace(self.metadata, **values))

    def check_format(self) -> None:
        """Check that `run.json` is whole, and that no later release wrote it."""
        try:
            self._read_metadata()
        except InputError:
            raise
        except MALFORMED as error:
            raise InputError(
                f'{self.metadata_file} is damaged. Restore it, or write {{"format": {FORMAT}}} in it.'
            ) from error

    def _read_metadata(self) -> RunMetadata:
        saved = json.loads(self.metadata_file.read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{self.path} was made by a later orarl. Upgrade to open it.")
        return RunMetadata.from_json(upgrade_metadata(saved))

    def began_earlier(self) -> bool:
        """Tell whether the folder holds a run to resume, or a comparison's finished one, from an earlier release."""
        is_kept = bool(self.checkpoints.steps()) or (self.path / layout.COMPARED_FILE).exists()
        return is_kept and self.metadata.began_in_format < FORMAT

    def base_copy(self, model_path: str) -> str | None:
        """Return the run's `base/`, if it is a copy of what `model_path` held and the run has a checkpoint on it."""
        base = self.path / layout.BASE_FOLDER
        is_same_model = self.metadata.base == str(Path(model_path).expanduser().absolute())
        if is_same_model and base.is_dir() and self.checkpoints.steps():
            return str(base)
        return None

    # config.yaml

    def write_config(self, settings: Mapping[str, Any]) -> None:
        """Write the settings, which are given by dotted key, as a recipe that repeats the run."""
        tree: dict[str, Any] = {}
        for key, value in settings.items():
            *section_names, name = key.split(".")
            section = tree
            for section_name in section_names:
                section = section.setdefault(section_name, {})
            section[name] = _as_recipe_value(value, hide(value, key))
        atomic.write_text(self.config_file, OmegaConf.to_yaml(tree))

    def settings(self, keys: Collection[str], resolve: bool = False) -> dict[str, Any]:
        """Return what `config.yaml` holds of these dotted keys. With `resolve`, interpolations are filled in."""
        try:
            tree = yaml.safe_load(self.config_file.read_bytes()) if self.config_file.exists() else {}
        except yaml.YAMLError as error:
            raise InputError(f"{self.config_file} is damaged: {error}. Restore it.") from error
        found = {}
        for key in keys:
            with suppress(KeyError, TypeError):
                found[key] = _look_up(tree, key)
        if not resolve:
            return found
        try:
            return cast(dict, OmegaConf.to_container(OmegaConf.create(found), resolve=True))
        except OmegaConfBaseException as error:
            reason = str(error).splitlines()[0]
            raise InputError(f"{self.config_file} takes a secret from the environment: {reason}. Set it.") from error

    # How the records were read

    def write_schemas(self, schemas: Mapping[str, Any]) -> None:
        """Store the schema of each source."""
        atomic.write_text(self.path / layout.SETUP_FOLDER / "schemas.json", atomic.to_json(schemas, indent=1))

    def write_unused(self, dropped: Mapping[str, list[str]], without_oracle: Mapping[str, list[str]]) -> None:
        """Store the rows that were dropped, and those without an oracle. Each argument lists rows by reason."""
        self._write_rows(layout.DROPPED_ROWS_FILE, dropped)
        self._write_rows(layout.ROWS_WITHOUT_ORACLE_FILE, without_oracle)

    def _write_rows(self, file_name: str, rows_by_reason: Mapping[str, list[str]]) -> None:
        lines = ({"reason": reason, "row": row} for reason, rows in rows_by_reason.items() for row in rows)
        atomic.write_lines(self.path / file_name, lines)

    def listed_rows(self, file_name: str) -> list[str]:
        """Return the rows in one of the two files that `write_unused` writes."""
        return [line["row"] for line in _read_lines(self.path / file_name)]

    # changes.jsonl

    def changes(self) -> list[Change]:
        """Return what was different whenever the run was resumed or branched."""
        return [Change.from_json(upgrade_change(line)) for line in _read_lines(self.changes_file)]

    def write_changes(self, changes: Iterable[Change]) -> None:
        """Replace `changes.jsonl`."""
        atomic.write_lines(self.changes_file, [change.to_json() for change in changes])

    def record_changes(self, step: int, changes: Collection[Change]) -> None:
        """Log these changes, and store them as holding after `step`. A repeated start stores none twice."""
        if not changes:
            return
        recorded = self.changes()
        for change in changes:
            logger.warning("After step %d, %s.", step, change.text.rstrip("."))
            if not any(known.step == step and known.text == change.text for known in recorded):
                recorded.append(replace(change, step=step))
        self.write_changes(recorded)

    # Metrics and samples

    def log(self, metrics: dict[str, Any]) -> None:
        """Append a step's metrics, and wait until they are on disk."""
        row = {"step": metrics["step"], **dict(sorted(metrics.items()))}
        with saving(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(atomic.to_json(row) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def history(self) -> list[dict[str, Any]]:
        """Return the metrics of each logged step. A last line that a kill cut short is left out."""
        if not self.metrics_file.exists():
            return []
        *whole_lines, _unfinished = self.metrics_file.read_bytes().split(b"\n")
        try:
            return [json.loads(line) for line in whole_lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{self.metrics_file} has a line that is not JSON ({error}). Remove it.") from error

    def scores(self, until: float = math.inf) -> list[dict[str, Any]]:
        """Return the metrics of the validated steps up to `until` whose `val/score` can be compared with the last."""
        rows = [row for row in self.history() if row.get("val/score") is not None and row["step"] <= until]
        if not rows:
            return []
        breaks = [change.step for change in self.changes() if change.breaks_scores and change.step < rows[-1]["step"]]
        last_break = max(breaks, default=-1)
        return [row for row in rows if row["step"] > last_break]

    def exported_step(self) -> int | None:
        """Return the step that `model/` holds, or None if there is no export or the run has gone on since."""
        history = self.history()
        if not history or self.metadata.exported_at not in (None, history[-1]["step"]):
            return None
        try:
            return json.loads((self.path / layout.MODEL_FOLDER / PROTOCOL).read_bytes())["step"]
        except (OSError, *MALFORMED):
            return None

    def reported_validation(self) -> dict[str, Any] | None:
        """Return the metrics that stand for the run: those of its exported step, or else of its last validation."""
        validations = {row["step"]: row for row in self.history() if "val/failures" in row}
        if not validations:
            return None
        return validations.get(self.exported_step(), validations[max(validations)])

    def write_constant_response(self, constant: ConstantResponse | None) -> None:
        """Store the best constant response, or that there is none."""
        path = self.path / layout.CONSTANT_FILE
        with saving(path):
            atomic.write_lines(path, [constant._asdict()] if constant else [])

    def constant_response(self) -> ConstantResponse | None:
        """Return the best constant response, if the run has one."""
        lines = _read_lines(self.path / layout.CONSTANT_FILE)
        return ConstantResponse(**lines[0]) if lines else None

    def samples(self, split: str, step: int) -> Path:
        """Return the path of a step's `train` or `val` samples."""
        return self.path / layout.SAMPLES_FOLDER / f"{split}_step_{step:06d}.jsonl"

    def answers(self, step: int) -> list[dict[str, Any]]:
        """Return the responses of a step's validation, each with its reward. A step without one has none."""
        path = self.samples("val", step)
        try:
            return _read_lines(path)
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). Remove it.") from error

    def rewind(self, step: int) -> None:
        """Delete the metrics and samples after `step`, as that work will be done again.

        The line of `step` itself goes too. Its checkpoint holds those metrics, and they are logged again from there.
        """
        atomic.write_lines(self.metrics_file, [row for row in self.history() if row["step"] < step])
        for folder in (layout.SAMPLES_FOLDER, layout.SIDECAR_FOLDER):
            for path in list(self.path.glob(f"{folder}/*")):
                match = SAMPLE_FILE.fullmatch(path.name)
                if match and int(match["step"]) > step:
                    path.unlink()


def scores_of(answers: Iterable[Mapping[str, Any]]) -> list[float]:
    """Return the scores in a validation's lines. A response on which the reward failed has none."""
    return [line["reward"]["overall"] for line in answers if line["reward"]]


def prompt_ids_of(answers: Iterable[Mapping[str, Any]]) -> list[int]:
    """Return for each of a validation's lines the index of the first one with an equal prompt."""
    return [line.get("prompt_id", index) for index, line in enumerate(answers)]


def _read_lines(path: Path) -> list[Any]:
    """Read a JSONL file. One that is absent has no lines."""
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except FileNotFoundError:
        return []


def _look_up(tree: Any, dotted_key: str) -> Any:
    for name in dotted_key.split("."):
        tree = tree[name]
    return tree


def _as_recipe_value(value: Any, hidden: Any) -> Any:
    """Return what `config.yaml` holds for a value. `hidden` is the same value without its secrets.

    A secret that came from the environment is read from there again. In other text, `${` is escaped, so that OmegaConf
    does not take it for an interpolation.
    """
    if isinstance(value, dict):
        return {key: _as_recipe_value(item, hidden[key]) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_recipe_value(item, hidden_item) for item, hidden_item in zip(value, hidden, strict=False)]
    variable = variable_holding(value) if hidden != value else None
    if variable:
        return f"${{oc.env:{variable}}}"
    if isinstance(hidden, str):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", hidden)  # backslashes before it are doubled
    return hidden
