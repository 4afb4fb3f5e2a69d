import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools import mask as coco

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.jobs.inference import jobs
from orarl.models.hub import locate
from orarl.prompts.records.parsing import make_record
from orarl.tasks.video.mask_metrics import boundary_f, mask_metrics, overlap
from orarl.tasks.video.segmentation import Hints
from orarl.trainer import validation
from orarl.workers.segmenter import Segmenter, labelled_frames
from tests.helpers import tiny, tiny_vision

HINTS = Hints((100, 200, 600, 900), ((200, 300), (300, 400), (500, 800)), ((0, 0), (900, 100), (999, 999)), 1.0)


def box(left, top, right, bottom, size=(64, 96)):
    mask = np.zeros(size, dtype=bool)
    mask[top:bottom, left:right] = True
    return mask


def rle(mask):
    encoded = coco.encode(np.asfortranarray(mask.astype(np.uint8)))
    return {"size": encoded["size"], "counts": encoded["counts"].decode()}


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    return tiny_vision.save_segmenter(tmp_path_factory.mktemp("sam2"))


@pytest.fixture
def rows(tmp_path):
    Image.new("RGB", (48, 32), "red").save(tmp_path / "a.png")
    tiny_vision.write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)
    track = {"rle": {str(frame): rle(box(frame, 5, frame + 40, 50)) for frame in (0, 10, 15)}, "fps": 10}
    image = {"image": "a.png", "data_type": "image", "segmentation_output": rle(box(10, 10, 60, 50))}
    video = {"video": "clip.mp4", "data_type": "video", "segmentation_output": track}
    return [{"problem": "Find it.", "task": "segmentation"} | row for row in (image, video, image)]


def test_worked_values():
    small, large = (
        overlap([box(0, 0, 2, 2)], [box(1, 0, 3, 2)], False),
        overlap([box(0, 0, 9, 10)], [box(0, 0, 10, 10)], False),
    )
    assert mask_metrics([small, large]) == pytest.approx({"ciou": 92 / 106, "giou": (1 / 3 + 0.9) / 2})
    empty, square = box(0, 0, 0, 0), box(10, 10, 30, 30)
    video = overlap([square, empty, empty, box(60, 10, 80, 30)], [square, empty, square, square], True)
    assert mask_metrics([video]) == {"j": 0.5, "f": 0.5, "j&f": 0.5}


def test_boundaries_match_within_a_tolerance():
    assert boundary_f(box(11, 10, 31, 30), box(10, 10, 30, 30)) == 1
    assert 0.4 < boundary_f(box(14, 10, 34, 30), box(10, 10, 30, 30)) < 0.5  # only top and bottom still meet


def test_video_masks_meet_their_own_frames_and_hints_are_scaled(segmenter, rows, tmp_path, monkeypatch):
    record, subject, seen = (
        make_record("", rows[1], None, False, tmp_path),
        Segmenter(str(segmenter), torch.device("cpu")),
        [],
    )
    assert labelled_frames(record)[0].times == (0, 1, 1.5)
    add = subject.processor.add_inputs_to_inference_session
    monkeypatch.setattr(
        subject.processor, "add_inputs_to_inference_session", lambda s, **k: seen.append(k) or add(s, **k)
    )
    result = subject(HINTS, record)
    assert seen[0]["frame_idx"] == 1 and seen[0]["input_boxes"][0][0] == pytest.approx([9.6, 12.8, 57.6, 57.6])
    assert result.video and 0 < result.j < 1


def test_evaluation_reports_them_and_scores_an_unread_reply_zero(segmenter, rows, tmp_path, monkeypatch):
    reply = f"<answer>{json.dumps(HINTS._asdict())}</answer>"
    replies, real = {"1": reply, "2": reply, "3": "no idea"}, validation.as_response
    monkeypatch.setattr(validation, "as_answer", lambda *a: real(*a)._replace(text=replies[a[1].where[-1]]))
    settings = [f"model.path={tiny_vision.save_model(tmp_path / 'model', 'smolvlm')}", "rollout.max_new_tokens=2"]
    settings += [f"data.val_files={tiny.write_jsonl(tmp_path / 'val.jsonl', rows)}", f"trainer.output_dir={tmp_path}"]
    result = jobs.evaluate(load_config([*settings, f"validation.segmenter={segmenter}"], train=False))["benchmark"]
    image, video, unread = (json.loads(line)["mask"] for line in (tmp_path / "predictions.jsonl").open())
    assert (unread["j"], unread["union"]) == (0, 2000) and image["intersection"] > 0
    assert result["ciou"] == image["intersection"] / (image["union"] + 2000) and result["giou"] == image["j"] / 2
    assert result["j&f"] == (video["j"] + video["f"]) / 2
    with pytest.raises(InputError, match="is not a SAM2 model"):
        jobs.evaluate(load_config([*settings, f"validation.segmenter={tmp_path / 'model'}"], train=False))


@pytest.mark.slow
def test_the_real_sam2_finds_a_box_and_tracks_it_backwards(tmp_path):
    truths = [box(40, 60, 140, 160, (240, 320)), box(60, 60, 160, 160, (240, 320))]
    for number, truth in enumerate(truths):
        Image.fromarray(np.where(truth[..., None], (200, 30, 30), 230).astype(np.uint8)).save(
            tmp_path / f"{number}.png"
        )
    masks = {"rle": {str(number): rle(truth) for number, truth in enumerate(truths)}}
    row = {"problem": "?", "task": "segmentation", "video": ["0.png", "1.png"], "segmentation_output": masks}
    hints = Hints((187, 250, 500, 667), ((250, 350), (350, 450), (450, 600)), ((50, 50), (800, 500), (300, 900)), 1.0)
    folder = locate("facebook/sam2.1-hiera-tiny", "validation.segmenter", tokenizer=False)
    result = Segmenter(folder, torch.device("cpu"))(hints, make_record("", row, None, False, tmp_path))
    print(result)
    assert result.j > 0.9 and result.f > 0.9
