"""Supervised steps train on the earlier assistant turns of a conversation too."""

import pytest

from orarl.prompts.earlier_turns import earlier_turns
from orarl.trainer.build import prepare_run
from orarl.trainer.run.settings import load_config
from orarl.trainer.trainer import train
from tests.helpers import templates, tiny
from tests.helpers.runs import series
from tests.helpers.templates import THINKING_OFF, THINKING_ON, assistant, user

QUESTION = user("Capital?")


def earlier_texts(write, messages):
    """Return the text of each earlier turn that carries loss."""
    example = write.example({"messages": messages})
    spans = earlier_turns(example, write.prompts, write.config.media)
    return [write.text(example.prompt.ids[start:end]) for start, end in spans]


def test_llama_factorys_parts_are_read_and_a_turn_of_no_weight_carries_no_loss(writer):
    messages = []
    for text, weight in (("one", 0.0), ("two", 1.0), ("three", 1.0)):
        messages.append(user([{"type": "text", "value": "Go."}], loss_weight=0.0))
        messages.append(assistant([{"type": "text", "value": text}], loss_weight=weight))
    assert earlier_texts(writer("qwen2_5"), messages) == ["two<|im_end|>"]


@pytest.mark.parametrize("first", [assistant("Rome", reasoning_content="Hm."), assistant("<think>Hm.</think>Rome")])
def test_with_thinking_on_an_earlier_turn_carries_loss_only_if_its_thought_is_kept(writer, first):
    messages = [QUESTION, first, QUESTION, assistant("Paris", reasoning_content="Oh.")]
    assert earlier_texts(writer("qwen3", THINKING_ON), messages) == []
    assert "Hm." in earlier_texts(writer("qwen3_training", THINKING_ON), messages)[0]
    assert earlier_texts(writer("qwen3", THINKING_OFF), messages) == ["Rome<|im_end|>"]


def test_an_earlier_call_carries_loss_in_a_template_where_a_result_needs_its_call(writer):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}
    messages = [QUESTION, call, {"role": "tool", "content": "Rain"}, assistant("Paris"), QUESTION, assistant("Paris")]
    assert earlier_texts(writer("gemma4_v5"), messages) == [
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        "Paris<turn|>",
    ]


@pytest.mark.parametrize("name", ["qwen3", "mistral", "llama3"])
def test_a_supervised_step_trains_on_each_turn_that_carries_loss(tmp_path, base, name):
    responses = [
        assistant("one"),
        assistant("two", weight=0),
        assistant("three"),
        assistant("four"),
        assistant("no", loss=False),
    ]
    messages = []
    for response in responses:
        messages += [QUESTION, response]
    rows = [{"messages": messages}] * 4
    config = load_config(
        [
            *base,
            f"model.path={templates.save_files(tmp_path / name, name, weights=True)}",
            f"data.train_files={tiny.write_jsonl(tmp_path / 'chat.jsonl', rows)}",
            "data.val_files=null",
            "data.task=extractive_qa",
            "algorithm=sft",
            "trainer.steps=1",
            f"trainer.output_dir={tmp_path / 'run'}",
        ]
    )
    with prepare_run(config) as prepared:
        example = prepared.training.examples[0]
        files = prepared.files

    turns = [example.prompt.ids[start:end].tolist() for start, end in example.oracle.supervised_turns]
    turns.append(example.oracle.ids.tolist())
    assert [text.strip() for text in files.decode(turns)] == ["one", "three", "four"]
    assert {ids[-1] for ids in turns} == {files.end_of_turn}
    assert series(train(config), "actor/tokens") == [len(rows) * sum(map(len, turns))]
