"""Which settings, code and files decide what a run is, and what its training set is."""

import datetime
from collections.abc import Sequence
from dataclasses import astuple, replace
from pathlib import Path

from orarl import redaction
from orarl.algorithm.settings import AlgorithmConfig
from orarl.components import Inline
from orarl.config import exported
from orarl.config.schema import KEYS, Config
from orarl.data.sources import expand
from orarl.models.files import ModelFiles
from orarl.models.hub import SMALL_FILES, locate
from orarl.trainer import prepared
from orarl.trainer.checkpoints import REWARD
from orarl.trainer.dataset import TrainingSet
from orarl.trainer.identity import SOURCES, Identity, code_files, run_identity, weights_fingerprint
from orarl.trainer.validation import ValidationSet
from orarl.workers.rewards.classifier import is_classifier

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
    method, tasks = config.algorithm, [config.data.task, *(own.task for own in config.data.owns("train", "val"))]
    parts = [*method.collect, *method.stages, method.estimator, method.loss, *method.terms, config.model.family or ""]
    return {
        REWARD: [*(name for name in config.rewards() if not is_classifier(name)), *filter(None, tasks)],
        "the tools' code": [*config.tools.functions, *filter(None, [config.env.factory])],
        "the method's code": parts,
    }


def identity_of(config: Config, files: ModelFiles, training: TrainingSet, validation: ValidationSet) -> Identity:
    model = config.model
    fixed = {
        key: value for key, value in config.settings().items() if not KEYS[key][1]["free"] and key not in BY_CONTENT
    }
    trained = enumerate((own.reward, own.max_new_tokens, own.weight) for own in config.data.owns("train"))
    fixed[SOURCES] = [(number, *own) for number, own in trained if any(own)]
    teacher = config.teacher.path if config.teacher.weight else None
    fixed["the teacher"] = teacher and weights_fingerprint(Path(locate(teacher, "teacher.path")))
    fixed["the starting adapter"] = model.adapter and weights_fingerprint(Path(model.adapter))
    return run_identity(fixed, users_code(config), files, training, validation)


def records_key(config: Config, folder: str | None) -> str | None:
    """Of all that decides the training set; None if it is not to be kept."""
    data, model, code = config.data, config.model, users_code(config)
    names = [
        name for split in ("train", "val") for path in data.paths(split) for name in expand(path, f"data.{split}_files")
    ]
    inline = any(isinstance(name, Inline) for names in code.values() for name in names)  # its data may have changed
    if not data.train_files or data.release or inline or not prepared.worth_keeping(names):
        return None
    folder = folder or locate(model.path, weights=not config.trainer.dry_run, revision=model.revision)
    small = sorted(path for path in Path(folder).rglob("*") if any(map(path.match, SMALL_FILES)) and path.is_file())
    sources = code_files([name for names in code.values() for name in names if not is_classifier(name)])
    settings = {
        key: value
        for key, value in config.settings().items()
        if key.startswith(("data.", "sampler.", "reward.", "tools.", "env."))
    }
    others = (
        astuple(method_of_records(config)),
        model.family,
        config.rollout.max_new_tokens,
        bool(config.trainer.sft_steps),
        config.sampler.length and config.trainer.seed,
    )
    today = not data.date and any(b"strftime_now" in path.read_bytes() for path in small) and datetime.date.today()
    return prepared.key_of(
        [*map(Path, [*names, *exported.templates(config).values()]), *small, *sources],
        [redaction.hide(settings), others, today],
    )
