"""Delete this file once trainer/build.py uses `orarl.trainer.dataset.cache`."""  # TEMPORARY

from orarl.config.schema import Config
from orarl.trainer.dataset import cache
from orarl.trainer.run import exported, provenance
from orarl.trainer.run.contents import method_of_records
from orarl.trainer.run.fingerprint import tokenizer_files


def RecordCache(config: Config, folder: str | None, began_earlier: bool) -> cache.RecordCache:
    return cache.RecordCache(
        config,
        method=method_of_records(config),
        model_folder=folder,
        began_earlier=began_earlier,
        templates=exported.templates(config).values(),
        tokenizer_files=tokenizer_files,
        packages=provenance.packages,
    )
