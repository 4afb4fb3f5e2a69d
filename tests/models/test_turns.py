"""A prompt and its oracle make a turn that the model's chat template could have written."""

import datetime
import json
from types import SimpleNamespace

import pytest

from orarl.errors import InputError
from orarl.trainer import inputs
from tests.helpers import templates, tiny
from tests.helpers.runs import ROOT, assert_same_weights, script
from tests.helpers.templates import EOS_TOKENS, THINKING_OFF, THINKING_ON, assistant, user

PARIS = {"prompt": "Capital?", "answer": "Paris"}
QUESTION = user("Capital?")
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {}}}


@pytest.mark.parametrize("thinking", [False, True])
@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "gptoss", "gemma4_v10", "glm5_2", "mistral_large_4", "cohere2", "idefics3"]
)
def test_a_template_passes_the_sweep(name, thinking):
    sweep = script("sweeps/chat_templates.py")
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
def test_the_oracle_starts_as_the_template_does_and_a_thought_is_not_scored(writer, name, oracle, thought):
    write = writer(name, THINKING_ON)
    assert write.oracle(PARIS) == oracle
    assert write.score(PARIS, oracle) == 1
    assert write.score(PARIS, thought + "Paris") == 1
    assert write.score(PARIS, thought.replace("France", "Paris") + "Rome") == 0


def test_a_thought_that_the_prompt_opened_and_that_never_ends_scores_nothing(writer):
    assert writer("qwen3_5_think", THINKING_ON).score(PARIS, "Paris") == 0


def test_a_thought_that_the_model_opened_and_that_never_ends_scores_nothing(writer):
    row = {"prompt": "2+2?", "answer": 4}
    assert writer("qwen3", THINKING_ON).score(row, "<think>\\boxed{4}", "math") == 0


def test_a_template_prints_the_configured_date(writer):
    assert "09 Mar 2026" in writer("llama3_2", "data.date=2026-03-09").prompt(PARIS)


def test_a_run_keeps_the_date_of_its_first_day(tmp_path, train, monkeypatch):
    model = templates.save_files(tmp_path / "llama", "llama3_2", weights=True)

    def train_on_day(day, *overrides, **options):
        date = SimpleNamespace(today=lambda: datetime.date(2026, 3, day))
        monkeypatch.setattr(inputs, "datetime", SimpleNamespace(date=date))
        return train(f"model.path={model}", "rollout.max_new_tokens=20", "rollout.n=4", *overrides, **options)

    train_on_day(1, "trainer.steps=1", folder="broken")
    resumed = train_on_day(2, "trainer.steps=2", folder="broken")
    assert_same_weights(resumed, train_on_day(1, "trainer.steps=2"))
    protocol = json.loads((resumed.path / "model" / "orarl.json").read_text())
    assert protocol["settings"]["data.date"] == "2026-03-01"


def test_a_system_prompt_and_tools_join_the_user_turn_if_the_template_has_no_place_for_them(writer):
    write = writer("gemma", f"tools.functions=[{ROOT}/tests/user_tools.py:echo]")
    prompt = write.prompt(PARIS | {"system": "Be brief."})
    assert prompt.startswith("<s><start_of_turn>user\nBe brief.\n\nYou have these tools:")
    assert "Capital?<end" in prompt


def test_calls_and_results_become_text_if_the_template_has_no_place_for_them(writer):
    call = assistant(None, tool_calls=[{"function": {"name": "add", "arguments": '{"a": 1}'}}])
    messages = [QUESTION, call, {"role": "tool", "content": "2"}, assistant("Paris")]
    prompt = writer("gemma").prompt({"messages": messages})
    assert '{"name": "add", "arguments": {"a": 1}}</tool_call>' in prompt
    assert "user\n<tool_response>2<" in prompt


def test_a_developer_message_is_the_system_prompt_if_the_template_has_no_such_role(writer):
    messages = [{"role": "developer", "content": "Be brief."}, QUESTION, assistant("Paris")]
    assert writer("qwen2_5").prompt({"messages": messages}).startswith("<|im_start|>system\nBe brief.<|im_end|>")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [QUESTION], "completion": [assistant("42", reasoning_content="6 x 7.")]},
        {"prompt": [QUESTION], "completion": [assistant("42", thinking="6 x 7.")]},
        {"prompt": [QUESTION], "completion": [assistant("<think>6 x 7.</think>42")]},
    ],
    ids=["reasoning_content", "thinking", "inline"],
)
class TestALabelWithReasoning:
    def test_it_is_written_as_the_template_writes_a_thought(self, writer, row):
        assert writer("qwen3", THINKING_ON).oracle(row) == "<think>\n6 x 7.\n</think>\n\n42<|im_end|>"
        assert writer("deepseek_r1_distill").oracle(row).startswith("6 x 7.\n</think>\n\n42<")
        assert writer("gptoss").oracle(row).startswith("<|channel|>analysis<|message|>6 x 7.<|end|>")

    def test_a_response_need_not_repeat_the_reasoning(self, writer, row):
        assert writer("qwen3", THINKING_ON).score(row, "<think>Hm.</think>42") == 1

    def test_it_has_no_oracle_until_thinking_is_configured(self, writer, row):
        assert "data.chat_template_kwargs.enable_thinking" in writer("qwen3").oracle(row).detail

    def test_the_reasoning_is_left_out_with_thinking_off(self, writer, row):
        assert writer("qwen3", THINKING_OFF).oracle(row) == "42<|im_end|>"


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_nothink", "llama3_1", "gptoss"])
def test_a_closing_call_and_a_tools_column_are_written_by_the_template(writer, name):
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    messages = [QUESTION, assistant("", tool_calls=[call])]
    tools = [{"type": "function", "function": ADD}]
    write = writer(name)
    prompt, oracle = write({"messages": messages, "tools": json.dumps(tools)})

    expected = write.files.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, enable_thinking=False)
    assert expected.startswith(prompt + oracle)
    assert "Adds." in prompt
    assert "add" in oracle
    assert oracle.endswith(EOS_TOKENS)
    assert sum(oracle.count(token) for token in EOS_TOKENS) == 1


def test_a_response_also_ends_at_a_token_that_only_the_template_knows(tmp_path):
    folder = templates.save_files(tmp_path, "llama3")
    (folder / "generation_config.json").write_text("{}")
    files = templates.Writer(folder).files
    assert files.tokenizer.convert_ids_to_tokens(list(files.eos_ids)) == ["</s>", "<|eot_id|>"]
    assert files.tokenizer.convert_ids_to_tokens(files.end_of_turn) == "</s>"


def test_a_template_that_cannot_write_a_response_is_refused(tmp_path):
    folder = tiny.save_model(tmp_path, template="{{ messages[0].content }} assistant")
    with pytest.raises(InputError, match="model.path.*chat_template.jinja"):
        templates.Writer(folder)
