"""Turn a reply's box and points into masks with SAM2, and compare them with the record's own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from orarl.data.media.frames import MediaError, decode
from orarl.errors import RunError
from orarl.tasks.video.mask_metrics import Overlap, overlap
from orarl.tasks.video.masks import decode_mask, mask_at, mask_track, nearest
from orarl.tasks.video.segmentation import Hints, kind_of
from orarl.types import Media, Record


def labelled_frames(record: Record) -> tuple[Media, list[np.ndarray]]:
    """The frames that have a mask, at its size, and those masks. Raises `ValueError` if the record has none."""
    video = kind_of(record) == "video"
    track = mask_track(record.fields) if video else []
    found = [decode_mask(rle) for _, rle in track] if video else [mask_at(record.fields, None)]
    masks = [mask for mask in found if mask is not None]
    if not masks or len(masks) < len(found) or len({mask.shape for mask in masks}) > 1:
        raise ValueError("its segmentation_output is missing, unreadable, or of several sizes")
    if len(record.media) != 1 or record.media[0].kind != kind_of(record):
        raise ValueError(f"it needs exactly one {kind_of(record)}")
    source, times = record.media[0].source, tuple(time for time, _ in track)
    if isinstance(source, tuple) and len(source) != len(masks):
        raise ValueError(f"it has {len(source)} frames but {len(masks)} masks")
    if isinstance(source, str | bytes) and list(times) != sorted(set(times)):
        raise ValueError("its masks have no rising times; give fps or duration")
    return Media(kind_of(record), source, (masks[0].shape[0], masks[0].shape[1]), times), masks


def segment_all(worker: Any, jobs: Sequence[tuple[Hints | None, Record]], folder: str) -> list[Overlap]:
    """What a rank does with its share of the replies."""
    segmenter = Segmenter(folder, worker.device)
    return [segmenter(hints, record) for hints, record in jobs]


class Segmenter:
    """SAM2, prompted with a reply's box and points."""

    def __init__(self, folder: str, device: torch.device) -> None:
        from transformers import Sam2VideoModel, Sam2VideoProcessor

        self.processor, self.device = Sam2VideoProcessor.from_pretrained(folder), device
        self.model: Any = Sam2VideoModel.from_pretrained(folder, dtype=torch.float32, use_kernels=False).to(device)

    def __call__(self, hints: Hints | None, record: Record) -> Overlap:
        """A reply that cannot be read scores 0."""
        media, truths = labelled_frames(record)
        video = media.kind == "video"
        if hints is None or (video and hints.time is None):
            return Overlap(video, 0, int(sum(truth.sum() for truth in truths)), 0.0, 0.0)
        try:
            frames = decode(media)
        except MediaError as error:
            raise RunError(f"{record.where}: {error}.") from error
        start = nearest(mask_track(record.fields), hints.time or 0) if video else 0
        return overlap(self.masks(frames, hints, start), truths, video)

    @torch.inference_mode()
    def masks(self, frames: np.ndarray, hints: Hints, start: int) -> list[np.ndarray]:
        """The hints are for frame `start`; the object is tracked from there, both ways. An image is one frame."""
        size = frames.shape[1:3]
        scale = np.array(size[::-1]) / 1000
        session = self.processor.init_video_session(
            video=frames, inference_device=self.device, processing_device="cpu", video_storage_device="cpu"
        )
        self.processor.add_inputs_to_inference_session(
            session,
            frame_idx=start,
            obj_ids=1,
            input_points=[[(np.array([*hints.positive_points, *hints.negative_points]) * scale).tolist()]],
            input_labels=[[[1, 1, 1, 0, 0, 0]]],
            input_boxes=[[(np.array(hints.boxes) * np.tile(scale, 2)).tolist()]],
        )
        masks = {}
        for reverse in (False, True):
            for output in self.model.propagate_in_video_iterator(session, start, reverse=reverse):
                masks[output.frame_idx] = self.processor.post_process_masks([output.pred_masks], [size])[0][0, 0]
        return [masks[number].cpu().numpy() for number in range(len(frames))]
