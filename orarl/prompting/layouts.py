"""Find a line's problem and label: as text, chat messages, ShareGPT, Alpaca, or a prompt and its completion."""

import re
from dataclasses import dataclass, field
from typing import Any

from orarl.calls import as_call, write_call
from orarl.data.columns import ANSWER_KEYS, CHAT_KEYS, OTHER_ANSWER_KEYS, PROBLEM_KEYS, ClassIndex, by_folded_name
from orarl.errors import InputError, brief
from orarl.prompting.messages import carries_loss, is_chat, read_messages, thought_of, unpacked
from orarl.tasks.choices import options_of
from orarl.types import Ending, Messages, message_text

_SAVED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
LONGEST_START = 200  # characters. In a whole conversation, a longer closing turn is the reply, and not its start


@dataclass(slots=True)
class Layout:
    """What a line says. `read` are the fields that say it."""

    problem: str | Messages | None = None
    answer: Any = None
    ending: Ending = Ending()
    read: list[str] = field(default_factory=list)


def read_layout(
    where: str, row: dict[str, Any], question_in: tuple[str, ...] = (), label_in: tuple[str, ...] = ()
) -> Layout:
    """The last two are a task's own names for those fields, which count where the usual ones are absent."""
    fields, layout = by_folded_name(row), Layout()
    given: dict[Any, Any] = {
        key: _problem(where, key, fields[key]) for key in PROBLEM_KEYS if fields.get(key) is not None
    }
    if (key := _fullest(given)) is None:
        layout.problem = _alpaca(where, fields, layout) or _first(fields, question_in, layout)
    else:
        layout.problem = given[key]
        layout.read.append(key)
    layout.answer = _first(fields, (*ANSWER_KEYS, "completion"), layout)
    if layout.answer is None and isinstance(fields.get("reward_model"), dict):  # verl's layout
        layout.answer = _first(fields, ("reward_model",), layout).get("ground_truth")
    # The problem's own closing turn, or else that of a whole conversation which repeats the problem.
    chats = [name for name in dict.fromkeys((key, *CHAT_KEYS)) if isinstance(given.get(name), list)]
    closed = next((name for name in chats if given[name][-1]["role"] == "assistant"), None)
    if layout.answer is None and closed is None:
        layout.answer = _first(fields, (*label_in, *OTHER_ANSWER_KEYS), layout)

    if layout.problem is not None and is_chat(completion := unpacked(layout.answer)):
        asked, layout.answer = layout.problem, None
        turns = [{"role": "user", "content": asked}] if isinstance(asked, str) else asked
        _close(layout, turns + read_messages(where, completion), first=len(turns))
        layout.problem = asked if layout.problem == turns else layout.problem
    elif closed == key and isinstance(layout.problem, list):
        if layout.answer is not None and _only_starts(layout.problem[-1], layout.answer, fields, key in CHAT_KEYS):
            layout.problem, layout.ending = layout.problem[:-1], Ending(begun=message_text(layout.problem[-1]))
        else:
            _close(layout, layout.problem, first=0 if key in CHAT_KEYS else len(layout.problem) - 1)
    elif closed is not None:
        asked = layout.problem
        _close(layout, given[closed], first=len(given[closed]) - 1)
        layout.problem, layout.read = asked, [*layout.read, closed]
    return layout


def _first(fields: dict[str, Any], keys: tuple[str, ...], layout: Layout) -> Any:
    for key in keys:
        if (value := fields.get(key)) is not None:
            layout.read.append(key)
            return value.name if isinstance(value, ClassIndex) else value
    return None


def _problem(where: str, key: str, value: Any) -> str | Messages:
    if isinstance(value, str) and _SAVED_CHAT.match(value):
        if is_chat(messages := unpacked(value)):
            value = messages
        elif key in CHAT_KEYS:
            raise InputError(f"{where}: {key} is {brief(value)}, which is not JSON. Save it with json.dumps.")
    elif key in CHAT_KEYS and is_chat(messages := unpacked(value)):
        value = messages
    if isinstance(value, list):
        messages = read_messages(where, value)
        if not any(message["role"] == "user" for message in messages):
            raise InputError(f"{where}: the messages have no user turn. Add one.")
        return messages
    return value


def _fullest(given: dict[str, Any]) -> str | None:
    """Mapping a data set leaves the old columns beside the new. The one that says most is the problem."""
    best = next(iter(given), None)
    for key, value in given.items():
        held = given[best or key]
        if isinstance(value, list):
            turns = _asked(value)
            adds = len(turns) > 1 or not isinstance(turns[0]["content"], str) or turns[0]["content"] not in str(held)
            better = len(turns) > len(_asked(held)) if isinstance(held, list) else adds or key not in CHAT_KEYS
        else:
            better = isinstance(value, str) and isinstance(held, str) and held != value and held in value
        best = key if better else best
    return best


def _asked(messages: Messages) -> Messages:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _alpaca(where: str, fields: dict[str, Any], layout: Layout) -> Any:
    parts = [_first(fields, (key,), layout) for key in ("instruction", "input")]
    if is_chat(parts[1]):
        return _problem(where, "input", parts[1])
    text = "\n\n".join(str(part) for part in parts if part not in (None, "")) or None
    if text is None or not (history := unpacked(_first(fields, ("history",), layout))):
        return text
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{where}: its history is {brief(history)}. Write pairs of a question and its reply.")
    said = [*(turn for pair in history for turn in pair), text]
    return read_messages(where, [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(said)])


def _only_starts(closing: dict[str, Any], answer: Any, fields: dict[str, Any], whole: bool) -> bool:
    """Whether a closing turn is the start of a reply. One that gives the answer away is the reply itself."""
    if closing.get("prefix") or closing.get("partial"):
        return True
    text = message_text(closing)
    if not text.strip() or closing.get("tool_calls") or thought_of(closing) or (whole and len(text) > LONGEST_START):
        return False
    if re.search(r"</answer>|\\boxed\{.|#### *\S", text):
        return False
    label = str(answer).strip()
    if len(text.strip()) < len(label) and label.startswith(text.strip()) and not whole:
        return True
    # A worked solution ends with its result, and a letter stands for an option.
    labels = [*(answer if isinstance(answer, list) else [label]), *(option.text for option in options_of(fields))]
    results = {word for label in labels for word in _words(str(label))[-1:]}
    return text.strip() not in label and results.isdisjoint(_words(text))


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+|\w", text.casefold().replace(",", ""))


def _close(layout: Layout, messages: Messages, first: int) -> None:
    """The last turn from `first` on that carries loss is the label, and what precedes it is the problem."""
    taught = [place for place in range(first, len(messages)) if carries_loss(messages[place])]
    if not taught:
        layout.problem = _asked(messages)
        return
    closing = messages[taught[-1]]
    layout.problem, layout.ending = messages[: taught[-1]], Ending(closing, tuple(taught[:-1]))
    if layout.answer is None:
        layout.answer = message_text(closing) + "".join(
            write_call(as_call(call)) for call in closing.get("tool_calls", ())
        )
