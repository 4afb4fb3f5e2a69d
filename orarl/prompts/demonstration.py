"""Find a record's demonstration: the recorded episode of turns, calls and results that follows its prompt."""

from dataclasses import replace
from typing import Any

from orarl.data.columns import by_folded_name
from orarl.errors import InputError, brief
from orarl.prompts.messages import carries_loss, is_chat, parse_saved_json, read_messages
from orarl.types import ChatEnding, Messages, Record


def with_demonstration(record: Record, in_environment: bool) -> Record:
    """Return a record that is offered tools with its demonstration, if it has one, as its ending.

    The demonstration is in the column of that name, or else it is the end of the record's conversation. In the second
    case, the problem is cut after the user's last turn.
    """
    saved = parse_saved_json(by_folded_name(record.fields).get("demonstration"))
    if saved is not None:
        if not is_chat(saved):
            raise InputError(f"{record.where}: its demonstration is {brief(saved)}. Write a list of chat messages.")
        _, episode = _split_after_prompt(read_messages(record.where, saved))
        return _with_episode(record, episode)

    messages = [] if isinstance(record.problem, str) else list(record.problem)
    if record.ending.label_turn:
        messages.append(record.ending.label_turn)
    prompt, episode = _split_after_prompt(messages)
    if not any(turn["role"] == "tool" or turn.get("tool_calls") for turn in episode):
        return record
    # Outside an environment, a chat that ends in a tool's result is a prompt to go on from.
    is_finished = record.ending.label_turn and len(episode) > 1
    if not in_environment and not is_finished:
        return record
    if not isinstance(record.problem, str):
        record = replace(record, problem=prompt)
    return _with_episode(record, episode)


def with_logged_calls(record: Record) -> Record:
    """Return a record of an agent with the model's turns in its log, if it has one, as its demonstration.

    The log is in the column `demonstration`, as one conversation or a list of them. Otherwise it is the record's own
    conversation, whose problem then ends before the assistant first speaks.
    """
    saved = parse_saved_json(by_folded_name(record.fields).get("demonstration"))
    if saved is not None:
        return _with_episode(record, _logged_turns(record, [saved] if is_chat(saved) else saved))
    if isinstance(record.problem, str) or not record.ending.label_turn:
        return record
    messages = [*record.problem, record.ending.label_turn]
    first_turn = next((index for index, message in enumerate(messages) if carries_loss(message)), None)
    if not first_turn:
        return record
    return _with_episode(replace(record, problem=messages[:first_turn]), _logged_turns(record, [messages]))


def _logged_turns(record: Record, conversations: Any) -> Messages:
    """Return the model's turns in order. One that a later conversation repeats as its history counts once."""
    if not isinstance(conversations, list) or not all(map(is_chat, conversations)):
        raise InputError(
            f"{record.where}: its demonstration is {brief(conversations)}. Write a list of chat messages, or a list "
            "of such lists, one for each context."
        )
    turns: Messages = []
    earlier: list[Messages] = []
    for conversation in conversations:
        messages = read_messages(record.where, conversation)
        extended = [len(known) for known in earlier if len(known) < len(messages) and messages[: len(known)] == known]
        turns += filter(carries_loss, messages[max(extended, default=0) :])
        earlier.append(messages)
    return turns


def _split_after_prompt(messages: Messages) -> tuple[Messages, Messages]:
    """Split messages after the last system or user turn."""
    prompt_ends = [index + 1 for index, turn in enumerate(messages) if turn["role"] in ("system", "user")]
    end = max(prompt_ends, default=0)
    return messages[:end], messages[end:]


def _with_episode(record: Record, episode: Messages) -> Record:
    if not any(turn["role"] == "assistant" for turn in episode):
        raise InputError(f"{record.where}: its demonstration has no assistant turn after the user's last. Add one.")
    return replace(record, ending=ChatEnding(demonstration=tuple(episode)))
