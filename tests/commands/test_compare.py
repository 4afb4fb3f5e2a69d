"""`orarl compare` trains each arm on each seed, and reports which differences are shown."""

import json
from pathlib import Path
from statistics import fmean

import pytest
from scipy import stats

from orarl import Run, compare
from orarl.algorithm.intervals import Interval, Significance, paired_difference
from orarl.jobs import compare as compare_job
from tests.helpers import tiny
from tests.helpers.runs import assert_same_weights, rewards

FOLDER = "é c"


@pytest.fixture
def run_compare(script_command, base):
    return lambda *arguments: script_command(
        compare, *base, "trainer.steps=2", "trainer.val_every=1", f"trainer.output_dir={FOLDER}", *arguments
    )


def printed_table(result):
    """Return the table's cells by arm, and then by column."""
    lines = [line for line in result.stdout.splitlines() if line.startswith("|")]
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {row[0]: dict(zip(header, row, strict=True)) for row in rows}


@pytest.fixture
def trained(monkeypatch):
    """Collect the folder name of each run that starts to train."""
    names = []
    train = compare_job.train

    def record_and_train(config):
        names.append(Path(config.trainer.output_dir).name)
        return train(config)

    monkeypatch.setattr(compare_job, "train", record_and_train)
    return names


def test_a_paired_difference_agrees_with_the_paired_t_test():
    scores = {1: 0.5, 2: 0.62, 3: 0.7, 4: 0.1}
    baseline = {3: 0.6, 2: 0.5, 1: 0.41}
    expected = stats.ttest_rel([0.5, 0.62, 0.7], [0.41, 0.5, 0.6]).confidence_interval()
    gain = paired_difference(scores, baseline)
    assert gain.mean - gain.margin == pytest.approx(expected.low)
    assert gain.mean + gain.margin == pytest.approx(expected.high)
    assert f"{gain:+.2f}" == "+0.10 ± 0.04"
    assert gain.verdict is Significance.BETTER
    assert paired_difference(baseline, scores).verdict is Significance.WORSE


@pytest.mark.parametrize("differences", [[0.9], [0, 0], [0.1, 0.3]])
def test_too_few_or_zero_differences_show_nothing(differences):
    assert Interval.of(differences).verdict is Significance.INCONCLUSIVE


def test_the_table_and_the_page_hold_what_the_runs_scored(run_compare, train, tmp_path):
    table = printed_table(run_compare("algorithm=grpo,sft", "--baseline", "sft").succeeded())
    grpo_runs = [Run(tmp_path / FOLDER / f"grpo-seed{seed}") for seed in (1, 2, 3)]
    sft_runs = [Run(tmp_path / FOLDER / f"sft-seed{seed}") for seed in (1, 2, 3)]
    differences = [grpo.score - sft.score for grpo, sft in zip(grpo_runs, sft_runs, strict=True)]
    assert list(table) == ["grpo", "sft"]
    assert table["sft"]["Verdict"] == "baseline"
    assert table["grpo"]["By seed"] == ", ".join(f"{run.score:.3f}" for run in grpo_runs)
    assert table["grpo"]["Against sft"] == f"{Interval.of(differences):+.3f}"
    assert 1 <= float(table["sft"]["Reply tokens"]) <= 6
    assert_same_weights(grpo_runs[1], train("algorithm=grpo", "trainer.seed=2", "trainer.steps=2"))

    page = (tmp_path / FOLDER / "report.html").read_text()
    script_data = json.loads(page.partition('id="data">')[2].partition("</script>")[0])
    grpo_line = script_data["comparison"]["data"][1]
    seconds = [sum(step.get("time/step_s", 0) for step in run.metrics) for run in grpo_runs]
    assert grpo_line["x"][0] == 0
    assert grpo_line["x"][2] == pytest.approx(fmean(seconds))
    assert grpo_line["y"][2] == pytest.approx(fmean(run.score for run in grpo_runs))
    assert f"<td>{table['grpo']['Verdict']}</td>" in page


def test_it_resumes_and_takes_further_arms_seeds_and_steps(run_compare, trained, tmp_path):
    arms = ["--arm", "<b>", "algorithm=sft", "--arm", "both", "algorithm=grpo", "trainer.sft_steps=1"]
    first_table = printed_table(run_compare("trainer.seed=1", *arms))
    assert list(first_table) == ["<b>", "both"]
    assert first_table["both"]["Verdict"] == "no difference shown"
    assert "<td>&lt;b&gt;</td>" in (tmp_path / FOLDER / "report.html").read_text()

    # The same command trains nothing again.
    assert printed_table(run_compare("trainer.seed=1", *arms)) == first_table
    assert trained == ["b-seed1", "both-seed1"]

    # The arm "both" gets a further step, and there are two more arms and another seed.
    larger = ["trainer.seed=1,2", "--discard-weights", *arms, "trainer.steps=3", "--arm", "lr", "actor.lr=1e-3,3e-3"]
    larger_table = printed_table(run_compare(*larger))
    assert list(larger_table)[2:] == ["lr actor.lr=0.001", "lr actor.lr=0.003"]
    assert trained.count("b-seed1") == 1
    assert trained.count("both-seed1") == 2
    assert list(tmp_path.glob(f"{FOLDER}/*/model")) == []

    # Runs stay finished without their weights.
    left_by_a_kill = tmp_path / FOLDER / "b-seed1" / "model.old.partial"
    left_by_a_kill.mkdir()
    assert printed_table(run_compare(*larger)) == larger_table
    assert len(trained) == 9
    assert not left_by_a_kill.exists()

    run_compare("trainer.seed=1", "actor.lr=0.5", *arms).refused("actor.lr", "0.01", "0.5")


def test_a_run_that_fails_leaves_the_others_their_result(run_compare):
    failing_arm = ["--arm", "stuck", "algorithm.dynamic_sampling=true", "algorithm.variance_threshold=9"]
    result = run_compare("trainer.seed=1", *failing_arm, "--arm", "sft", "algorithm=sft")
    assert result.code == 1
    assert list(printed_table(result)) == ["sft"]
    assert "Error: stuck-seed1" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ([], ["algorithm=sft,grpo"]),
        (["algorithm=sft,gpro"], ["gpro"]),
        (["algorithm=sft,grpo", "--baseline", "orarl"], ["--baseline orarl", "sft, grpo"]),
        (["algorithm=sft,grpo", "data.val_files=null"], ["sft", "data.val_files"]),
        (["algorithm=sft,likelihood"], ["likelihood"]),
        (["--arm", "algorithm=sft", "--arm", "algorithm=grpo"], ["--arm NAME"]),
        (["--arm", "a b", "--arm", "A/b"], ["'A/b'"]),
        (["--arm", "a", "--arm", "b", "data.val_files=other.jsonl"], ["data.val_files"]),
        (["--arm", "a", "--arm", "b", rewards("native")], ["val/score", "--metric"]),
        (["actor.lr=interval(0,1)"], ["actor.lr=interval(0,1)"]),
        (["algorithm=sft,grpo", "trainer.seed=range(10000000000)"], ["1000"]),
    ],
)
def test_a_bad_arm_is_refused_before_any_trains(run_compare, trained, tmp_path, arguments, named):
    tiny.write_jsonl(tmp_path / "other.jsonl", tiny.rows(5))
    run_compare(*arguments).refused(*named)
    assert trained == []
