"""Translate an agent's calls into the model's tokens, and the model's turns into chat completions."""

import json
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from orarl.data.media.frames import MediaError
from orarl.data.media.plan import plan_media
from orarl.data.settings import MediaLimits
from orarl.envs.chat_server import MODEL_NAME, ApiError
from orarl.models.dialogue import Dialogue
from orarl.models.template import CALL_ID_LENGTH, MEDIA_MARKERS
from orarl.models.turns import with_thought
from orarl.prompts.chat_requests import ChatRequest
from orarl.prompts.messages import thought_of
from orarl.types import Call, Media, MediaFile
from orarl.workers.rollout.interface import Completion


class Context(NamedTuple):
    """All that the model is shown in a call, as the chat template writes it."""

    text: str  # escaped, with one placeholder for each image
    media: tuple[Media, ...]


class AgentChat:
    """Does what a server of this model would, so that an agent is trained on the prompts that it will later send."""

    def __init__(self, dialogue: Dialogue, media_limits: MediaLimits) -> None:
        self.dialogue = dialogue
        self.files = dialogue.files
        self.media_limits = media_limits

    def render(self, request: ChatRequest) -> Context:
        """Write a request in the chat template, or raise `ApiError`."""
        media = self._plan_images(request.images)
        escape = self.files.codec.escape
        messages = [with_thought(item, thought) if (thought := thought_of(item)) else item for item in request.messages]
        try:
            if request.tools:
                self.dialogue.check_supports_tools()
            messages = escape(messages, keep=MEDIA_MARKERS if media else ())
            messages, template_kwargs = self.dialogue.offer_tools(messages, escape(request.tools))
            text = self.dialogue.turns.template.render(messages, [item.kind for item in media], **template_kwargs)
            text.encode()
        except Exception as error:  # Jinja's errors, and those of the operations that a template applies to a message
            raise ApiError(
                f"The messages cannot be written in the model's chat template: {error}", "messages"
            ) from error
        return Context(text, media)

    def encode(self, context: Context) -> list[int]:
        """Return the token ids of a context, or of the rest of one."""
        text = context.text
        if context.media:
            vision = self.files.vision
            text = vision.join(text.split(vision.placeholder("image")), context.media)
        return self.files.codec.encode([text])[0].tolist()

    def message(self, turn: Completion, request: ChatRequest, stop: Sequence[str], call_number: int) -> dict[str, Any]:
        """Return a turn as the assistant's message. A tool call that cannot be parsed stays in its text."""
        turn_format = self.dialogue.turns
        text = self.dialogue.text(turn.ids) if request.tools else self.files.decode([turn.ids])[0]
        for string in stop:
            text = text.partition(string)[0]
        message: dict[str, Any] = {"role": "assistant", "content": text}
        thought, after_thought = turn_format.thinking(turn_format.prompt).split(text)
        if thought is not None and turn_format.around_thought:
            message |= {"content": after_thought, "reasoning_content": thought}

        parameters = {schema["name"]: schema["parameters"] for schema in request.tools}
        parsed = self.dialogue.calls.read(text if thought is None else after_thought, parameters) if parameters else []
        calls = [call for call in parsed if isinstance(call, Call)]
        if calls and len(calls) == len(parsed):
            before_calls, found, _ = message["content"].partition(self.dialogue.calls.tags[0])
            message["content"] = (before_calls if found else "") or None
            message["tool_calls"] = [_tool_call(call, f"{call_number}c{index}") for index, call in enumerate(calls)]
        return message

    def _plan_images(self, images: Sequence[bytes]) -> tuple[Media, ...]:
        if not images:
            return ()
        vision = self.files.vision
        if vision is None:
            raise ApiError("The model that is being trained takes no images.", param="messages")
        try:
            files = [MediaFile("image", image) for image in images]
            return tuple(plan_media(file, self.media_limits, vision.factor, vision.temporal_patch) for file in files)
        except MediaError as error:
            raise ApiError(f"An image cannot be read: {error}", param="messages") from error


def chat_completion(message: dict[str, Any], turn: Completion, prompt_tokens: int, call_number: int) -> dict[str, Any]:
    """Return the body of the response to a call."""
    finish_reason = "tool_calls" if "tool_calls" in message else "stop"
    choice = {"index": 0, "message": message, "finish_reason": "length" if turn.truncated else finish_reason}
    return {
        "id": f"chatcmpl-{call_number}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": MODEL_NAME,
        "choices": [choice],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": len(turn.ids),
            "total_tokens": prompt_tokens + len(turn.ids),
        },
    }


def _tool_call(call: Call, number: str) -> dict[str, Any]:
    """Some templates print a call's id, so it must not be random."""
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": number.rjust(CALL_ID_LENGTH, "a"), "type": "function", "function": function}
