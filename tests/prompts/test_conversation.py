"""A record's options, context, system prompt and assistant prefill each reach its prompt once."""

import pytest

from orarl.errors import InputError
from tests.helpers.templates import assistant, user

QUESTION = user("Capital?")
PARIS = {"prompt": "Capital?", "answer": "Paris"}


@pytest.fixture
def write(writer):
    return writer("qwen2_5")


@pytest.mark.parametrize(
    "options",
    [
        {"choices": ["A. red", "B. blue"]},
        {"options": ["red", "blue"]},
        {"options": {"A": "red", "B": "blue"}},
        {"choices": {"label": ["A", "B"], "text": ["red", "blue"]}},
        {"Choices": '["red", "blue"]'},
        {"metadata": {"options": ["A. red", "B. blue"]}},
    ],
)
def test_options_reach_text_and_messages_once(write, options):
    expected = write({"prompt": "Which?\nA. red\nB. blue", "answer": "B"}, "video_qa")
    for problem in ("Which?", [user("Which?")], "Which?\nA. red\nB. blue"):
        assert write({"prompt": problem, "answer": "B", **options}, "video_qa") == expected
    assert write({"prompt": "Which?", "answer": "blue", **options}, "video_qa") == expected


def test_options_that_a_question_only_mentions_are_still_added(write):
    row = {"prompt": "Are they red or blue? Be brief.", "options": ["red", "blue"], "answer": "B"}
    assert "\nA. red\nB. blue\n" in write.prompt(row, "video_qa")


def test_options_that_a_question_lists_in_its_line_are_not_added(write):
    row = {"prompt": "Which? (A) red (B) blue", "options": ["red", "blue"], "answer": "B"}
    assert write.prompt(row, "video_qa").count("red") == 1


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"prompt": "Who?", "context": {"title": ["A"], "sentences": [["B"]]}}, "data.columns.context"),
        ({"messages": [{"role": "system", "content": "One."}, QUESTION], "system": "Two."}, "data.columns.system"),
    ],
)
def test_a_field_that_has_no_place_in_the_prompt_is_refused(write, row, key):
    with pytest.raises(InputError, match=key):
        write.prompt(row | {"answer": "a"})


def test_a_system_prompt_that_asks_for_a_form_replaces_the_maths_instruction(write):
    prompt, oracle = write({"prompt": "2+2?", "answer": 4, "system": "End with #### and the number."}, "math")
    assert "boxed" not in prompt
    assert oracle == "#### 4<|im_end|>"


def test_a_closing_turn_beside_an_answer_is_a_prefill(write):
    row = {"messages": [QUESTION, assistant("Let me think.")], "answer": "Paris"}
    prompt, oracle = write(row)
    assert prompt.endswith("assistant\nLet me think.")
    assert oracle == " Paris<|im_end|>"
    assert write.score(row, oracle) == 1


def test_a_closing_turn_without_an_answer_is_the_label(write):
    prompt, oracle = write({"messages": [QUESTION, assistant("Let me think.")]})
    assert prompt == write.prompt(PARIS)
    assert oracle == "Let me think.<|im_end|>"


def test_a_closing_turn_that_says_the_answer_gives_way_to_the_answer(write):
    assert write({"messages": [QUESTION, assistant("It is Paris.")], "answer": "Paris"}) == write(PARIS)


@pytest.mark.parametrize(
    ("closing", "fields"),
    [("So 1,200.", {"answer": "6 * 200\n#### 1200"}), ("blue", {"answer": "B", "options": ["red", "blue"]})],
)
def test_a_closing_turn_that_says_the_answer_in_other_words_is_no_prefill(write, closing, fields):
    assert write.prompt({"messages": [QUESTION, assistant(closing)], **fields}).endswith("assistant\n")


def test_a_prefill_that_opens_a_tag_counts_as_part_of_the_response(write):
    row = {"prompt": [QUESTION, assistant("<answer>")], "answer": "B"}
    assert write.oracle(row, "video_qa") == "B</answer><|im_end|>"
    assert write.score(row, "B</answer>", "video_qa") == 1


def test_a_worked_solution_beside_its_answer_is_the_oracle(write):
    row = {"messages": [QUESTION, assistant("2 + 2 = 4.\nSo \\boxed{4}.")], "answer": "4"}
    assert write.oracle(row, "math") == "2 + 2 = 4.\nSo \\boxed{4}.<|im_end|>"


@pytest.mark.parametrize("name", ["qwen3", "llama3", "mistral"])
class TestAPromptThatIsAlreadyInTheChatTemplate:
    def test_it_is_refused_with_or_without_its_bos_token(self, writer, name):
        prompt = writer(name).prompt(PARIS)
        for text in (prompt, prompt.removeprefix("<s>")):
            with pytest.raises(InputError, match="row 1.*data.preformatted=true"):
                writer(name).prompt(PARIS | {"prompt": text})

    def test_it_can_be_passed_as_it_is(self, writer, name):
        prompt, oracle = writer(name)(PARIS)
        assert writer(name, "data.preformatted=true")(PARIS | {"prompt": prompt}) == (prompt, oracle)

    def test_it_can_be_read_as_a_users_words(self, writer, name):
        row = PARIS | {"prompt": writer(name).prompt(PARIS)}
        assert writer(name, "data.preformatted=false").prompt(row).count("Capital?") == 1
