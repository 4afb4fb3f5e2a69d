"""A checkpoint as a model. It is made from the run's folder and the starting model, and needs no data."""

import json
import shutil
from pathlib import Path

from orarl import atomic
from orarl.config import exported
from orarl.config.inherited import saved_settings
from orarl.config.schema import KEYS, Config
from orarl.errors import InputError
from orarl.models.copying import copy_small_files
from orarl.models.files import ModelFiles
from orarl.models.hub import locate
from orarl.trainer import exports
from orarl.trainer.checkpoints import TENSORS
from orarl.trainer.identity import MODEL, weights_fingerprint
from orarl.trainer.points import Point
from orarl.workers.weights import offline

READ = [key for key in KEYS if key.startswith(("model.", "data.", "rollout.", "algorithm.name"))]


class Checkpoint:
    """Making one checks all that can be checked without loading weights."""

    def __init__(self, point: Point, trust_remote_code: bool = False) -> None:
        self.point, run = point, point.run.path
        self.config = config = Config().with_settings(saved_settings(point.run, READ))
        # A run of format 1 has a description only in its export, if it got that far.
        self.source = next((path for path in (run / exports.DESCRIPTION, run / "model") if exported.read(path)), None)
        self.described = exported.read(self.source) if self.source else {}
        trusted = trust_remote_code or (self.described and exported.is_trusted(Config(), self.described))
        if (config.model.family or config.model.trust_remote_code) and not trusted:
            raise InputError(
                f"{run} was not trained here, and its model needs code, which is not run unasked. Allow it with "
                "--trust-remote-code in orarl.export, or elsewhere with model.trust_remote_code=true."
            )
        if (run / "base").is_dir():
            self.config = config = config.with_settings({"model.path": str(run / "base")})
        self.files = ModelFiles(locate(config.model.path, revision=config.model.revision), config.model)
        self.state = point.state()
        if self.state["identity"][MODEL] != weights_fingerprint(Path(self.files.folder)):
            raise InputError(
                f"{config.model.path} no longer holds the weights that {run} started from, which its checkpoints "
                "build on. Restore them."
            )
        self.compute = self.described.get("dtype") or config.model.dtype.replace("auto", "float32")
        self.dtype = "float32" if config.model.lora_rank else self.compute  # as in the run's own model/

    def write_small_files(self, folder: Path) -> None:
        """All but the weights."""
        copy_small_files(self.files, folder, self.dtype, self.config.data.template_kwargs)
        self._describe(folder)

    def write_model(self, folder: Path, dtype: str | None = None) -> None:
        given = self.files, self.config.model, self.config.data.template_kwargs
        offline.write_merged(self.point.folder / TENSORS, *given, folder, dtype or self.dtype, self.compute)
        self._describe(folder)

    def write_adapter(self, folder: Path, dtype: str | None = None) -> None:
        offline.write_adapter(self.point.folder / TENSORS, self.files, self.config.model, folder, dtype or self.dtype)

    def _describe(self, folder: Path) -> None:
        if self.source:
            return exports.add_description(self.source, folder, step=self.point.step)
        data, limit = self.config.data, self.config.rollout.token_limit
        described = {"format": 1, "max_new_tokens": limit, "chat_template_kwargs": data.template_kwargs, "media": None}
        atomic.write_text(folder / exports.SETTINGS, json.dumps(described | {"step": self.point.step}))
        if data.format_prompt:
            shutil.copyfile(data.format_prompt, folder / exports.TEMPLATE)
