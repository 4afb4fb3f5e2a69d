"""Settings that a run keeps from its start, although the same command would now choose others.

`run.json` lists them under `kept`, each as [what the command asks for, what the run uses].
"""

from pathlib import Path

from orarl.config.help import groups
from orarl.config.recipes import method_settings
from orarl.config.schema import KEYS, Config
from orarl.trainer.run import migrations
from orarl.trainer.run.checkpoints import FORMAT
from orarl.trainer.run.folder import RunFolder


def kept_by(run: RunFolder) -> migrations.Kept:
    marker = run.marker()
    if marker["format"] >= FORMAT:
        return marker["kept"]
    name = run.settings(["algorithm.name"]).get("algorithm.name")
    method = method_settings(name) if name in groups()["algorithm"] else {}
    return migrations.kept_settings(run, {key: default for key, (default, _) in KEYS.items()}, method)


def with_kept_settings(config: Config) -> Config:
    """Where `trainer.output_dir` holds a run that can be resumed, return `config` with what that run keeps."""
    run, now = RunFolder(Path(str(config.trainer.output_dir))), config.settings()
    kept = kept_by(run) if run.checkpoints.steps() else {}
    return config.with_settings({key: used for key, (asked, used) in kept.items() if key in now and now[key] == asked})
