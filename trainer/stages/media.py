"""Have each rank decode the media of its groups, and skip a group whose file has broken since the start."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from orarl.batch import Metrics, take
from orarl.errors import RunError
from orarl.trainer.stage import Context, Stage
from orarl.types import Media

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)


class LoadMedia(Stage):
    """Leaves out a group whose media cannot be decoded any more."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.broken: set[str] = set()  # each file, or the record that holds its bytes

    def enabled(self) -> bool:
        return self.context.loader.has_media

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        columns = data.non_tensor_batch
        failures = self.context.workers.load_media(columns["prompt"], columns["rank"])
        kept = []
        for row, example in enumerate(columns["example"]):
            failed = [media for media in example.prompt.media if media in failures]
            if failed:
                self._count_failure(example.record.where, failed[0], failures[failed[0]])
            else:
                kept.append(row)
        return take(data, kept), {"media/failures": len(data) - len(kept)}

    def _count_failure(self, where: str, media: Media, reason: str) -> None:
        self.broken.add(media.source if isinstance(media.source, str) else where)
        limit = self.config.media.max_failures
        if len(self.broken) > limit:
            raise RunError(
                f"{where}: {reason}. That is more broken files than media.max_failures={limit}. Restore the files or "
                "raise it, then run again to resume."
            )
        logger.warning("%s is skipped: %s.", where, reason)

    def state_dict(self) -> dict[str, Any]:
        return {"broken": sorted(self.broken)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.broken = set(state["broken"])
