"""Validation records that come from the training file, and those that the two files share."""

import json

import pytest

from orarl.errors import InputError
from orarl.trainer.build import prepare_run
from orarl.trainer.run.settings import load_config
from tests.helpers import tiny


def numbered(count, opening=""):
    """Return rows whose prompts all differ."""
    spelled = (" ".join(tiny.WORDS[int(digit)] for digit in f"{index:04d}") for index in range(count))
    return [{"prompt": opening + words, "answer": "red", "task": "extractive_qa"} for words in spelled]


@pytest.fixture
def split(base, tmp_path):
    """Return the examples that a run on these rows would train on, and those that it would validate on."""

    def run(rows, *overrides):
        path = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)
        settings = [*base, f"data.train_files={path}", "data.val_files=null", f"trainer.output_dir={tmp_path / 'run'}"]
        with prepare_run(load_config([*settings, "validation.allow_overlap=false", *overrides])) as prepared:
            return prepared.training.examples, prepared.validation.examples

    return run


def texts(examples):
    return [example.record.text for example in examples]


@pytest.mark.parametrize(
    ("count", "overrides", "held_out"),
    [
        (160, [], 16),
        (79, [], 0),
        (6000, [], 512),
        (20, ["data.val_share=0.25"], 5),
        (160, ["data.val_share=0"], 0),
        (160, ["sampler.end=160"], 0),
    ],
)
def test_a_share_of_the_records_is_held_out(split, count, overrides, held_out):
    rows = numbered(count)
    training, validation = split(rows, *overrides)
    assert len(validation) == held_out
    assert sorted(texts([*training, *validation])) == sorted(row["prompt"] for row in rows)


def test_the_split_is_the_same_for_every_seed_and_is_not_the_files_beginning(split):
    _, validation = split(numbered(160))
    assert texts(validation) == texts(split(numbered(160), "trainer.seed=7")[1])
    assert set(texts(validation)) - {row["prompt"] for row in numbered(80)}


def test_a_held_out_record_is_prompted_as_in_training(split):
    rows = [{"text": row["prompt"], "label": ("red", "blue")[index % 2]} for index, row in enumerate(numbered(100))]
    everything, _ = split(rows, "data.task=classification", "data.val_share=0")
    _, validation = split(rows, "data.task=classification")
    assert len(validation) == 10
    assert {example.prompt for example in validation} < {example.prompt for example in everything}


def test_equal_prompts_stay_on_one_side(split, caplog):
    training, validation = split(numbered(100) * 3)
    assert len(validation) == 30
    assert not set(texts(training)) & set(texts(validation))


@pytest.mark.parametrize("layout", ["{instruction}\n{document}\n{question}", "{question}\n{document}\n{instruction}"])
def test_a_documents_questions_stay_on_one_side_although_all_share_a_longer_instruction(split, layout):
    documents = [row["prompt"] for row in numbered(40, opening="the word " * 25)]
    rows = [
        row | {"prompt": layout.format(instruction="say now " * 40, document=document, question=row["prompt"])}
        for document in documents
        for row in numbered(4)
    ]
    training, validation = split(rows)
    assert len(validation) == 16
    training_documents, val_documents = (
        {text.splitlines()[1] for text in texts(part)} for part in (training, validation)
    )
    assert not training_documents & val_documents


def test_records_that_nothing_can_score_all_train(split):
    rows = [{"prompt": row["prompt"], "answer": "red"} for row in numbered(100)]
    assert split(rows, "algorithm=sft")[1] == []
    with pytest.raises(InputError, match="data.val_share=0.2 holds out none"):
        split(rows, "algorithm=sft", "data.val_share=0.2")


def test_one_file_for_both_is_refused(split, tmp_path):
    same_file = f"data.val_files={tmp_path / 'rows.jsonl'}"
    with pytest.raises(InputError, match="Every prompt of data.val_files is also in data.train_files"):
        split(numbered(8), same_file)
    assert len(split(numbered(8), same_file, "validation.allow_overlap=true")[1]) == 8


def test_shared_prompts_are_left_out_of_validation_and_counted(split, tmp_path, caplog):
    val_file = tiny.write_jsonl(tmp_path / "val.jsonl", numbered(13)[5:])
    training, validation = split(numbered(8), f"data.val_files={val_file}")
    assert len(training) == 8
    assert texts(validation) == [row["prompt"] for row in numbered(13)[8:]]
    assert "3 of 8 validation records are left out" in caplog.text


def test_a_run_on_one_file_has_a_score_and_resumes_on_the_same_split(train, tmp_path):
    settings = f"data.train_files={tiny.write_jsonl(tmp_path / 'rows.jsonl', numbered(80))}", "data.val_files=null"
    train(*settings, "trainer.steps=1", folder="run")
    run = train(*settings, "trainer.steps=2", folder="run")
    assert [row["val/rows"] for row in run.scores()] == [8, 8, 8]
    assert run.changes() == []
    assert "data.val_share" not in json.loads((run.path / "model" / "orarl.json").read_text())["settings"]
