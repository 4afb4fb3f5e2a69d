"""Play episodes: each goes on as soon as its turn and its environment have answered. A plain reply has one turn."""

import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orarl.data.media.frames import MediaError
from orarl.data.media.plan import plan
from orarl.data.settings import MediaLimits
from orarl.envs.base import Broken
from orarl.envs.pool import Environments, Session
from orarl.envs.settings import EnvConfig
from orarl.errors import RunError
from orarl.models.dialogue import Dialogue
from orarl.tools.functions import Result, failure, schemas_of
from orarl.tools.settings import ToolsConfig
from orarl.types import MEDIA_MARK, Call, EnvReset, Episode, Media, MediaFile, Prompt, Turn
from orarl.workers.rollout.interface import Completion, Request, RolloutEngine
from orarl.workers.toolbox import Toolbox

Steps = Generator[Request | Future, Any, None]  # what an episode waits for. It is sent a turn, or the future's result
Ended = list[tuple[int, Completion]]  # replies, by the places of their requests


def in_order(stream: Iterable[Ended]) -> list[Completion]:
    replies = dict(pair for ended in stream for pair in ended)
    return [replies[place] for place in range(len(replies))]


@dataclass
class Trajectory:
    """An episode in progress. Ids are only ever appended."""

    request: Request
    budget: int
    scripted: int  # how many turns it has, if they are given
    ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    media: tuple[Media, ...] = ()
    turns: list[Turn] = field(default_factory=list)
    told: dict[str, Any] = field(default_factory=dict)  # what its Episode says of the environment
    state: Any = None
    stopped: bool = False

    def append(self, ids: list[int], log_probs: list[float] | None = None) -> None:
        self.ids += ids
        self.log_probs += [0.0] * len(ids) if log_probs is None else log_probs
        self.mask += [int(log_probs is not None)] * len(ids)

    def completion(self) -> Completion:
        episode = (
            Episode(tuple(self.turns) or (Turn(""),), self.stopped, **self.told)
            if self.request.prompt.is_multi_turn
            else None
        )
        return Completion(self.ids, self.log_probs, self.stopped, mask=self.mask, episode=episode, media=self.media)


class _Script:
    """A speaker whose turns are given."""

    def __init__(self, scripts: Sequence[list[list[int]]]) -> None:
        self.upcoming = list(map(iter, scripts))
        self.asked: list[int] = []

    @property
    def patience(self) -> float | None:
        return 0 if self.asked else None

    def submit(self, ticket: int, request: Request) -> None:
        self.asked.append(ticket)

    def collect(self, expecting: bool) -> list[tuple[int, Completion]] | None:
        turns, self.asked = {ticket: next(self.upcoming[ticket]) for ticket in self.asked}, []
        spoken = [(ticket, Completion(ids, [0.0] * len(ids))) for ticket, ids in turns.items()]
        return spoken if spoken or expecting else None


class Episodes:
    """Hands turns to a speaker, and calls to the tools or the environment, until every episode has ended."""

    def __init__(self, settings: ToolsConfig, dialogue: Dialogue, env: EnvConfig, media: MediaLimits) -> None:
        self.settings, self.dialogue, self.media_limits = settings, dialogue, media
        self.toolbox, self.environments = Toolbox(settings), Environments(env)

    def close(self) -> None:
        self.toolbox.close()
        self.environments.close()

    def replay(self, prompts: Sequence[Prompt], scripts: Sequence[list[list[int]]], budget: int) -> list[Completion]:
        """Episodes whose turns are given, with the real tools and environment answering."""
        plays = [
            Trajectory(Request(prompt, ()), budget, len(script))
            for prompt, script in zip(prompts, scripts, strict=True)
        ]
        return in_order(self._run(plays, _Script(scripts)))

    def play(self, requests: Sequence[Request], budget: int, speaker: RolloutEngine) -> Iterator[Ended]:
        """`budget` is an episode's tokens, what it is told included, where its request has no limit."""
        return self._run([Trajectory(request, request.limit or budget, sys.maxsize) for request in requests], speaker)

    def _run(self, plays: list[Trajectory], speaker: RolloutEngine) -> Iterator[Ended]:
        episodes, calls = list(map(self._episode, plays)), dict[Future, int]()
        over: Ended = []
        queued = deque(ticket for ticket, play in enumerate(plays) if play.request.prompt.env_reset)

        def go_on(ticket: int, answer: Any = None, error: BaseException | None = None) -> None:
            try:
                wanted = episodes[ticket].throw(error) if error else episodes[ticket].send(answer)
            except StopIteration:
                over.append((ticket, plays[ticket].completion()))
                return go_on(queued.popleft()) if queued and plays[ticket].request.prompt.env_reset else None
            speaker.submit(ticket, wanted) if isinstance(wanted, Request) else calls.update({wanted: ticket})

        first = [queued.popleft() for _ in range(min(len(queued), self.environments.settings.concurrency))]
        for ticket in (*first, *(ticket for ticket, play in enumerate(plays) if not play.request.prompt.env_reset)):
            go_on(ticket)
        while (ended := speaker.collect(expecting=bool(calls))) is not None:
            for ticket, turn in ended:
                go_on(ticket, turn)
            if calls and (patience := speaker.patience) != 0:
                wait(calls, patience, FIRST_COMPLETED)
            for future in [future for future in calls if future.done()]:
                go_on(calls.pop(future), None if future.exception() else future.result(), future.exception())
            if over:
                yield over[:]
                over.clear()
        unbegun = [play.told["failure"] for play in plays if "failure" in play.told and not play.turns]
        if len(unbegun) == len(plays) > 1:
            raise RunError(f"{self.environments.settings.name} could start no episode: {unbegun[0]}.")

    def _episode(self, play: Trajectory) -> Steps:
        if (scene := play.request.prompt.env_reset) is None:
            yield from self._turns(play, None)
            return
        session = self.environments.session()
        drawn = int(np.random.SeedSequence(play.request.seed[:3]).generate_state(1)[0] >> 1)  # one for the whole group
        try:
            self._open(play, scene, (yield session.reset(scene, drawn if scene.seed is None else scene.seed)))
            yield from self._turns(play, session)
            final = yield session.finish()
            play.told |= {"reward": final.reward, "environment": final.snapshot, "finished": final.finished}
        except Broken as error:
            play.told |= {"failure": str(error), "started": "opening" in play.told}
            if not play.ids:  # a row has at least one token
                play.append([self.dialogue.files.end_of_turn])

    def _open(self, play: Trajectory, scene: EnvReset, result: Result) -> None:
        result, media = self._planned(result)
        play.told["opening"] = result.text.replace(MEDIA_MARK, "<image>")
        # A recorded prompt already ends with it.
        text = "" if scene.said.rstrip().endswith(result.text.strip()) else scene.gap + result.text
        ids = self.dialogue.opening(scene.held + text, media)
        if len(ids) >= play.budget:
            raise RunError(
                f"{self.environments.settings.name} opens an episode with {len(ids)} tokens, which leaves nothing of "
                f"its limit of {play.budget}. Raise rollout.max_new_tokens, and validation.max_new_tokens if it is set."
            )
        play.append(ids)
        play.media = media

    def _turns(self, play: Trajectory, session: Session | None) -> Steps:
        prompt = play.request.prompt
        actions = {schema["name"]: schema for schema in (prompt.env_reset.schemas if prompt.env_reset else ())}
        parameters = {schema["name"]: schema["parameters"] for schema in (*schemas_of(prompt.tools), *actions.values())}
        while not play.stopped:
            turn = yield self._next_request(play)
            play.append(turn.ids, turn.log_probs)
            play.stopped, play.state = turn.truncated, turn.state
            if not prompt.is_multi_turn:
                return
            play.turns.append(Turn(text := self.dialogue.text(turn.ids)))
            thought, spoken = self.dialogue.turns.thinking(self.dialogue.turns.prompt).split(text)
            calls = self.dialogue.calls.read(text if thought is None else spoken, parameters)
            last = len(play.turns) == self.settings.max_turns
            play.stopped |= bool(calls) and last and session is None  # in an environment, the last turn may still win
            if play.stopped or not calls:
                return
            results: list[Result] = []
            for call in calls:
                if session and isinstance(call, Call) and call.name in actions:
                    results.append((yield session.step(call)))
                else:
                    results.append((yield self.toolbox.start(call, prompt)))
                if results[-1].done:
                    break
            ids, media = self._observe(play, calls, results)
            if results[-1].done or len(play.turns) == play.scripted:
                return
            play.stopped = last or len(play.ids) + len(ids) >= play.budget
            if not play.stopped:
                play.append(ids)
                play.media += media

    def _next_request(self, play: Trajectory) -> Request:
        request, left = play.request, play.budget - len(play.ids)
        limit = min(left, self.settings.max_turn_tokens or left) if request.prompt.is_multi_turn else left
        seed = (*request.seed, len(play.turns)) if play.turns else request.seed
        return replace(request, seed=seed, begun=tuple(play.ids), state=play.state, limit=limit, media=play.media)

    def _observe(
        self, play: Trajectory, calls: Sequence[Call | ValueError], results: list[Result]
    ) -> tuple[list[int], tuple[Media, ...]]:
        """Note the results in the last turn. Returns them as the model is to see them."""
        made, told, media = [], [], tuple[Media, ...]()
        for call, (result, images) in zip(calls, map(self._planned, results), strict=False):
            name, arguments = call if isinstance(call, Call) else (None, None)
            text = self.dialogue.cut(result.text, self.settings.max_output_tokens)
            made.append(Turn("", name, text.replace(MEDIA_MARK, "<image>"), result.failed, arguments=arguments))
            told.append((self.dialogue.files.codec.escape(name or ""), text))
            media += images
        play.turns[-1] = replace(made[0], text=play.turns[-1].text, more=tuple(made[1:]))
        return self.dialogue.observation(told, media, play.ids[-1]), media

    def _planned(self, result: Result) -> tuple[Result, tuple[Media, ...]]:
        if (vision := self.dialogue.files.vision) is None and result.images:
            raise RunError("A tool returned an image, and model.path takes none. Use a vision model, or return text.")
        try:
            files = (MediaFile("image", source) for source in result.images)
            return result, tuple(plan(file, self.media_limits, vision.factor, vision.temporal_patch) for file in files)
        except MediaError as error:
            return failure(error), ()
