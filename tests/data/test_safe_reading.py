"""Reading never takes in what is held out or private, never passes data over, and keeps to its limits."""

import io
import tracemalloc

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageCms

from orarl.config.loading import load_config
from orarl.data import limits
from orarl.data.media.frames import decode, image_size
from orarl.data.readers import parquet
from orarl.errors import InputError
from orarl.trainer.build import read_split
from orarl.types import Media
from tests.helpers.tiny import write_jsonl

ROW = {"prompt": "?", "answer": "A"}


def read(train, *overrides, split="train"):
    return read_split(load_config([f"data.train_files='{train}'", "data.task=video_qa", *overrides]), split)


def test_the_task_setting_beats_a_loose_column_and_not_a_clear_one(tmp_path):
    loose = [{"question_type": name} for name in ("Temporal", "Spatial Reasoning", "Tracking", "Action")]
    loose += [{"problem_type": "Temporal"}, {"task_name": "spatial"}]
    clear = [{"task": "refcoco"}, {"problem_type": "Temporal Grounding"}]
    path = write_jsonl(tmp_path / "a.jsonl", [ROW | fields for fields in loose + clear])
    assert [record.task for record in read(path)] == ["video_qa"] * 6 + ["spatial_grounding", "temporal_grounding"]


def test_one_saved_dataset_is_not_both_splits(tmp_path):
    datasets.Dataset.from_list([ROW]).save_to_disk(folder := tmp_path / "ds")
    for train, val in [(f"hf:{folder}:train", f"hf:{folder}:test"), (folder, f"hf:{folder}/../ds")]:
        with pytest.raises(InputError, match="one saved Dataset"):
            read(train, f"data.val_files='{val}'")
    with pytest.raises(InputError, match="has no split test"):
        read("other.jsonl", f"data.val_files='hf:{folder}:test'", split="val")
    assert len(read(f"hf:{folder}:train")) == 1


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "test" / "data").mkdir(parents=True)
    write_jsonl(folder / "latest_interval.jsonl", [ROW])
    return folder


def test_a_folder_or_glob_leaves_the_canary_out_and_media_alone(folder):
    write_jsonl(folder / "train.canary.jsonl", [ROW])
    (folder / "clips").mkdir()
    (folder / "clips" / "a.mp4.gz").touch()
    assert len(read(folder)) == len(read(folder / "*.jsonl")) == len(read(folder / "train.canary.jsonl")) == 1


@pytest.mark.parametrize(
    ("name", "why"),
    [("test.jsonl", "held out"), ("qa_val2.csv", "held out"), ("more.jsonl.zst", "cannot read")]
    + [("More.XLS", "cannot read"), ("part/deep/more.jsonl", "subfolder")],
)
@pytest.mark.parametrize("pattern", ["", "*"])
def test_a_data_file_in_a_folder_is_read_or_refused_by_name(folder, name, why, pattern):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    write_jsonl(folder / name, [ROW])
    with pytest.raises(InputError, match=f"{name}, .*{why}"):
        read(folder / pattern)


def test_a_glob_that_asks_for_test_files_gets_them(folder):
    write_jsonl(folder / "test-1.jsonl", [ROW])
    assert len(read(folder / "test-*.jsonl")) == 1


def test_the_validation_file_is_known_however_it_is_spelled(folder, tmp_path):
    (tmp_path / "link.jsonl").symlink_to(write_jsonl(folder / "other.jsonl", [ROW]))
    for spelling in (f"{folder}/../data/other.jsonl", tmp_path / "link.jsonl"):
        with pytest.raises(InputError, match="also for validation"):
            read(folder, f"data.val_files='{spelling}'")


@pytest.mark.parametrize("path", ["../private.png", "{}/private.png", "link.png"])
def test_a_hub_data_set_reads_no_media_outside_its_folder(tmp_path, path):
    rows = [ROW | {"image": "inside.png"}, ROW | {"image": path.format(tmp_path)}]
    datasets.Dataset.from_list(rows).save_to_disk(folder := tmp_path / "ds")
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    own = write_jsonl(folder / "rows.jsonl", rows)
    assert len(read(own)) == 2
    (folder / ".cache" / "huggingface" / "download").mkdir(parents=True)  # as `hf download --local-dir` leaves it
    for source in (f"hf:{folder}", own):
        with pytest.raises(InputError, match="(row|line) 2: .* outside the data set's folder.*data.media_root"):
            read(source)
    if not path.startswith(".."):
        assert len(read(f"hf:{folder}", f"data.media_root={tmp_path}")) == 2


def repeated(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, dtype=np.int32), ["x" * 900_000])


@pytest.mark.parametrize("layout", ["column", "in one list", "in structs", "many groups"])
def test_parquet_that_repeats_one_text_is_refused_without_being_unpacked(tmp_path, layout):
    column = repeated(9000)
    if layout == "in one list":
        column = pa.ListArray.from_arrays([0, 9000], column)
    elif layout == "in structs":
        column = pa.StructArray.from_arrays([column], ["text"])
    size = 1000 if layout == "many groups" else None
    pq.write_table(pa.table({"prompt": column}), tmp_path / "a.parquet", store_schema=False, row_group_size=size)
    pool = pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    with pytest.raises(InputError, match="over the limit of 8,000,000,000 bytes"):
        read(tmp_path / "a.parquet")
    assert pool.total_bytes_allocated() - before < 2e8


def test_parquet_that_stores_only_differences_is_measured_too(tmp_path, monkeypatch):
    table, options = pa.table({"prompt": ["x" * 1000] * 1000}), {"column_encoding": "DELTA_BYTE_ARRAY"}
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, **options)
    monkeypatch.setattr(limits, "ROW_GROUP_BYTES", 500_000)
    with pytest.raises(InputError, match="over the limit of 500,000 bytes"):
        read(tmp_path / "a.parquet")


def test_chosen_rows_of_parquet_are_the_only_ones_that_become_objects(tmp_path):
    rows = [{"image": np.random.default_rng(n).bytes(10_000), "n": n} for n in range(1, 2001)]
    pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "a.parquet", row_group_size=700)
    tracemalloc.start()
    found = dict(parquet.parquet_rows(path, {1, 700, 2000}))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == {f"{path} row {n}": rows[n - 1] for n in (1, 700, 2000)} and peak < 300_000


@pytest.mark.parametrize("answer", [["x" * 4_000_001], {"text": ["x" * 3_000_000] * 2}])
def test_the_text_limit_holds_inside_lists_and_objects(tmp_path, answer):
    with pytest.raises(InputError, match="its answer is over the limit of 4,000,000 characters"):
        read(write_jsonl(tmp_path / "a.jsonl", [ROW | {"answer": answer}]))


def seen(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return decode(Media("image", file.getvalue(), image_size(file.getvalue())))[0]


GREY = np.tile(np.array([0, 64, 128, 255], dtype=np.uint8), (2, 1))


@pytest.mark.parametrize(
    ("image", "kind"),
    [(Image.fromarray(GREY.astype(np.uint16) * 257), kind) for kind in ("PNG", "TIFF", "PPM")]
    + [(Image.fromarray(GREY.astype(np.float32) / 255), "TIFF")]
    + [(Image.fromarray(GREY).convert(mode), "TIFF") for mode in ("L", "LA", "P", "RGBA", "CMYK")]
    + [(Image.fromarray(GREY).convert("RGB").convert("LAB"), "TIFF")]
    + [(Image.fromarray(np.dstack([0 * GREY] * depth + [255 - GREY])), "PNG") for depth in (1, 3)],  # black ink
)
def test_every_pixel_mode_shows_the_same_greys(image, kind):
    np.testing.assert_allclose(seen(image, kind), np.dstack([GREY] * 3), atol=2)


def test_a_transparent_colour_is_white_and_a_profile_is_applied_unless_it_is_broken():
    assert seen(Image.fromarray(GREY).convert("P"), "PNG", transparency=0)[0, :2, 0].tolist() == [255, 64]
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    red = Image.new("RGB", (2, 2), "red")
    assert [seen(red, "PNG", icc_profile=given)[0, 0].argmax() for given in (profile, swapped, b"junk")] == [0, 2, 0]


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation_is_upright(kind, orientation):
    upright = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    turns = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1], upright.T, np.rot90(upright)]
    stored = [*turns, upright[::-1, ::-1].T, np.rot90(upright, -1)][orientation - 1]
    (exif := Image.Exif())[274] = orientation
    assert (
        seen(Image.fromarray(stored).convert("RGB"), kind, exif=exif, lossless=True)[..., 0].tolist()
        == upright.tolist()
    )
