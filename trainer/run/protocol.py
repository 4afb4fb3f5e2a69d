"""The evaluation protocol: one value that says how records become prompts, responses and scores.

Validation reads its settings from this value, and every export holds it as `orarl.json`. It has whole sections of the
config, so a new setting travels with the model unless `JOB_KEYS` names it.
"""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from orarl.config.trainer import ValidationConfig
from orarl.data.settings import DataConfig, MediaConfig
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.models.copying import is_foreign_link
from orarl.models.hub import PROTOCOL
from orarl.models.settings import ModelConfig
from orarl.options import changed, section, walk
from orarl.redaction import hide
from orarl.runtime import atomic
from orarl.tools.settings import ToolsConfig
from orarl.trainer.run.layout import ADAPTER_FOLDER, MALFORMED, METADATA_FILE, MODEL_FOLDER
from orarl.trainer.run.migrations.protocol import upgrade_protocol
from orarl.types import Example
from orarl.workers.rewards.settings import RewardConfig
from orarl.workers.rollout.settings import RolloutConfig

FORMAT = 3
# An export's copy of `data.format_prompt`. Those of single sources are numbered.
TEMPLATE = "orarl_prompt.jinja"
TEMPLATE_NAME = re.compile(r"orarl_prompt(_\d+)?\.jinja")

# The settings that each job chooses for itself. An export neither stores them nor may set them.
JOB_KEYS = (
    # Which weights are loaded, and which of them train.
    "model.path",
    "model.revision",
    "model.adapter",
    "model.trust_remote_code",
    "model.lora_rank",
    "model.lora_alpha",
    "model.lora_targets",
    "model.freeze",
    "model.train_vision",
    # Where the job's files are, and how they are saved.
    "data.train_files",
    "data.val_files",
    "data.val_share",
    "data.file_weights",
    "data.media_root",
    "data.encoding",
    # What suits the job's machine.
    "model.backend",
    "media.feature_cache_gb",
    "media.max_failures",
    "validation.batch_size",
    "rollout.name",
    "rollout.max_staleness",
    "rollout.max_batch_rows",
    "rollout.tensor_parallel",
    "rollout.gpu_memory_utilization",
    "rollout.engine_kwargs",
    "reward.processes",
    "reward.concurrency",
    "reward.device",
    "tools.processes",
    "tools.concurrency",
    "env.concurrency",
    # What only one kind of job does.
    "validation.allow_overlap",
    "validation.before_training",
    "validation.segmenter",
    # `Protocol.token_limits` holds what these led to.
    "rollout.max_new_tokens",
    "validation.max_new_tokens",
)


def names_code(key: str) -> bool:
    """Tell whether a setting may name code or a server. Any may, except those that are known to hold plain text."""
    if key.startswith(("data.", "rollout.")):
        return key in ("data.task", "data.release")
    return key not in ("reward.verdict", "reward.kwargs", "reward.judge.model", "reward.judge.rubric")


@dataclass(frozen=True)
class Protocol:
    """How a model is prompted and scored."""

    model: ModelConfig = section(ModelConfig)
    data: DataConfig = section(DataConfig)
    media: MediaConfig = section(MediaConfig)
    rollout: RolloutConfig = section(RolloutConfig)
    tools: ToolsConfig = section(ToolsConfig)
    env: EnvConfig = section(EnvConfig)
    reward: RewardConfig = section(RewardConfig)
    validation: ValidationConfig = section(ValidationConfig)
    seed: int = 42
    sources: Mapping[str, dict[str, Any]] = field(default_factory=dict)  # each one's entry without its path, by name
    token_limits: Mapping[str, int] = field(default_factory=dict)  # of a response, by task
    longest_label: int = 0  # in tokens, among the validation records
    tool_schemas: Sequence[Any] = ()  # of the tools and the environment's actions, for a server that runs neither
    compute_dtype: str | None = None
    merged_adapter: bool = False  # whether the weights beside it have an adapter merged in
    step: int | None = None

    def settings(self) -> dict[str, Any]:
        """Return the values that travel with the model, by dotted key."""
        return {key: value for key, value, _ in walk(self) if key not in JOB_KEYS}

    def response_limits(self, examples: Sequence[Example]) -> dict[str, int]:
        """Return the token limit of a response for each task of these examples."""
        tasks = sorted({example.record.task for example in examples})
        asked = self.validation.max_new_tokens
        return {task: asked or self.token_limits.get(task) or self.rollout.token_limit for task in tasks}

    def templates(self) -> dict[str, str]:
        """Return the paths of the prompt templates, by their names in an export."""
        of_sources = [source["format_prompt"] for source in self.sources.values() if "format_prompt" in source]
        paths = {}
        for index, path in enumerate(dict.fromkeys(of_sources), start=1):
            paths[f"orarl_prompt_{index}.jinja"] = path
        if self.data.format_prompt:
            paths[TEMPLATE] = self.data.format_prompt
        return paths

    def write(self, folder: Path) -> None:
        """Write `orarl.json` and the prompt templates. Secrets are left out."""
        templates = self.templates()
        stored = self._with_templates({path: name for name, path in templates.items()})
        saved = {
            "format": FORMAT,
            "step": self.step,
            # These three repeat settings, for servers that read the file.
            "max_new_tokens": max(self.token_limits.values()),
            "chat_template_kwargs": hide(self.data.template_kwargs),
            "media": asdict(self.validation.media_limits(self.media)),
            "max_new_tokens_by_task": dict(self.token_limits),
            "longest_label": self.longest_label,
            "tools": list(self.tool_schemas),
            "dtype": self.compute_dtype,
            "merged_adapter": self.merged_adapter,
            "seed": self.seed,
            "settings": {key: hide(value, key) for key, value in stored.settings().items()},
            "sources": hide(stored.sources),
        }
        atomic.write_text(folder / PROTOCOL, atomic.to_json(saved, indent=1, as_written=True))
        for name, path in templates.items():
            if Path(path) != folder / name:
                shutil.copyfile(path, folder / name)

    @classmethod
    def read(cls, folder: Path) -> Protocol | None:
        """Read an export's protocol of any format. Return None if the folder has none."""
        path = folder / PROTOCOL
        if not path.is_file():
            return None
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] > FORMAT:
                raise InputError(f"{path} has format {saved['format']}, from a later orarl. Upgrade to open it.")
            return cls._from_json(upgrade_protocol(saved, folder), folder)
        except InputError:
            raise
        except MALFORMED as error:
            raise InputError(f"{path} is damaged ({error!r}). Restore it, or export the model again.") from error

    @classmethod
    def of_adapter(cls, folder: Path) -> Protocol | None:
        """Read an adapter's protocol. A run's `adapter/` that has none shares that of the `model/` beside it."""
        protocol = cls.read(folder)
        is_in_run = folder.name == ADAPTER_FOLDER and (folder.parent / METADATA_FILE).is_file()
        if protocol is None and is_in_run:
            protocol = cls.read(folder.parent / MODEL_FOLDER)
        return replace(protocol, merged_adapter=False) if protocol else None

    @classmethod
    def _from_json(cls, saved: dict[str, Any], folder: Path) -> Protocol:
        protocol = cls(
            seed=saved["seed"],
            sources=saved["sources"],
            token_limits=saved["max_new_tokens_by_task"],
            longest_label=saved["longest_label"],
            tool_schemas=saved["tools"],
            compute_dtype=saved["dtype"],
            merged_adapter=saved["merged_adapter"],
            step=saved["step"],
        )
        unknown_keys = sorted(saved["settings"].keys() - protocol.settings().keys())
        if unknown_keys:
            raise InputError(
                f"{folder / PROTOCOL} sets {unknown_keys[0]}, which this orarl does not take from an export. Upgrade "
                "to open it, or remove that setting."
            )
        protocol = changed(protocol, saved["settings"])

        # An export may be someone else's, so it must not make us read any other file as a template.
        paths = {name: folder.absolute() / name for name in protocol.templates().values()}
        for name, path in paths.items():
            if not TEMPLATE_NAME.fullmatch(name) or not path.is_file() or is_foreign_link(path):
                raise InputError(f"{folder / PROTOCOL} names the template {name}, which is not beside it. Restore it.")
        return protocol._with_templates({name: str(path) for name, path in paths.items()})

    def _with_templates(self, new_paths: Mapping[str, str]) -> Protocol:
        """Return a copy in which each template's path is replaced."""
        sources = {name: dict(source) for name, source in self.sources.items()}
        for source in sources.values():
            if "format_prompt" in source:
                source["format_prompt"] = new_paths[source["format_prompt"]]
        template = self.data.format_prompt
        data = replace(self.data, format_prompt=new_paths[template] if template else None)
        return replace(self, data=data, sources=sources)
