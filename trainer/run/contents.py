"""Gather the settings, code and files that decide what a run is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orarl import redaction
from orarl.algorithm.settings import AlgorithmConfig
from orarl.config.schema import KEYS, Config
from orarl.data.sources import training_files
from orarl.models.hub import locate
from orarl.trainer.run import protocol_config
from orarl.trainer.run.changes import Part
from orarl.trainer.run.fingerprint import RunContents, weights_fingerprint
from orarl.workers.rewards import classifier

if TYPE_CHECKING:
    from orarl.models.files import ModelFiles
    from orarl.trainer.dataset.training_set import TrainingSet
    from orarl.trainer.validation import ValidationSet

READING_KEYS = ("data.columns", "data.encoding", "data.fields")
# These count by what they lead to, such as the weights or the tokens, and not by their value.
KEYS_BY_CONTENT = (
    "model.path",
    "model.revision",
    "model.adapter",
    "teacher.path",
    "data.format_prompt",
    "data.encoding",
    "data.fields",
)


def method_of_records(config: Config) -> AlgorithmConfig:
    """Return the method that the records are prepared for. Supervised first steps need oracles, whatever follows."""
    if config.trainer.sft_steps:
        return replace(config.algorithm, oracle=True)
    return config.algorithm


def contents_of(config: Config, files: ModelFiles, training: TrainingSet, validation: ValidationSet) -> RunContents:
    """Return all that the run with this config is made of."""
    settings = config.settings()
    must_match = {
        key: value for key, value in settings.items() if not KEYS[key].option.free and key not in KEYS_BY_CONTENT
    }
    other_settings = {key: value for key, value in settings.items() if key not in must_match}
    must_match[Part.SOURCE_SETTINGS] = _source_settings(config)

    reading = {key: settings[key] for key in READING_KEYS}
    sources = config.data.source_settings("train")
    reading["sources"] = [source._replace(name=None, format_prompt=None) for source in sources]

    source_files = []
    for path in config.data.paths("train"):
        source_files += training_files(path, ())

    return RunContents(
        settings=must_match,
        other_settings=other_settings,
        reading=reading,
        sources=source_files,
        templates=list(protocol_config.template_paths(config).values()),
        weights=_weight_folders(config, files),
        code=_code_names(config),
        arguments=_arguments(config, must_match),
        files=files,
        training=training,
        validation=validation,
    )


def _source_settings(config: Config) -> list[tuple[Any, ...]]:
    """Return the index, rewards, token limit and weight of each training source that sets one of those."""
    entries = []
    for index, source in enumerate(config.data.source_settings("train")):
        if source.reward or source.max_new_tokens or source.weight:
            entries.append((index, source.reward, source.max_new_tokens, source.weight))
    return entries


def _weight_folders(config: Config, files: ModelFiles) -> dict[Part, Path | None]:
    teacher = config.teacher.path if config.teacher.weight else None
    adapter = config.model.adapter
    return {
        Part.MODEL_WEIGHTS: Path(files.folder),
        Part.TEACHER_WEIGHTS: Path(locate(teacher, "teacher.path")) if teacher else None,
        Part.ADAPTER_WEIGHTS: Path(adapter) if adapter else None,
    }


def _code_names(config: Config) -> dict[Part, Sequence[str]]:
    """Return the names of the parts that may be the user's code. A task counts with the rewards."""
    method = config.algorithm
    rewards = [name for name in config.rewards() if not classifier.is_classifier(name)]
    tasks = [config.data.task, *(source.task for source in config.data.source_settings("train", "val"))]
    tools = [*config.tools.functions, config.env.factory, config.env.agent]
    method_parts = [*method.collect, *method.stages, method.estimator, method.loss, *method.terms, config.model.family]
    return {
        Part.REWARD_CODE: [name for name in (*rewards, *tasks) if name],
        Part.TOOL_CODE: [name for name in tools if name],
        Part.METHOD_CODE: [name for name in method_parts if name],
    }


def _arguments(config: Config, settings: Mapping[str, Any]) -> dict[Part, Any]:
    """Return the free-form arguments, and the fingerprints of any reward models.

    Among the settings, an argument that is read from the environment is hidden. So it counts here, inside a digest,
    unless its name is that of a secret.
    """
    arguments = {key: redaction.hide_named(value) for key, value in settings.items() if isinstance(value, dict)}
    of_reward = [arguments.pop("reward.kwargs")]
    for name in config.rewards():
        if classifier.is_classifier(name):
            of_reward.append(weights_fingerprint(Path(classifier.folder_of(name))))
    of_method = {key: value for key, value in arguments.items() if value}
    return {Part.REWARD_CODE: of_reward, Part.METHOD_CODE: of_method}
