"""Download what a config needs, so that its jobs can run on nodes without internet.

Usage: python -m orarl.fetch [the job's own key=value ...]
"""

import sys

from orarl.cli import run_command
from orarl.config.schema import Config
from orarl.data.readers.hub import HUB, open_dataset
from orarl.models.hub import locate
from orarl.slurm import on_ray
from orarl.workers.rewards.classifier import folder_of, is_classifier


def job(config: Config) -> None:
    print(f"{config.model.path} is in {locate(config.model.path, revision=config.model.revision)}")
    for split in ("train", "val"):
        for source in (source for source in config.data.paths(split) if source.startswith(HUB)):
            print(
                f"{source} has {len(open_dataset(source, f'data.{split}_files', split))} {split} records in the cache"
            )
    if name := config.teacher.path:
        print(f"{name} is in {locate(name, 'teacher.path')}")
    for reference in filter(is_classifier, config.rewards()):
        print(f"{reference} is in {folder_of(reference)}")
    if name := config.validation.segmenter:
        print(f"{name} is in {locate(name, 'validation.segmenter', tokenizer=False)}")


if __name__ == "__main__":
    sys.argv[1:] = on_ray(sys.argv[1:])  # as the sbatch files do, so that the same arguments are valid
    run_command(job, __doc__, train=False)
