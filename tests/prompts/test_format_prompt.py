"""`data.format_prompt` words a record's prompt, and must not lose any of it."""

import pandas as pd
import pytest

from orarl.errors import InputError
from tests.helpers.reading import read, saved
from tests.helpers.templates import assistant, user

QUIZ = {"question": "Capital?", "context": "Of France.", "options": ["Rome", "Paris", "L'Aquila"], "answer": "B"}
TABLE_WRITERS = {
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.csv": pd.DataFrame.to_csv,
    "a.parquet": pd.DataFrame.to_parquet,
    "a.xlsx": pd.DataFrame.to_excel,
}


@pytest.fixture
def with_template(writer, tmp_path):
    """Give a function from Jinja text to a writer that has it as `data.format_prompt`."""
    return lambda source: writer("qwen2_5", f"data.format_prompt={saved(tmp_path / 'prompt.jinja', source)}")


@pytest.fixture(params=TABLE_WRITERS)
def file_with_blank_hint(request, tmp_path):
    path = tmp_path / request.param
    TABLE_WRITERS[request.param](pd.DataFrame([{"prompt": "Q?", "answer": "a", "hint": None}]), path)
    return path


@pytest.mark.parametrize(
    ("source", "lost"),
    [
        ("{{ context }} {{ options }}", "Capital"),
        ("{{ question }} {{ options }}", "Of France"),
        ("{{ context }} {{ question }}", "Rome"),
        ("{{ content }} {{ options[0] }} or {{ options[1] }}", "Aquila"),
    ],
)
def test_a_template_that_leaves_out_a_field_is_refused(with_template, source, lost):
    with pytest.raises(InputError, match=f"data.format_prompt.*{lost}"):
        with_template(source).prompt(QUIZ, "multiple_choice")


@pytest.mark.parametrize(
    "source",
    ["{{ content }}", "{{ content }} {{ choices }}", "{{ context[:5] }} {{ question | upper }} {{ options | tojson }}"],
)
def test_a_template_may_reword_what_it_names(with_template, source):
    assert with_template(source).prompt(QUIZ, "multiple_choice").count("Aquila") == 1


def test_a_template_words_messages_too_and_what_it_shows_is_not_added_again(with_template):
    row = {"messages": [{"role": "system", "content": "Be brief."}, user("2+2?"), assistant("4")], "context": "Once."}
    prompt = with_template("Text: {{ context }} Question: {{ content }}").prompt(row)
    assert "user\nText: Once. Question: 2+2?<" in prompt
    assert prompt.count("Once.") == 1


def test_a_blank_field_is_empty_text(with_template, file_with_blank_hint):
    write = with_template("{{ content }} Hint: {{ hint | trim }}.{% if hint is not none %} Use it.{% endif %}")
    (record,) = read(file_with_blank_hint, task="extractive_qa", format_prompt=write.config.data.format_prompt)
    assert "user\nQ? Hint: .<" in write.prompts.render(record)


def test_a_mistyped_field_is_refused(tmp_path, file_with_blank_hint):
    template = saved(tmp_path / "prompt.jinja", "{{ content }} {{ hnit }}")
    with pytest.raises(InputError, match="data.format_prompt.*'hnit'"):
        read(file_with_blank_hint, task="extractive_qa", format_prompt=str(template))


def test_a_maths_oracle_has_the_form_that_the_template_asks_for(with_template):
    write = with_template("{{ content }} Reply in <answer> tags.")
    assert write.oracle({"prompt": "2+2?", "answer": 4}, "math") == "<answer>4</answer><|im_end|>"
