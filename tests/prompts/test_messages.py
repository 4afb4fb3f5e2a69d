"""Messages are read in each form in which people save them."""

import json

import pyarrow as pa
import pytest

from orarl.errors import InputError
from orarl.prompts.messages import read_messages
from tests.helpers.reading import read, saved
from tests.helpers.templates import assistant, user

QUESTION = user("Capital?")
PARIS = assistant("Paris")
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "Rain"}],
        [assistant(None, function_call=CALL), {"role": "function", "content": "Rain"}],
        [
            assistant([{"type": "tool_call", "value": json.dumps(CALL)}]),
            {"role": "tool", "content": [{"type": "text", "value": "Rain"}]},
        ],
    ],
)
def test_each_way_to_save_a_call_gives_the_same_prompt(writer, turns):
    usual = [{"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "Rain"}]
    write = writer("qwen2_5")
    assert write({"messages": [QUESTION, *turns, PARIS]}) == write({"messages": [QUESTION, *usual, PARIS]})


def row_with_call(name, arguments, properties):
    tool = {"name": name, "description": "?", "parameters": {"type": "object", "properties": properties}}
    call = assistant("", tool_calls=[{"function": {"name": name, "arguments": arguments}}])
    return {"messages": [QUESTION, call], "tools": [tool]}


def test_calls_and_tools_that_went_through_a_table_do_not_get_each_others_keys(writer):
    rows = [
        row_with_call("weather", {"city": "Oslo"}, {"city": {"type": "string"}}),
        row_with_call("calendar", {"day": 3}, {"day": {"type": "integer", "minimum": 1}}),
    ]
    table_rows = pa.Table.from_pylist(rows).to_pylist()
    assert table_rows != rows
    write = writer("qwen2_5")
    assert [write(row) for row in table_rows] == [write(row) for row in rows]


def test_a_null_argument_that_was_written_on_purpose_stays():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"day": None}}]}
    _, message = read_messages("row 1", [QUESTION, call])
    assert message["tool_calls"][0]["function"]["arguments"] == {"day": None}


def read_with_part(tmp_path, part):
    row = {"messages": [user([part, {"type": "text", "text": "What?"}])], "images": ["a.png"], "answer": "x"}
    (record,) = read(saved(tmp_path / "a.jsonl", [row]), task="extractive_qa")
    return record


def test_a_null_key_in_a_part_is_absent(tmp_path):
    record = read_with_part(tmp_path, {"type": "image", "text": None})
    assert record.text == "What?"
    assert len(record.media) == 1


def test_a_part_of_an_unknown_type_is_refused(tmp_path):
    with pytest.raises(InputError, match="line 1.*audio"):
        read_with_part(tmp_path, {"type": "audio"})
