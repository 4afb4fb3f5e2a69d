"""Write a checkpoint as a model. That takes the run's folder and the model that it started from, but no data."""

from dataclasses import replace
from pathlib import Path

from orarl.config.schema import KEYS, Config
from orarl.errors import InputError
from orarl.models.copying import copy_small_files
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.tasks import CUSTOM, TASKS
from orarl.trainer.run import export, protocol_config, trust
from orarl.trainer.run.checkpoint_ref import CheckpointRef
from orarl.trainer.run.checkpoints import TENSORS
from orarl.trainer.run.folder import RunFolder
from orarl.trainer.run.inherited import saved_settings
from orarl.trainer.run.protocol import Protocol
from orarl.workers.weights import offline

# Only these settings of the run are read. Others may take a secret from an environment variable that is now unset.
NEEDED_KEYS = [key for key in KEYS if key.startswith(("model.", "data.", "rollout.", "algorithm.name"))]


class Checkpoint:
    """A checkpoint that can be written as a model. The constructor makes every check that needs no weights loaded."""

    def __init__(self, ref: CheckpointRef, trust_remote_code: bool = False) -> None:
        self.ref = ref
        self.config = _read_config(ref.run)
        model = self.config.model
        base_folder = locate(model.path, revision=model.revision)
        if not trust_remote_code:
            self._check_code_is_trusted(base_folder)
        self.files = ModelFiles(base_folder, model)
        self.protocol = replace(_read_protocol(ref.run), step=ref.step, merged_adapter=model.lora_rank > 0)
        self.state = ref.state()
        if not ref.started_from(Path(self.files.folder)):
            raise InputError(
                f"{model.path} no longer holds the weights that {ref.run.path} started from, which its checkpoints "
                "build on. Restore them."
            )
        self.compute_dtype = self.protocol.compute_dtype or model.dtype.replace("auto", "float32")
        self.default_dtype = "float32" if model.lora_rank else self.compute_dtype  # as in the run's model/

    def write_small_files(self, folder: Path) -> None:
        """Write all of the model but its weights."""
        copy_small_files(self.files, folder, self.default_dtype, self.config.data.template_kwargs)
        self.protocol.write(folder)

    def write_model(self, folder: Path, dtype: str | None = None) -> None:
        """Write the whole model, with any LoRA adapter merged into it."""
        offline.write_merged(
            self.ref.folder / TENSORS,
            self.files,
            self.config.model,
            self.config.data.template_kwargs,
            folder,
            dtype or self.default_dtype,
            self.compute_dtype,
        )
        self.protocol.write(folder)

    def write_adapter(self, folder: Path, dtype: str | None = None) -> None:
        """Write only the LoRA adapter, in peft's layout."""
        tensors = self.ref.folder / TENSORS
        offline.write_adapter(tensors, self.files, self.config.model, folder, dtype or self.default_dtype)
        export.complete_adapter(folder, self.protocol, self.files)

    def _check_code_is_trusted(self, base_folder: str) -> None:
        """Refuse the code that opening the model would run, unless this user has allowed that same code before."""
        model = self.config.model
        if model.trust_remote_code and not trust.is_model_trusted(base_folder):
            code = f"the code that comes with {model.path}"
        elif model.family and not trust.is_trusted(model.family):
            code = f"model.family={model.family}"
        else:
            return
        raise InputError(
            f"{self.ref.run.path} needs {code}. You have not run that code as it is now, so it is not run unasked. "
            "Allow it with --trust-remote-code in orarl export, or elsewhere with model.trust_remote_code=true."
        )


def _read_config(run: RunFolder) -> Config:
    """Return the run's settings. If the run keeps a copy of the model that it started from, `model.path` is that."""
    config = Config().with_settings(saved_settings(run, NEEDED_KEYS))
    base_copy = run.path / "base"
    if base_copy.is_dir():
        config = config.with_settings({"model.path": str(base_copy)})
    return config


def _read_protocol(run: RunFolder) -> Protocol:
    """Return the run's protocol. For a run that has stored none, such as a new branch, make it from the config."""
    stored = Protocol.read(run.path / export.DESCRIPTION) or Protocol.read(run.path / "model")
    if stored:
        return stored
    config = Config().with_settings(saved_settings(run, list(KEYS)))
    limit = config.validation.max_new_tokens or config.rollout.token_limit
    return replace(protocol_config.protocol_of(config), token_limits=dict.fromkeys([*TASKS, CUSTOM], limit))
