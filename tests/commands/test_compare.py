"""`python -m orarl.compare`."""

import json
import sys

import pytest
from scipy import stats

from orarl import Run, compare
from orarl.algorithm.intervals import Interval, paired_difference
from orarl.trainer import build
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, rewards


@pytest.fixture
def run_compare(base, monkeypatch, tmp_path, capsys):
    """Returns the exit code, the table's rows by arm, and the errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["orarl", *base, "trainer.steps=2", "trainer.output_dir=é c", *arguments])
        code = 0
        try:
            compare.main()
        except SystemExit as stop:
            code = stop.code
        output, errors = capsys.readouterr()
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line[:1] == "|"]
        return code, {row[0]: dict(zip(rows[0], row, strict=True)) for row in rows[2:]}, errors

    return run


@pytest.fixture
def trained(monkeypatch):
    """The folders of the runs that are started."""
    names, train = [], build.train
    monkeypatch.setattr(build, "train", lambda c: names.append(c.trainer.output_dir.rpartition("/")[2]) or train(c))
    return names


def test_intervals_agree_with_the_paired_t_test():
    ours, theirs = {1: 0.5, 2: 0.62, 3: 0.7, 4: 0.1}, {3: 0.6, 2: 0.5, 1: 0.41}
    expected = stats.ttest_rel([0.5, 0.62, 0.7], [0.41, 0.5, 0.6]).confidence_interval()
    gap = paired_difference(ours, theirs)
    assert (gap.mean - gap.margin, gap.mean + gap.margin) == pytest.approx(expected)
    assert (gap.verdict, paired_difference(theirs, ours).verdict, f"{gap:+.2f}") == ("better", "worse", "+0.10 ± 0.04")
    assert {Interval.of(values).verdict for values in ([0.9], [0, 0], [0.1, 0.3])} == {"no difference shown"}


def test_the_table_and_the_page_hold_what_the_runs_scored(run_compare, train, tmp_path):
    code, table, _ = run_compare("algorithm=grpo,sft", "--baseline", "sft")
    runs = {name: [Run(tmp_path / "é c" / f"{name}-seed{seed}") for seed in (1, 2, 3)] for name in table}
    assert code == 0 and list(table) == ["grpo", "sft"] and table["sft"]["Verdict"] == "baseline"
    grpo, sft = ([run.score for run in own] for own in runs.values())
    assert table["grpo"]["By seed"] == ", ".join(f"{score:.3f}" for score in grpo)
    assert table["grpo"]["Against sft"] == f"{Interval.of([a - b for a, b in zip(grpo, sft, strict=True)]):+.3f}"
    assert 1 <= float(table["sft"]["Reply tokens"]) <= 6
    assert_same_weights(runs["grpo"][1], train("algorithm=grpo", "trainer.seed=2", "trainer.steps=2"))

    page = (tmp_path / "é c" / "report.html").read_text()
    line = json.loads(page.partition('id="data">')[2].partition("</script>")[0])["comparison"]["data"][1]
    seconds = [sum(step.get("time/step_s", 0) for step in run.metrics) for run in runs["grpo"]]
    assert (line["x"][0], line["x"][2], line["y"][2]) == pytest.approx((0, sum(seconds) / 3, sum(grpo) / 3))
    assert f"<td>{table['grpo']['Verdict']}</td>" in page


def test_it_resumes_and_takes_further_arms_seeds_and_steps(run_compare, trained, tmp_path):
    arms = "--arm", "<b>", "algorithm=sft", "--arm", "both", "algorithm=grpo", "trainer.sft_steps=1"
    first = run_compare("trainer.seed=1", *arms)[1]
    assert first["both"]["Verdict"] == "no difference shown" and "<b>" in first
    assert "<td>&lt;b&gt;</td>" in (tmp_path / "é c" / "report.html").read_text()
    assert run_compare("trainer.seed=1", *arms)[1] == first and trained == ["b-seed1", "both-seed1"]
    longer = "trainer.seed=1,2", "--discard-weights", *arms, "trainer.steps=3", "--arm", "lr", "actor.lr=1e-3,3e-3"
    table = run_compare(*longer)[1]
    assert list(table)[2:] == ["lr actor.lr=0.001", "lr actor.lr=0.003"] and trained.count("b-seed1") == 1
    assert trained.count("both-seed1") == 2 and not list(tmp_path.glob("é c/*/model"))
    left_by_a_kill = tmp_path / "é c" / "b-seed1" / "model.old.partial"
    left_by_a_kill.mkdir()
    assert run_compare(*longer)[1] == table and len(trained) == 9
    assert not left_by_a_kill.exists()
    code, _, errors = run_compare("trainer.seed=1", "actor.lr=0.5", *arms)
    assert code == 2 and "actor.lr was 0.01 and is now 0.5" in errors


def test_a_run_that_fails_leaves_the_others_their_result(run_compare):
    failing = "--arm", "stuck", "algorithm.dynamic_sampling=true", "algorithm.variance_threshold=9"
    code, table, errors = run_compare("trainer.seed=1", *failing, "--arm", "sft", "algorithm=sft")
    assert code == 1 and list(table) == ["sft"] and "stuck-seed1 failed" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "There is nothing to compare"),
        (["algorithm=sft,gpro"], "gpro"),
        (["algorithm=sft,grpo", "--baseline", "orarl"], "not one of the arms: sft, grpo"),
        (["algorithm=sft,grpo", "data.val_files=null"], "no validation records"),
        (["algorithm=sft,likelihood"], "must know where a reply's answer starts"),
        (["--arm", "algorithm=sft", "--arm", "algorithm=grpo"], "Write --arm NAME"),
        (["--arm", "a b", "--arm", "A/b"], "would share the folder"),
        (["--arm", "a", "--arm", "b", "data.val_files=other.jsonl"], "different validation records"),
        (["--arm", "a", "--arm", "b", rewards("native")], "rewards differ"),
        (["actor.lr=interval(0,1)"], "names no values"),
        (["algorithm=sft,grpo", "trainer.seed=range(10000000000)"], "more than 1000 runs"),
    ],
)
def test_a_bad_arm_is_refused_before_any_trains(run_compare, trained, tmp_path, arguments, message):
    tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(5))
    code, _, errors = run_compare(*arguments)
    assert code == 2 and message in errors and "Traceback" not in errors and not trained
