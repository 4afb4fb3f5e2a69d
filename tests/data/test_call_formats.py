"""Prompt, oracle and parser against real chat templates."""

import pytest

from orarl.errors import InputError
from orarl.models.llama import BareCalls
from orarl.models.qwen import XmlCalls
from orarl.tools.functions import schemas_of
from tests import templates
from tests.conftest import ROOT

TOOL = f"{ROOT}/tests/user_tools.py:typed"
FIRST = {"word": "7", "count": 2, "exact": True, "items": [1.5, 2], "note": "two\nlines é"}
SECOND = {"word": "true", "count": -1, "exact": False, "items": [], "note": None}


def turn(*calls):
    listed = [{"type": "function", "function": {"name": "typed", "arguments": own}} for own in calls]
    results = [{"role": "tool", "name": "typed", "content": repr(tuple(own.values()))} for own in calls]
    return [{"role": "assistant", "content": "", "tool_calls": listed}, *results]


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_vl", "qwen3_5_nothink", "qwen3_coder", "llama3_1", "llama3_2"]
)
def test_a_replayed_demonstration_is_what_the_template_writes(tmp_path, name):
    write = templates.Writer(templates.save_files(tmp_path, name), f"tools.functions={TOOL}", "tools.processes=0")
    calls = [*turn(FIRST), *turn(SECOND)] if "llama" in name else turn(FIRST, SECOND)
    messages = [{"role": "user", "content": "Go."}, *calls, {"role": "assistant", "content": "Paris"}]
    example = write.example({"messages": messages})
    (oracle,) = write.oracles([example])
    assert [made.result for made in oracle.episode.calls] == [repr(tuple(own.values())) for own in (FIRST, SECOND)]
    tools = [{"type": "function", "function": schema} for schema in schemas_of([TOOL])]
    whole = write.files.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, enable_thinking=False)
    ours, empty = write.text([*example.prompt.ids, *oracle.ids]), "<think>\n\n</think>\n\n"  # Qwen3 drops earlier ones
    assert ours.replace(empty, "") == whole.replace(empty, "").rstrip("\n")


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "mistral_medium_3_5"])
def test_another_form_is_refused_with_the_way_to_add_it(tmp_path, name):
    with pytest.raises(InputError, match="Subclass orarl.models.CallFormat"):
        templates.Writer(templates.save_files(tmp_path, name), f"tools.functions={TOOL}")(
            {"prompt": "Go.", "answer": "a"}
        )


def test_calls_as_models_write_them():
    (call,) = XmlCalls().read("<tool_call><function=add><parameter=a>1</parameter></function></tool_call>", {})
    assert call == ("add", {"a": 1})
    assert isinstance(
        XmlCalls().read("<tool_call><function=add><parameter=a>1</function></tool_call>", {})[0], ValueError
    )
    assert BareCalls().read('<|python_tag|>{"name": "add", "parameters": {"a": 1}}', {}) == [call]
    assert BareCalls().read('{"name": "Bob", "age": 3}', {}) == []
