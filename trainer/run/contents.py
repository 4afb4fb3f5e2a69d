"""Which settings, code and files decide what a run is."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from orarl.algorithm.settings import AlgorithmConfig
from orarl.config.schema import KEYS, Config
from orarl.data.sources import training_files
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.runtime import redaction
from orarl.trainer.dataset.examples import TrainingSet
from orarl.trainer.run import exported
from orarl.trainer.run.checkpoints import REWARD
from orarl.trainer.run.fingerprint import ADAPTER, MODEL, SOURCES, TEACHER, RunContents, weights_fingerprint
from orarl.trainer.validation import ValidationSet
from orarl.workers.rewards import classifier

TOOLS, METHOD = "the tools' code", "the method's code"
READING = "data.columns", "data.encoding", "data.fields"
# Of these, a run knows what they lead to.
BY_CONTENT = (
    "model.path",
    "model.revision",
    "model.adapter",
    "teacher.path",
    "data.format_prompt",
    "data.encoding",
    "data.fields",
)


def method_of_records(config: Config) -> AlgorithmConfig:
    """As the records see it: supervised steps need oracles too."""
    return replace(config.algorithm, oracle=True) if config.trainer.sft_steps else config.algorithm


def users_code(config: Config) -> dict[str, Sequence[str]]:
    """The parts that may be the user's code, by what they are."""
    method, tasks = (
        config.algorithm,
        [config.data.task, *(own.task for own in config.data.source_settings("train", "val"))],
    )
    parts = [*method.collect, *method.stages, method.estimator, method.loss, *method.terms, config.model.family or ""]
    return {
        REWARD: [*(name for name in config.rewards() if not classifier.is_classifier(name)), *filter(None, tasks)],
        TOOLS: [*config.tools.functions, *filter(None, [config.env.factory])],
        METHOD: parts,
    }


def contents_of(config: Config, files: ModelFiles, training: TrainingSet, validation: ValidationSet) -> RunContents:
    settings, data = config.settings(), config.data
    fixed = {key: value for key, value in settings.items() if not KEYS[key][1]["free"] and key not in BY_CONTENT}
    trained = enumerate(
        (source.reward, source.max_new_tokens, source.weight) for source in data.source_settings("train")
    )
    fixed[SOURCES] = [(number, *source) for number, source in trained if any(source)]
    teacher = config.teacher.path if config.teacher.weight else None
    reading = {key: settings[key] for key in READING}
    reading["sources"] = [source._replace(name=None, format_prompt=None) for source in data.source_settings("train")]

    # An argument that is read from the environment is hidden among the settings, and so counts here, in a digest.
    arguments = {key: redaction.hide_named(value) for key, value in fixed.items() if isinstance(value, dict)}
    reward_models = [Path(classifier.folder_of(name)) for name in config.rewards() if classifier.is_classifier(name)]
    of_reward = [arguments.pop("reward.kwargs"), *map(weights_fingerprint, reward_models)]
    return RunContents(
        settings=fixed,
        unchecked={key: value for key, value in settings.items() if key not in fixed},
        reading=reading,
        sources=[name for source in data.paths("train") for name in training_files(source, ())],
        templates=list(exported.templates(config).values()),
        weights={
            MODEL: Path(files.folder),
            TEACHER: Path(locate(teacher, "teacher.path")) if teacher else None,
            ADAPTER: Path(config.model.adapter) if config.model.adapter else None,
        },
        code=users_code(config),
        arguments={REWARD: of_reward, METHOD: {key: value for key, value in arguments.items() if value}},
        files=files,
        training=training,
        validation=validation,
    )
