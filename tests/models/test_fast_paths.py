"""The shortcuts for rendering and for tokenising give what transformers gives."""

import pytest

from orarl.models.template import ChatTemplate
from orarl.models.text import MIN_TEXTS_FOR_BACKEND
from orarl.models.tool_calls import write_call
from tests.helpers import templates


@pytest.mark.parametrize(
    "expression",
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
def test_a_one_turn_prompt_is_the_templates_text(expression):
    tokenizer = templates.make_tokenizer("{% for m in messages %}[{{ m.role }}] {{ " + expression + " }}{% endfor %}")
    template = ChatTemplate(tokenizer, write_call, {})
    for content in ("Hi.", " Hi. ", "", 'A "b"', "x" * 400, "a\n\nb", "a</think>b", "So, please."):
        messages = [{"role": "system", "content": content}, {"role": "user", "content": content}]
        assert template.render(messages) == tokenizer.apply_chat_template(messages, tokenize=False)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral"])
def test_prompts_with_a_shared_prefix_get_the_ids_that_each_gets_alone(writer, name):
    write = writer(name)
    rows = [{"prompt": f"Is {number} odd?", "answer": "a"} for number in range(MIN_TEXTS_FOR_BACKEND + 4)]
    texts = [write.prompt(row) for row in rows]
    together = [ids.tolist() for ids in write.files.codec.encode(texts)]
    assert together == [write.files.tokenizer.encode(text, add_special_tokens=False) for text in texts]
