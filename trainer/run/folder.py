"""The run folder: its lock, its format, its config and its logs."""

import json
import logging
import math
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import reduce
from itertools import count
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple, cast

import yaml
from filelock import FileLock, Timeout
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orarl.errors import InputError, saving
from orarl.runtime import atomic
from orarl.runtime.redaction import hide, variable_holding
from orarl.trainer.run.checkpoints import FORMAT, REWARD, VALIDATION, Checkpoints

logger = logging.getLogger(__name__)
PLAIN = r"[A-Za-z0-9_./:+-]+"  # what Hydra reads without quotes
OURS = (
    *("config.yaml", "metrics.jsonl", "samples", "checkpoints", "model", "adapter", "base", "rich_completions"),
    *("dropped_rows.jsonl", "rows_without_oracle.jsonl", "changes.jsonl", "trackers.json", "setup"),
)


class Length(NamedTuple):
    """What a run's steps are planned from. It is chosen at the start, and stays if other records pass later."""

    supervised_steps: int
    records: int  # in an epoch


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.metrics_file = path / "metrics.jsonl"

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder. The lock goes with the process, however that ends."""
        key, marker = f"trainer.output_dir={self.path}", self.path / "run.json"
        try:
            if not marker.exists() and (found := [name for name in OURS if (self.path / name).exists()]):
                raise InputError(
                    f"{key} is not a run folder, and a run would overwrite its {found[0]}. Choose another."
                )
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise InputError(f"{key} is in use by another run. Stop that one, or choose another folder.") from error
        except OSError as error:
            raise InputError(f"{key} cannot be written: {error}. Choose another folder.") from error
        with lock:
            if not marker.exists():
                self.write_marker({})
            self.check_format()
            yield

    def check_format(self) -> None:
        marker = self.path / "run.json"
        try:
            later = json.loads(marker.read_bytes())["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f'{marker} is damaged. Restore it, or write {{"format": {FORMAT}}} in it.') from error
        if later:
            raise InputError(f"{self.path} was made by a later orarl. Upgrade to open it.")

    def marker(self) -> dict[str, Any]:
        """What `run.json` holds. One that is absent or damaged reads as a new run's; `claimed` reports the damage."""
        try:
            marker = {"kept": {}} | json.loads((self.path / "run.json").read_bytes())
            return {"began_in_format": marker["format"]} | marker
        except (OSError, ValueError, KeyError, TypeError):
            return {"format": FORMAT, "began_in_format": FORMAT, "kept": {}}

    def write_marker(self, content: dict[str, Any]) -> None:
        atomic.write_text(self.path / "run.json", atomic.to_json(content | {"format": FORMAT}))

    def write_config(self, settings: Mapping[str, Any]) -> None:
        """As a recipe that repeats the run."""
        tree: dict[str, Any] = {}
        for key, value in settings.items():
            *sections, name = key.split(".")
            reduce(lambda level, section: level.setdefault(section, {}), sections, tree)[name] = _as_recipe(
                value, hide(value, key)
            )
        atomic.write_text(self.path / "config.yaml", OmegaConf.to_yaml(tree))

    def settings(self, keys: Collection[str], resolve: bool = False) -> dict[str, Any]:
        """What `config.yaml` holds of these dotted keys. With `resolve`, as a command that reads it would have them."""
        path = self.path / "config.yaml"
        try:
            tree = yaml.safe_load(path.read_bytes()) if path.exists() else {}
        except yaml.YAMLError as error:
            raise InputError(f"{path} is damaged: {error}. Restore it.") from error
        found = {}
        for key in keys:
            with suppress(KeyError, TypeError):
                found[key] = reduce(getitem, key.split("."), tree)
        try:
            return cast(dict, OmegaConf.to_container(OmegaConf.create(found), resolve=True)) if resolve else found
        except OmegaConfBaseException as error:
            raise InputError(
                f"{path} takes a secret from the environment: {str(error).splitlines()[0]}. Set it."
            ) from error

    def write_schemas(self, schemas: Mapping[str, Any]) -> None:
        atomic.write_text(self.path / "setup" / "schemas.json", atomic.to_json(schemas, indent=1))

    def write_unused(self, dropped: Mapping[str, list[str]], without_oracle: Mapping[str, list[str]]) -> None:
        for name, listed in (("dropped_rows", dropped), ("rows_without_oracle", without_oracle)):
            lines = ({"reason": reason, "row": record} for reason, records in listed.items() for record in records)
            atomic.write_lines(self.path / f"{name}.jsonl", lines)

    def refuse_changes(self, changes: list[str], branch: Sequence[str] | None = None) -> None:
        """`branch` are the further settings with which the same command could start from this run's last step."""
        if not changes:
            return
        message = f"{self.path} holds a different run: {'; '.join(changes[:6])}. Undo that to resume it, or choose "
        message += "another trainer.output_dir."
        if branch is not None and (steps := self.checkpoints.steps()):
            free = next(path for n in count(1) if not (path := Path(f"{self.path}-branch{n}")).exists())
            places = {"start_from": f"{self.path}:{steps[-1]}", "output_dir": str(free)}
            words = [
                f"trainer.{key}={text if re.fullmatch(PLAIN, text) else json.dumps(text, ensure_ascii=False)}"
                for key, text in places.items()
            ]
            message += f" To go on from step {steps[-1]} with that change, add to this command: "
            message += shlex.join([*words, *branch])
        elif (self.path / "model").exists():
            message += f" To go on from its weights, also set model.path={self.path / 'model'}."
        raise InputError(message)

    def changes(self) -> list[dict[str, Any]]:
        path = self.path / "changes.jsonl"
        return list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []

    def record_changes(self, step: int, changes: list[str]) -> None:
        recorded = self.changes()
        for change in changes:
            logger.warning("After step %d, %s.", step, change.rstrip("."))
            if (entry := {"step": step, "change": change}) not in recorded:
                recorded.append(entry)
        if changes:
            atomic.write_lines(self.path / "changes.jsonl", recorded)

    def history(self) -> list[dict[str, Any]]:
        """The logged steps. A last line that a kill cut short is not one."""
        lines = self.metrics_file.read_bytes().split(b"\n")[:-1] if self.metrics_file.exists() else []
        try:
            return [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise InputError(f"{self.metrics_file} has a line that is not JSON ({error}). Remove it.") from error

    def scores(self, until: float = math.inf) -> list[dict[str, Any]]:
        """The steps up to `until` whose `val/score` compare, as they came after any change of reward or records."""
        changed = (entry["step"] for entry in self.changes() if entry["change"].startswith((VALIDATION, REWARD)))
        rows = [row for row in self.history() if row.get("val/score") is not None and row["step"] <= until]
        since = max((step for step in changed if rows and step < rows[-1]["step"]), default=-1)
        return [row for row in rows if row["step"] > since]

    def answers(self, step: int) -> list[dict[str, Any]]:
        """Those of that step's validation, if it has any."""
        try:
            return list(map(json.loads, self.samples("val", step).read_bytes().splitlines()))
        except FileNotFoundError:
            return []
        except ValueError as error:
            raise InputError(f"{self.samples('val', step)} is damaged ({error}). Remove it.") from error

    def samples(self, split: str, step: int) -> Path:
        return self.path / "samples" / f"{split}_step_{step:06d}.jsonl"

    def rewind(self, step: int) -> None:
        """Forget the work after `step`, which will be done again, and its own line, which its checkpoint holds."""
        atomic.write_lines(self.metrics_file, [row for row in self.history() if row["step"] < step])
        for path in (*self.path.glob("samples/*"), *self.path.glob("rich_completions/*")):
            if (match := re.fullmatch(r"(?:train|val)_step_(\d+)\.jsonl?", path.name)) and int(match[1]) > step:
                path.unlink()

    def log(self, metrics: dict[str, Any]) -> None:
        with saving(self.metrics_file), self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(atomic.to_json({"step": metrics["step"], **dict(sorted(metrics.items()))}) + "\n")
            file.flush()
            os.fsync(file.fileno())


def _as_recipe(value: Any, hidden: Any) -> Any:
    """`hidden`, with a secret from the environment read from there again, and other text safe from interpolation."""
    if isinstance(value, dict):
        return {key: _as_recipe(item, hidden[key]) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_as_recipe, value, hidden))
    if hidden != value and (variable := variable_holding(value)):
        return f"${{oc.env:{variable}}}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", hidden) if isinstance(hidden, str) else hidden
