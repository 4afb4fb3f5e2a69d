import hashlib
import json

import pytest

from orarl.prepare import main
from orarl.tasks import task_of
from tests.data.test_reading import read
from tests.helpers.tiny import write_jsonl


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(sources, *overrides, **settings):
        sources = [{"name": f"s{n}", "task": "temporal grounding", **source} for n, source in enumerate(sources)]
        (tmp_path / "mix.yaml").write_text(json.dumps({"sources": sources, **settings}))
        main(["manifest=mix.yaml", "output=out/train.jsonl", *overrides])
        return json.loads((tmp_path / "out" / "train.manifest.json").read_text())

    return run


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def clips(names, problem="When?"):
    return [{"question": problem, "ground_truth": [1, 2], "video": f"{name}.mp4"} for name in names]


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
    (tmp_path / "mine.py").write_text(
        "def load(path):\n"
        "    yield {'problem': 'When does this happen: a person sits?', 'answer': '0-6.9', 'video': path.read_text()}"
    )
    prepare([{"input": name, "reader": reader, "quota": 1, "media_root": "videos"}])
    (record,) = read(tmp_path / "out" / "train.jsonl")
    assert (record.problem, record.source) == ("When does this happen: a person sits?", "s0")
    assert task_of(record).truth(record) == (0, 6.9)
    assert record.media[0].source == str(tmp_path / "out" / ".." / "videos" / "v1.mp4")


def test_quotas_duplicates_the_cap_benchmarks_and_the_canary(prepare, tmp_path):
    write_jsonl(
        tmp_path / "big.jsonl",
        clips("abcdefgh") + clips("abcdefgh", "What?") + [{**clips("z")[0], "ground_truth": "?"}],
    )
    write_jsonl(tmp_path / "small.jsonl", clips("ab", "<video> WHEN?") + clips("a", "ｗhen?"))
    write_jsonl(tmp_path / "bench.jsonl", [{"media_path": "elsewhere/C.webm"}])
    sources = [{"input": "big.jsonl", "quota": 3}, {"input": "small.jsonl", "quota": 2, "license": "MIT"}]
    settings = {"target": 5, "canary_size": 2, "benchmark_excludes": ["bench.jsonl"]}
    report = prepare(sources, **settings)
    train, canary = (rows(tmp_path / "out" / f"train{part}.jsonl") for part in ("", ".canary"))
    assert sorted(row["videos"][0] for row in train if row["source"] == "s1") == [
        "../a.mp4",
        "../b.mp4",
    ]  # it went first
    assert sorted(row["videos"][0][3] for row in train + canary) == list("abdefgh") and len(canary) == 2
    assert report["sources"]["s0"]["rejected"].items() >= {"in a benchmark": 2, "unusable label": 1}.items()
    assert report["train"]["sha256"] == hashlib.sha256((tmp_path / "out" / "train.jsonl").read_bytes()).hexdigest()
    assert (
        prepare(sources, "overwrite=true", **settings)
        == report
        != prepare(sources, "overwrite=true", "seed=1", **settings)
    )


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        ({"quota": 3}, [], "s0 has 2 of 3"),
        ({}, ["require_media=true"], "media file is missing"),
        ({}, ["canary_size=1"], "the canary has 0 of 1"),
        ({}, ["target=5"], "quotas sum to 2"),
        ({}, ["sede=5"], "sede"),
        ({}, ["output=a.jsonl", "overwrite=true"], "would replace the input"),
        ({"task": "dancing"}, [], "'dancing' is not one of"),
        ({"reader": "charades_sta"}, [], "a.jsonl line 1"),
        ({"input": "b.jsonl"}, [], "no file"),
    ],
)
def test_bad_input_writes_nothing(prepare, tmp_path, capsys, source, overrides, message):
    write_jsonl(tmp_path / "a.jsonl", clips("ab"))
    with pytest.raises(SystemExit, match="2"):
        prepare([{"input": "a.jsonl", "quota": 2} | source], *overrides)
    assert message in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_shortfall_can_be_allowed_and_files_are_replaced_only_on_request(prepare, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", clips("ab"))
    assert prepare([{"input": "a.jsonl", "quota": 3}], allow_shortfall=True)["train"]["rows"] == 2
    with pytest.raises(SystemExit):
        prepare([{"input": "a.jsonl", "quota": 1}])
    assert len(rows(tmp_path / "out" / "train.jsonl")) == 2
