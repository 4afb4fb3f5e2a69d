"""Read a row's problem and label from the columns that its file's schema names.

`cells` is a row whose column names are folded. A blank cell gives None, and never another column's value.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from orarl.data.columns import ALPACA_KEYS, CHAT_KEYS, VERL_ANSWER, ClassIndex
from orarl.errors import InputError, brief
from orarl.models.tool_calls import as_call, write_call
from orarl.prompts.messages import carries_loss, is_assistant_turn, is_chat, parse_saved_json, read_messages
from orarl.types import ChatEnding, Messages, Schema, message_text

Rows = Iterable[tuple[str, dict[str, Any]]]  # where each row is, and its cells
NO_ENDING = ChatEnding()
_SAVED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""")


class Layout(NamedTuple):
    """What a row asks, its label, and what its messages say about the response."""

    problem: Any
    answer: Any
    ending: ChatEnding = NO_ENDING


def read_layout(where: str, cells: dict[str, Any], schema: Schema) -> Layout:
    """Split a row into its problem and its label."""
    problem = read_problem(where, cells, schema.prompt)
    answer = read_label(cells, schema.answer)
    is_text_or_messages = isinstance(problem, (str, list))
    if not is_text_or_messages:  # It is blank, or of a type that the caller refuses.
        return Layout(problem, answer)
    if schema.label_kind == "reply" and is_response(answer):
        return _read_completion(where, problem, answer)
    if schema.chat is None or not ends_in_response(cells.get(schema.chat)):
        return Layout(problem, answer)

    if schema.chat not in schema.prompt:  # A whole conversation repeats the problem, and adds the response.
        chat = read_problem(where, cells, (schema.chat,))
        layout = _split_at_response(chat, first_supervised=len(chat) - 1)._replace(problem=problem)
    elif _is_prefill(problem[-1], schema):
        return Layout(problem[:-1], answer, ChatEnding(assistant_prefill=message_text(problem[-1])))
    elif schema.chat in CHAT_KEYS:
        layout = _split_at_response(problem, first_supervised=0)
    else:  # In a column that is named as a prompt, earlier assistant turns are only context.
        layout = _split_at_response(problem, first_supervised=len(problem) - 1)

    if schema.answer:
        return layout._replace(answer=answer)
    return layout


def read_problem(where: str, cells: dict[str, Any], columns: tuple[str, ...]) -> Any:
    """Return text or messages. A value of another type is returned as it is, for the caller to refuse."""
    if not columns:
        return None
    if columns[0] in ALPACA_KEYS:
        return _read_alpaca(where, cells)
    return _read_text_or_messages(where, columns[0], cells.get(columns[0]))


def read_label(cells: dict[str, Any], column: str | None) -> Any:
    """Return the value in the label's column. For a column of classes, that is the class's name."""
    if column is None:
        return None
    if column == VERL_ANSWER:
        reward_model = cells.get("reward_model")
        return reward_model.get("ground_truth") if isinstance(reward_model, dict) else None
    value = cells.get(column)
    return value.name if isinstance(value, ClassIndex) else value


def is_response(value: Any) -> bool:
    """Say whether a label is messages with an assistant turn, as opposed to a list of objects that have a `role`."""
    messages = parse_saved_json(value)
    return is_chat(messages) and any(map(is_assistant_turn, messages))


def ends_in_response(value: Any) -> bool:
    """Say whether a cell holds messages, the last of which is the assistant's."""
    messages = parse_saved_json(value)
    return is_chat(messages) and is_assistant_turn(messages[-1])


def is_marked_prefill(message: dict[str, Any]) -> bool:
    """Say whether a message is marked as the start of a response, with `prefix` or `partial`."""
    return bool(message.get("prefix") or message.get("partial"))


def prompt_turns(messages: Messages) -> Messages:
    """Return the messages without a closing assistant turn."""
    return messages[:-1] if messages[-1]["role"] == "assistant" else messages


def _is_prefill(closing: dict[str, Any], schema: Schema) -> bool:
    if is_marked_prefill(closing):
        return True
    return schema.closing_turn == "start" and bool(message_text(closing).strip())


def _read_text_or_messages(where: str, column: str, value: Any) -> Any:
    if isinstance(value, str):
        parsed = parse_saved_json(value)
        if is_chat(parsed):
            # A question may itself be JSON with a key "role", so the text must be meant as messages.
            if column in CHAT_KEYS or _SAVED_CHAT.match(value) or ends_in_response(parsed):
                value = parsed
        elif column in CHAT_KEYS and _SAVED_CHAT.match(value):
            raise InputError(f"{where}: {column} is {brief(value)}, which is not JSON. Save it with json.dumps.")
    if not isinstance(value, list):
        return value

    messages = read_messages(where, value)
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{where}: the messages have no user turn. Add one.")
    return messages


def _read_alpaca(where: str, cells: dict[str, Any]) -> Any:
    """Join Alpaca's `instruction` and `input`. With a `history`, that text is the last turn of a conversation."""
    given_input = cells.get("input")
    if is_chat(given_input) or ends_in_response(given_input):
        return _read_text_or_messages(where, "input", given_input)
    parts = [str(part) for part in (cells.get("instruction"), given_input) if part not in (None, "")]
    if not parts:
        return None
    text = "\n\n".join(parts)

    history = parse_saved_json(cells.get("history"))
    if not history:
        return text
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{where}: its history is {brief(history)}. Write pairs of a question and its response.")
    messages = []
    for question, response in history:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": response})
    messages.append({"role": "user", "content": text})
    return read_messages(where, messages)


def _read_completion(where: str, problem: Any, completion: Any) -> Layout:
    """Read a label that is itself messages, as in TRL's conversational prompt-completion data."""
    prompt = [{"role": "user", "content": problem}] if isinstance(problem, str) else problem
    messages = prompt + read_messages(where, parse_saved_json(completion))
    layout = _split_at_response(messages, first_supervised=len(prompt))
    if layout.problem == prompt:  # A problem that was text stays text.
        return layout._replace(problem=problem)
    return layout


def _split_at_response(messages: Messages, first_supervised: int) -> Layout:
    """Take the last turn that carries loss as the label, and what precedes it as the problem.

    No turn before the index `first_supervised` carries loss.
    """
    supervised = [index for index in range(first_supervised, len(messages)) if carries_loss(messages[index])]
    if not supervised:
        return Layout(prompt_turns(messages), None)
    *earlier, last = supervised
    response = messages[last]
    calls = "".join(write_call(as_call(call)) for call in response.get("tool_calls", ()))
    return Layout(messages[:last], message_text(response) + calls, ChatEnding(response, tuple(earlier)))
