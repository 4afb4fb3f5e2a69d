"""The same conversation gives the same ids, in whichever layout and file format it was saved."""

import gzip
import json

import datasets
import pandas as pd
import pytest

from tests.helpers import tiny
from tests.helpers.reading import read
from tests.helpers.templates import assistant, user

SYSTEM = "Be brief."
QUESTION = "Say it.\n\n2+2?"
RESPONSE = "四 \\boxed{4}"
MATHS_INSTRUCTION = "Reason step by step, and put your final answer in \\boxed{}."
CHAT = [{"role": "system", "content": SYSTEM}, user(QUESTION), assistant(RESPONSE)]


def with_parts(message):
    """Return the message as a table of multimodal chats holds it."""
    return message | {"content": [{"type": "text", "text": message["content"], "image": None}], "tool_calls": None}


LAYOUTS = {
    "text": {"system": SYSTEM, "prompt": QUESTION, "answer": RESPONSE},
    "messages": {"messages": CHAT},
    "parts": {"messages": [with_parts(message) for message in CHAT]},
    "messages as JSON": {"messages": json.dumps(CHAT)},
    "system column": {"System": SYSTEM, "messages": CHAT[1:]},
    "ShareGPT": {
        "system": SYSTEM,
        "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": RESPONSE}],
    },
    "Alpaca": {"system": SYSTEM, "Instruction": "Say it.", "Input": "2+2?", "Output": RESPONSE},
    "SQuAD": {"system": SYSTEM, "context": "Say it.", "question": "2+2?", "answers": RESPONSE},
    "completion": {"system": SYSTEM, "prompt": QUESTION, "completion": RESPONSE},
    "chat completion": {"prompt": CHAT[:2], "completion": CHAT[2:]},
    "leftover question": {"question": "2+2?", "prompt": CHAT[:2], "answer": RESPONSE},
    "leftover messages": {"prompt": CHAT[:2], "messages": CHAT[1:]},
    "leftover prompt": {"prompt": "2+2?", "messages": CHAT},
}


def text_table(rows):
    """Return a table in which each cell that is not text is JSON."""
    return pd.DataFrame(rows).map(lambda value: value if isinstance(value, str) else json.dumps(value))


FILE_WRITERS = {
    "a.jsonl": lambda rows, path: tiny.write_jsonl(path, rows),
    "a.jsonl.gz": lambda rows, path: path.write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode())),
    "a.json": lambda rows, path: path.write_text(json.dumps(rows)),
    "columns.json": lambda rows, path: pd.DataFrame(rows).to_json(path),
    "index.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="index"),
    "split.json": lambda rows, path: pd.DataFrame(rows).to_json(path, orient="split"),
    "a.csv": lambda rows, path: text_table(rows).to_csv(path),
    "a.csv.gz": lambda rows, path: text_table(rows).to_csv(path),
    "a.xlsx": lambda rows, path: text_table(rows).to_excel(path),
    "a.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "saved": lambda rows, path: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_each_layout_in_each_format_gives_the_same_ids(writer, tmp_path, name):
    write = writer("qwen3")
    text_by_layout = {}
    for index, (layout, row) in enumerate(LAYOUTS.items()):
        path = tmp_path / f"{index}{name}"
        FILE_WRITERS[name]([row, row], path)
        _, example = write.prompts.examples(read(path, task="math"), write.config.media)
        (oracle,) = write.oracles.write([example])
        text_by_layout[layout] = write.text([*example.prompt.ids, *oracle.ids])

    messages = [CHAT[0], user(f"{QUESTION}\n{MATHS_INSTRUCTION}"), CHAT[2]]
    expected = write.files.tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert text_by_layout == dict.fromkeys(LAYOUTS, expected)


def test_a_prompt_beside_longer_messages_does_not_get_their_last_response(writer):
    write = writer("qwen3")
    messages = [*CHAT, user("And 3+3?"), assistant("6")]
    assert write({"prompt": CHAT[:2], "messages": messages}) == write({"messages": messages})
