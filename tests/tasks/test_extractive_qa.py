"""The reward for an extracted answer, and SQuAD's metrics."""

import pytest

from orarl.tasks import get_task
from tests.helpers.scoring import reward_of, task_record


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("The Lunar Module pilot.", "Lunar Module Pilot", 1),
        ("module pilot of it", "Lunar Module Pilot", 4 / 7),
        ("", "pilot", 0),
        ("7", 7, 1),
        ("b", ["x", "b"], 1),
        ("b", {"text": ["b c"]}, 2 / 3),
    ],
)
def test_the_reward_is_the_f1_of_words_against_the_best_label(response, label, expected):
    assert reward_of("extractive_qa", response, label) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("北京大学。", "北京大学", 1),
        ("在北京大学", "北京大学", 8 / 9),
        ("O’Neill", "O'Neill", 1),
        ("«Cafe\u0301»", "café", 1),
        ("दिल्ली।", "दिल्ली", 1),
        ("$1,000.", "1000", 1),
        ("1990–95", "1990-95", 1),
        ("the Rhine", "Rhine", 1),
        ("a", "A", 1),
    ],
)
def test_case_punctuation_and_articles_do_not_count_in_any_script(response, label, expected):
    assert reward_of("extractive_qa", response, label) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "label"),
    [("-5", "5"), ("15", "1.5"), ("5", ".5"), ("12", "1/2"), ("C", "C++"), ("C#", "C"), ("A", "A+")],
)
def test_signs_that_change_an_answer_count(response, label):
    assert reward_of("extractive_qa", response, label) == 0


@pytest.mark.parametrize(("response", "label"), [("", "A"), ("the", "A"), ("", "?")])
def test_a_label_of_only_an_article_or_a_sign_is_not_empty(response, label):
    assert reward_of("extractive_qa", response, label) == 0


def test_the_benchmark_drops_all_punctuation_as_squad_does():
    records = [task_record("extractive_qa", "1.5")]
    assert get_task("extractive_qa").benchmark(["15"], records) == {"f1": 1, "exact_match": 1}
