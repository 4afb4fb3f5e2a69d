"""Files as people save them, and the other places that rows come from."""

import json
import struct
import zlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from orarl.config.loading import load_config
from orarl.data import limits
from orarl.data.media.frames import MediaError, image_size, video_index
from orarl.errors import InputError
from orarl.trainer.build import read_split
from tests.helpers import tiny_vision
from tests.helpers.tiny import write_jsonl

ROWS = [{"prompt": 'Who, "exactly"?\nÉ; x', "answer": "007"}, {"prompt": "Half", "answer": "1/2"}]
CLEAN = 'prompt,answer\n"Who, ""exactly""?\nÉ; x",007\nHalf,1/2\n'
SEMICOLONS = CLEAN.replace(",answer", ";answer").replace(",007", ";007").replace(",1/2", ";1/2")


def read(source, *overrides, split="train"):
    config = load_config([f"data.{split}_files='{source}'", "data.task=extractive_qa", *overrides])
    return read_split(config, split)


def rows_of(source, *overrides, **options):
    return [{"prompt": r.problem, "answer": r.answer} for r in read(source, *overrides, **options)]


@pytest.mark.parametrize(
    ("name", "text"),
    {
        "clean.csv": CLEAN,
        "données é.CSV": "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "semicolons.csv": SEMICOLONS,
        "excel.csv": "sep=;\n" + SEMICOLONS,
        "title.csv": "Questions, 2026\n\n" + SEMICOLONS,
        "title word.csv": "Answer,,\n,,\n" + CLEAN,
        "blanks.csv": "\n" + CLEAN.replace("Half", ",\n\n \nHalf") + ",,,\n",
        "names.csv": CLEAN.replace("prompt,answer", " Prompt ,ANSWER\xa0,,"),
        "typed.csv": CLEAN.replace(",answer", ", answer").replace(",1/2", ", 1/2"),
        "joined.csv": CLEAN.replace("Half", "prompt,answer\nHalf"),
        "tabs.tsv": SEMICOLONS.replace(";a", "\ta").replace(";0", "\t0").replace(";1", "\t1"),
        "names.jsonl": "\n".join(json.dumps({"Prompt ": r["prompt"], "Ground Truth": r["answer"]}) for r in ROWS),
    }.items(),
    ids=lambda value: value[:14],
)
def test_the_same_rows_as_a_clean_file(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert rows_of(tmp_path / name) == ROWS


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_named_not_guessed(tmp_path, encoding):
    (tmp_path / "a.csv").write_bytes(CLEAN.encode(encoding))
    with pytest.raises(InputError, match="not utf-8 text.*data.encoding="):
        read(tmp_path / "a.csv")
    assert rows_of(tmp_path / "a.csv", f"data.encoding={encoding}") == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Text,Label\na,b", "has no prompt, only .*Text.*Label.*data.columns.prompt"),
        ("Frage,Antwort\na,b", "no header that names.*Frage,Antwort.*data.columns.prompt="),
        ("prompt,answer\nOne, two,3", "line 2 has more cells than the header's 2; the first extra is '3'"),
        ('prompt,answer\na,b\n"open,c\nd,e', "line 3: unexpected end of data"),
        ("prompt,answer,Answer\na,b,c", "'answer' and 'Answer' name the same field"),
        ('prompt,answer\n"two\nlines",b\nc,', "line 4 has no answer"),
        ('prompt,answer,options\na,b,"[x, y]"', "line 2: options is .* not JSON"),
        ("prompt,answer\n", "has no rows"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "a.csv")


def test_structured_cells_and_a_users_own_columns(tmp_path):
    (tmp_path / "a.csv").write_text('Question,answer,options,userId\nq,"[1, 2]","[""A. x""]",01')
    assert read(tmp_path / "a.csv")[0].fields == {
        "question": "q",
        "answer": "[1, 2]",
        "options": ["A. x"],
        "userId": "01",
    }


def test_mapped_columns_win_over_our_names(tmp_path):
    (tmp_path / "a.csv").write_text("Frage;Lösung;question;answer\nq;007;no;no")
    mapping = "++data.columns.prompt=frage", "++data.columns.answer='Lösung'"
    assert rows_of(tmp_path / "a.csv", *mapping) == [{"prompt": "q", "answer": "007"}]
    with pytest.raises(InputError, match="data.columns.level=Stufe: .* has no such column"):
        read(tmp_path / "a.csv", "++data.columns.level=Stufe")


def test_folders_and_globs_in_name_order(tmp_path):
    (folder := tmp_path / "[data]").mkdir()
    write_jsonl(folder / "b.jsonl", ROWS[1:])
    (folder / "a.json").write_text(json.dumps(ROWS[:1]))
    for ignored in ("README.md", "._b.jsonl", "b.manifest.json"):
        (folder / ignored).write_text("x")
    assert rows_of(folder) == rows_of(tmp_path / "**" / "*.json*") == ROWS
    with pytest.raises(InputError, match="holds no file that ends in .jsonl"):
        read(tmp_path / "*.csv")
    with pytest.raises(InputError, match="includes .*b.jsonl, which is also for validation"):
        read(folder, f"data.val_files='{folder / 'b.jsonl'}'")


def test_hugging_face_data_sets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    (folder := tmp_path / "set").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    for split, rows in (("train", ROWS), ("test", ROWS[1:])):
        table = datasets.Dataset.from_list([row | {"image": (tmp_path / "a.png").read_bytes()} for row in rows])
        table.cast_column("image", datasets.Image()).to_parquet(folder / f"{split}.parquet")
    assert rows_of(f"hf:{folder}") == ROWS and read(f"hf:{folder}")[0].media[0].source.startswith(b"\x89PNG")
    assert rows_of(f"hf:{folder}", split="val") == rows_of(f"hf:{folder}:default:test") == ROWS[1:]
    assert rows_of(f"hf:{folder}", f"data.val_files='hf:{folder}'") == ROWS  # one name, two splits
    datasets.load_dataset(str(folder)).save_to_disk(tmp_path / "saved")
    assert rows_of(tmp_path / "saved") == ROWS
    with pytest.raises(InputError, match="only the splits train, test"):
        read(f"hf:{folder}:dev")


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)) + chunk(b"IDAT", b"")
    )


def test_limits_on_media(tmp_path, monkeypatch):
    assert image_size(png_header(16320, 12240)) == (12240, 16320)  # a phone's 200 megapixels
    with pytest.raises(MediaError, match="over the limit of 250,000,000 pixels"):
        image_size(png_header(50000, 50000))
    with pytest.raises(MediaError, match="over the limit of 24 hours"):
        video_index(str(tiny_vision.write_clip(tmp_path / "long.mp4", np.arange(4) * 30000)))
    monkeypatch.setattr(limits, "PIXELS", 6000)
    with pytest.raises(MediaError, match="96 x 64 is over the limit"):
        video_index(str(tiny_vision.write_clip(tmp_path / "wide.mp4", [0, 1])))


@pytest.mark.parametrize(
    ("limit", "name"),
    [("ROW_CHARACTERS", "a.jsonl"), ("ROW_CHARACTERS", "a.csv"), ("TEXT_CHARACTERS", "a.parquet")]
    + [("JSON_FILE_BYTES", "a.json"), ("ROW_GROUP_BYTES", "a.parquet"), ("NESTING", "a.json")],
)
def test_limits_on_rows(tmp_path, monkeypatch, limit, name):
    row = {"prompt": "x" * 60, "answer": "a"}
    write_jsonl(tmp_path / "a.jsonl", [row])
    write_jsonl(tmp_path / "a.json", [row | {"deep": json.loads("[" * 60 + "]" * 60)}])
    (tmp_path / "a.csv").write_text("prompt,answer\n{prompt},a".format(**row))
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "a.parquet")
    assert len(read(tmp_path / name)) == 1
    monkeypatch.setattr(limits, limit, 50)
    with pytest.raises(InputError, match=f"{name}.* the limit of 50 "):
        read(tmp_path / name)
