"""Records become examples: a prompt's ids, and an oracle's where the label gives one."""

import pytest

from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.trainer.inputs import make_example_builder, read_split
from orarl.trainer.run.settings import load_config
from orarl.workers.rewards.routing import Rewards
from tests.helpers import tiny
from tests.helpers.reading import saved
from tests.helpers.runs import ROOT
from tests.helpers.templates import THINKING_ON, user

ROW = {"prompt": "say red", "answer": "red", "task": "extractive_qa"}
CUSTOM_REWARD = f"reward.function={ROOT}/tests/user_rewards.py:constant"
MAX_NEW_TOKENS = 6


@pytest.fixture
def build(base, tmp_path):
    """Give a function from rows and overrides to their training set, or to their validation examples."""

    def build_examples(rows, *overrides, validation=False):
        config = load_config([*base, f"data.train_files={saved(tmp_path / 'rows.jsonl', rows)}", *overrides])
        builder = make_example_builder(config, ModelFiles(config.model.path, config.model), Rewards(config.reward))
        records = read_split(config, "train")
        if validation:
            return builder.validation(records, config.media)
        return builder.training(records, config.media, MAX_NEW_TOKENS)

    return build_examples


def words(ids):
    return " ".join(tiny.VOCABULARY[token] for token in ids)


def first_rows(rows_by_reason):
    """Map each reason to the first row that it names, without the file's path."""
    return {reason: rows[0].partition("rows.jsonl ")[2] for reason, rows in rows_by_reason.items()}


def test_a_prompt_has_one_bos_token_and_an_oracle_ends_as_the_template_does(build):
    chat_row = ROW | {"prompt": [user("say red")], "oracle": "the red"}
    text, chat = build([ROW, chat_row]).examples
    assert words(text.prompt.ids) == "<s> user say red <eot> assistant"
    assert words(chat.prompt.ids) == "<s> user say red <eot> assistant"
    assert words(text.oracle.ids) == "red <eot>"
    assert words(chat.oracle.ids) == "the red <eot>"


def test_a_model_without_a_chat_template_gets_the_tokenizers_bos_and_eos(build, tmp_path):
    (example,) = build([ROW], f"model.path={tiny.save_model(tmp_path / 'base', template=None)}").examples
    assert words(example.prompt.ids) == "<s> say red"
    assert words(example.oracle.ids) == "red </s>"


def test_both_templates_get_their_arguments(build, tmp_path):
    format_prompt = f"data.format_prompt={saved(tmp_path / 'prompt.jinja', '{{ content }} {{ pet }}')}"
    (example,) = build([ROW | {"pet": "dog"}], format_prompt, THINKING_ON).examples
    assert words(example.prompt.ids) == "<s> user say red dog <eot> assistant now"
    with pytest.raises(InputError, match="line 1.*data.format_prompt.*'pet'"):
        build([ROW], format_prompt)


def test_rows_that_are_dropped_or_have_no_oracle_are_counted_and_named(build):
    changes = [{}, {"prompt": "say red now"}, {"answer": "red red"}, {"oracle": "blue"}, {"answer": {}}, {"oracle": 5}]
    result = build([ROW | change for change in changes], "data.max_prompt_tokens=6", "data.max_oracle_tokens=2")
    assert "4 of 6 kept" in result.report()
    assert "Oracles: 1 of 4 records have one" in result.report()
    assert [bool(example.oracle) for example in result.examples] == [True, False, False, False]
    assert first_rows(result.dropped) == {
        "prompt longer than data.max_prompt_tokens=6": "line 2: 7 tokens",
        "unusable label": "line 5: the answer {} is not text or a list of texts",
    }
    assert first_rows(result.without_oracle) == {
        "oracle longer than data.max_oracle_tokens=2": "line 3: 3 tokens",
        "oracle earns nothing": "line 4: 'blue' scores 0",
        "no label to write an oracle from": "line 6: the oracle is 5, not text",
    }


@pytest.mark.parametrize("method", ["grpo", "orarl"])
def test_a_row_without_a_label_is_kept_by_a_method_that_samples(build, method):
    (example,) = build([{"prompt": "say red"}], CUSTOM_REWARD, f"algorithm={method}").examples
    assert example.oracle is None


def test_supervised_training_refuses_rows_that_all_lack_a_label(build):
    with pytest.raises(InputError, match="rows.jsonl line 1"):
        build([{"prompt": "say red"}], CUSTOM_REWARD, "algorithm=sft")


def test_a_validation_row_is_never_dropped(build):
    assert len(build([ROW | {"oracle": "blue"}], "data.max_prompt_tokens=1", validation=True)) == 1


def test_a_validation_row_that_exceeds_the_models_context_is_refused(train, tmp_path):
    path = saved(tmp_path / "long.jsonl", [ROW | {"prompt": "red " * 1020}])
    with pytest.raises(InputError, match="long.jsonl line 1.*1024"):
        train(f"data.val_files={path}")
