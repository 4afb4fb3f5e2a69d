"""Prompt, oracle and parser against real chat templates."""

import re

import pytest

from orarl.errors import InputError
from orarl.models.families.gemma_calls import GemmaCalls
from orarl.models.families.llama import BareCalls
from orarl.models.families.python_calls import PythonCalls
from orarl.models.families.qwen import XmlCalls
from orarl.tools.functions import schemas_of
from tests.helpers import templates
from tests.helpers.runs import ROOT

EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*|<\|channel>thought\n<channel\|>")  # templates drop earlier ones
TOOL = f"{ROOT}/tests/user_tools.py:typed"
FIRST = {"word": "7", "count": 2, "exact": True, "items": [1.5, 2], "note": "two\nlines é"}
SECOND = {"word": "true", "count": -1, "exact": False, "items": [], "note": None}


def turn(*calls):
    listed = [{"type": "function", "function": {"name": "typed", "arguments": own}} for own in calls]
    results = [{"role": "tool", "name": "typed", "content": repr(tuple(own.values()))} for own in calls]
    return [{"role": "assistant", "content": "", "tool_calls": listed}, *results]


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_vl", "qwen3_5_nothink", "qwen3_8", "qwen3_coder", "llama3_1", "llama3_2"),
        *("gemma4", "gemma4_v5", "gemma4_v10", "lfm2_2_5", "lfm2_2_5_v4", "lfm3"),
    ],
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
    ours = write.text([*example.prompt.ids, *oracle.ids])
    assert EMPTY_THOUGHT.sub("", ours) == EMPTY_THOUGHT.sub("", whole).rstrip("\n")


def test_gemma_opens_its_thought_once_after_a_result(tmp_path):
    settings = f"tools.functions={TOOL}", "tools.processes=0", "+data.chat_template_kwargs.enable_thinking=true"
    write = templates.Writer(templates.save_files(tmp_path, "gemma4_v10"), *settings)
    reply = {"role": "assistant", "content": "Paris", "reasoning_content": "Hm."}
    _, oracle = write({"messages": [{"role": "user", "content": "Go."}, *turn(FIRST), reply]})
    assert oracle.endswith("<tool_response|><|channel>thought\nHm.\n<channel|>Paris<turn|>")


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


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Level"}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, "1", "1"),
        ({"anyOf": [{"$ref": "#/$defs/Level"}, {"type": "null"}]}, "None", None),
        ({"allOf": [{"$ref": "#/$defs/Level"}]}, "1", "1"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"enum": [1, 2]}, "1", 1),
        ({"$ref": "#/$defs/Loop"}, "1", 1),
        ({"type": "array"}, "[1.5, 'x', True]", [1.5, "x", True]),
    ],
)
def test_an_xml_argument_has_the_type_of_its_schema(schema, text, value):
    definitions = {"Level": {"enum": ["1", "2"], "type": "string"}, "Loop": {"$ref": "#/$defs/Loop"}}
    turn = f"<tool_call><function=f><parameter=a>{text}</parameter></function></tool_call>"
    assert XmlCalls().read(turn, {"f": {"properties": {"a": schema}, "$defs": definitions}}) == [("f", {"a": value})]


def test_gemmas_strings_may_hold_its_syntax():
    turn = '<|tool_call>call:f{a:<|"|>{b:None,"c":1}<|"|>,d:{e:[None,-1.5]}}<tool_call|>'
    assert GemmaCalls().read(turn, {}) == [("f", {"a": '{b:None,"c":1}', "d": {"e": [None, -1.5]}})]


@pytest.mark.parametrize(
    "body", ["[f(a=g())]", "[f(a=1 + 1)]", "[f(1)]", "[f(**a)]", "[1 + f()]", "f(a=1)", "[]", "[f(a="]
)
def test_a_python_call_takes_only_named_literals(body):
    (call,) = PythonCalls().read(f"<|tool_call_start|>{body}<|tool_call_end|>", {})
    assert isinstance(call, ValueError)
