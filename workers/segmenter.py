"""Turn a response's box and points into masks with SAM2, and compare them with the record's masks."""

from typing import Any

import numpy as np
import torch

from orarl.data.media.frames import MediaError, decode
from orarl.errors import RunError
from orarl.tasks.video.mask_metrics import MaskOverlap, overlap
from orarl.tasks.video.masks import decode_mask, mask_at, mask_track, nearest
from orarl.tasks.video.segmentation import Hints, kind_of
from orarl.types import Media, Record

SegmentationJob = tuple[Hints | None, Record]  # the hints are None if the response could not be parsed

COORDINATE_RANGE = 1000  # responses give coordinates from 0 to this, whatever the frame's size
POINT_LABELS = [1, 1, 1, 0, 0, 0]  # three points on the object, and three off it


def labelled_frames(record: Record) -> tuple[Media, list[np.ndarray]]:
    """Return the frames that have a mask, at the masks' size, and the masks. Raise `ValueError` on a mismatch."""
    kind = kind_of(record)
    if kind == "video":
        track = mask_track(record.fields)
        times = tuple(time for time, _ in track)
        decoded = [decode_mask(encoded) for _, encoded in track]
    else:
        times = ()
        decoded = [mask_at(record.fields, None)]

    masks = [mask for mask in decoded if mask is not None]
    if not masks or len(masks) < len(decoded) or len({mask.shape for mask in masks}) > 1:
        raise ValueError("its segmentation_output is missing, unreadable, or of several sizes")
    if len(record.media) != 1 or record.media[0].kind != kind:
        raise ValueError(f"it needs exactly one {kind}")
    source = record.media[0].source
    if isinstance(source, tuple) and len(source) != len(masks):
        raise ValueError(f"it has {len(source)} frames but {len(masks)} masks")
    if isinstance(source, str | bytes) and list(times) != sorted(set(times)):
        raise ValueError("its masks have no rising times; give fps or duration")
    height, width = masks[0].shape
    return Media(kind, source, (height, width), times), masks


class Segmenter:
    """SAM2, prompted with a response's box and points."""

    def __init__(self, folder: str, device: torch.device) -> None:
        from transformers import Sam2VideoModel, Sam2VideoProcessor

        self.device = device
        self.processor = Sam2VideoProcessor.from_pretrained(folder)
        self.model: Any = Sam2VideoModel.from_pretrained(folder, dtype=torch.float32, use_kernels=False).to(device)

    def __call__(self, hints: Hints | None, record: Record) -> MaskOverlap:
        """Return the overlap of the predicted masks with the record's. A response without usable hints scores 0."""
        media, true_masks = labelled_frames(record)
        is_video = media.kind == "video"
        if hints is None or (is_video and hints.time is None):
            true_pixels = int(sum(mask.sum() for mask in true_masks))
            return MaskOverlap(is_video, 0, true_pixels, 0.0, 0.0)
        try:
            frames = decode(media)
        except MediaError as error:
            raise RunError(f"{record.where}: {error}.") from error
        start = nearest(mask_track(record.fields), hints.time or 0) if is_video else 0
        return overlap(self.masks(frames, hints, start), true_masks, is_video)

    @torch.inference_mode()
    def masks(self, frames: np.ndarray, hints: Hints, start: int) -> list[np.ndarray]:
        """Return a mask for each frame. The hints are for frame `start`, from which the object is tracked both ways.

        `frames` is [frames, height, width, 3]. An image is one frame.
        """
        height, width = frames.shape[1:3]
        scale = np.array([width, height]) / COORDINATE_RANGE
        points = np.array([*hints.positive_points, *hints.negative_points]) * scale
        box = np.array(hints.boxes) * np.tile(scale, 2)
        session = self.processor.init_video_session(
            video=frames, inference_device=self.device, processing_device="cpu", video_storage_device="cpu"
        )
        self.processor.add_inputs_to_inference_session(
            session,
            frame_idx=start,
            obj_ids=1,
            input_points=[[points.tolist()]],
            input_labels=[[POINT_LABELS]],
            input_boxes=[[box.tolist()]],
        )
        masks = {}
        for reverse in (False, True):
            for output in self.model.propagate_in_video_iterator(session, start, reverse=reverse):
                resized = self.processor.post_process_masks([output.pred_masks], [(height, width)])
                masks[output.frame_idx] = resized[0][0, 0]
        return [masks[index].cpu().numpy() for index in range(len(frames))]
