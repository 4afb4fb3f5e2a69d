"""The tasks `text` and `entities`, and what an evaluation's samples say of the records."""

import json
import random

import pytest
import sacrebleu

from orarl.errors import InputError
from orarl.jobs.evaluate_records import describe_records
from orarl.tasks import TASKS
from orarl.trainer.build import prepare_run
from orarl.trainer.predictions import Prediction
from orarl.trainer.run.settings import load_config
from tests.helpers.scoring import reward_of, task_record

ADA = {"text": "Ada", "type": "person"}
PARIS = {"text": "Paris", "type": "location"}


def longest_common_subsequence(first, second):
    if not first or not second:
        return 0
    if first[0] == second[0]:
        return 1 + longest_common_subsequence(first[1:], second[1:])
    return max(longest_common_subsequence(first[1:], second), longest_common_subsequence(first, second[1:]))


def test_rouge_l_is_the_f1_of_the_longest_common_subsequence():
    generator = random.Random(0)
    for _ in range(100):
        response, label = (generator.choices(["a", "b", "cat", "dog"], k=generator.randint(1, 7)) for _ in range(2))
        expected = 2 * longest_common_subsequence(response, label) / (len(response) + len(label))
        assert reward_of("text", " ".join(response), " ".join(label)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ("The CAFÉ, near us.", "the café near us", 1),
        ("", "a text", 0),
        ("...", "a text", 0),
        ("猫が好き", "犬が好き", 0.75),
        ("two words", ["other", "two words"], 1),
    ],
)
def test_text_ignores_case_and_punctuation_and_takes_the_best_reference(response, label, expected):
    assert reward_of("text", response, label) == pytest.approx(expected)


def test_chrf_can_be_the_reward_and_an_unknown_metric_is_refused():
    expected = sacrebleu.sentence_chrf("a small cat", ["the small cats"]).score / 100
    assert reward_of("text", "a small cat", "the small cats", metric="chrf") == pytest.approx(expected)
    with pytest.raises(InputError, match="rouge_l or chrf"):
        reward_of("text", "a", "a", metric="bleu")


def test_the_corpus_figures_take_records_with_one_prompt_as_one_segment():
    first, second, third = "the pub is by the river", "a pub lies near the river", "it serves cheap food all day"
    records = [task_record("text", first, "A"), task_record("text", third, "B"), task_record("text", second, "A")]
    responses = ["the pub lies near the river", "it serves cheap food"]
    figures = TASKS["text"].benchmark([*responses, responses[0]], records)
    references = [[first, third], [second, None]]
    assert figures["bleu"] == pytest.approx(sacrebleu.corpus_bleu(responses, references).score / 100)
    assert figures["chrf"] == pytest.approx(sacrebleu.corpus_chrf(responses, references).score / 100)


@pytest.mark.parametrize(
    ("response", "label", "expected"),
    [
        ([PARIS, ADA], [ADA, PARIS], 1),
        ([ADA], [ADA, PARIS], 2 / 3),
        ([ADA, ADA], [ADA], 2 / 3),
        ([ADA | {"type": "location"}], [ADA], 0),
        ([], [], 1),
        ([], [ADA], 0),
        ([{}], [], 0),
        ({}, [], 0),
        (["red", "blue"], '["blue"]', 2 / 3),
    ],
)
def test_entities_are_scored_by_the_f1_of_whole_items(response, label, expected):
    assert reward_of("entities", json.dumps(response), label) == pytest.approx(expected)


def test_a_model_that_always_lists_nothing_has_a_micro_f1_of_0():
    records = [task_record("entities", label) for label in ([], [], [ADA, PARIS])]
    assert TASKS["entities"].benchmark(["[]"] * 3, records)["micro_f1"] == 0
    figures = TASKS["entities"].benchmark([json.dumps([ADA])] * 3, records)
    assert [figures[f"micro_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx([1 / 3, 1 / 2, 0.4])


@pytest.mark.parametrize(("file", "task"), [("e2e/devset.csv", "text"), ("wnut17/train.jsonl", "entities")])
def test_real_files_need_only_their_task(real_data, model_dir, tmp_path, file, task):
    settings = [f"model.path={model_dir}", f"data.train_files={real_data / file}", f"data.task={task}"]
    settings.append("data.min_oracle_reward=null")  # the tiny tokenizer cannot write the labels
    with prepare_run(load_config([*settings, f"trainer.output_dir={tmp_path}"])) as prepared:
        assert all(example.oracle for example in prepared.training.examples)
        assert not prepared.training.dropped
        assert 300 < len(prepared.validation.examples) <= 512


def test_samples_sort_the_records_and_point_to_likely_mislabels():
    def prediction(label, *samples):
        verdicts = [sample == label for sample in samples]
        components = [{"overall": float(verdict)} for verdict in verdicts]
        record = task_record("extractive_qa", label)
        return Prediction(
            record, samples[0], components[0], verdicts[0], verdicts, samples, sampled_components=components
        )

    predictions = [
        prediction("red", "red", "red", "red", "red"),
        prediction("red", "red", "blue", "blue", "blue"),
        prediction("red", "one", "two", "two", "three"),
        prediction("red", "blue", "Blue.", "blue", "two"),
    ]
    described = describe_records(predictions)
    assert described["records"] == {"always_right": 1, "mixed": 1, "never_right": 2}
    assert [(row["answer"], row["response"], row["share"]) for row in described["likely_mislabels"]] == [
        ("red", "blue", 0.75)
    ]
    line = predictions[1].as_json()
    assert line["pass_rate"] == 0.25
    assert line["samples"][1] == {"response": "blue", "reward": {"overall": 0.0}, "right": False}
