"""A checkpoint as a model. It is made from the run's folder and the starting model, and needs no data."""

from dataclasses import replace
from pathlib import Path

from orarl.config.schema import KEYS, Config
from orarl.errors import InputError
from orarl.models.copying import copy_small_files
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.tasks import CUSTOM, TASKS
from orarl.trainer.run import export, exported, trust
from orarl.trainer.run.checkpoint_ref import CheckpointRef
from orarl.trainer.run.checkpoints import TENSORS
from orarl.trainer.run.inherited import saved_settings
from orarl.trainer.run.protocol import Protocol
from orarl.workers.weights import offline

READ = [key for key in KEYS if key.startswith(("model.", "data.", "rollout.", "algorithm.name"))]


class Checkpoint:
    """Making one checks all that can be checked without loading weights."""

    def __init__(self, point: CheckpointRef, trust_remote_code: bool = False) -> None:
        self.point, run = point, point.run.path
        self.config = config = Config().with_settings(saved_settings(point.run, READ))
        if (run / "base").is_dir():
            self.config = config = config.with_settings({"model.path": str(run / "base")})
        folder = locate(config.model.path, revision=config.model.revision)
        if not trust_remote_code:
            self._check_code(folder)
        self.files = ModelFiles(folder, config.model)
        self.protocol = replace(self._protocol(), step=point.step, merged_adapter=config.model.lora_rank > 0)
        self.state = point.state()
        if not point.started_from(Path(self.files.folder)):
            raise InputError(
                f"{config.model.path} no longer holds the weights that {run} started from, which its checkpoints "
                "build on. Restore them."
            )
        self.compute = self.protocol.compute_dtype or config.model.dtype.replace("auto", "float32")
        self.dtype = "float32" if config.model.lora_rank else self.compute  # as in the run's own model/

    def write_small_files(self, folder: Path) -> None:
        """All but the weights."""
        copy_small_files(self.files, folder, self.dtype, self.config.data.template_kwargs)
        self.protocol.write(folder)

    def write_model(self, folder: Path, dtype: str | None = None) -> None:
        given = self.files, self.config.model, self.config.data.template_kwargs
        offline.write_merged(self.point.folder / TENSORS, *given, folder, dtype or self.dtype, self.compute)
        self.protocol.write(folder)

    def write_adapter(self, folder: Path, dtype: str | None = None) -> None:
        offline.write_adapter(self.point.folder / TENSORS, self.files, self.config.model, folder, dtype or self.dtype)
        export.complete_adapter(folder, self.protocol, self.files)

    def _check_code(self, folder: str) -> None:
        """Refuse the code that opening the model would run, unless this user has allowed that same code."""
        model = self.config.model
        if model.trust_remote_code and not trust.is_model_trusted(folder):
            code = f"the code that comes with {model.path}"
        elif model.family and not trust.is_trusted(model.family):
            code = f"model.family={model.family}"
        else:
            return
        raise InputError(
            f"{self.point.run.path} needs {code}. You have not run that code as it is now, so it is not run unasked. "
            "Allow it with --trust-remote-code in orarl.export, or elsewhere with model.trust_remote_code=true."
        )

    def _protocol(self) -> Protocol:
        """Read the run's protocol. A run that has stored none, such as a branch that is starting, has its config."""
        run = self.point.run
        if protocol := Protocol.read(run.path / export.DESCRIPTION) or Protocol.read(run.path / "model"):
            return protocol
        config = Config().with_settings(saved_settings(run, list(KEYS)))
        limit = config.validation.max_new_tokens or config.rollout.token_limit
        return replace(exported.protocol_of(config), token_limits=dict.fromkeys((*TASKS, CUSTOM), limit))
