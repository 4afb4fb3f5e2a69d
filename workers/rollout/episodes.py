"""Play episodes: each goes on as soon as its turn and its tool have ended. A reply without tools has one turn."""

from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

from orarl.models.dialogue import Dialogue
from orarl.tools.functions import Result
from orarl.tools.settings import ToolsConfig
from orarl.types import Call, Episode, Prompt, Turn
from orarl.workers.rollout.interface import Completion, Request, Speaker
from orarl.workers.toolbox import Toolbox


@dataclass
class _Play:
    """An episode in progress. Ids are only ever appended."""

    request: Request
    budget: int
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    turns: list[Turn] = field(default_factory=list)
    state: Any = None
    stopped: bool = False

    def append(self, ids: list[int], log_probs: list[float] | None = None) -> None:
        self.ids += ids
        self.log_probs += [0.0] * len(ids) if log_probs is None else log_probs
        self.mask += [int(log_probs is not None)] * len(ids)

    def completion(self) -> Completion:
        episode = Episode(tuple(self.turns), self.stopped) if self.request.prompt.tools else None
        return Completion(self.ids, self.log_probs, self.stopped, mask=self.mask, episode=episode)


class _Script:
    """A speaker whose turns are given."""

    idle = True

    def __init__(self, scripts: Sequence[list[list[int]]]) -> None:
        self.upcoming = list(map(iter, scripts))
        self.asked: list[int] = []

    def submit(self, ticket: int, request: Request) -> None:
        self.asked.append(ticket)

    def collect(self, expecting: bool) -> list[tuple[int, Completion]] | None:
        turns, self.asked = {ticket: next(self.upcoming[ticket]) for ticket in self.asked}, []
        spoken = [(ticket, Completion(ids, [0.0] * len(ids))) for ticket, ids in turns.items()]
        return spoken if spoken or expecting else None


class Episodes:
    """Hands turns to a speaker and calls to the tools, until every episode has ended."""

    def __init__(self, settings: ToolsConfig, dialogue: Dialogue) -> None:
        self.settings, self.dialogue, self.toolbox = settings, dialogue, Toolbox(settings)

    def play(self, requests: Sequence[Request], budget: int, speaker: Speaker) -> list[Completion]:
        """`budget` is an episode's tokens, tool output included, where its request has no limit."""
        plays = [_Play(request, request.limit or budget) for request in requests]
        for ticket, play in enumerate(plays):
            speaker.submit(ticket, self._next_request(play))
        calls: dict[Future[Result], int] = {}
        while (ended := speaker.collect(expecting=bool(calls))) is not None:
            for ticket, turn in ended:
                if (call := self._hear(plays[ticket], turn)) is not None:
                    calls[self.toolbox.start(call, plays[ticket].request.prompt.tools)] = ticket
            if speaker.idle:
                wait(calls, return_when=FIRST_COMPLETED)
            for future in [future for future in calls if future.done()]:
                play = plays[ticket := calls.pop(future)]
                self._observe(play, future.result())
                if not play.stopped:
                    speaker.submit(ticket, self._next_request(play))
        return [play.completion() for play in plays]

    def replay(self, prompts: Sequence[Prompt], scripts: Sequence[list[list[int]]], budget: int) -> list[Completion]:
        """Episodes whose turns are given, with the real tools answering. A script ends with a turn without a call."""
        return self.play([Request(prompt, ()) for prompt in prompts], budget, _Script(scripts))

    def _next_request(self, play: _Play) -> Request:
        request, left = play.request, play.budget - len(play.ids)
        limit = min(left, self.settings.max_turn_tokens or left) if request.prompt.tools else left
        seed = (*request.seed, len(play.turns)) if play.turns else request.seed
        return replace(request, seed=seed, begun=tuple(play.ids), state=play.state, limit=limit)

    def _hear(self, play: _Play, turn: Completion) -> Call | ValueError | None:
        """Take in a turn, and return the call that is to be answered."""
        play.append(turn.ids, turn.log_probs)
        play.stopped, play.state = turn.truncated, turn.state
        if not play.request.prompt.tools:
            return None
        text = self.dialogue.text(turn.ids)
        call = self.dialogue.files.family.read_call(text)
        play.stopped |= call is not None and len(play.turns) + 1 == self.settings.max_turns
        call = None if play.stopped else call
        play.turns.append(Turn(text, call.name if isinstance(call, Call) else None))
        return call

    def _observe(self, play: _Play, result: Result) -> None:
        text, ids = self.dialogue.observation(result.text, play.ids[-1], self.settings.max_output_tokens)
        play.turns[-1] = replace(play.turns[-1], result=text, failed=result.failed)
        play.stopped = len(play.ids) + len(ids) >= play.budget
        if not play.stopped:
            play.append(ids)
