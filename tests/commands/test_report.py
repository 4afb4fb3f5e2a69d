"""`orarl report` writes a page about runs. The slow tests open it in a browser."""

import json
import shutil
from functools import partial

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
from orarl.trainer.logs.summary import run_summary
from orarl.trainer.run.folder import RunFolder
from tests.helpers import tiny, tiny_vision
from tests.helpers.browser import PHONE_MAX_WIDTH, needs_browser, open_browser
from tests.helpers.runs import groups, rewards, series

MARKUP = '</script><img src=x onerror="document.title=1"><b>{{ 7 * 7 }}'
ARABIC = "مرحبا world وداعا"
CHARACTER_X = """
const text = document.querySelector('#rows .text').firstChild;
const range = document.createRange();
range.setStart(text, arguments[0]);
range.setEnd(text, arguments[0] + 1);
return range.getBoundingClientRect().x;
"""


@pytest.fixture
def run_report(script_command):
    return partial(script_command, report)


@pytest.fixture
def video_run(train, tmp_path):
    """Train on one clip by its path and one as bytes, each labelled with a span and boxes."""
    clip = tiny_vision.write_clip(tmp_path / "clip.mp4", np.arange(40) / 10)
    answer = json.dumps({"time": [1, 2], "boxes": {"1": [0, 0, 500, 500], "2": [250, 0, 750, 500]}})
    videos = [{"path": str(clip)}, {"bytes": clip.read_bytes()}]
    rows = [{"problem": MARKUP, "answer": answer, "task": "stvg", "video": video} for video in videos]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    run = train(
        f"model.path={tiny_vision.save_model(tmp_path / 'model', 'smolvlm')}",
        f"data.train_files={tmp_path / 'rows.parquet'}",
        "data.val_files=null",
        "data.prompts_per_step=2",
        "rollout.max_new_tokens=81",
        folder="video",
    )
    # A random model predicts nothing that could be drawn.
    last_groups = groups(run)[-2:]
    edited_rows = last_groups[0]["rows"]
    edited_rows[0]["response"] = '<answer>{"time":[0,1],"boxes":{"1":[100,200,300,400]}}</answer>'
    edited_rows[1]["response"] = MARKUP
    edited_rows[2]["response"] = '<answer>{"time":[0,10],"boxes":{"9":[100,200,300,400]}}</answer>'
    tiny.write_jsonl(run.samples("train", 3), last_groups)
    return run


def outcome_of(run):
    (log,) = find_runs([run.path])
    return describe_outcome(log)


def test_seeds_are_pooled_and_a_live_run_is_read_up_to_its_last_whole_line(train, run_report, tmp_path):
    finished = [train(f"trainer.seed={seed}", folder=f"runs/{seed}") for seed in (1, 2)]
    live = train("algorithm=grpo", folder="runs/live")
    with live.claimed():
        live.metrics_file.write_bytes(live.metrics_file.read_bytes()[:-20])
        run_report("runs").succeeded()
        seed_groups = group_seeds(find_runs([tmp_path / "runs"]))
    assert list(seed_groups) == ["1 (mean of 2 seeds)", "live"]
    assert "algorithm.estimator" in (tmp_path / "runs" / "report.html").read_text()

    band, mean_line, live_line = charts.metric_curve("reward/mean", seed_groups)["data"]
    values = np.array([series(run, "reward/mean") for run in finished])
    assert mean_line["y"] == pytest.approx(values.mean(0))
    assert band["y"][:3] == pytest.approx(values.mean(0) + values.std(0, ddof=1))
    assert list(live_line["x"]) == [1, 2]

    bars = charts.step_time_bars(seed_groups["live"])["data"]
    assert sum(bar["x"][0] for bar in bars) == pytest.approx(np.mean(series(live, "time/step_s")))


def test_frames_come_from_paths_and_from_bytes_and_a_missing_clip_is_only_noted(video_run, tmp_path):
    (run,) = find_runs([video_run.path])
    first, second = sample_groups(run, steps=1, groups=8)["steps"][3]
    assert first["frames"] == second["frames"]
    assert [round(frame["time"]) for frame in first["frames"]] == [1, 2]

    (tmp_path / "clip.mp4").unlink()
    shown_groups = sample_groups(run, steps=1, groups=8)["steps"][3]
    assert sorted("note" in group for group in shown_groups) == [False, True]


@pytest.mark.parametrize(
    ("arguments", "named"), [(["."], ["trainer.output_dir"]), ([".", "-o", "a.py"], ["--output a.py", ".html"])]
)
def test_a_bad_folder_or_output_is_refused(run_report, arguments, named):
    run_report(*arguments).refused(*named)


def run_with(values):
    return RunLog("a", None, {}, [{"step": step, "x": value} for step, value in enumerate(values)])


def test_a_mean_curve_goes_on_with_the_seeds_that_reached_a_step():
    seeds = [run_with([1, 1, 1, 1]), run_with([3, 3, 3, 3]), run_with([5, 5])]
    _, mean_line = charts.metric_curve("x", {"a": seeds})["data"]
    assert list(mean_line["y"]) == [3, 3, 2, 2]


def test_a_long_curve_is_thinned_but_keeps_its_spikes_and_gaps():
    values = [1.0] * 20_000
    values[7777] = 1000.0
    values[9999] = None
    line, crosses = charts.metric_curve("x", {"a": [run_with(values)]})["data"]
    assert len(line["x"]) < 1500
    assert np.nanmax(line["y"]) == 1000
    assert list(line["x"][np.isnan(line["y"])]) == [9999]
    assert list(crosses["x"]) == [9999]


def test_many_runs_get_distinct_colours():
    assert len({charts.run_colour(index) for index in range(100)}) == 100


def test_the_verdict_is_the_paired_interval_and_a_live_run_has_none(train):
    run = train("algorithm=sft", "trainer.steps=6")
    before = [prediction["reward"]["overall"] for prediction in run.answers(0)]
    after = [prediction["reward"]["overall"] for prediction in run.answers(6)]
    low, high = stats.ttest_rel(after, before).confidence_interval()
    assert f"{(low + high) / 2:+.3f} ± {(high - low) / 2:.3f}" in outcome_of(run)["verdict"]

    run.rewind(4)
    assert outcome_of(run)["progress"] == "3 of 6, unfinished"
    assert outcome_of(run)["verdict"].endswith("at step 0.")
    assert "went on to step 3" in run_summary(run)


@pytest.fixture
def run_at_step_3(tmp_path):
    """Make a run folder that has logged three steps, and has neither a validation nor a model."""

    def make(**metadata):
        run = RunFolder(tmp_path)
        with run.claimed():
            run.update_metadata(**metadata)
        (tmp_path / "config.yaml").write_text("trainer: {seed: 1}")
        for step in (1, 2, 3):
            run.log({"step": step})
        return run

    return make


@pytest.mark.parametrize(
    ("metadata", "progress"),
    [
        ({"steps": 3}, "3"),
        ({"steps": 6}, "3 of 6, unfinished"),
        ({"steps": 6, "stopped_at": 3}, "3 of 6, stopped early"),
        ({"steps": 6, "stopped_at": 2}, "3 of 6, unfinished"),
        ({"steps": 2}, "3, past the 2 that were planned"),
    ],
)
def test_a_run_that_stopped_early_or_went_past_its_plan_is_described_as_such(run_at_step_3, metadata, progress):
    assert outcome_of(run_at_step_3(**metadata))["progress"] == progress


def test_the_summary_points_to_no_model_that_was_not_written(run_at_step_3):
    assert "Model:" not in run_summary(run_at_step_3(steps=6))


@pytest.fixture(params=[1280, 390], ids=["laptop", "phone"])
def page(request, tmp_path):
    """Open a browser. Whatever page the test leaves in it must fit the screen, load nothing and log no error."""
    with open_browser(request.param, tmp_path / "profile") as page:
        yield page
        assert page.evaluate("return document.documentElement.scrollWidth") <= page.width
        assert page.evaluate("return performance.getEntriesByType('resource').length") == 0
        assert page.browser.get_log("browser") == []


@pytest.mark.slow
@needs_browser
def test_a_video_run_and_a_text_run_in_a_browser(page, video_run, train, run_report, tmp_path):
    text_run = RunFolder(train(folder="text").path.rename(tmp_path / "<b>text"))
    run_report(video_run.path, text_run.path).succeeded()
    page.open(tmp_path / "report.html")
    check_markup_stays_text(page)
    check_layout(page)
    check_boxes_and_spans(page)
    page.choose("run", 1)
    page.choose("step", 1)
    check_group_table(page, groups(text_run)[0]["rows"])
    check_wrong_responses(page, text_run)


def check_markup_stays_text(page):
    assert page.browser.title == "orarl: video, <b>text"
    assert page.find_all("b") == []
    assert "<b>text" in page.texts("#time .ytick")
    assert page.texts("#prompt") == [MARKUP]
    assert page.column("Response")[1] == MARKUP


def check_layout(page):
    assert len(page.find_all("#headline .scatterlayer .trace")) == 11
    assert page.find_all("#time .barlayer .point")
    assert min(cell.rect["width"] for cell in page.find_all("#differences td.text")) > 100
    drag_mode = page.evaluate("return document.querySelector('.chart').layout.dragmode")
    assert drag_mode == ("zoom" if page.width > PHONE_MAX_WIDTH else False)
    assert "val/score went from" in page.texts(".verdict")[1]
    assert page.find(".verdict").rect["y"] < page.find("#runs").rect["y"]


def check_boxes_and_spans(page):
    assert [image.get_property("naturalWidth") for image in page.find_all("img")] == [192, 192]
    assert len(page.find_all(".box.true")) == 2
    frame = page.find(".frame").rect
    box = page.find(".box.row0").rect
    assert box["x"] - frame["x"] == pytest.approx(0.1 * 192, abs=1)
    assert box["width"] == pytest.approx(0.2 * 192, abs=1)
    one_second, ten_seconds, _ = [bar.rect["width"] for bar in page.find_all(".span:not(.true)")]
    assert ten_seconds == pytest.approx(10 * one_second, rel=0.05)
    assert page.texts(".axis span")[:2] == ["0", "10 s"]


def check_group_table(page, rows):
    fates = page.column("Fate")
    assert sum(fate.startswith("kept") for fate in fates) == 4
    assert sum("by selection: " in fate for fate in fates) == 5
    assert page.column("Reward") == [f"{row['reward']:.3f}" for row in rows]
    assert [cell == "–" for cell in page.column("Final advantage")] == [not row["kept"] for row in rows]

    # Samples with equal rewards had equal advantages. The last row is the oracle.
    sample_rewards = page.column("Reward")[:-1]
    sample_advantages = page.column("Advantage at selection")[:-1]
    assert len(set(zip(sample_rewards, sample_advantages, strict=True))) == len(set(sample_rewards))

    reward_cell = page.find("#rows td[data-title=Reward]").rect
    assert reward_cell["x"] + reward_cell["width"] <= page.width


def check_wrong_responses(page, run):
    expected = []
    for before, after in zip(run.answers(0), run.answers(3), strict=True):
        if not after["right"]:
            expected.append((after["answer"], before["response"], after["response"]))
    columns = [page.texts(f"#wrong-responses td:nth-child({column}) .text") for column in (2, 3, 4)]
    assert expected
    assert sorted(zip(*columns, strict=True)) == sorted(expected)


@pytest.mark.slow
@needs_browser
def test_a_sweep_that_is_still_going_in_a_browser(page, train, run_report, tmp_path):
    finished = [train(f"trainer.seed={seed}", folder=f"sweep/{seed}") for seed in (1, 2)]
    live = train("trainer.seed=3", folder="sweep/3")
    live.rewind(2)

    unrewarded = train("algorithm=grpo", rewards("nothing"), "reward.kwargs={}", folder="sweep/4")
    with (unrewarded.path / "config.yaml").open("a") as file:
        file.write("later_key: 1\n")
    long_prompt = "a" * 4600 + " middle " + "z" * 4599
    first_groups = groups(unrewarded)[:4]
    first_groups[0]["prompt"] = long_prompt
    first_groups[0]["rows"][0]["response"] = ARABIC
    turns = [{"text": "call", "result": "7"}, {"text": "done", "result": None}]
    first_groups[0]["rows"][1]["episode"] = {"turns": turns, "stopped": False}
    tiny.write_jsonl(unrewarded.samples("train", 1), first_groups)

    just_claimed = tmp_path / "sweep/5"
    just_claimed.mkdir()
    (just_claimed / "run.json").write_text('{"format": 2}')

    with live.claimed():
        run_report("sweep", "--steps", 3, "--groups", 2).succeeded()
    page.open(tmp_path / "sweep/report.html")
    assert "Step 1 of 3, unfinished" in page.texts(".verdict")[2]
    assert "later_key" in page.texts(".settings td")
    assert page.texts("#runs tr:nth-child(4) td")[3].strip().endswith("at step 0")
    means = page.evaluate("return document.querySelector('[data-metric=\"reward/mean\"]').data[1].y")
    assert len(means) == 3
    assert means[-1] == pytest.approx(np.mean([series(run, "reward/mean")[-1] for run in finished]))

    page.choose("step", 1)
    page.choose("run", 3)
    assert page.find("#step").get_property("value") == "1"
    assert "2 of this step's 4 groups" in page.texts("#left-out")[0]
    assert page.find_all("#flat")
    assert set(page.column("Fate")) == {"kept, but its advantage is 0"}
    assert page.column("Response")[1] == "Turn 1callResult7Turn 2done"
    assert "middle" not in page.texts("#prompt")[0]
    page.evaluate("document.querySelector('#prompt button').click()")
    assert page.texts("#prompt") == [long_prompt]
    assert page.evaluate(CHARACTER_X, 0) > page.evaluate(CHARACTER_X, len(ARABIC) - 1)  # It runs from right to left.


def test_the_page_opens_with_the_scores_of_a_constant_the_start_sft_and_rl(train):
    run = train("trainer.sft_steps=2", "trainer.steps=4")
    constant = np.mean(run.constant_response().scores)
    assert list(outcome_of(run)["milestones"].values()) == pytest.approx([constant, *series(run, "val/score")])

    milestones = outcome_of(train("algorithm=sft"))["milestones"]
    assert milestones["After SFT"] is not None
    assert milestones["After RL"] is None


@pytest.mark.slow
@needs_browser
def test_a_reader_can_follow_a_run_in_a_browser(page, train, run_report, tmp_path):
    many = tiny.write_jsonl(tmp_path / "many.jsonl", tiny.rows(130))
    settings = (
        "trainer.sft_steps=2",
        "trainer.steps=4",
        f"data.val_files={many}",
        "actor.lr=1e-4",
        "trainer.sft_lr=1e-4",
    )
    run = train(*settings, folder="runs/whole")
    without_samples = train(*settings, "trainer.save_every=7", "maxent.tau=2", folder="runs/without_samples")
    shutil.rmtree(without_samples.path / "samples")
    run_report("runs").succeeded()
    page.open(tmp_path / "runs/report.html")

    assert page.texts(".milestones dd")[1:4] == [f"{score:.3f}" for score in series(run, "val/score")]
    check_curves(page)
    check_reasons_and_terms(page, groups(run)[-4]["rows"])
    check_all_wrong_responses_can_be_reached(page, run)
    check_names_stay_in_view(page)

    page.choose("run", 1)
    assert "samples/" in page.texts("#wrong-count")[0]
    page.browser.get("about:blank")
    page.browser.back()
    shows_samples = bool(page.find_all("#rows"))
    assert shows_samples == (page.find("#run").get_property("value") == "0")


def check_curves(page):
    chart = "[data-metric='val/score']"
    assert all(tick.isdecimal() for tick in page.texts(f"#headline {chart} .xtick"))
    assert page.evaluate("return document.querySelector(arguments[0]).layout.shapes[0].x1", chart) == 2
    dashes = page.evaluate("return document.querySelector(arguments[0]).data.map((trace) => trace.line.dash)", chart)
    assert len(set(dashes)) == 2


def check_reasons_and_terms(page, rows):
    assert page.texts("#step option") == ["1 (SFT)", "2 (SFT)", "3", "4"]
    assert page.texts("#terms dt") == ["oracle", "advantage", "kept", "selection", "MaxEnt factor"]
    kept = [row["advantage_at_selection"] for row in rows if row["kept"] and not row["oracle"]]
    for row, fate in zip(rows, page.column("Fate"), strict=True):
        assert ("tied" in fate) == (not row["kept"] and row["advantage_at_selection"] in kept)


def check_all_wrong_responses_can_be_reached(page, run):
    wrong = [prediction for prediction in run.answers(4) if not prediction["right"]]
    assert len(wrong) > 100
    while page.find("#more-wrong").is_displayed():
        page.evaluate("document.querySelector('#more-wrong').click()")
    assert len(page.find_all("#wrong-responses tbody tr")) == len(wrong)
    box = page.find("#wrong-responses")
    assert box.get_property("scrollHeight") == box.get_property("clientHeight")


def check_names_stay_in_view(page):
    for table in ("#runs", "#differences table"):
        page.evaluate("document.querySelector(arguments[0]).parentElement.scrollLeft = 1000", table)
        left = page.evaluate("return document.querySelector(arguments[0]).getBoundingClientRect().left", f"{table} td")
        assert left >= 0
