"""Train, score and generate from Python. The commands are thin shells around this.

torch takes seconds to import, so each function imports what it needs when it is called.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orarl.errors import InputError, Stopped

if TYPE_CHECKING:
    from orarl.config.schema import Config

PathLike = str | os.PathLike[str]


class Run:
    """A run folder, live or finished. Each property reads what is there now."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        if not (self.path / "run.json").is_file():
            raise InputError(f"{path} is not a run folder. Name a run's output_dir.")

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict per step. Step 0 is the validation before training."""
        from orarl.trainer.run.folder import RunFolder

        folder = RunFolder(self.path)
        folder.check_format()
        return folder.history()

    @property
    def score(self) -> float | None:
        """`val/score` of the last validation; None if there was none, or if the reward failed in it."""
        return next((step.get("val/score") for step in reversed(self.metrics) if "val/failures" in step), None)

    @property
    def model(self) -> Path:
        """The folder of the export, which is written when the run ends."""
        return self.path / "model"

    def summary(self) -> str:
        """What the command prints at the end."""
        from orarl.trainer.logs.summary import run_summary
        from orarl.trainer.run.folder import RunFolder

        return run_summary(RunFolder(self.path))

    def report(self, output: PathLike | None = None, steps: int = 20, groups: int = 8) -> Path:
        """Write the report page, by default into the run folder, and return its path."""
        from orarl.reporting.page import write_report

        return write_report([self.path], Path(output or self.path / "report.html"), steps, groups)


def train(
    model: PathLike,
    train: Any = None,
    val: Any = None,
    *,
    task: Any = None,
    reward: Any = None,
    algorithm: str | None = None,
    output_dir: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> Run:
    """Train `model`, a hub name or a folder. The same call again resumes.

    `train` and `val` are each a path, a list of dicts, a `datasets.Dataset` or a DataFrame. `task` is a name or a
    subclass of `orarl.tasks.Task`, and `reward` any function or a list of them. `settings` holds any other config key.

    A function or class counts as changed unless its whole pickle is equal, and the call is then refused. With `resume`,
    the run in `output_dir` goes on all the same, and records the change.
    """
    with _as_guest():
        given = {
            "data.train_files": _source(train, "train"),
            "data.val_files": _source(val, "val"),
            "algorithm": algorithm,
        }
        config = _config(model, task, reward, output_dir, given, settings, train=True)
        if config.trainer.dry_run:
            raise InputError("trainer.dry_run gives no run to return. Use it with python -m orarl.main.")
        return train_with(config, resume)


def score(
    model: PathLike,
    records: Any,
    *,
    task: Any = None,
    reward: Any = None,
    output_dir: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
) -> dict[str, Any]:
    """Answer each record greedily and score it, as `python -m orarl.evaluate` does. Returns its `evaluation.json`.

    `source` names the source of the model's run whose settings the records get.
    """
    with _as_guest():
        given = {"data.val_files": _as_source(_source(records, "records"), source)}
        return score_with(_config(model, task, reward, output_dir, given, settings, train=False))


def generate(
    model: PathLike,
    prompts: Any,
    *,
    task: Any = None,
    settings: Mapping[str, Any] | None = None,
    source: str | None = None,
) -> list[Any]:
    """Return a response to each prompt: text, chat messages, a record or a table's row.

    An export is prompted as in validation. Responses are greedy unless `settings` ask for samples, and with `rollout.n`
    above 1 each prompt gets a list of them.
    """
    if isinstance(prompts, str | dict):
        raise InputError("prompts is a single prompt. Put it in a list.")
    is_table = hasattr(prompts, "columns")  # iterating over a DataFrame gives the names of its columns
    prompts = prompts if is_table else list(prompts)
    if not len(prompts):
        return []
    with _as_guest():
        from orarl.jobs.inference import jobs

        parts = [(range(len(prompts)), prompts)] if is_table else _by_form(prompts)
        files = [_source(records, "prompts") for _, records in parts]
        config = _config(model, task, None, None, {"data.val_files": _as_source(files, source)}, settings, train=False)
        bare = not is_table and not any(isinstance(prompt, dict) for prompt in prompts)
        by_place = dict(
            zip((place for places, _ in parts for place in places), jobs.generate(config, bare), strict=True)
        )
    responses = [by_place[place] for place in range(len(prompts))]
    return [of_prompt if len(of_prompt) > 1 else of_prompt[0] for of_prompt in responses]


def train_with(config: Config, resume: bool = False) -> Run:
    from orarl.jobs.export.scratch import remove_abandoned
    from orarl.trainer import build

    remove_abandoned()
    return Run(build.train(config, resume=resume).path)


def score_with(config: Config) -> dict[str, Any]:
    from orarl.jobs.inference import jobs

    return jobs.evaluate(config)


def _source(records: Any, name: str) -> Any:
    """What `data.train_files` would hold."""
    from orarl.data.readers.memory import in_memory

    paths = records if isinstance(records, list | tuple) and records else [records]
    if records is None or all(isinstance(path, str | os.PathLike) for path in paths):
        return records
    return in_memory(records, name)


def _by_form(prompts: list[Any]) -> list[tuple[Sequence[int], Any]]:
    """Split prompts into lists of records that one schema fits, each with its places among all."""
    from orarl.algorithm.groups import group_rows
    from orarl.data.columns import PROBLEM_KEYS

    records = [prompt if isinstance(prompt, dict) else {"prompt": prompt} for prompt in prompts]
    forms = group_rows(tuple(key for key in PROBLEM_KEYS if key in record) for record in records)
    return [(places, [records[place] for place in places]) for places in forms.values()]


def _as_source(files: Any, source: str | None) -> Any:
    """Give each of the files the name of a source of the model's run."""
    if source is None:
        return files
    return [{"path": path, "name": source} for path in (files if isinstance(files, list | tuple) else [files])]


def _config(
    model: PathLike,
    task: Any,
    reward: Any,
    output_dir: PathLike | None,
    arguments: dict[str, Any],
    settings: Mapping[str, Any] | None,
    train: bool,
) -> Config:
    from orarl.config.loading import config_from

    arguments |= {"model.path": model, "data.task": task, "reward.function": reward, "trainer.output_dir": output_dir}
    given = {key: value for key, value in arguments.items() if value is not None}
    if twice := given.keys() & (settings or {}).keys():
        raise InputError(f"{twice.pop()} is given both as an argument and in settings. Remove one.")
    return config_from({**(settings or {}), **given}, train)


@contextmanager
def _as_guest() -> Iterator[None]:
    """Do in the caller's process what a command does in its own, and leave that process as it was."""
    from orarl.runtime.global_state import preserve_global_state

    try:
        with preserve_global_state():
            yield
    except Stopped as stop:  # the run has saved. Now the signal does what it would have done without us
        if stop.number != signal.SIGINT:
            signal.raise_signal(stop.number)
        raise KeyboardInterrupt from None
