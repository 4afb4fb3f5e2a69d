"""Prompt and oracle make a turn that the model's own chat template could have written."""

import datetime
import json
from types import SimpleNamespace

import pytest

from orarl.config.loading import load_config
from orarl.errors import InputError
from orarl.trainer import build
from tests.helpers import templates, tiny
from tests.helpers.runs import ROOT, assert_same_weights, script, series

PARIS = {"prompt": "Capital?", "answer": "Paris"}
USER = {"role": "user", "content": "Capital?"}
THINKING = "+data.chat_template_kwargs.enable_thinking=true"
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


@pytest.fixture
def writer(tmp_path):
    return lambda name, *overrides: templates.Writer(templates.save_files(tmp_path / name, name), *overrides)


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "glm5_2", "mistral_large_4", "cohere2", "idefics3"]
)
def test_a_sample_of_the_sweep(name):
    sweep = script("sweeps/chat_templates.py")
    for thinking in (False, True):
        assert sweep.verdict(name, thinking, reasoning=thinking) in (sweep.EXACT, sweep.CLOSED, sweep.SUFFIXED)


@pytest.mark.parametrize(
    ("name", "oracle", "thought"),
    [
        ("deepseek_r1_distill", "\n</think>\n\nParis<｜end▁of▁sentence｜>", "It must be in France\n</think>\n\n"),
        ("qwen3_thinking_2507", "\n</think>\n\nParis<|im_end|>", "It must be in France\n</think>\n\n"),
        ("qwen3_5_think", "\n</think>\n\nParis<|im_end|>", "It must be in France\n</think>\n\n"),
        ("olmo3_think", "</think>Paris</s>", "It must be in France</think>"),
        ("mistral", " Paris</s>", " "),
        ("mistral_large_4", "Paris</s>", "[THINK]It must be in France[/THINK]"),
        ("gemma4", "Paris<turn|>", "<|channel>thought\nIt must be in France<channel|>"),
        (
            "gptoss",
            "<|channel|>final<|message|>Paris<|return|>",
            "<|channel|>analysis<|message|>In France<|end|><|start|>assistant<|channel|>final<|message|>",
        ),
    ],
)
def test_the_label_follows_the_templates_own_opening_and_only_the_answer_is_scored(writer, name, oracle, thought):
    write = writer(name, THINKING)
    assert write(PARIS)[1] == oracle
    assert write.score(PARIS, oracle) == write.score(PARIS, thought + "Paris") == 1
    assert write.score(PARIS, thought.replace("France", "Paris") + "Rome") == 0


def test_a_thought_that_has_not_ended_is_no_answer(writer):
    assert writer("qwen3_5_think", THINKING).score(PARIS, "Paris") == 0
    assert writer("qwen3", THINKING).score({"prompt": "2+2?", "answer": 4}, "<think>\\boxed{4}", "math") == 0


def test_a_run_keeps_the_date_of_its_first_day(tmp_path, train, monkeypatch):
    def on(day, *more, **options):
        dates = SimpleNamespace(date=SimpleNamespace(today=lambda: datetime.date(2026, 3, day)))
        monkeypatch.setattr(build, "datetime", dates)
        return train(f"model.path={folder}", "rollout.max_new_tokens=20", "rollout.n=4", *more, **options)

    folder = templates.save_files(tmp_path / "llama", "llama3_2", weights=True)
    assert "09 Mar 2026" in templates.Writer(folder, "data.date=2026-03-09")(PARIS)[0]
    on(1, "trainer.steps=1", folder="broken")
    resumed = on(2, "trainer.steps=2", folder="broken")
    assert_same_weights(resumed, on(1, "trainer.steps=2"))
    assert json.loads((resumed.path / "model" / "orarl.json").read_text())["settings"]["data.date"] == "2026-03-01"


def test_a_closing_turn_beside_an_answer_is_continued_unless_it_gives_the_answer_away(writer):
    write = writer("qwen2_5")
    row = {"messages": [USER, assistant("Let me think.")], "answer": "Paris"}
    prompt, oracle = write(row)
    assert (
        prompt.endswith("assistant\nLet me think.") and oracle == " Paris<|im_end|>" and write.score(row, oracle) == 1
    )
    assert write({"messages": row["messages"]}) == (write(PARIS)[0], "Let me think.<|im_end|>")
    assert write({"messages": [USER, assistant("It is Paris.")], "answer": "Paris"}) == write(PARIS)
    for closing, more in (
        ("So 1,200.", {"answer": "6 * 200\n#### 1200"}),
        ("blue", {"answer": "B", "options": ["red", "blue"]}),
    ):
        assert write({"messages": [USER, assistant(closing)], **more})[0].endswith("assistant\n")
    tagged = {"prompt": [USER, assistant("<answer>")], "answer": "B"}
    assert write(tagged, "video_qa")[1] == "B</answer><|im_end|>" and write.score(tagged, "B</answer>", "video_qa") == 1
    worked = {"messages": [USER, assistant("2 + 2 = 4.\nSo \\boxed{4}.")], "answer": "4"}
    assert write(worked, "math")[1] == "2 + 2 = 4.\nSo \\boxed{4}.<|im_end|>"


def test_what_a_template_has_no_place_for_joins_a_user_turn(writer):
    write = writer("gemma", f"tools.functions=[{ROOT}/tests/user_tools.py:echo]")
    prompt = write.text(write.example(PARIS | {"system": "Be brief."}).prompt.ids)
    assert prompt.startswith("<s><start_of_turn>user\nBe brief.\n\nYou have these tools:") and "Capital?<end" in prompt
    call = assistant(None, tool_calls=[{"function": {"name": "add", "arguments": '{"a": 1}'}}])
    prompt, _ = writer("gemma")({"messages": [USER, call, {"role": "tool", "content": "2"}, assistant("Paris")]})
    assert '{"name": "add", "arguments": {"a": 1}}</tool_call>' in prompt and "user\n<tool_response>2<" in prompt


@pytest.mark.parametrize("name", ["qwen3", "llama3", "mistral"])
def test_a_prompt_that_is_already_in_the_template_is_refused_or_passed_as_it_is(writer, name):
    prompt, oracle = writer(name)(PARIS)
    for text in (prompt, prompt.removeprefix("<s>")):
        with pytest.raises(InputError, match="row 1.*data.preformatted=true"):
            writer(name)(PARIS | {"prompt": text})
    assert writer(name, "data.preformatted=true")(PARIS | {"prompt": prompt}) == (prompt, oracle)
    assert writer(name, "data.preformatted=false")(PARIS | {"prompt": prompt})[0].count("Capital?") == 1


def test_a_maths_oracle_has_the_form_that_any_part_of_the_prompt_asks_for(writer, tmp_path):
    (tmp_path / "p.jinja").write_text("{{ content }} Reply in <answer> tags.")
    row = {"prompt": "2+2?", "answer": 4}
    assert writer("qwen2_5", f"data.format_prompt={tmp_path}/p.jinja")(row, "math")[1] == "<answer>4</answer><|im_end|>"
    prompt, oracle = writer("qwen2_5")(row | {"system": "End with #### and the number."}, "math")
    assert oracle == "#### 4<|im_end|>" and "boxed" not in prompt


@pytest.mark.parametrize(
    "reply",
    [
        assistant("42", reasoning_content="6 x 7."),
        assistant("42", thinking="6 x 7."),
        assistant("<think>6 x 7.</think>42"),
    ],
)
def test_a_labels_reasoning_is_written_as_the_template_writes_it(writer, reply):
    row = {"prompt": [USER], "completion": [reply]}
    assert writer("qwen3", THINKING)(row)[1] == "<think>\n6 x 7.\n</think>\n\n42<|im_end|>"
    assert writer("qwen3", THINKING).score(row, "<think>Hm.</think>42") == 1
    assert writer("deepseek_r1_distill")(row)[1].startswith("6 x 7.\n</think>\n\n42<")
    assert writer("gptoss")(row)[1].startswith("<|channel|>analysis<|message|>6 x 7.<|end|>")
    assert "enable_thinking to true" in writer("qwen3")(row)[1].detail
    assert writer("qwen3", THINKING.replace("true", "false"))(row)[1] == "42<|im_end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_nothink", "llama3_1", "gptoss"])
def test_a_closing_call_and_a_tools_column_are_written_by_the_template(writer, name):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages, tools = [USER, assistant("", tool_calls=[call])], [{"type": "function", "function": ADD}]
    write = writer(name)
    prompt, oracle = write({"messages": messages, "tools": json.dumps(tools)})
    whole = write.files.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, enable_thinking=False)
    assert whole.startswith(prompt + oracle) and "add" in oracle and "Adds." in prompt
    assert oracle.endswith(templates.ENDS) and sum(map(oracle.count, templates.ENDS)) == 1


@pytest.mark.parametrize("name", ["qwen3", "mistral", "llama3"])
def test_supervised_steps_train_on_each_turn_that_carries_loss(tmp_path, base, name):
    said = [
        assistant("one"),
        assistant("two", weight=0),
        assistant("three"),
        assistant("four"),
        assistant("no", loss=False),
    ]
    file = tiny.write_jsonl(tmp_path / "chat.jsonl", [{"messages": [m for reply in said for m in (USER, reply)]}] * 4)
    folder = templates.save_files(tmp_path / name, name, weights=True)
    settings = [*base, f"model.path={folder}", f"data.train_files={file}", "data.val_files=null", "algorithm=sft"]
    settings += ["data.task=extractive_qa"]
    config = load_config([*settings, "trainer.steps=1", f"trainer.output_dir={tmp_path / 'run'}"])
    with build.planned(config) as plan:
        example, files = plan.training.examples[0], plan.step.context.files
    spans = [example.prompt.ids[start:end] for start, end in example.oracle.supervised_turns] + [example.oracle.ids]
    assert [text.strip() for text in files.decode([span.tolist() for span in spans])] == ["one", "three", "four"]
    assert all(span[-1] == files.end_of_turn for span in spans)
    assert series(build.train(config), "actor/tokens") == [4 * sum(map(len, spans))]


def test_a_reply_also_ends_at_a_token_that_only_the_template_knows(tmp_path):
    folder = templates.save_files(tmp_path, "llama3")
    (folder / "generation_config.json").write_text("{}")
    files = templates.Writer(folder).files
    assert files.tokenizer.convert_ids_to_tokens([*files.eos_ids, files.end_of_turn]) == ["</s>", "<|eot_id|>", "</s>"]


def test_a_template_that_cannot_write_a_reply_is_refused(tmp_path):
    folder = tiny.save_model(tmp_path, template="{{ messages[0].content }} assistant")
    with pytest.raises(InputError, match="model.path"):
        templates.Writer(folder)
