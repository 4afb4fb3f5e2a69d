"""A recorded episode: the chat messages that follow a record's prompt."""

from dataclasses import replace

from orarl.data.columns import by_folded_name
from orarl.errors import InputError, brief
from orarl.prompts.messages import is_chat, read_messages, unpacked
from orarl.types import ChatEnding, Record


def with_demonstration(record: Record, in_environment: bool) -> Record:
    """For a record that is offered tools. Its problem then ends with the user's last turn."""
    asked, given = record.problem, unpacked(by_folded_name(record.fields).get("demonstration"))
    if given is not None:
        if not is_chat(given):
            raise InputError(f"{record.where}: its demonstration is {brief(given)}. Write a list of chat messages.")
        recorded = read_messages(record.where, given)
    else:
        recorded = [*([] if isinstance(asked, str) else asked), *filter(None, [record.ending.reply])]
    first = 1 + max((place for place, turn in enumerate(recorded) if turn["role"] in ("system", "user")), default=-1)
    turns = tuple(recorded[first:])
    if given is None:
        # With plain tools, a chat that ends in a result is a prompt to go on from.
        if not any(turn["role"] == "tool" or turn.get("tool_calls") for turn in turns) or not (
            in_environment or (record.ending.reply and len(turns) > 1)
        ):
            return record
        asked = asked if isinstance(asked, str) else asked[:first]
    if not any(turn["role"] == "assistant" for turn in turns):
        raise InputError(f"{record.where}: its demonstration has no assistant turn after the user's last. Add one.")
    return replace(record, problem=asked, ending=ChatEnding(demonstration=turns))
