"""Check our prompt and oracle against the text of each chat template that the trl package ships.

PYTHONPATH=. python scripts/sweeps/chat_templates.py
"""

import re
import sys
import tempfile
from collections import defaultdict
from enum import IntEnum
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from orarl.errors import InputError
from tests.helpers import templates

QUESTION = {"role": "user", "content": "Capital?"}
ANSWER = "Paris"
THOUGHT = "It is in France."
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # templates read a thought from one of these
SHOWN_CHARACTERS = 90  # of the ends of two texts that differ


class Outcome(IntEnum):
    """How well our text matches a template's, from the best to the worst."""

    EXACT = 0
    SUFFIXED = 1
    CLOSED = 2
    REFUSED = 3
    WRONG = 4


class Verdict(NamedTuple):
    """An outcome, with the words that report it."""

    outcome: Outcome
    text: str


EXACT = Verdict(Outcome.EXACT, "as the template writes it")
SUFFIXED = Verdict(Outcome.SUFFIXED, "the same, with the model's end token, which the template lacks")
CLOSED = Verdict(Outcome.CLOSED, "the same, but for the block of thought that only the prompt has")


def verdict(name: str, thinking: bool, reasoning: bool) -> Verdict:
    """Judge one template, with its `thinking` off or on, on a label with or without `reasoning`."""
    response = {"role": "assistant", "content": ANSWER}
    label = dict(response)
    if reasoning:
        label["reasoning_content"] = THOUGHT
    row = {"messages": [QUESTION, label]}

    with tempfile.TemporaryDirectory() as folder:
        try:
            model_folder = templates.save_files(Path(folder), name)
            writer = templates.Writer(model_folder, f"+data.chat_template_kwargs.enable_thinking={thinking}")
            prompt, oracle = writer(row)
        except InputError as error:
            return Verdict(Outcome.REFUSED, f"refused: {error}")
        if not isinstance(oracle, str) or writer.score(row, oracle) != 1:
            return Verdict(Outcome.WRONG, f"WRONG: {oracle!r} does not score 1")

        if THOUGHT in oracle:
            response |= dict.fromkeys(THOUGHT_KEYS, THOUGHT)
        expected = _apply_template(writer.files.tokenizer, [QUESTION, response], thinking)
        return _compare(writer, prompt, oracle, expected)


def _apply_template(tokenizer: Any, messages: list[dict[str, str]], thinking: bool) -> str:
    """Return the template's text. Some templates fail on a plain string, or drop it, and need a list of parts."""
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False, enable_thinking=thinking)
    except Exception:
        text = ""
    if QUESTION["content"] in text:
        return text
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tokenizer.apply_chat_template(as_parts, tokenize=False, enable_thinking=thinking)


def _compare(writer: Any, prompt: str, oracle: str, expected: str) -> Verdict:
    ours = prompt + oracle
    end_token = writer.text([writer.files.end_of_turn])
    if expected.startswith(ours) and oracle.endswith(end_token):
        return EXACT
    ours_without_end = ours.removesuffix(end_token)
    if expected.rstrip() == ours_without_end:
        return SUFFIXED

    opening, closing = map(re.escape, writer.prompts.turns.tags)
    thought_block = re.compile(rf"\s*({opening}((?!{opening}).)*?)?{closing}\s*(?={ANSWER})", re.S)

    def without_thought_or_spaces(text: str) -> str:
        return re.sub(r"\s", "", thought_block.sub("", text))

    same_otherwise = without_thought_or_spaces(expected).startswith(without_thought_or_spaces(ours_without_end))
    if thought_block.search(ours) and same_otherwise:
        return CLOSED
    return Verdict(Outcome.WRONG, f"WRONG: {ours[-SHOWN_CHARACTERS:]!r} is not {expected[-SHOWN_CHARACTERS:]!r}")


def main() -> None:
    """Print the templates by their worst verdict, and fail if any is wrong."""
    names = sorted(path.stem for path in templates.FOLDER.glob("*.jinja"))
    names_by_verdict = defaultdict(list)
    for name in names:
        verdicts = [verdict(name, thinking, reasoning) for thinking, reasoning in product((False, True), repeat=2)]
        names_by_verdict[max(verdicts)].append(name)

    print(f"{len(names)} templates, each with thinking off and on, and a label with and without reasoning:")
    for worst, group in names_by_verdict.items():
        listed = "..." if worst == EXACT else " ".join(group)
        print(f"{len(group):4} {worst.text}: {listed}")
    if any(worst.outcome is Outcome.WRONG for worst in names_by_verdict):
        sys.exit(1)


if __name__ == "__main__":
    main()
