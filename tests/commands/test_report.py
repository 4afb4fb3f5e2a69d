import json
import os
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats

from orarl import report
from orarl.reporting import charts
from orarl.reporting.groups import sample_groups
from orarl.reporting.outcome import describe_outcome
from orarl.reporting.runs import RunLog, find_runs, group_seeds
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny, tiny_vision
from tests.helpers.runs import groups, rewards, series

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
    edited[0]["rows"][2]["response"] = '<answer>{"time":[0,10],"boxes":{"9":[100,200,300,400]}}</answer>'
    tiny.write_jsonl(run.samples("train", 3), edited)
    return run


def test_seeds_are_pooled_and_a_live_run_is_read_up_to_its_last_whole_line(train, write, tmp_path):
    runs = [train(f"trainer.seed={seed}", folder=f"runs/{seed}") for seed in (1, 2)]
    live = train("algorithm=grpo", folder="runs/live")
    with live.claimed():
        live.metrics_file.write_bytes(live.metrics_file.read_bytes()[:-20])
        write("runs")
        found = group_seeds(find_runs([tmp_path / "runs"]))
    assert (
        list(found) == ["1 (mean of 2 seeds)", "live"]
        and "algorithm.estimator" in (tmp_path / "runs" / "report.html").read_text()
    )
    band, mean, other = charts.metric_curve("reward/mean", found)["data"]
    values = np.array([series(run, "reward/mean") for run in runs])
    assert mean["y"] == pytest.approx(values.mean(0)) and list(other["x"]) == [1, 2]
    assert band["y"][:3] == pytest.approx(values.mean(0) + values.std(0, ddof=1))
    bars = charts.step_time_bars(found["live"])["data"]
    assert sum(bar["x"][0] for bar in bars) == pytest.approx(np.mean(series(live, "time/step_s")))


def test_frames_come_from_paths_and_from_bytes_and_a_missing_clip_is_only_noted(video_run, tmp_path):
    (run,) = find_runs([video_run.path])
    first, second = sample_groups(run, 1, 8)["steps"][3]
    assert first["frames"] == second["frames"] and [round(frame["time"]) for frame in first["frames"]] == [1, 2]
    (tmp_path / "clip.mp4").unlink()
    assert sorted("cannot be shown" in group.get("note", "") for group in sample_groups(run, 1, 8)["steps"][3]) == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("arguments", "message"), [(["."], "is not a run folder"), ([".", "-o", "a.py"], "End it in .html")]
)
def test_bad_arguments(write, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        write(*arguments)
    assert message in capsys.readouterr().err


def test_curves_are_whole_and_keep_their_gaps_and_spikes():
    def run(values):
        return RunLog("a", None, {}, [{"step": step, "x": value} for step, value in enumerate(values)])

    _, mean = charts.metric_curve("x", {"a": [run([1, 1, 1, 1]), run([3, 3, 3, 3]), run([5, 5])]})["data"]
    assert list(mean["y"]) == [3, 3, 2, 2]
    values = [1.0] * 20_000
    values[7777], values[9999] = 1000.0, None
    line, crosses = charts.metric_curve("x", {"a": [run(values)]})["data"]
    assert np.nanmax(line["y"]) == 1000 and len(line["x"]) < 1500
    assert list(line["x"][np.isnan(line["y"])]) == list(crosses["x"]) == [9999]
    assert len({charts.run_colour(number) for number in range(100)}) == 100


def test_the_verdict_is_the_paired_interval_and_a_live_run_has_none(train):
    run = train("algorithm=sft", "trainer.steps=6")
    before, after = ([row["reward"]["overall"] for row in run.answers(step)] for step in (0, 6))
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}" in describe_outcome(find_runs([run.path])[0])["verdict"]
    run.rewind(4)
    live = describe_outcome(find_runs([run.path])[0])
    assert live["progress"] == "3 of 6, unfinished" and live["verdict"].endswith("at step 0.")


@pytest.fixture(params=[1280, 390], ids=["laptop", "phone"])
def page(request, tmp_path):
    """Opens a page in a real browser, and gives a function that finds its elements."""
    from selenium import webdriver

    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", f"user-data-dir={tmp_path / 'profile'}"] + ["no-sandbox"] * (
        os.geteuid() == 0
    ):
        options.add_argument(f"--{flag}")
    screen = {"width": request.param, "height": 800, "pixelRatio": 1, "touch": request.param < 700}
    options.add_experimental_option("mobileEmulation", {"deviceMetrics": screen})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        yield Page(browser, request.param)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= request.param
        assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
        assert not browser.get_log("browser")


class Page:
    def __init__(self, browser, width):
        self.browser, self.width = browser, width

    def find(self, selector):
        return self.browser.find_elements("css selector", selector)

    def texts(self, selector):
        return [node.get_attribute("textContent") for node in self.find(selector)]

    def column(self, title):
        return self.texts(f"#rows td[data-title='{title}']")

    def choose(self, name, value):
        script = "arguments[0].value = arguments[1]; arguments[0].onchange()"
        self.browser.execute_script(script, self.find(f"#{name}")[0], value)


in_a_browser = pytest.mark.skipif(
    not shutil.which("chromedriver"), reason="needs chromium and chromedriver on the PATH"
)


@pytest.mark.slow
@in_a_browser
def test_a_video_run_in_a_browser(page, video_run, train, write, tmp_path):
    text_run = RunFolder(train(folder="text").path.rename(tmp_path / "<b>text"))
    write(video_run.path, text_run.path)
    page.browser.get((tmp_path / "report.html").as_uri())
    find, texts = page.find, page.texts
    assert page.browser.title == "orarl: video, <b>text" and not find("b") and "<b>text" in texts("#time .ytick")
    assert len(find("#headline .scatterlayer .trace")) == 11 and find("#time .barlayer .point")
    assert texts("#prompt") == [MARKUP] and page.column("Response")[1] == MARKUP
    assert [image.get_property("naturalWidth") for image in find("img")] == [192, 192]
    frame, box = find(".frame")[0].rect, find(".box.row0")[0].rect
    assert (box["x"] - frame["x"], box["width"]) == pytest.approx((19.2, 38.4), abs=1)
    short, long, _ = (bar.rect["width"] for bar in find(".span:not(.true)"))
    assert len(find(".box.true")) == 2 and long == pytest.approx(10 * short, rel=0.05) and texts(".axis")[0] == "010 s"

    page.choose("run", 1), page.choose("step", 1)
    fates, rows = page.column("Fate"), groups(text_run)[0]["rows"]
    assert sum(fate.startswith("kept") for fate in fates) == 4 and sum("by selection: " in fate for fate in fates) == 5
    assert page.column("Reward") == [f"{row['reward']:.3f}" for row in rows]
    assert [cell == "–" for cell in page.column("Final advantage")] == [not row["kept"] for row in rows]
    at_selection = set(zip(page.column("Reward")[:-1], page.column("Advantage at selection"), strict=False))
    assert len(at_selection) == len(dict(at_selection))  # equal rewards, equal advantages
    reward = find("#rows td[data-title=Reward]")[0].rect
    assert reward["x"] + reward["width"] <= page.width
    assert min(cell.rect["width"] for cell in find("#differences td.text")) > 100
    assert page.browser.execute_script("return document.querySelector('.chart').layout.dragmode") == (
        page.width > 700 and "zoom"
    )

    assert "val/score went from" in texts(".verdict")[1] and find(".verdict")[0].rect["y"] < find("#runs")[0].rect["y"]
    wrong = [pair for pair in zip(text_run.answers(0), text_run.answers(3), strict=True) if not pair[1]["right"]]
    shown = zip(*(texts(f"#wrong-responses td:nth-child({n}) .text") for n in (2, 3, 4)), strict=True)
    assert sorted(shown) == sorted((after["answer"], before["response"], after["response"]) for before, after in wrong)
    assert wrong


@pytest.mark.slow
@in_a_browser
def test_a_sweep_that_is_still_going_in_a_browser(page, train, write, tmp_path):
    done = [train(f"trainer.seed={seed}", folder=f"sweep/{seed}") for seed in (1, 2)]
    live = train("trainer.seed=3", folder="sweep/3")
    live.rewind(2)
    other = train("algorithm=grpo", rewards("nothing"), "reward.kwargs={}", folder="sweep/4")
    (config := other.path / "config.yaml").write_text(config.read_text() + "later_key: 1\n")
    edited, arabic = groups(other)[:4], "مرحبا world وداعا"
    edited[0]["prompt"] = "a" * 4600 + " middle " + "z" * 4599
    edited[0]["rows"][0]["response"] = arabic
    turns = [{"text": "call", "result": "7"}, {"text": "done", "result": None}]
    edited[0]["rows"][1]["episode"] = {"turns": turns, "stopped": False}
    tiny.write_jsonl(other.samples("train", 1), edited)
    (tmp_path / "sweep/5").mkdir(), (tmp_path / "sweep/5/run.json").write_text('{"format": 2}')
    with live.claimed():
        write("sweep", "--steps", 3, "--groups", 2)
    page.browser.get((tmp_path / "sweep/report.html").as_uri())
    assert "Step 1 of 3, unfinished" in page.texts(".verdict")[2] and "later_key" in page.texts(".settings td")
    assert page.texts("#runs tr:nth-child(4) td")[3].strip().endswith("at step 0")
    mean = page.browser.execute_script("return document.querySelector('[data-metric=\"reward/mean\"]').data[1].y")
    assert mean[-1] == pytest.approx(np.mean([series(run, "reward/mean")[-1] for run in done])) and len(mean) == 3

    page.choose("step", 1), page.choose("run", 3)
    assert (
        page.find("#step")[0].get_property("value") == "1" and "2 of this step's 4 groups" in page.texts("#left-out")[0]
    )
    assert page.find("#flat") and set(page.column("Fate")) == {"kept, but its advantage is 0"}
    assert page.column("Response")[1] == "Turn 1callResult7Turn 2done" and "middle" not in page.texts("#prompt")[0]
    page.browser.execute_script("document.querySelector('#prompt button').click()")
    assert page.texts("#prompt") == [edited[0]["prompt"]]
    left_of = """const range = document.createRange(), text = document.querySelector('#rows .text').firstChild;
        range.setStart(text, arguments[0]); range.setEnd(text, arguments[0] + 1);
        return range.getBoundingClientRect().x"""
    assert page.browser.execute_script(left_of, 0) > page.browser.execute_script(left_of, len(arabic) - 1)
