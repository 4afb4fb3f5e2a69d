"""Every message reaches the prompt, or the record is refused with what was lost."""

import json
import random

import pytest

from orarl.errors import InputError
from orarl.models.completeness import CompletenessCheck
from orarl.models.template import ChatTemplate
from orarl.models.tool_calls import write_call
from orarl.prompts.messages import read_messages
from orarl.runtime import refusals
from tests.helpers import templates
from tests.helpers.templates import assistant, user

CHATS_PER_TEMPLATE = 8


class RandomChat:
    """Holds messages as people save them, and the unique words in them."""

    def __init__(self, rng):
        self.rng = rng
        self.words = []
        self.messages = []
        if rng.randrange(2):
            self.add(rng.choice(["system", "developer"]))
        for _ in range(rng.randrange(3)):
            self.add("user")
            self.add_middle_turns()
            self.add("assistant")
        self.add("user")

    def word(self):
        self.words.append(f"w{len(self.words)}x{self.rng.randrange(10**6)}")
        return self.words[-1]

    def text(self):
        pattern = self.rng.choice(["{}", " {}\n", 'Say "{}",\n\nplease.', "{} /no_think"])
        return pattern.format(self.word())

    def call(self):
        return {"name": self.word(), "arguments": {"key": self.word()}}

    def add(self, role, **other_keys):
        self.messages.append({"role": role, "content": self.text(), **other_keys})

    def add_middle_turns(self):
        """Add calls in one of two forms, or a turn with an unusual role, or nothing."""
        choice = self.rng.randrange(6)
        if choice == 0:
            calls = [{"id": str(index) * 9, "function": self.call()} for index in range(self.rng.randint(1, 2))]
            content = self.text() if self.rng.random() < 0.5 else ""
            self.messages.append(assistant(content, tool_calls=calls))
            for call in calls:
                self.add("tool", tool_call_id=call["id"])
        elif choice == 1:
            self.messages.append({"role": "tool_call", "content": json.dumps(self.call())})
            self.add("tool_response")
        elif choice == 2:
            self.add(self.rng.choice(["system", "developer", "tool", "critic", "user"]))


def chat_with(role, content):
    return {"messages": [user("Capital?"), {"role": role, "content": content}, user("Capital?"), assistant("Paris")]}


def test_in_every_template_each_message_is_in_the_prompt_or_found_to_be_lost():
    tokenizer = templates.make_tokenizer("")
    rng = random.Random(0)
    outcomes = []
    for path in sorted(templates.FOLDER.glob("*.jinja")):
        tokenizer.chat_template = path.read_text()
        template = ChatTemplate(tokenizer, write_call, {"enable_thinking": rng.random() < 0.5})
        check = CompletenessCheck(template, "</think>")
        for _ in range(CHATS_PER_TEMPLATE):
            chat = RandomChat(rng)
            messages = read_messages("row 1", chat.messages)
            expected = template.probe(template.adapt_roles(messages))
            if not expected:  # The template itself refuses these messages.
                continue
            text = template.render(messages)
            assert text == expected, path.stem
            is_complete = all(word in text for word in chat.words)
            assert (check.find_omission(messages, text, {}) is None) == is_complete, (path.stem, messages)
            outcomes.append(is_complete)
    assert 0.7 < sum(outcomes) / len(outcomes) < 1


@pytest.mark.parametrize("role", ["critic", "ipython"])
@pytest.mark.parametrize("content", ["Look again.", "a"])
def test_a_role_that_the_template_skips_is_refused_even_if_its_text_occurs_by_chance(writer, role, content):
    with pytest.raises(InputError, match=f"row 1.*{role}.*{content}"):
        writer("qwen2_5").prompt(chat_with(role, content))


def test_a_run_whose_refusals_are_waived_goes_on_without_the_message(writer):
    with refusals.waiving(True) as waived:
        writer("qwen2_5")(chat_with("critic", "No."))
    assert len(waived) == 1
