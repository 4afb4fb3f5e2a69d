"""Play the episodes of `env.agent`, in which the user's code decides what the model is asked.

Each call's tokens are kept as they were sampled. A call whose prompt begins with an earlier call's prompt and response
continues that call's row, and its KV cache. Any other call starts a row:

    call 1   [system, question] -> plan                           row 1
    call 2   [system, question, plan, tool result] -> answer      row 1 again, with no loss on the tool's result
    call 3   [answer, "Summarise this."] -> summary               row 2
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orarl.data.settings import MediaLimits
from orarl.envs.agent_pool import AgentPool, AgentSession, Returned
from orarl.envs.base import EnvFailure, EpisodeEnd
from orarl.envs.chat_server import ApiError, ChatCall
from orarl.envs.settings import EnvConfig
from orarl.models.dialogue import Dialogue
from orarl.prompts.chat_requests import ChatRequest, read_chat_request
from orarl.tools.settings import ToolsConfig
from orarl.types import Messages, Row, Turn
from orarl.workers.rollout.agent_chat import AgentChat, Context, chat_completion
from orarl.workers.rollout.episodes import Episodes, Steps, Trajectory, group_seed
from orarl.workers.rollout.interface import Completion

SHOWN_CHARACTERS = 1000  # of each end of a call's new messages, in `Turn.request`


@dataclass
class _Conversation:
    """Calls that extend one another."""

    row: Trajectory
    context: Context = Context("", ())  # all of the row so far
    message_count: int = 0

    def rest_of(self, context: Context) -> Context | None:
        """Return what a call's context adds to this row, or None if it does not extend it."""
        text, media = self.context
        if not context.text.startswith(text) or context.media[: len(media)] != media:
            return None
        return Context(context.text[len(text) :], context.media[len(media) :])

    def as_row(self) -> Row:
        return Row(self.row.request.prompt, self.row.ids, self.row.mask, self.row.log_probs, self.row.media)


@dataclass
class AgentTrajectory(Trajectory):
    """An agent's episode in progress. Its tokens are in its conversations."""

    conversations: list[_Conversation] = field(default_factory=list)

    def to_completion(self) -> Completion:
        completion = super().to_completion()
        if not self.conversations:
            return completion
        first, *further = (conversation.as_row() for conversation in self.conversations)
        return replace(completion, **first._asdict(), further_rows=tuple(further))


class AgentEpisodes(Episodes):
    """Answers an agent's calls with an engine's turns."""

    trajectory_class = AgentTrajectory

    def __init__(self, settings: ToolsConfig, dialogue: Dialogue, env: EnvConfig, media: MediaLimits) -> None:
        super().__init__(settings, dialogue, env, media)
        self.chat = AgentChat(dialogue, media)
        self.agents: AgentPool | None = None

    def close(self) -> None:
        super().close()
        if self.agents is not None:
            self.agents.close()
            self.agents = None

    def _play_episode(self, trajectory: Any) -> Steps[None]:
        start = trajectory.request.prompt.env_reset
        self.agents = self.agents or AgentPool(self.env)
        session = AgentSession(self.agents, start.row, group_seed(trajectory.request))
        trajectory.opening = ""  # Whatever goes wrong from here on is part of the episode.
        try:
            refusals = 0
            while isinstance(event := (yield session.next_event()), ChatCall):
                try:
                    event.answer.set_result((yield from self._answer(trajectory, event.body)))
                except ApiError as error:
                    event.answer.set_exception(error)
                    refusals += 1
                    if refusals > self.settings.max_turns:  # It would otherwise try for ever.
                        raise EnvFailure(f"the agent's calls keep being refused: {error}") from error
            self._finish(trajectory, event)
        except EnvFailure as error:
            trajectory.failure = str(error)
        finally:
            session.close()
        if not trajectory.conversations:  # A row needs at least one token.
            trajectory.append_observation([self.dialogue.files.end_of_turn])

    def _answer(self, trajectory: AgentTrajectory, body: dict[str, Any]) -> Steps[dict[str, Any]]:
        """Sample a turn for one call, record it, and return the chat completion."""
        request = read_chat_request(body)
        call_number = len(trajectory.turns)
        self._check_another_call_is_allowed(trajectory)
        context = self.chat.render(request)
        conversation, new_ids, new_media = self._place(trajectory, context)
        row = conversation.row
        prompt_tokens = row.request.prompt.length + len(row.ids) + len(new_ids)
        limit = self._token_limit(trajectory, request, prompt_tokens)

        if not row.ids:
            trajectory.conversations.append(conversation)
        row.append_observation(new_ids, new_media)
        turn = yield replace(
            row.request,
            seed=(*row.request.seed, call_number),
            response_ids=tuple(row.ids),
            state=row.engine_state,
            max_new_tokens=limit,
            media=row.media,
            stop=request.stop,
        )
        row.append_generated(turn)
        conversation.context = context._replace(text=context.text + self.dialogue.files.codec.decode_all(turn.ids))

        message = self.chat.message(turn, request, request.stop, call_number)
        text = self.dialogue.text(turn.ids) if "tool_calls" in message else message["content"]
        trajectory.turns.append(Turn(text, request=_describe(request.messages[conversation.message_count :])))
        conversation.message_count = len(request.messages) + 1
        trajectory.stopped = turn.truncated and limit != request.max_tokens  # The agent's own limit stops nothing.
        return chat_completion(message, turn, prompt_tokens, call_number)

    def _check_another_call_is_allowed(self, trajectory: AgentTrajectory) -> None:
        calls = len(trajectory.turns)
        if calls == trajectory.scripted_turns:
            raise EnvFailure(f"the agent makes more calls than the {calls} that were logged")
        if calls == self.settings.max_turns:
            trajectory.stopped = True
            raise ApiError(f"An episode may make tools.max_turns={calls} calls. Raise that.", code="too_many_calls")

    def _place(self, trajectory: AgentTrajectory, context: Context) -> tuple[_Conversation, list[int], tuple]:
        """Return the conversation that a call extends, with the ids and media that it adds, or else a new one."""
        for conversation in sorted(trajectory.conversations, key=lambda known: -len(known.context.text)):
            rest = conversation.rest_of(context)
            if rest is not None:
                return conversation, self.chat.encode(rest), rest.media
        tokens = np.array(self.chat.encode(context), dtype=np.int32)
        prompt = replace(trajectory.request.prompt, tokens=tokens, media=context.media, repeats=None)
        return _Conversation(Trajectory(replace(trajectory.request, prompt=prompt), trajectory.max_tokens)), [], ()

    def _token_limit(self, trajectory: AgentTrajectory, request: ChatRequest, prompt_tokens: int) -> int:
        """A row may be as long as the record's prompt and a response, for which memory has been planned."""
        longest_row = int(min(trajectory.request.prompt.length + trajectory.max_tokens, self.dialogue.files.context))
        if prompt_tokens >= longest_row:
            trajectory.stopped = True
            raise ApiError(
                f"The messages have {prompt_tokens} tokens, and the maximum context length is {longest_row}. Raise "
                "rollout.max_new_tokens.",
                param="messages",
                code="context_length_exceeded",
            )
        limits = (longest_row - prompt_tokens, request.max_tokens, self.settings.max_turn_tokens)
        return min(limit for limit in limits if limit)

    def _finish(self, trajectory: AgentTrajectory, returned: Returned) -> None:
        calls = len(trajectory.turns)
        if not calls:
            raise EnvFailure("the agent made no call")
        if trajectory.is_scripted and calls < trajectory.scripted_turns:
            raise EnvFailure(f"the agent makes {calls} calls, and {trajectory.scripted_turns} were logged")
        if isinstance(returned.value, float):
            trajectory.end = EpisodeEnd(reward=returned.value)
        elif returned.value is not None and returned.value != trajectory.turns[-1].text:
            trajectory.turns.append(Turn(returned.value))


def _describe(messages: Messages) -> str:
    text = "\n".join(f"{message['role']}: {message['content']}" for message in messages)
    if len(text) <= 2 * SHOWN_CHARACTERS:
        return text
    return f"{text[:SHOWN_CHARACTERS]} ... {text[-SHOWN_CHARACTERS:]}"
