"""Check prompt and oracle against each chat template that the trl package ships.

PYTHONPATH=. python scripts/sweeps/chat_templates.py
"""

import re
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from tests.helpers import templates

QUESTION, THOUGHT = {"role": "user", "content": "Capital?"}, "It is in France."
EXACT, CLOSED = "as the template writes it", "the same, but for the block of thought that only the prompt has"
SUFFIXED = "the same, with the model's end token, which the template lacks"


def verdict(name: str, thinking: bool, reasoning: bool) -> str:
    reply = {"role": "assistant", "content": "Paris"}
    with tempfile.TemporaryDirectory() as folder:
        try:
            write = templates.Writer(
                templates.save_files(Path(folder), name), f"+data.chat_template_kwargs.enable_thinking={thinking}"
            )
            row = {"messages": [QUESTION, reply | ({"reasoning_content": THOUGHT} if reasoning else {})]}
            prompt, oracle = write(row)
        except InputError as error:
            return f"refused: {error}"
        if not isinstance(oracle, str) or write.score(row, oracle) != 1:
            return f"WRONG: {oracle!r} does not score 1"
        if THOUGHT in oracle:
            reply |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
        whole, ours = _own_text(write.files.tokenizer, [QUESTION, reply], thinking), prompt + oracle
        end = write.text([write.files.end_of_turn])
        if whole.startswith(ours) and oracle.endswith(end):
            return EXACT
        if whole.rstrip() == ours.removesuffix(end):
            return SUFFIXED
        opening, closing = map(re.escape, write.prompts.turns.tags)
        block = rf"\s*({opening}((?!{opening}).)*?)?{closing}\s*(?=Paris)"
        if re.search(block, ours, re.S):
            cut = [re.sub(r"\s", "", re.sub(block, "", text, flags=re.S)) for text in (whole, ours.removesuffix(end))]
            if cut[0].startswith(cut[1]):
                return CLOSED
        return f"WRONG: {ours[-90:]!r} is not {whole[-90:]!r}"


def _own_text(tokenizer: Any, messages: list[dict[str, str]], thinking: bool) -> str:
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=thinking)
    except Exception:
        text = ""
    return (
        text
        if "Capital?" in text
        else tokenizer.apply_chat_template(as_parts, tokenize=False, enable_thinking=thinking)
    )


def main() -> None:
    names, found = sorted(path.stem for path in templates.FOLDER.glob("*.jinja")), defaultdict(list)
    for name in names:
        verdicts = {verdict(name, thinking, reasoning) for thinking in (False, True) for reasoning in (False, True)}
        found[max(verdicts, key=lambda text: (EXACT, SUFFIXED, CLOSED, text).index(text))].append(name)
    print(f"{len(names)} templates, each with thinking off and on, and a label with and without reasoning:")
    for text, listed in found.items():
        print(f"{len(listed):4} {text}: {' '.join(listed) if text != EXACT else '...'}")
    raise SystemExit(any(text.startswith("WRONG") for text in found))


if __name__ == "__main__":
    main()
