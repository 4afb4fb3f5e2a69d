"""Episodes, a turn at a time for the whole batch. A reply without tools is an episode that ends with its first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orarl.config.schema import ToolsConfig
from orarl.data.types import Episode, Prompt, Turn
from orarl.tools.calls import Call, first_call
from orarl.tools.dialogue import Dialogue
from orarl.workers.rollout.interface import Completion, Request
from orarl.workers.toolbox import Toolbox


@dataclass
class _Play:
    """An episode in progress. Ids are only ever appended."""

    request: Request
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


class Episodes:
    def __init__(self, config: ToolsConfig, dialogue: Dialogue) -> None:
        self.config, self.dialogue, self.toolbox = config, dialogue, Toolbox(config)

    def play(
        self, requests: Sequence[Request], budget: int, speak: Callable[[list[Request]], list[Completion]]
    ) -> list[Completion]:
        """`speak` writes one turn for each request. `budget` is an episode's tokens, tool output included."""
        plays = live = [_Play(request) for request in requests]
        for turn in range(self.config.max_turns):  # to the end even with none alive, as ranks may share an engine
            calling = []
            for play, done in zip(live, speak([self._request(p, turn, budget) for p in live]), strict=True):
                play.append(done.ids, done.log_probs)
                play.stopped, play.state = done.truncated, done.state
                if play.request.prompt.tools:
                    play.turns.append(Turn(self.dialogue.text(done.ids)))
                    if (call := first_call(play.turns[-1].text)) is not None:
                        play.stopped |= turn + 1 == self.config.max_turns
                        calling += [(play, call)] * (not play.stopped)
            self._call_tools(calling, budget)
            live = [play for play, _ in calling if not play.stopped]
        return [play.completion() for play in plays]

    def replay(self, prompts: Sequence[Prompt], scripts: Sequence[list[list[int]]], budget: int) -> list[Completion]:
        """Episodes whose turns are given, with the real tools answering. A script ends with a turn without a call."""

        def speak(requests: list[Request]) -> list[Completion]:
            turns = [next(upcoming[request.uid]) for request in requests]
            return [Completion(ids, [0.0] * len(ids)) for ids in turns]

        upcoming: dict[Any, Any] = dict(enumerate(map(iter, scripts)))
        return self.play([Request(number, prompt, ()) for number, prompt in enumerate(prompts)], budget, speak)

    def _request(self, play: _Play, turn: int, budget: int) -> Request:
        request, left = play.request, budget - len(play.ids)
        limit = min(left, self.config.max_turn_tokens or left) if request.prompt.tools else left
        seed = (*request.seed, turn) if turn else request.seed
        return replace(request, seed=seed, begun=tuple(play.ids), state=play.state, limit=limit)

    def _call_tools(self, calling: Sequence[tuple[_Play, Call | ValueError]], budget: int) -> None:
        results = self.toolbox.run([(call, play.request.prompt.tools) for play, call in calling])
        for (play, call), result in zip(calling, results, strict=True):
            text, ids = self.dialogue.observation(result.text, play.ids[-1], self.config.max_output_tokens)
            play.turns[-1] = Turn(
                play.turns[-1].text, call.name if isinstance(call, Call) else None, text, result.failed
            )
            play.stopped = len(play.ids) + len(ids) >= budget
            if not play.stopped:
                play.append(ids)
