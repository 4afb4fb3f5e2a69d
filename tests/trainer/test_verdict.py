"""A verdict is honest: against a constant response, in its intervals, and about the choice of the best step."""

import numpy as np
import pytest
from scipy import stats

import orarl
from orarl.algorithm.intervals import Significance, difference_over_records, paired_difference, score_over_records
from orarl.trainer.logs.verdict import cross_validated, judge_run
from orarl.trainer.run.best import best_position, latest_tie_position
from tests.helpers import tiny


def test_a_model_that_gives_the_commonest_class_to_everything_has_not_learned(train, tmp_path):
    generator = np.random.default_rng(0)
    rows = [
        {"text": " ".join(generator.choice(tiny.WORDS, 8)), "label": "blue" if index % 10 == 0 else "red"}
        for index in range(100)
    ]
    run = train(
        f"data.train_files={tiny.write_jsonl(tmp_path / 'train.jsonl', rows[:60])}",
        f"data.val_files={tiny.write_jsonl(tmp_path / 'val.jsonl', rows[60:])}",
        "data.task=classification",
        "algorithm=sft",
        "trainer.steps=12",
    )
    assert judge_run(run).gain.verdict is Significance.BETTER
    summary = orarl.Run(run.path).summary()
    assert "The best constant response, 'red', scores 0.900." in summary
    assert "It is not shown to beat a constant response" in summary
    assert "It learned" not in summary


@pytest.mark.parametrize("choose", [best_position, latest_tie_position])
def test_the_choice_of_the_best_step_does_not_inflate_its_score(choose):
    generator = np.random.default_rng(0)
    trials = generator.integers(0, 2, size=(300, 10, 30))  # ten equal models, whose true score is 0.5
    assert trials.mean(axis=2).max(axis=1).mean() > 0.62
    estimates = [np.mean(cross_validated(scores.tolist(), range(30), choose)) for scores in trials]
    assert np.mean(estimates) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(("choose", "repeats"), [(best_position, 1), (latest_tie_position, 3)])
def test_a_step_that_is_clearly_the_best_keeps_its_scores(choose, repeats):
    first, best, last = (scores * repeats for scores in ([0, 0, 0, 1], [1, 1, 1, 1], [0, 1, 0, 0]))
    assert cross_validated([first, best, last], range(len(best)), choose) == best


@pytest.mark.parametrize("records", [2, 16, 512, 10_000])
def test_a_lead_of_one_record_is_a_tie(records):
    later = [0] * records
    assert latest_tie_position([[1, *later[1:]], later], range(records)) == 1


@pytest.mark.parametrize(("right", "count"), [(5, 5), (0, 12), (9, 10), (30, 100)])
def test_an_accuracys_margin_covers_the_exact_interval(right, count):
    interval = score_over_records([1] * right + [0] * (count - right), range(count))
    low, high = stats.binomtest(right, count).proportion_ci()
    assert interval.margin == pytest.approx(max(interval.mean - low, high - interval.mean))


def test_copies_of_a_prompt_do_not_narrow_the_interval():
    scores = [0.1, 0.4, 0.5, 0.9]
    assert score_over_records(scores * 5, [0, 1, 2, 3] * 5) == pytest.approx(score_over_records(scores, range(4)))


@pytest.mark.parametrize("gain", [1, 0.6])
@pytest.mark.parametrize(("better", "worse"), [(0, 0), (4, 0), (6, 0), (9, 1), (9, 3), (2, 14), (20, 10)])
def test_a_verdict_on_equal_changes_is_the_sign_tests(gain, better, worse):
    changes = [gain] * better + [-gain] * worse + [0] * (48 - better - worse)
    interval = difference_over_records(changes, [0] * 48, range(48))
    is_significant = bool(better + worse) and stats.binomtest(better, better + worse).pvalue < 0.05
    assert (interval.verdict is not Significance.INCONCLUSIVE) == is_significant
    assert interval.margin > 0


def test_six_equal_arms_get_a_false_verdict_in_at_most_one_comparison_in_twenty():
    false_verdicts = []
    for baseline, *arms in np.random.default_rng(0).normal(size=(5000, 6, 3)).tolist():
        differences = (paired_difference(dict(enumerate(arm)), dict(enumerate(baseline)), 5) for arm in arms)
        false_verdicts.append(any(interval.verdict is not Significance.INCONCLUSIVE for interval in differences))
    assert np.mean(false_verdicts) < 0.055  # with room for the error of 5,000 trials
