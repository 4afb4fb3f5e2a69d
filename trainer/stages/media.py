"""Have each rank decode the media of its groups, and skip a group whose file has broken since the start."""

from __future__ import annotations

import logging
from typing import TYPE_CHECKING, Any

from orarl.batch import Metrics, take
from orarl.errors import RunError
from orarl.trainer.stage import Context, Stage

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)


class LoadMedia(Stage):
    """Leaves out a group whose media cannot be decoded any more."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.broken: set[str] = set()  # each file, or the record that holds its bytes

    def enabled(self) -> bool:
        return self.context.source.has_media

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        columns, kept = data.non_tensor_batch, []
        broken = self.context.workers.load_media(columns["prompt"], columns["rank"])
        for row, example in enumerate(columns["example"]):
            if media := next((media for media in example.prompt.media if media in broken), None):
                self.broken.add(media.source if isinstance(media.source, str) else example.record.where)
                if len(self.broken) > self.config.media.max_failures:
                    raise RunError(
                        f"{example.record.where}: {broken[media]}. That is more broken files than media.max_failures="
                        f"{self.config.media.max_failures}. Restore the files or raise it, then run again to resume."
                    )
                logger.warning("%s is skipped: %s.", example.record.where, broken[media])
            else:
                kept.append(row)
        return take(data, kept), {"media/failures": len(data) - len(kept)}

    def state_dict(self) -> dict[str, Any]:
        return {"broken": sorted(self.broken)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.broken = set(state.get("broken", ()))  # format 1 counted draws, not files
