"""Read a row's problem and label from the columns that its file's schema names."""

import re
from typing import Any, NamedTuple

from orarl.data.columns import ALPACA_KEYS, CHAT_KEYS, VERL_ANSWER, ClassIndex
from orarl.errors import InputError, brief
from orarl.models.tool_calls import as_call, write_call
from orarl.prompts.messages import CALL_ROLES, ROLES, carries_loss, is_chat, read_messages, unpacked
from orarl.types import ChatEnding, Messages, Schema, message_text

_SAVED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")
NO_ENDING = ChatEnding()


class Layout(NamedTuple):
    """What a row asks, its label, and what its messages say of the response."""

    problem: Any
    answer: Any
    ending: ChatEnding = NO_ENDING


def read_layout(where: str, fields: dict[str, Any], schema: Schema) -> Layout:
    """Read `fields`, whose names are folded. A blank cell gives None, and never another column's value."""
    problem, answer = read_problem(where, fields, schema.prompt), read_label(fields, schema.answer)
    if problem is None:
        return Layout(None, answer)
    if schema.label_kind == "reply" and is_reply(answer):
        turns = [{"role": "user", "content": problem}] if isinstance(problem, str) else problem
        layout = _closed(turns + read_messages(where, unpacked(answer)), first=len(turns))
        return layout._replace(problem=problem) if layout.problem == turns else layout
    if schema.chat is None or not ends_in_reply(fields.get(schema.chat)):
        return Layout(problem, answer)

    if schema.chat in schema.prompt:
        if is_marked_start(problem[-1]) or (schema.closing_turn == "start" and message_text(problem[-1]).strip()):
            return Layout(problem[:-1], answer, ChatEnding(assistant_prefill=message_text(problem[-1])))
        layout = _closed(problem, first=0 if schema.chat in CHAT_KEYS else len(problem) - 1)
    else:  # a whole conversation that repeats the problem
        chat = read_problem(where, fields, (schema.chat,))
        layout = _closed(chat, first=len(chat) - 1)._replace(problem=problem)
    return layout._replace(answer=answer) if schema.answer else layout


def read_problem(where: str, fields: dict[str, Any], columns: tuple[str, ...]) -> Any:
    """Return text or messages. A value of another type is returned as it is, for the caller to refuse."""
    if not columns:
        return None
    if columns[0] in ALPACA_KEYS:
        return _alpaca(where, fields)
    return _text_or_messages(where, columns[0], fields.get(columns[0]))


def read_label(fields: dict[str, Any], column: str | None) -> Any:
    if column is None:
        return None
    if column == VERL_ANSWER:
        holder = fields.get("reward_model")
        return holder.get("ground_truth") if isinstance(holder, dict) else None
    value = fields.get(column)
    return value.name if isinstance(value, ClassIndex) else value


def is_reply(value: Any) -> bool:
    """Say whether a label is messages with an assistant turn, as opposed to a list of objects that have a `role`."""
    listed = unpacked(value)
    return is_chat(listed) and any(map(_is_assistant_turn, listed))


def ends_in_reply(value: Any) -> bool:
    listed = unpacked(value)
    return is_chat(listed) and _is_assistant_turn(listed[-1])


def is_marked_start(message: dict[str, Any]) -> bool:
    return bool(message.get("prefix") or message.get("partial"))


def asked_turns(messages: Messages) -> Messages:
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _is_assistant_turn(item: Any) -> bool:
    if not isinstance(item, dict) or item.keys().isdisjoint(("content", "value", "tool_calls", *CALL_ROLES)):
        return False
    role = str(item.get("role") or item.get("from")).lower()
    return ROLES.get(role, role) in ("assistant", *CALL_ROLES)


def _text_or_messages(where: str, column: str, value: Any) -> Any:
    if isinstance(value, str):
        if is_chat(messages := unpacked(value)):
            value = messages if column in CHAT_KEYS or _SAVED_CHAT.match(value) or ends_in_reply(messages) else value
        elif column in CHAT_KEYS and _SAVED_CHAT.match(value):
            raise InputError(f"{where}: {column} is {brief(value)}, which is not JSON. Save it with json.dumps.")
    if not isinstance(value, list):
        return value
    messages = read_messages(where, value)
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{where}: the messages have no user turn. Add one.")
    return messages


def _alpaca(where: str, fields: dict[str, Any]) -> Any:
    instruction, given = fields.get("instruction"), fields.get("input")
    if is_chat(given) or ends_in_reply(given):
        return _text_or_messages(where, "input", given)
    text = "\n\n".join(str(part) for part in (instruction, given) if part not in (None, "")) or None
    history = unpacked(fields.get("history"))
    if text is None or not history:
        return text
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{where}: its history is {brief(history)}. Write pairs of a question and its reply.")
    said = [*(turn for pair in history for turn in pair), text]
    return read_messages(where, [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(said)])


def _closed(messages: Messages, first: int) -> Layout:
    """Take the last turn from `first` on that carries loss as the label, and what precedes it as the problem."""
    taught = [place for place in range(first, len(messages)) if carries_loss(messages[place])]
    if not taught:
        return Layout(asked_turns(messages), None)
    closing = messages[taught[-1]]
    calls = "".join(write_call(as_call(call)) for call in closing.get("tool_calls", ()))
    return Layout(messages[: taught[-1]], message_text(closing) + calls, ChatEnding(closing, tuple(taught[:-1])))
