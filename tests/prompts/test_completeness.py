"""All of a record reaches its prompt, or the record is refused with what was lost."""

import json
import random

import pyarrow as pa
import pytest

from orarl.errors import InputError
from orarl.models.completeness import CompletenessCheck
from orarl.models.template import ChatTemplate
from orarl.models.tool_calls import write_call
from orarl.prompts.earlier_turns import earlier_turns
from orarl.prompts.messages import read_messages
from orarl.runtime import refusals
from tests.helpers import templates

USER, PARIS = {"role": "user", "content": "Capital?"}, {"role": "assistant", "content": "Paris"}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
THINKING = "+data.chat_template_kwargs.enable_thinking=true"


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    root = tmp_path_factory.mktemp("templates")

    def make(name="qwen2_5", *overrides):
        folder = root / name if (root / name).exists() else templates.save_files(root / name, name)
        return templates.Writer(folder, *overrides)

    return make


@pytest.fixture
def worded(writer, tmp_path):
    def make(source):
        (tmp_path / "prompt.jinja").write_text(source)
        return writer("qwen2_5", f"data.format_prompt={tmp_path / 'prompt.jinja'}")

    return make


def random_chat(generator):
    """Return messages as people save them, and the unique words in them."""
    words = []

    def word():
        words.append(f"w{len(words)}x{generator.randrange(10**6)}")
        return words[-1]

    def text():
        return generator.choice(["{}", " {}\n", 'Say "{}",\n\nplease.', "{} /no_think"]).format(word())

    def call():
        return {"name": word(), "arguments": {"key": word()}}

    messages = [
        {"role": generator.choice(["system", "developer"]), "content": text()} for _ in range(generator.randrange(2))
    ]
    for _ in range(generator.randrange(3)):
        messages.append({"role": "user", "content": text()})
        kind = generator.randrange(6)
        if kind == 0:
            calls = [{"id": f"{n}" * 9, "function": call()} for n in range(generator.randint(1, 2))]
            messages.append(
                {"role": "assistant", "content": text() if generator.random() < 0.5 else "", "tool_calls": calls}
            )
            messages += [{"role": "tool", "tool_call_id": made["id"], "content": text()} for made in calls]
        elif kind == 1:
            messages.append({"role": "tool_call", "content": json.dumps(call())})
            messages.append({"role": "tool_response", "content": text()})
        elif kind == 2:
            messages.append(
                {"role": generator.choice(["system", "developer", "tool", "critic", "user"]), "content": text()}
            )
        messages.append({"role": "assistant", "content": text()})
    return [*messages, {"role": "user", "content": text()}], words


def test_in_every_template_each_message_is_in_the_prompt_or_found_to_be_lost(writer):
    tokenizer, generator, kept = writer().files.tokenizer, random.Random(0), []
    for path in sorted(templates.FOLDER.glob("*.jinja")):
        tokenizer.chat_template = path.read_text()
        template = ChatTemplate(tokenizer, write_call, {"enable_thinking": generator.random() < 0.5})
        check = CompletenessCheck(template, "</think>")
        for _ in range(8):
            saved, words = random_chat(generator)
            messages = read_messages("row 1", saved)
            expected = template.probe(template.adapt_roles(messages))
            if not expected:  # the template itself refuses
                continue
            text = template.render(messages)
            assert text == expected, path.stem
            kept.append(all(word in text for word in words))
            assert (check.find_omission(messages, text, {}) is None) == kept[-1], (path.stem, messages)
    assert 0.7 < sum(kept) / len(kept) < 1


@pytest.mark.parametrize("role", ["critic", "ipython"])
@pytest.mark.parametrize("content", ["Look again.", "a"])
def test_a_role_that_the_template_skips_is_refused_even_if_its_text_occurs_by_chance(writer, role, content):
    with pytest.raises(InputError, match=f"row 1.*{role}.*{content}"):
        writer()({"messages": [USER, {"role": role, "content": content}, USER, PARIS]})


def test_a_run_of_an_earlier_release_goes_on_without_the_message(writer):
    with refusals.waiving(True) as said:
        writer()({"messages": [USER, {"role": "critic", "content": "No."}, USER, PARIS]})
    assert len(said) == 1


def test_a_developer_message_is_the_system_prompt_where_the_template_has_no_such_role(writer):
    prompt, _ = writer()({"messages": [{"role": "developer", "content": "Be brief."}, USER, PARIS]})
    assert prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>")


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "Rain"}],
        [{"role": "assistant", "content": None, "function_call": CALL}, {"role": "function", "content": "Rain"}],
        [
            {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
            {"role": "tool", "content": [{"type": "text", "value": "Rain"}]},
        ],
    ],
)
def test_each_way_to_save_a_call_gives_the_same_prompt(writer, turns):
    usual = [{"role": "assistant", "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "Rain"}]
    write = writer()
    assert write({"messages": [USER, *turns, PARIS]}) == write({"messages": [USER, *usual, PARIS]})


def test_calls_that_went_through_a_table_keep_their_own_arguments(writer):
    def row(name, **arguments):
        properties = {
            key: {"type": "string"} if key == "city" else {"type": "integer", "minimum": 1} for key in arguments
        }
        tool = {"name": name, "description": "?", "parameters": {"type": "object", "properties": properties}}
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"function": {"name": name, "arguments": arguments}}],
        }
        return {"messages": [USER, call], "tools": [tool]}

    rows, write = [row("weather", city="Oslo"), row("calendar", day=3)], writer()
    dumped = pa.Table.from_pylist(rows).to_pylist()
    assert dumped != rows
    assert [write(row) for row in dumped] == [write(row) for row in rows]


def test_a_null_that_was_written_on_purpose_stays():
    call = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"day": None}}]}
    assert read_messages("row 1", [USER, call])[1]["tool_calls"][0]["function"]["arguments"] == {"day": None}


def taught(write, messages):
    example = write.example({"messages": messages})
    return [
        write.text(example.prompt.ids[start:end])
        for start, end in earlier_turns(example, write.prompts, write.config.media)
    ]


def test_llama_factorys_parts_are_read_and_a_turn_of_no_weight_is_not_taught(writer):
    def turn(role, text, weight):
        return {"role": role, "content": [{"type": "text", "value": text}], "loss_weight": weight}

    replies = [turn("assistant", "one", 0.0), turn("assistant", "two", 1.0), turn("assistant", "three", 1.0)]
    assert taught(writer(), [m for reply in replies for m in (turn("user", "Go.", 0.0), reply)]) == ["two<|im_end|>"]


@pytest.mark.parametrize(
    "first", [{"content": "Rome", "reasoning_content": "Hm."}, {"content": "<think>Hm.</think>Rome"}]
)
def test_an_earlier_turn_is_taught_with_its_thought_or_not_at_all(writer, first):
    messages = [USER, PARIS | first, USER, PARIS | {"reasoning_content": "Oh."}]
    assert taught(writer("qwen3", THINKING), messages) == []
    assert "Hm." in taught(writer("qwen3_training", THINKING), messages)[0]
    assert taught(writer("qwen3", THINKING.replace("true", "false")), messages) == ["Rome<|im_end|>"]


def test_an_earlier_call_is_taught_where_a_result_needs_its_call(writer):
    call = {"role": "assistant", "tool_calls": [{"function": CALL}]}
    spans = taught(writer("gemma4_v5"), [USER, call, {"role": "tool", "content": "Rain"}, PARIS, USER, PARIS])
    assert spans == ['<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>', "Paris<turn|>"]


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"prompt": "Who?", "context": {"title": ["A"], "sentences": [["B"]]}}, "data.columns.context"),
        ({"messages": [{"role": "system", "content": "One."}, USER], "system": "Two."}, "data.columns.system"),
    ],
)
def test_a_field_that_has_no_place_is_refused(writer, row, key):
    with pytest.raises(InputError, match=key):
        writer()(row | {"answer": "a"})


QUIZ = {"question": "Capital?", "context": "Of France.", "options": ["Rome", "Paris", "L'Aquila"], "answer": "B"}


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("{{ context }} {{ options }}", "Capital"),
        ("{{ question }} {{ options }}", "Of France"),
        ("{{ context }} {{ question }}", "Rome"),
        ("{{ content }} {{ options[0] }} or {{ options[1] }}", "Aquila"),
    ],
)
def test_a_format_prompt_that_leaves_out_a_field_is_refused(worded, source, lost):
    with pytest.raises(InputError, match=f"data.format_prompt.*{lost}"):
        worded(source)(QUIZ, "multiple_choice")


@pytest.mark.parametrize(
    "source",
    ["{{ content }}", "{{ content }} {{ choices }}", "{{ context[:5] }} {{ question | upper }} {{ options | tojson }}"],
)
def test_a_format_prompt_may_reword_what_it_names(worded, source):
    assert worded(source)(QUIZ, "multiple_choice")[0].count("Aquila") == 1


@pytest.mark.parametrize(
    "body",
    [
        "m.content",
        "m.content | trim",
        "m.content | tojson",
        "m.content[:300]",
        "m.content.replace('\\n\\n', '\\n')",
        "m.content.split('</think>')[-1]",
        "m.content ~ ('?' if 'please' in m.content else '')",
    ],
)
def test_the_fast_path_gives_the_templates_own_text(writer, body):
    tokenizer = writer().files.tokenizer
    tokenizer.chat_template = "{% for m in messages %}[{{ m.role }}] {{ " + body + " }}{% endfor %}"
    template = ChatTemplate(tokenizer, write_call, {})
    for content in ("Hi.", " Hi. ", "", 'A "b"', "x" * 400, "a\n\nb", "a</think>b", "So, please."):
        messages = [{"role": "system", "content": content}, {"role": "user", "content": content}]
        assert template.render(messages) == tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral"])
def test_prompts_with_a_shared_head_get_the_ids_that_each_gets_alone(writer, name):
    write = writer(name)
    texts = [write({"prompt": f"Is {number} odd?", "answer": "a"})[0] for number in range(20)]
    together = [ids.tolist() for ids in write.files.codec.encode(texts)]
    assert together == [write.files.tokenizer.encode(text, add_special_tokens=False) for text in texts]
