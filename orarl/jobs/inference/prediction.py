"""From a file of records to the same file with responses."""

import logging
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from orarl.config.schema import Config
from orarl.jobs.inference.model import opened
from orarl.jobs.inference.progress import REMEDY, Progress, open_progress
from orarl.jobs.inference.responses import UNSCORED, Responder
from orarl.jobs.inference.tables import Table
from orarl.runtime import atomic

logger = logging.getLogger(__name__)


def predict(asked: Config, output: Path, column: str) -> int:
    """Return the number of records. Responses gather in a file beside `output`, from which the same call goes on."""
    with opened(asked, UNSCORED) as model:
        table = Table(model.config.data, output, column)
        responder = Responder(model)
        with open_progress(output.with_name(f"{output.name}.progress")) as progress:
            done = progress.resume(responder)
            if done < responder.count:
                _respond(responder, progress, done)
            with atomic.writing(output, REMEDY):
                table.write(progress.responses())
    return responder.count


def _respond(responder: Responder, progress: Progress, done: int) -> None:
    truncated = 0
    bar = tqdm(desc="Predicting", total=responder.count, initial=done, unit="record", disable=None)
    with bar, closing(responder(done)) as chunks:
        for chunk in chunks:
            progress.add(chunk)
            truncated += sum(bool(response.truncated) for responses in chunk for response in responses)
            bar.update(len(chunk))
    if truncated:
        logger.warning("The token limit cut off %d responses. rollout.max_new_tokens sets it.", truncated)
