import gzip
import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from orarl.data.media import plan as media_plan
from orarl.data.media.fields import media_files
from orarl.data.media.frames import decode
from orarl.data.media.plan import MediaPlanner, choose_frames, fit_size, plan
from orarl.data.settings import MediaLimits
from orarl.errors import InputError
from orarl.types import MediaFile, Record
from tests.helpers.tiny_vision import write_clip

REAL = Path("/usr/share/doc/opencv-doc")  # Debian's opencv-doc


def planned(source, kind="video", patch=2, **limits):
    return plan(
        MediaFile(kind, source if isinstance(source, bytes | tuple) else str(source), limits), MediaLimits(), 32, patch
    )


def numbers(frames):
    return [round(frame[2, 2].mean() / 4) for frame in frames]


def test_the_budgets():
    assert len(choose_frames(np.arange(1800) / 30, 60, fps=2, max_frames=128)) == 120
    assert fit_size((720, 1280), 32, 4096, 2 * 8388608 / 120) == (256, 480)
    assert fit_size((10, 20), 32, 4096, 786432) == (64, 96)
    assert [len(choose_frames(np.arange(count) / 30, count / 30, 2, 128)) for count in (1, 3, 30, 9000)] == [
        1,
        2,
        4,
        128,
    ]


def test_four_frames_span_a_ten_second_clip(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", np.arange(300) / 30)
    for source in (path, path.read_bytes()):
        media = planned(source, max_frames=4)
        assert media.times == pytest.approx(np.array([0, 100, 199, 299]) / 30) and media.duration == pytest.approx(
            10, abs=0.04
        )
        assert numbers(decode(media)) == [number % 64 for number in (0, 100, 199, 299)]


def test_uneven_gaps_and_a_rotation_tag(tmp_path):
    times = [*np.arange(40) / 40, 14, 20, 31, 45]  # far enough apart to seek
    media = planned(write_clip(tmp_path / "clip.mp4", times, rotation=90), max_frames=4)
    frames = decode(media)
    assert media.times == (0, 14, 31, 45) and numbers(frames) == [0, 40, 42, 43]
    assert frames.shape == (4, 96, 64, 3) and frames[0, 2, -2, 0] > 200  # the bottom has turned to the right


@pytest.mark.parametrize(("rotation", "corner"), [(0, (2, -2)), (180, (-2, 2)), (90, (-2, -2)), (-90, (2, 2))])
def test_a_display_matrix_that_mirrors(tmp_path, rotation, corner):
    """It is turned counter-clockwise first, and then flipped."""
    frames = decode(planned(write_clip(tmp_path / "clip.mp4", [0, 1], rotation=rotation, mirrored=True)))
    assert frames[0][corner].min() > 200


@pytest.mark.parametrize("ending", ["ts", "flv", "mkv"])
def test_other_containers_give_the_frames_of_mp4(tmp_path, ending):
    times = np.arange(60)
    ours, mp4 = (decode(planned(write_clip(tmp_path / f"a.{end}", times), max_frames=4)) for end in (ending, "mp4"))
    assert numbers(ours) == numbers(mp4) and len(set(numbers(mp4))) == 4


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_a_tag_that_is_not_utf_8_does_not_matter(tmp_path, ending):
    path = write_clip(tmp_path / f"a.{ending}", [0, 1])
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert numbers(decode(planned(path))) == [0, 1]


def test_a_clip_shorter_than_the_temporal_patch_repeats_its_last_frame(tmp_path):
    media = planned(write_clip(tmp_path / "clip.mp4", [0]))
    assert media.times == (0, 0) and len(decode(media)) == 2


def test_images_are_upright_rgb_and_frame_lists_have_times(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("L", (128, 64)).save(tmp_path / "a.jpg", exif=exif)
    assert decode(planned(tmp_path / "a.jpg", "image")).shape == (1, 128, 64, 3)
    media = planned((str(tmp_path / "a.jpg"),) * 5, fps=0.5)
    assert (media.times, media.duration, len(decode(media))) == ((0, 2, 6, 8), 10, 4)


@pytest.mark.parametrize(
    "name", ["vtest.avi", "Megamind.avi", "Megamind_bugy.avi", "tree.avi", "box.mp4.gz", "cup.mp4.gz"]
)
def test_real_clips_give_the_frames_that_decoding_everything_gives(name, tmp_path):
    if not REAL.is_dir():
        pytest.skip("needs Debian's opencv-doc")
    path = next(REAL.rglob(name))
    if path.suffix == ".gz":
        (path := tmp_path / "clip.mp4").write_bytes(gzip.decompress(next(REAL.rglob(name)).read_bytes()))
    media = planned(path, max_frames=4, max_pixels=128 * 128)
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))
    times = np.sort([frame.time for frame in frames]) - frames[0].time
    assert media.times[-1] == pytest.approx(times[-1], abs=0.15)
    for time, ours in zip(media.times, decode(media), strict=True):
        near = [frames[index].to_image().resize(media.size[::-1]) for index in np.abs(times - time).argsort()[:3]]
        assert any(np.array_equal(ours, theirs) for theirs in near)


def test_plans_are_remembered_until_the_file_changes_and_bad_files_are_named(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)
    records = [Record(f"row {n}", "?", "", "", media=(MediaFile("video", str(path)),)) for n in (1, 2)]
    first = MediaPlanner(MediaLimits(), 32, 2)(records)
    with monkeypatch.context() as patch:
        patch.setattr(media_plan, "video_index", None)
        assert MediaPlanner(MediaLimits(), 32, 2)(records) == first
    path.write_text("not a video")
    for message in ("Invalid data", "No such file"):
        with pytest.raises(InputError, match=f"row 1: cannot read .*clip.mp4: {message}"):
            MediaPlanner(MediaLimits(), 32, 2)(records)
        path.unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("row", "sources"),
    [
        ({"image_path": "a.png"}, ["/m/a.png"]),
        ({"images": [{"file_name": "a.png"}, {"bytes": b"x", "path": "b.png"}], "videos": []}, ["/m/a.png", b"x"]),
        ({"video": ["1.JPG", "2.jpg"]}, [("/m/1.JPG", "/m/2.jpg")]),
        ({"videos": [{"video": "/x/a.mp4", "fps": 1}, "b.mp4"]}, ["/x/a.mp4", "/m/b.mp4"]),
    ],
)
def test_ways_to_name_media(row, sources):
    assert [file.source for file in media_files("row", row, "?", Path(os.sep, "m"))] == sources


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"image": "a.png", "video": "a.mp4"}, "both"),
        ({"video": "http://127.0.0.1/a.mp4"}, "is a URL"),
        ({"video": {"path": "a.mp4", "fps": 0}}, "fps is 0"),
        ({"images": [5]}, "5 is not media"),
    ],
)
def test_media_that_is_refused(row, message):
    with pytest.raises(InputError, match=message):
        media_files("row", row, "?", Path())
