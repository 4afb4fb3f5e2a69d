"""Metrics of masks, and the segmenter that turns a response's hints into masks."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from orarl.errors import InputError
from orarl.jobs.evaluate import evaluate
from orarl.models.hub import locate
from orarl.prompts.records.row_by_row import make_record
from orarl.tasks.video.mask_metrics import boundary_f_measure, mask_metrics, overlap
from orarl.tasks.video.segmentation import Hints
from orarl.trainer import validation
from orarl.trainer.run.settings import load_config
from orarl.workers.segmenter import Segmenter, labelled_frames
from tests.helpers import tiny, tiny_vision
from tests.helpers.scoring import encode_rle

HINTS = Hints(
    boxes=(100, 200, 600, 900),
    positive_points=((200, 300), (300, 400), (500, 800)),
    negative_points=((0, 0), (900, 100), (999, 999)),
    time=1.0,
)
IMAGE_MASK_PIXELS = 50 * 40


def rectangle(left, top, right, bottom, size=(64, 96)):
    mask = np.zeros(size, dtype=bool)
    mask[top:bottom, left:right] = True
    return mask


@pytest.fixture(scope="module")
def segmenter_dir(tmp_path_factory):
    return tiny_vision.save_segmenter(tmp_path_factory.mktemp("sam2"))


@pytest.fixture
def image_row(tmp_path):
    Image.new("RGB", (48, 32), "red").save(tmp_path / "a.png")
    return {
        "problem": "Find it.",
        "task": "segmentation",
        "image": "a.png",
        "data_type": "image",
        "segmentation_output": encode_rle(rectangle(10, 10, 60, 50)),
    }


@pytest.fixture
def video_row(tmp_path):
    tiny_vision.write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)
    rles = {str(frame): encode_rle(rectangle(frame, 5, frame + 40, 50)) for frame in (0, 10, 15)}
    return {
        "problem": "Find it.",
        "task": "segmentation",
        "video": "clip.mp4",
        "data_type": "video",
        "segmentation_output": {"rle": rles, "fps": 10},
    }


def test_ciou_pools_pixels_and_giou_averages_images():
    small = overlap([rectangle(0, 0, 2, 2)], [rectangle(1, 0, 3, 2)], video=False)
    large = overlap([rectangle(0, 0, 9, 10)], [rectangle(0, 0, 10, 10)], video=False)
    assert mask_metrics([small, large]) == pytest.approx({"ciou": 92 / 106, "giou": (1 / 3 + 0.9) / 2})


def test_j_and_f_average_frames_and_two_empty_masks_agree():
    empty = rectangle(0, 0, 0, 0)
    square = rectangle(10, 10, 30, 30)
    elsewhere = rectangle(60, 10, 80, 30)
    video = overlap([square, empty, empty, elsewhere], [square, empty, square, square], video=True)
    assert mask_metrics([video]) == {"j": 0.5, "f": 0.5, "j&f": 0.5}


def test_boundaries_match_within_a_tolerance():
    square = rectangle(10, 10, 30, 30)
    assert boundary_f_measure(rectangle(11, 10, 31, 30), square) == 1
    assert 0.4 < boundary_f_measure(rectangle(14, 10, 34, 30), square) < 0.5  # Only the top and the bottom still meet.


def test_video_masks_meet_their_own_frames_and_hints_are_scaled(segmenter_dir, video_row, tmp_path, monkeypatch):
    record = make_record("", video_row, None, False, tmp_path)
    segmenter = Segmenter(str(segmenter_dir), torch.device("cpu"))
    inputs = {}
    add_inputs = segmenter.processor.add_inputs_to_inference_session

    def note_inputs(session, **kwargs):
        inputs.update(kwargs)
        return add_inputs(session, **kwargs)

    monkeypatch.setattr(segmenter.processor, "add_inputs_to_inference_session", note_inputs)
    result = segmenter(HINTS, record)
    assert labelled_frames(record)[0].times == (0, 1, 1.5)
    assert inputs["frame_idx"] == 1
    assert inputs["input_boxes"][0][0] == pytest.approx([9.6, 12.8, 57.6, 57.6])
    assert result.video
    assert 0 < result.j < 1


def test_evaluation_reports_them_and_scores_an_unreadable_response_zero(
    segmenter_dir, image_row, video_row, tmp_path, monkeypatch
):
    readable = f"<answer>{json.dumps(HINTS._asdict())}</answer>"
    response_by_line = {"1": readable, "2": readable, "3": "no idea"}
    as_response = validation.as_response

    def as_scripted_response(completion, record, files):
        return as_response(completion, record, files)._replace(text=response_by_line[record.where[-1]])

    monkeypatch.setattr(validation, "as_response", as_scripted_response)
    model_dir = tiny_vision.save_model(tmp_path / "model", "smolvlm")
    settings = [
        f"model.path={model_dir}",
        "rollout.max_new_tokens=2",
        f"data.val_files={tiny.write_jsonl(tmp_path / 'val.jsonl', [image_row, video_row, image_row])}",
        f"trainer.output_dir={tmp_path}",
    ]
    metrics = evaluate(load_config([*settings, f"validation.segmenter={segmenter_dir}"], train=False))["benchmark"]
    predictions = (tmp_path / "predictions.jsonl").read_text().splitlines()
    image, video, unreadable = (json.loads(line)["mask"] for line in predictions)
    assert unreadable["j"] == 0
    assert unreadable["union"] == IMAGE_MASK_PIXELS
    assert image["intersection"] > 0
    assert metrics["ciou"] == image["intersection"] / (image["union"] + IMAGE_MASK_PIXELS)
    assert metrics["giou"] == image["j"] / 2
    assert metrics["j&f"] == (video["j"] + video["f"]) / 2

    with pytest.raises(InputError, match="validation.segmenter"):
        evaluate(load_config([*settings, f"validation.segmenter={model_dir}"], train=False))


@pytest.mark.slow
def test_the_real_sam2_finds_a_box_and_tracks_it_backwards(tmp_path):
    truths = [rectangle(40, 60, 140, 160, size=(240, 320)), rectangle(60, 60, 160, 160, size=(240, 320))]
    for index, truth in enumerate(truths):
        pixels = np.where(truth[..., None], (200, 30, 30), 230).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    masks = {"rle": {str(index): encode_rle(truth) for index, truth in enumerate(truths)}}
    row = {"problem": "?", "task": "segmentation", "video": ["0.png", "1.png"], "segmentation_output": masks}
    hints = Hints(
        boxes=(187, 250, 500, 667),
        positive_points=((250, 350), (350, 450), (450, 600)),
        negative_points=((50, 50), (800, 500), (300, 900)),
        time=1.0,
    )
    folder = locate("facebook/sam2.1-hiera-tiny", "validation.segmenter", tokenizer=False)
    result = Segmenter(folder, torch.device("cpu"))(hints, make_record("", row, None, False, tmp_path))
    assert result.j > 0.9
    assert result.f > 0.9
