"""Download the models and datasets that a config names into the Hugging Face cache."""

from collections.abc import Iterator

from orarl.config.schema import Config
from orarl.data.readers.hub import HUB, open_dataset
from orarl.models.hub import locate
from orarl.workers.rewards.classifier import folder_of, is_classifier


def fetch(config: Config) -> Iterator[str]:
    """Download each of them in turn, and yield a line that says where it is."""
    model_folder = locate(config.model.path, revision=config.model.revision)
    yield f"{config.model.path} is in {model_folder}"

    for split in ("train", "val"):
        for source in config.data.paths(split):
            if source.startswith(HUB):
                dataset = open_dataset(source, f"data.{split}_files", split)
                yield f"{source} has {len(dataset)} {split} records in the cache"

    teacher = config.teacher.path
    if teacher:
        yield f"{teacher} is in {locate(teacher, 'teacher.path')}"

    for reward in config.rewards():
        if is_classifier(reward):
            yield f"{reward} is in {folder_of(reward)}"

    segmenter = config.validation.segmenter
    if segmenter:
        yield f"{segmenter} is in {locate(segmenter, 'validation.segmenter', tokenizer=False)}"
