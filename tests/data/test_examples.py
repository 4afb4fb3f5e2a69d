import pytest

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.trainer.build import example_builder, read_split
from orarl.workers.rewards.routing import Rewards
from tests.helpers import tiny
from tests.helpers.runs import ROOT

ROW = {"prompt": "say red", "answer": "red", "task": "extractive_qa"}


@pytest.fixture
def build(base, tmp_path):
    def run(rows, *overrides, validation=False):
        config = load_config([*base, f"data.train_files={tiny.write_jsonl(tmp_path / 'rows.jsonl', rows)}", *overrides])
        builder = example_builder(config, ModelFiles(config.model.path, config.model), Rewards(config.reward))
        records = read_split(config, "train")
        return builder.validation(records, config.media) if validation else builder.training(records, config.media, 6)

    return run


def words(ids):
    return " ".join(tiny.VOCABULARY[token] for token in ids)


def test_one_bos_and_an_oracle_that_ends_as_the_template_does(build, tmp_path):
    chat = ROW | {"prompt": [{"role": "user", "content": "say red"}], "oracle": "the red"}
    first, second = build([ROW, chat]).examples
    assert words(first.prompt.ids) == words(second.prompt.ids) == "<s> user say red <eot> assistant"
    assert (words(first.oracle.ids), words(second.oracle.ids)) == ("red <eot>", "the red <eot>")
    (raw,) = build([ROW], f"model.path={tiny.save_model(tmp_path / 'base', template=None)}").examples
    assert (words(raw.prompt.ids), words(raw.oracle.ids)) == ("<s> say red", "red </s>")


def test_templates_get_their_arguments(build, tmp_path):
    (tmp_path / "prompt.jinja").write_text("{{ content }} {{ pet }}")
    overrides = f"data.format_prompt={tmp_path / 'prompt.jinja'}", "+data.chat_template_kwargs.enable_thinking=true"
    (example,) = build([ROW | {"pet": "dog"}], *overrides).examples
    assert words(example.prompt.ids) == "<s> user say red dog <eot> assistant now"
    with pytest.raises(InputError, match="line 1.*'pet' is undefined"):
        build([ROW], *overrides)


def test_rows_that_are_dropped_or_have_no_oracle_are_counted_and_named(build):
    changes = [{}, {"prompt": "say red now"}, {"answer": "red red"}, {"oracle": "blue"}, {"answer": {}}, {"oracle": 5}]
    result = build([ROW | change for change in changes], "data.max_prompt_tokens=6", "data.max_oracle_tokens=2")
    assert "4 of 6 kept" in result.report() and "Oracles: 1 of 4 records have one" in result.report()
    assert [bool(example.oracle) for example in result.examples] == [True, False, False, False]
    dropped, plain = (
        {reason: rows[0].partition("rows.jsonl ")[2] for reason, rows in listed.items()}
        for listed in (result.dropped, result.without_oracle)
    )
    assert dropped == {
        "prompt longer than data.max_prompt_tokens=6": "line 2: 7 tokens",
        "unusable label": "line 5: the answer {} is not text or a list of texts",
    }
    assert plain == {
        "oracle longer than data.max_oracle_tokens=2": "line 3: 3 tokens",
        "oracle earns nothing": "line 4: 'blue' scores 0",
        "no label to write an oracle from": "line 6: the oracle is 5, not text",
    }


def test_rows_without_a_label_train_wherever_there_are_samples(build):
    own = f"reward.function={ROOT}/tests/user_rewards.py:constant"
    for method in ("grpo", "orarl"):
        assert build([{"prompt": "say red"}], own, f"algorithm={method}").examples[0].oracle is None
    with pytest.raises(InputError, match="(?s)No record is left.*neither an answer nor an oracle"):
        build([{"prompt": "say red"}], own, "algorithm=sft")


def test_validation_rows_are_never_dropped(build, train, tmp_path):
    assert len(build([ROW | {"oracle": "blue"}], "data.max_prompt_tokens=1", validation=True)) == 1
    with pytest.raises(InputError, match="line 1.*1024 positions"):
        train(f"data.val_files={tiny.write_jsonl(tmp_path / 'long.jsonl', [ROW | {'prompt': 'red ' * 1020}])}")
