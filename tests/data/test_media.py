"""Media are found in a record, planned within the budgets, and decoded upright."""

import gzip
import io
import struct
import zlib
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from orarl.data import limits
from orarl.data.media.fields import media_files
from orarl.data.media.frames import MediaError, decode, image_size, video_index
from orarl.data.media.plan import MediaPlanner, choose_frames, fit_size, plan_media
from orarl.data.settings import MediaLimits
from orarl.errors import InputError
from orarl.types import Media, MediaFile, Record
from tests.helpers.tiny_vision import write_clip

REAL_CLIPS = Path("/usr/share/doc/opencv-doc")  # Debian's opencv-doc
FACTOR = 32
TEMPORAL_PATCH = 2
GREYS = np.tile(np.array([0, 64, 128, 255], dtype=np.uint8), (2, 1))


def plan_file(source, kind="video", **record_limits):
    if isinstance(source, Path):
        source = str(source)
    return plan_media(MediaFile(kind, source, record_limits), MediaLimits(), FACTOR, TEMPORAL_PATCH)


def frame_numbers(frames):
    """Read back the number, modulo 64, that `write_clip` gives each frame as its brightness."""
    return [round(frame[2, 2].mean() / 4) for frame in frames]


@pytest.mark.parametrize(("num_frames", "num_chosen"), [(1, 1), (3, 2), (30, 4), (1800, 120), (9000, 128)])
def test_frames_are_chosen_in_pairs_by_the_rate_within_the_limits(num_frames, num_chosen):
    chosen = choose_frames(np.arange(num_frames) / 30, duration=num_frames / 30, fps=2, max_frames=128)
    assert len(chosen) == num_chosen


def test_a_large_frame_shrinks_into_its_budget():
    assert fit_size((720, 1280), FACTOR, min_pixels=4096, max_pixels=2 * 8388608 / 120) == (256, 480)


def test_a_small_frame_grows_to_the_minimum():
    assert fit_size((10, 20), FACTOR, min_pixels=4096, max_pixels=786432) == (64, 96)


def test_four_frames_span_a_ten_second_clip_on_disk_or_embedded(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", np.arange(300) / 30)
    expected_frames = np.array([0, 100, 199, 299])
    for source in (path, path.read_bytes()):
        media = plan_file(source, max_frames=4)
        assert media.times == pytest.approx(expected_frames / 30)
        assert media.duration == pytest.approx(10, abs=0.04)
        assert frame_numbers(decode(media)) == list(expected_frames % 64)


def test_a_rotated_clip_with_uneven_gaps_gives_the_planned_frames_upright(tmp_path):
    times = [*np.arange(40) / 40, 14, 20, 31, 45]  # the last are far enough apart to seek
    media = plan_file(write_clip(tmp_path / "clip.mp4", times, rotation=90), max_frames=4)
    frames = decode(media)
    assert media.times == (0, 14, 31, 45)
    assert frame_numbers(frames) == [0, 40, 42, 43]
    assert frames.shape == (4, 96, 64, 3)
    assert frames[0, 2, -2, 0] > 200  # the bottom has turned to the right


@pytest.mark.parametrize(("rotation", "corner"), [(0, (2, -2)), (180, (-2, 2)), (90, (-2, -2)), (-90, (2, 2))])
def test_a_mirrored_clip_is_turned_counter_clockwise_and_then_flipped(tmp_path, rotation, corner):
    path = write_clip(tmp_path / "clip.mp4", [0, 1], rotation=rotation, mirrored=True)
    first_frame = decode(plan_file(path))[0]
    assert first_frame[corner].min() > 200


@pytest.mark.parametrize("suffix", ["ts", "flv", "mkv"])
def test_other_containers_give_the_frames_of_mp4(tmp_path, suffix):
    def decoded_numbers(name):
        path = write_clip(tmp_path / name, np.arange(60))
        return frame_numbers(decode(plan_file(path, max_frames=4)))

    expected = decoded_numbers("a.mp4")
    assert len(set(expected)) == 4
    assert decoded_numbers(f"a.{suffix}") == expected


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_tag_that_is_not_utf_8_does_not_matter(tmp_path, suffix):
    path = write_clip(tmp_path / f"a.{suffix}", [0, 1])
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"caf\xe9"))
    assert frame_numbers(decode(plan_file(path))) == [0, 1]


def test_a_clip_shorter_than_the_temporal_patch_repeats_its_last_frame(tmp_path):
    media = plan_file(write_clip(tmp_path / "clip.mp4", [0]))
    assert media.times == (0, 0)
    assert len(decode(media)) == 2


def exif_with_orientation(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


@pytest.fixture
def sideways_grey_jpeg(tmp_path):
    path = tmp_path / "a.jpg"
    Image.new("L", (128, 64)).save(path, exif=exif_with_orientation(6))
    return str(path)


def test_an_image_is_planned_upright_and_decoded_as_rgb(sideways_grey_jpeg):
    assert decode(plan_file(sideways_grey_jpeg, "image")).shape == (1, 128, 64, 3)


def test_a_list_of_frames_gets_its_times_from_the_rate(sideways_grey_jpeg):
    media = plan_file((sideways_grey_jpeg,) * 5, fps=0.5)
    assert media.times == (0, 2, 6, 8)
    assert media.duration == 10
    assert len(decode(media)) == 4


@pytest.mark.skipif(not REAL_CLIPS.is_dir(), reason="needs Debian's opencv-doc")
@pytest.mark.parametrize(
    "name", ["vtest.avi", "Megamind.avi", "Megamind_bugy.avi", "tree.avi", "box.mp4.gz", "cup.mp4.gz"]
)
def test_real_clips_give_the_frames_that_decoding_everything_gives(name, tmp_path):
    path = next(REAL_CLIPS.rglob(name))
    if path.suffix == ".gz":
        content = gzip.decompress(path.read_bytes())
        path = tmp_path / "clip.mp4"
        path.write_bytes(content)
    with av.open(str(path)) as container:
        all_frames = list(container.decode(video=0))
    all_times = np.sort([frame.time for frame in all_frames]) - all_frames[0].time

    media = plan_file(path, max_frames=4, max_pixels=128 * 128)
    assert media.times[-1] == pytest.approx(all_times[-1], abs=0.15)
    height, width = media.size
    for time, frame in zip(media.times, decode(media), strict=True):
        nearest_indices = np.abs(all_times - time).argsort()[:3]
        neighbours = [all_frames[index].to_image().resize((width, height)) for index in nearest_indices]
        assert any(np.array_equal(frame, neighbour) for neighbour in neighbours)


def plan_two_records(path):
    """Plan two records that name the same clip, as a new run would."""
    records = [Record(where, "?", "", "", media=(MediaFile("video", str(path)),)) for where in ("row 1", "row 2")]
    return MediaPlanner(MediaLimits(), FACTOR, TEMPORAL_PATCH)(records)


def test_a_cached_plan_is_used_without_opening_the_file(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)
    first_plans = plan_two_records(path)
    monkeypatch.setattr(av, "open", None)
    assert plan_two_records(path) == first_plans


def test_a_file_that_breaks_or_goes_after_it_was_planned_is_named_with_its_first_row(tmp_path):
    path = write_clip(tmp_path / "clip.mp4", np.arange(20) / 10)
    plan_two_records(path)
    path.write_text("not a video")
    with pytest.raises(InputError, match="row 1.*clip.mp4: Invalid data"):
        plan_two_records(path)
    path.unlink()
    with pytest.raises(InputError, match="row 1.*clip.mp4: No such file"):
        plan_two_records(path)


@pytest.mark.parametrize(
    ("row", "sources"),
    [
        ({"image_path": "a.png"}, ["/m/a.png"]),
        ({"images": [{"file_name": "a.png"}, {"bytes": b"x", "path": "b.png"}], "videos": []}, ["/m/a.png", b"x"]),
        ({"video": ["1.JPG", "2.jpg"]}, [("/m/1.JPG", "/m/2.jpg")]),
        ({"videos": [{"video": "/x/a.mp4", "fps": 1}, "b.mp4"]}, ["/x/a.mp4", "/m/b.mp4"]),
    ],
)
def test_media_are_found_however_a_record_names_them(row, sources):
    assert [file.source for file in media_files("row 1", row, "?", Path("/m"))] == sources


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"image": "a.png", "video": "a.mp4"}, "images.*videos"),
        ({"video": "http://127.0.0.1/a.mp4"}, "http://127.0.0.1/a.mp4"),
        ({"video": {"path": "a.mp4", "fps": 0}}, r"fps.*\b0\b"),
        ({"images": [5]}, r"\b5\b"),
    ],
)
def test_unusable_media_are_refused_with_their_row(row, named):
    with pytest.raises(InputError, match=f"row 1.*{named}"):
        media_files("row 1", row, "?", Path())


def png_header(width, height):
    """Return a PNG file that states this size, and has no pixels."""

    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)  # 8 bits of RGB
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


def test_a_phones_200_megapixels_are_within_the_limit():
    assert image_size(png_header(16320, 12240)) == (12240, 16320)


def test_an_image_over_the_pixel_limit_is_refused_from_its_header():
    with pytest.raises(MediaError, match="50000 x 50000.*250,000,000"):
        image_size(png_header(50000, 50000))


def test_a_video_over_the_pixel_limit_is_refused(tmp_path, monkeypatch):
    path = write_clip(tmp_path / "wide.mp4", [0, 1])
    monkeypatch.setattr(limits, "PIXELS", 6000)
    with pytest.raises(MediaError, match="wide.mp4.*96 x 64.*6,000"):
        video_index(str(path))


def test_a_video_longer_than_a_day_is_refused(tmp_path):
    path = write_clip(tmp_path / "long.mp4", np.arange(4) * 30000)
    with pytest.raises(MediaError, match="long.mp4.*24 hours"):
        video_index(str(path))


def save_and_decode(image, file_format, **options):
    """Return the pixels that the model gets of an image that was saved in this format."""
    file = io.BytesIO()
    image.save(file, file_format, **options)
    content = file.getvalue()
    return decode(Media("image", content, image_size(content)))[0]


def black_ink(num_colour_channels):
    """Return a black image whose transparency gives `GREYS` on white."""
    colour_channels = [np.zeros_like(GREYS)] * num_colour_channels
    return Image.fromarray(np.dstack([*colour_channels, 255 - GREYS]))


GREYS_IN_16_BITS = Image.fromarray(GREYS.astype(np.uint16) * 257)


@pytest.mark.parametrize(
    ("image", "file_format"),
    [
        (GREYS_IN_16_BITS, "PNG"),
        (GREYS_IN_16_BITS, "TIFF"),
        (GREYS_IN_16_BITS, "PPM"),
        (Image.fromarray(GREYS.astype(np.float32) / 255), "TIFF"),
        (Image.fromarray(GREYS).convert("L"), "TIFF"),
        (Image.fromarray(GREYS).convert("LA"), "TIFF"),
        (Image.fromarray(GREYS).convert("P"), "TIFF"),
        (Image.fromarray(GREYS).convert("RGBA"), "TIFF"),
        (Image.fromarray(GREYS).convert("CMYK"), "TIFF"),
        (Image.fromarray(GREYS).convert("RGB").convert("LAB"), "TIFF"),
        (black_ink(1), "PNG"),
        (black_ink(3), "PNG"),
    ],
)
def test_every_pixel_mode_shows_the_same_greys(image, file_format):
    np.testing.assert_allclose(save_and_decode(image, file_format), np.dstack([GREYS] * 3), atol=2)


def test_a_transparent_colour_is_white():
    pixels = save_and_decode(Image.fromarray(GREYS).convert("P"), "PNG", transparency=0)
    assert pixels[0, :2, 0].tolist() == [255, 64]


def test_a_colour_profile_is_applied_unless_it_is_broken():
    def strongest_channel(profile):
        pixels = save_and_decode(Image.new("RGB", (2, 2), "red"), "PNG", icc_profile=profile)
        return "RGB"[pixels[0, 0].argmax()]

    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    red_and_blue_swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert strongest_channel(srgb) == "R"
    assert strongest_channel(red_and_blue_swapped) == "B"
    assert strongest_channel(b"junk") == "R"


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_turned_upright(file_format, orientation):
    upright = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    stored_by_orientation = {
        1: upright,
        2: upright[:, ::-1],
        3: upright[::-1, ::-1],
        4: upright[::-1],
        5: upright.T,
        6: np.rot90(upright),
        7: upright[::-1, ::-1].T,
        8: np.rot90(upright, -1),
    }
    image = Image.fromarray(stored_by_orientation[orientation]).convert("RGB")
    pixels = save_and_decode(image, file_format, exif=exif_with_orientation(orientation), lossless=True)
    assert pixels[..., 0].tolist() == upright.tolist()
