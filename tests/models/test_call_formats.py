"""Tool calls are written and read as real chat templates have them."""

import re

import pytest

from orarl.errors import InputError
from orarl.models.families.gemma_calls import GemmaCalls
from orarl.models.families.llama import BareCalls
from orarl.models.families.python_calls import PythonCalls
from orarl.models.families.qwen import XmlCalls
from orarl.tools.functions import schemas_of
from tests.helpers.runs import ROOT
from tests.helpers.templates import THINKING_ON, assistant, user

# Templates drop the empty thoughts of earlier turns.
EMPTY_THOUGHT = re.compile(r"<think>\s*</think>\s*|<\|channel>thought\n<channel\|>")
TOOL = f"{ROOT}/tests/user_tools.py:typed"
WITH_TOOL = (f"tools.functions={TOOL}", "tools.processes=0")
FIRST = {"word": "7", "count": 2, "exact": True, "items": [1.5, 2], "note": "two\nlines é"}
SECOND = {"word": "true", "count": -1, "exact": False, "items": [], "note": None}


def tool_output(arguments):
    return repr(tuple(arguments.values()))


def call_turn(*calls):
    """Return an assistant turn that calls the tool with each of these arguments, and then the results."""
    tool_calls = [{"type": "function", "function": {"name": "typed", "arguments": arguments}} for arguments in calls]
    results = [{"role": "tool", "name": "typed", "content": tool_output(arguments)} for arguments in calls]
    return [assistant("", tool_calls=tool_calls), *results]


@pytest.mark.parametrize(
    "name",
    [
        "qwen2_5",
        "qwen3",
        "qwen3_vl",
        "qwen3_5_nothink",
        "qwen3_8",
        "qwen3_coder",
        "llama3_1",
        "llama3_2",
        "gemma4",
        "gemma4_v5",
        "gemma4_v10",
        "lfm2_2_5",
        "lfm2_2_5_v4",
        "lfm3",
    ],
)
def test_a_replayed_demonstration_is_what_the_template_writes(writer, name):
    takes_one_call_per_turn = "llama" in name
    turns = [*call_turn(FIRST), *call_turn(SECOND)] if takes_one_call_per_turn else call_turn(FIRST, SECOND)
    messages = [user("Go."), *turns, assistant("Paris")]
    write = writer(name, *WITH_TOOL)
    example = write.example({"messages": messages})
    (oracle,) = write.oracles.write([example])
    assert [call.result for call in oracle.episode.calls] == [tool_output(FIRST), tool_output(SECOND)]

    tools = [{"type": "function", "function": schema} for schema in schemas_of([TOOL])]
    expected = write.files.tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, enable_thinking=False)
    actual = write.text([*example.prompt.ids, *oracle.ids])
    assert EMPTY_THOUGHT.sub("", actual) == EMPTY_THOUGHT.sub("", expected).rstrip("\n")


def test_gemma_opens_its_thought_once_after_a_result(writer):
    messages = [user("Go."), *call_turn(FIRST), assistant("Paris", reasoning_content="Hm.")]
    oracle = writer("gemma4_v10", *WITH_TOOL, THINKING_ON).oracle({"messages": messages})
    assert oracle.endswith("<tool_response|><|channel>thought\nHm.\n<channel|>Paris<turn|>")


@pytest.mark.parametrize("name", ["glm4moe", "gptoss", "mistral_medium_3_5"])
def test_an_unknown_format_is_refused_with_the_way_to_add_it(writer, name):
    with pytest.raises(InputError, match="orarl.models.CallFormat.*model.family"):
        writer(name, *WITH_TOOL).prompt({"prompt": "Go.", "answer": "a"})


def test_an_xml_call_needs_no_line_breaks():
    turn = "<tool_call><function=add><parameter=a>1</parameter></function></tool_call>"
    assert XmlCalls().read(turn, {}) == [("add", {"a": 1})]


def test_an_xml_parameter_must_be_closed():
    (call,) = XmlCalls().read("<tool_call><function=add><parameter=a>1</function></tool_call>", {})
    assert isinstance(call, ValueError)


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
    parameters = {"f": {"properties": {"a": schema}, "$defs": definitions}}
    turn = f"<tool_call><function=f><parameter=a>{text}</parameter></function></tool_call>"
    assert XmlCalls().read(turn, parameters) == [("f", {"a": value})]


def test_llamas_call_may_follow_a_python_tag():
    assert BareCalls().read('<|python_tag|>{"name": "add", "parameters": {"a": 1}}', {}) == [("add", {"a": 1})]


def test_llamas_final_response_may_be_json_with_a_name():
    assert BareCalls().read('{"name": "Bob", "age": 3}', {}) == []


def test_gemmas_strings_may_hold_its_syntax():
    turn = '<|tool_call>call:f{a:<|"|>{b:None,"c":1}<|"|>,d:{e:[None,-1.5]}}<tool_call|>'
    assert GemmaCalls().read(turn, {}) == [("f", {"a": '{b:None,"c":1}', "d": {"e": [None, -1.5]}})]


@pytest.mark.parametrize(
    "body", ["[f(a=g())]", "[f(a=1 + 1)]", "[f(1)]", "[f(**a)]", "[1 + f()]", "f(a=1)", "[]", "[f(a="]
)
def test_a_python_call_takes_only_named_literals(body):
    (call,) = PythonCalls().read(f"<|tool_call_start|>{body}<|tool_call_end|>", {})
    assert isinstance(call, ValueError)
