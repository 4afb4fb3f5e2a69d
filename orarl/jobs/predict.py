"""Copy a file of records, with the model's response added to each."""

import logging
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from orarl.config.schema import Config
from orarl.jobs.generate import ResponseStream
from orarl.jobs.inference_model import REWARD_SETTINGS, open_model
from orarl.jobs.predict_output import OutputTable
from orarl.jobs.predict_progress import DISK_FULL_REMEDY, ProgressFile, open_progress
from orarl.runtime import atomic
from orarl.trainer.run.migrations.progress import pinned_settings

logger = logging.getLogger(__name__)


def predict(config: Config, output: Path, column: str) -> int:
    """Write `data.val_files` to `output` with the responses in `column`, and return the number of records.

    Until then the responses are kept in a file beside `output`, from which the same call resumes.
    """
    progress_file = output.with_name(f"{output.name}.progress")
    config = config.with_settings(pinned_settings(progress_file))
    with open_model(config, ignored=REWARD_SETTINGS) as model:
        table = OutputTable(model.config.data, output, column)
        stream = ResponseStream(model)
        with open_progress(progress_file) as progress:
            finished_count = progress.resume(stream)
            if finished_count < stream.record_count:
                _generate_remaining(stream, progress, finished_count)
            with atomic.reporting_write_errors(output, DISK_FULL_REMEDY):
                table.write(progress.read_responses())
    return stream.record_count


def _generate_remaining(stream: ResponseStream, progress: ProgressFile, finished_count: int) -> None:
    truncated_count = 0
    bar = tqdm(desc="Predicting", total=stream.record_count, initial=finished_count, unit="record", disable=None)
    # Closing the generator stops its workers, also after an error here.
    with bar, closing(stream.generate(skip=finished_count)) as chunks:
        for chunk in chunks:
            progress.append(chunk)
            for responses in chunk:
                truncated_count += sum(1 for response in responses if response.truncated)
            bar.update(len(chunk))
    if truncated_count:
        logger.warning("The token limit cut off %d responses. rollout.max_new_tokens sets it.", truncated_count)
