import json
import os
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orarl import report
from orarl.reporting import charts
from orarl.reporting.groups import explore
from orarl.reporting.runs import families, find_runs
from tests import tiny, tiny_vision
from tests.conftest import groups, series

MARKUP = '</script><img src=x onerror="document.title=1"><b>{{ 7 * 7 }}'


@pytest.fixture
def write(monkeypatch, tmp_path):
    def run(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["orarl.report", *map(str, arguments)])
        report.main()

    return run


@pytest.fixture
def video_run(train, tmp_path):
    """One clip by path and one as bytes, with a span and boxes."""
    clip = tiny_vision.write_clip(tmp_path / "clip.mp4", np.arange(40) / 10)
    answer = json.dumps({"time": [1, 2], "boxes": {"1": [0, 0, 500, 500], "2": [250, 0, 750, 500]}})
    videos = {"path": str(clip)}, {"bytes": clip.read_bytes()}
    rows = [{"problem": MARKUP, "answer": answer, "task": "stvg", "video": video} for video in videos]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    settings = f"model.path={tiny_vision.save_model(tmp_path / 'model', 'smolvlm')}", "data.prompts_per_step=2"
    settings += ("rollout.max_new_tokens=81",)
    run = train(*settings, f"data.train_files={tmp_path / 'rows.parquet'}", "data.val_files=null", folder="video")
    edited = groups(run)[-2:]  # a random model predicts nothing that could be drawn
    edited[0]["rows"][0]["response"] = '<answer>{"time":[0,1],"boxes":{"1":[100,200,300,400]}}</answer>'
    edited[0]["rows"][1]["response"] = MARKUP
    tiny.write_jsonl(run.samples("train", 3), edited)
    return run


def test_seeds_are_pooled_and_a_live_run_is_read_up_to_its_last_whole_line(train, write, tmp_path):
    runs = [train(f"trainer.seed={seed}", folder=f"runs/{seed}") for seed in (1, 2)]
    live = train("algorithm=grpo", folder="runs/live")
    with live.claimed():
        live.metrics_file.write_bytes(live.metrics_file.read_bytes()[:-20])
        write("runs")
        found = families(find_runs([tmp_path / "runs"]))
    assert (
        list(found) == ["1 (mean of 2 seeds)", "live"]
        and "algorithm.estimator" in (tmp_path / "runs" / "report.html").read_text()
    )
    band, mean, other = charts.curve("reward/mean", found)["data"]
    values = np.array([series(run, "reward/mean") for run in runs])
    assert mean["y"] == pytest.approx(values.mean(0)) and list(other["x"]) == [1, 2]
    assert band["y"][:3] == pytest.approx(values.mean(0) + values.std(0, ddof=1))
    bars = charts.step_time(found["live"])["data"]
    assert sum(bar["x"][0] for bar in bars) == pytest.approx(np.mean(series(live, "time/step_s")))


def test_frames_come_from_paths_and_from_bytes_and_a_missing_clip_is_only_noted(video_run, tmp_path):
    (run,) = find_runs([video_run.path])
    first, second = explore(run, 1, 8)[3]
    assert first["frames"] == second["frames"] and [round(frame["time"]) for frame in first["frames"]] == [1, 2]
    (tmp_path / "clip.mp4").unlink()
    assert sorted("cannot be shown" in group.get("note", "") for group in explore(run, 1, 8)[3]) == [False, True]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["."], "is not a run folder"), ([".", "-o", "a.py"], "End it in .html")]
)
def test_bad_arguments(write, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        write(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs chromium and chromedriver on the PATH")
def test_the_page_in_a_browser(video_run, train, write, tmp_path):
    from selenium import webdriver
    from selenium.webdriver.support.select import Select

    text_run = train(folder="text").path.rename(tmp_path / "<b>text")
    write(video_run.path, text_run)
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", f"user-data-dir={tmp_path / 'profile'}"] + ["no-sandbox"] * (
        os.geteuid() == 0
    ):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:

        def find(selector):
            return browser.find_elements("css selector", selector)

        def texts(selector):
            return [node.get_attribute("textContent") for node in find(selector)]

        browser.get((tmp_path / "report.html").as_uri())
        assert browser.title == "orarl: video, <b>text" and not find("b") and "<b>text" in texts("#time .ytick")
        assert len(find("#headline .scatterlayer .trace")) == 11 and find("#time .barlayer .point")
        assert texts("#prompt") == [MARKUP] and texts("#rows tbody td:nth-child(2)")[1] == MARKUP
        assert [image.get_property("naturalWidth") for image in find("img")] == [192, 192]
        frame, box = find(".frame")[0].rect, find(".box.row0")[0].rect
        assert (box["x"] - frame["x"], box["width"]) == pytest.approx((19.2, 38.4), abs=1)
        assert len(find(".box.true")) == 2 and len(find(".span:not(.true)")) == 2
        Select(find("#run")[0]).select_by_index(1)
        Select(find("#step")[0]).select_by_value("1")
        fates, rows = (
            texts("#rows tbody td:last-child"),
            json.loads((text_run / "samples" / "train_step_000001.jsonl").open().readline())["rows"],
        )
        assert fates.count("kept") == 4 and sum(fate.startswith("dropped by selection: ") for fate in fates) == 5
        assert texts("#rows tbody td:nth-child(3)") == [f"{row['reward']:.3f}" for row in rows]
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert not browser.get_log("browser")
