"""`orarl.prepare` mixes annotation files into a training file, a canary and a report."""

import hashlib
import json
import re

import pytest

from orarl.prepare import main
from orarl.tasks import task_of
from tests.helpers.reading import read_with_overrides
from tests.helpers.tiny import write_jsonl

USER_READER = """
def load(path):
    yield {"problem": "When does this happen: a person sits?", "answer": "0-6.9", "video": path.read_text()}
"""


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Return a function that runs the command on sources named s0, s1 and so on, and returns its report."""
    monkeypatch.chdir(tmp_path)

    def run(sources, *overrides, **settings):
        named = [{"name": f"s{index}", "task": "temporal grounding", **source} for index, source in enumerate(sources)]
        (tmp_path / "mix.yaml").write_text(json.dumps({"sources": named, **settings}))
        main(["manifest=mix.yaml", "output=out/train.jsonl", *overrides])
        return json.loads((tmp_path / "out" / "train.manifest.json").read_text())

    return run


def written_rows(tmp_path, name="train.jsonl"):
    return [json.loads(line) for line in (tmp_path / "out" / name).read_text().splitlines()]


def clips(letters, question="When?", label=(1, 2)):
    """Return one row for each letter, whose video has that letter as its name."""
    return [{"question": question, "ground_truth": label, "video": f"{letter}.mp4"} for letter in letters]


def videos(rows):
    return sorted(row["videos"][0] for row in rows)


@pytest.mark.parametrize(
    ("reader", "name", "content"),
    [
        ("charades_sta", "a.txt", "\ufeffv1 0.0 6.9##a person  sits.\r\n\r\n"),
        (
            "activitynet_captions",
            "a.json",
            '{"v1": {"duration": 9, "timestamps": [[0, 6.9]], "sentences": [" a person sits."]}}',
        ),
        ("timelens", "a.json", '{"v1": {"duration": 9, "spans": [[0, 6.9]], "queries": ["a person sits"]}}'),
        ("timelens", "a.jsonl", '{"video_path": "v1.mp4", "events": [{"query": "a person sits", "span": [[0, 6.9]]}]}'),
        ("mine.py:load", "a.xyz", "v1.mp4"),
    ],
)
def test_published_layouts_become_rows_that_train(prepare, tmp_path, reader, name, content):
    (tmp_path / name).write_text(content)
    (tmp_path / "mine.py").write_text(USER_READER)
    prepare([{"input": name, "reader": reader, "quota": 1, "media_root": "videos"}])

    (record,) = read_with_overrides(tmp_path / "out" / "train.jsonl")
    assert record.problem == "When does this happen: a person sits?"
    assert record.source == "s0"
    assert task_of(record).truth(record) == (0, 6.9)
    assert record.media[0].source == str(tmp_path / "out" / ".." / "videos" / "v1.mp4")


@pytest.fixture
def mix_two_sources(prepare, tmp_path):
    """Return a function that mixes a big and a small source, which share the videos a and b. The benchmark has c."""
    big_rows = clips("abcdefgh") + clips("abcdefgh", "What?") + clips("z", label="?")
    small_rows = clips("ab", "<video> WHEN?") + clips("a", "ｗhen?")
    write_jsonl(tmp_path / "big.jsonl", big_rows)
    write_jsonl(tmp_path / "small.jsonl", small_rows)
    write_jsonl(tmp_path / "bench.jsonl", [{"media_path": "elsewhere/C.webm"}])
    sources = [{"input": "big.jsonl", "quota": 3}, {"input": "small.jsonl", "quota": 2, "license": "MIT"}]

    def mix(*overrides):
        return prepare(sources, *overrides, target=5, canary_size=2, benchmark_excludes=["bench.jsonl"])

    return mix


def test_the_source_with_the_least_to_spare_chooses_first(mix_two_sources, tmp_path):
    mix_two_sources()
    from_small_source = [row for row in written_rows(tmp_path) if row["source"] == "s1"]
    assert videos(from_small_source) == ["../a.mp4", "../b.mp4"]


def test_no_video_is_used_twice_across_the_training_file_and_the_canary(mix_two_sources, tmp_path):
    mix_two_sources()
    canary = written_rows(tmp_path, "train.canary.jsonl")
    assert len(canary) == 2
    assert videos(written_rows(tmp_path) + canary) == [f"../{letter}.mp4" for letter in "abdefgh"]


def test_the_report_counts_rejections_and_holds_the_files_digest(mix_two_sources, tmp_path):
    report = mix_two_sources()
    rejected = report["sources"]["s0"]["rejected"]
    assert rejected["in a benchmark"] == 2
    assert rejected["unusable label"] == 1
    assert report["train"]["sha256"] == hashlib.sha256((tmp_path / "out" / "train.jsonl").read_bytes()).hexdigest()


def test_the_seed_decides_the_mixture(mix_two_sources):
    report = mix_two_sources()
    assert mix_two_sources("overwrite=true") == report
    assert mix_two_sources("overwrite=true", "seed=1")["train"] != report["train"]


@pytest.mark.parametrize(
    ("source", "overrides", "named"),
    [
        ({"quota": 3}, [], r"s0.*\b2\b.*\b3\b.*allow_shortfall"),
        ({}, ["require_media=true"], "s0.*'media file is missing': 2"),
        ({}, ["canary_size=1"], r"canary.*\b0\b.*\b1\b.*allow_shortfall"),
        ({}, ["target=5"], r"target=5.*\b2\b"),
        ({}, ["sede=5"], "sede"),
        ({}, ["output=a.jsonl", "overwrite=true"], "output=a.jsonl"),
        ({"task": "dancing"}, [], "s0.*'dancing'"),
        ({"reader": "charades_sta"}, [], "a.jsonl line 1"),
        ({"input": "b.jsonl"}, [], "b.jsonl"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(prepare, tmp_path, capsys, source, overrides, named):
    write_jsonl(tmp_path / "a.jsonl", clips("ab"))
    with pytest.raises(SystemExit) as exit_info:
        prepare([{"input": "a.jsonl", "quota": 2} | source], *overrides)
    assert exit_info.value.code == 2
    assert re.search(named, capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_a_shortfall_can_be_allowed(prepare, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", clips("ab"))
    report = prepare([{"input": "a.jsonl", "quota": 3}], allow_shortfall=True)
    assert report["train"]["rows"] == 2


def test_an_existing_output_is_not_replaced_without_overwrite(prepare, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", clips("ab"))
    prepare([{"input": "a.jsonl", "quota": 2}])
    with pytest.raises(SystemExit):
        prepare([{"input": "a.jsonl", "quota": 1}])
    assert len(written_rows(tmp_path)) == 2
